"""`merge`: one result from parts that have other seeds or other points."""

import collections
import itertools
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_tabular.metrics.table import TOTALS, Need, needing
from jaxrl_tabular.records.encoding import difference
from jaxrl_tabular.records.recipe import Recipe, is_game, joined_versions, warn_if_mixed
from jaxrl_tabular.runs.until import STOPPED_AT
from jaxrl_tabular.sweeps import populations, provenance
from jaxrl_tabular.sweeps.former_names import in_the_same_words
from jaxrl_tabular.sweeps.grid import label_array, plain_labels
from jaxrl_tabular.sweeps.optima import OF_THE_MODEL, without_false_optima, without_needless_seeds

if TYPE_CHECKING:
    import xarray

_NOT_FOR_ALL = set(needing(TOTALS | Need.FEATURES))  # Of the learners that have one target


def merge(parts: Iterable["xarray.Dataset"], *, code_unchanged: bool = False) -> "xarray.Dataset":
    """Join the results of sweeps that together give every point every seed once.

    Labels and seeds come in the order in which the parts first show them. The rows of different
    populations are numbered anew in that order. `code_unchanged` is as for `sweep`.

    Raises:
        ValueError: If parts overlap, leave a gap, or differ in a setting, model, learner or engine.
    """
    import xarray

    if isinstance(parts, xarray.Dataset) or not (parts := list(parts)):
        raise ValueError("give merge a list of results")
    recipes = in_the_same_words([Recipe.of(part) for part in parts])
    axes = recipes[0].axes
    for number, (part, recipe) in enumerate(zip(parts, recipes, strict=True)):
        old, new = (
            {**x.settings, "log_points": plain_labels(data, x.axis), "axes": sorted(x.axes)}
            for data, x in ((parts[0], recipes[0]), (part, recipe))
        )
        if found := difference(old, new):
            raise ValueError(f"part {number} disagrees with part 0: {found}")
        _require_uncut(number, part, parts, recipe)
    altered = {name for part in parts for name in provenance.altered(part, recipes[0].settings)}
    parts = [whole(part, recipe, axes) for part, recipe in zip(parts, recipes, strict=True)]
    if axes == ["point"]:
        parts = _renumbered(parts, recipes)
    for axis in axes:
        parts = _with_one_label_for_a_row(parts, recipes, axis)

    dimensions = [*axes, "seed"]
    labels = {
        name: list(dict.fromkeys(x for part in parts for x in plain_labels(part, name)))
        for name in dimensions
    }
    numbers = {name: {label: i for i, label in enumerate(labels[name])} for name in dimensions}
    places = [
        {name: [numbers[name][x] for x in plain_labels(part, name)] for name in dimensions}
        for part in parts
    ]
    recipe = _joined_recipe(parts, recipes, labels, code_unchanged)
    _require_each_once(places, labels)

    sizes = {
        name: max(part.sizes.get(name, 0) for part in parts) for x in parts for name in x.sizes
    }
    sizes |= {name: len(labels[name]) for name in dimensions}
    merged = {
        name: _joined(name, parts, places, sizes)
        for name in dict.fromkeys(name for part in parts for name in part.variables)
        if name not in labels
    }
    variables = {
        name: merged.pop(name) for part in parts for name in part.data_vars if name in merged
    }
    coordinates: dict[Any, Any] = {name: label_array(labels[name]) for name in dimensions}
    attributes = {**parts[0].attrs, **recipe.attributes()}
    attributes["devices"] = max(part.attrs["devices"] for part in parts)
    attributes["engine"] = ", ".join(sorted({x["engine"].split()[0] for x in recipe.points}))
    attributes["target"] = ", ".join(dict.fromkeys(map(str, merged["target"][1].flat)))
    results = xarray.Dataset(variables, coordinates | merged, attributes)
    results = without_needless_seeds(results, recipe)
    provenance.vouch_for(results, recipe.settings, but=altered)
    return results


def _require_uncut(number: int, part: Any, parts: list[Any], recipe: Recipe) -> None:
    """Only labels and seeds may have been selected. Anything else that is missing would be NaN."""
    indexed = {name for other in parts for name in other.indexes}
    if is_game(recipe.points[0]):
        indexed.add("player")  # Selecting one leaves no index.
    for name in indexed - {*recipe.axes, "seed", "step", "episode"}:
        if name in part.coords and not np.array_equal(part[name], np.arange(part[name].size)):
            raise ValueError(f"part {number} has a selection of {name!r}; select after merging")
    for other in parts:
        alike = set(other["target"].values.flat) == set(part["target"].values.flat)
        if alike and (lacking := set(other) - set(part) - _NOT_FOR_ALL):
            raise ValueError(f"part {number} lacks {lacking.pop()!r}, which another has")


def whole(part: "xarray.Dataset", recipe: Recipe, axes: list[str]) -> "xarray.Dataset":
    """With the dimensions that selecting one label took away, and the `axes` in this order."""
    part = without_false_optima(part, recipe)
    lost = [name for name in (*axes, "seed") if name not in part.dims]
    spans = {
        "diverged": lost,
        **({"capped": lost} if recipe.axis == "episode" else {}),
        **({STOPPED_AT: lost} if "until" in recipe.settings else {}),
        "target": [x for x in lost if x != "seed"],
    }
    spans |= dict.fromkeys(OF_THE_MODEL, lost)
    for axis in lost:
        if populations.rows_in(part, axis) is not None:
            spans[populations.name_of_rows(axis)] = [axis]
    if "point" in lost:  # Its keywords label it too.
        spans |= {name: ["point"] for name in recipe.points[0]["labels"] if name != "point"}
    extra = {
        name: part[name].expand_dims(x).variable for name, x in spans.items() if name in part.coords
    }
    part = part.expand_dims(lost).assign_coords(extra)
    return part.transpose(*axes, "seed", ...)


def _renumbered(parts: list[Any], recipes: list[Recipe]) -> list[Any]:
    """In lists of points, those with the same labels, model and learner are the same."""
    known: dict[Any, int] = {}
    renumbered = []
    for part, recipe in zip(parts, recipes, strict=True):
        by_number, seen = (
            {x["labels"]["point"]: x for x in recipe.points},
            collections.Counter[str](),
        )
        recipe.points = [by_number[number] for number in plain_labels(part, "point")]
        for point in recipe.points:
            seen[
                content := json.dumps(
                    [point["labels"] | {"point": 0}, point["model"], point["learner"]]
                )
            ] += 1
            point["labels"]["point"] = known.setdefault((content, seen[content]), len(known))
        renumbered.append(part.assign_coords(point=[x["labels"]["point"] for x in recipe.points]))
    return renumbered


def _with_one_label_for_a_row(parts: list[Any], recipes: list[Recipe], axis: str) -> list[Any]:
    """If parts give one label to different rows of a population, all rows are numbered anew."""
    rows = [x for part in parts if (x := populations.rows_in(part, axis)) is not None]
    if not rows:
        return parts
    if len(rows) < len(parts) or len({x.shape[1:] for x in rows}) > 1:
        raise ValueError(f"axis {axis!r} must have rows of one shape in all the parts")
    labels = [plain_labels(part, axis) for part in parts]
    meanings = {
        (label, row.astype(float).tobytes())
        for own_labels, own_rows in zip(labels, rows, strict=True)
        for label, row in zip(own_labels, own_rows, strict=True)
    }
    if len(meanings) == len({label for label, _ in meanings}):
        return parts
    known: dict[Any, int] = {}
    renumbered = []
    for part, recipe, old, own_rows in zip(parts, recipes, labels, rows, strict=True):
        new = [known.setdefault(x, len(known)) for x in populations.identities(own_rows)]
        numbers = dict(zip(old, new, strict=True))
        recipe.points = [x for x in recipe.points if x["labels"][axis] in numbers]
        for point in recipe.points:
            point["labels"][axis] = numbers[point["labels"][axis]]
        renumbered.append(part.assign_coords({axis: new}))
    return renumbered


def _joined_recipe(
    parts: list[Any], recipes: list[Recipe], labels: dict[str, list[Any]], code_unchanged: bool
) -> Recipe:
    versions = joined_versions(*(recipe.versions for recipe in recipes))
    warn_if_mixed(versions)
    joined = Recipe(recipes[0].settings, recipes[0].axes, versions)
    points: dict[Any, Any] = {}
    for number, (part, recipe) in enumerate(zip(parts, recipes, strict=True)):
        joined.models |= recipe.models
        joined.arrays |= recipe.arrays
        own = {joined.place(x): x for x in recipe.points}
        for place in itertools.product(*(plain_labels(part, axis) for axis in joined.axes)):
            if place not in own:
                raise ValueError(f"part {number} has the labels {place}, which its sweep had not")
            first, origin = points.setdefault(place, (own[place], recipe))
            if found := origin.point_difference(first, recipe, own[place], code_unchanged):
                raise ValueError(f"part {number} disagrees with an earlier one: {found}")
    every = itertools.product(*(labels[axis] for axis in joined.axes))
    joined.points = [points[place][0] for place in every if place in points]
    return joined


def _require_each_once(places: list[dict[str, list[int]]], labels: dict[str, list[Any]]) -> None:
    def first(mask: np.ndarray) -> str:
        index = np.unravel_index(mask.argmax(), mask.shape)
        return ", ".join(
            f"{name}={labels[name][i]!r}" for name, i in zip(labels, index, strict=True)
        )

    counts = np.zeros([len(axis) for axis in labels.values()], np.int32)
    for place in places:
        np.add.at(counts, np.ix_(*place.values()), 1)
    if (counts > 1).any():
        raise ValueError(f"the parts overlap: more than one has {first(counts > 1)}")
    if (counts == 0).any():
        raise ValueError(f"the parts leave a gap: none has {first(counts == 0)}")


def _spread(part: Any, name: Any, dimensions: set[Any]) -> Any:
    if name not in OF_THE_MODEL:
        return part[name].variable
    order = dict.fromkeys([*part["diverged"].dims, *dimensions])
    return part[name].variable.set_dims({x: part.sizes[x] for x in order if x in dimensions})


def _joined(name: Any, parts: list[Any], places: list[Any], sizes: dict[Any, int]) -> Any:
    """As in a sweep, what a part lacks is NaN."""
    # In some parts only, the optimum may differ by seed or by log point.
    spanned = {dimension for part in parts if name in part for dimension in part[name].dims}
    having = [
        (_spread(part, name, spanned), place)
        for part, place in zip(parts, places, strict=True)
        if name in part
    ]
    dimensions, arrays = having[0][0].dims, [array.values for array, _ in having]
    shape = tuple(sizes[dimension] for dimension in dimensions)
    if dimensions == (name,):
        return dimensions, max(arrays, key=len)
    mixed = len({array.dtype.kind == "U" for array in arrays}) > 1
    dtype = np.dtype(object) if mixed else np.result_type(*arrays)
    if dtype.kind != "f" and len(having) < len(parts):
        dtype = np.dtype(float if dtype.kind in "biu" else object)
    joined = np.full(shape, np.nan if dtype.kind in "fO" else 0, dtype)
    for (array, place), values in zip(having, arrays, strict=True):
        joined[np.ix_(*(place.get(d, range(n)) for d, n in array.sizes.items()))] = values
    return dimensions, joined
