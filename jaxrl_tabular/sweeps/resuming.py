"""The runs of an earlier result that a sweep goes on with."""

import itertools
import json
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.metrics.table import TOTALS, needing, policy_value
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.records import states
from jaxrl_tabular.records.encoding import Encoder
from jaxrl_tabular.records.recipe import Recipe, joined_versions
from jaxrl_tabular.runs import resuming
from jaxrl_tabular.runs.batch import Batch
from jaxrl_tabular.runs.migration import earlier_forms
from jaxrl_tabular.runs.until import require_same_rule
from jaxrl_tabular.sweeps import populations, provenance
from jaxrl_tabular.sweeps.former_names import Former, Renaming, former_name
from jaxrl_tabular.sweeps.grid import Grid, label_array, plain_labels
from jaxrl_tabular.sweeps.merging import whole
from jaxrl_tabular.sweeps.optima import OF_THE_MODEL
from jaxrl_tabular.sweeps.results import Results, Runs

_SELECTED = "to resume, select among points and seeds, but not along {}"
_UNCLEAR = (
    "the labels do not tell which run each point goes on with; give the whole list in its order, "
    "or give each point a keyword of its own that is a number or text"
)


class Earlier:
    """It finds each point by its labels, in a grid or in a list, and each seed by its number."""

    def __init__(self, results: Any, grid: Grid, seeds: np.ndarray) -> None:
        self._recipe = recipe = Recipe.of(results)
        if states.STATE not in results:
            raise ValueError(
                "these results hold no state to go on from; make them with resumable=True"
            )
        self.axis, self._results = recipe.axis, whole(results, recipe, recipe.axes)
        self.altered = provenance.altered(results, recipe.settings)
        self.log_steps = plain_labels(results, self.axis)
        if self.axis not in results.dims or self.log_steps[-1] != recipe.settings["log_points"][-1]:
            raise ValueError(_SELECTED.format(self.axis))

        described = {recipe.place(point): point for point in recipe.points}
        places = itertools.product(*(plain_labels(results, axis) for axis in recipe.axes))
        present: dict[str, list[tuple[int, Any]]] = {}
        for row, point in enumerate(described.get(place) for place in places):
            if point:
                present.setdefault(_key(point["labels"]), []).append((row, point))
        as_before = _labelled_as_before(grid, results)
        asked = [(labels, present.get(_key(labels), [])) for labels in as_before.labels()]
        found = [_match(*pair, by_place=len(asked) == len(recipe.points)) for pair in asked]
        if len({row for row, _ in found}) < len(found):
            raise ValueError(_UNCLEAR)
        self._alike = [[x for _, x in candidates] for _, candidates in asked]
        self._rows, self._points = np.array([row for row, _ in found]), [x for _, x in found]

        columns = {seed: i for i, seed in enumerate(plain_labels(results, "seed"))}
        if missing := [seed for seed in seeds.tolist() if seed not in columns]:
            raise ValueError(f"the results to resume lack the seed {missing[0]}")
        self._columns = np.array([columns[seed] for seed in seeds.tolist()])
        # Selecting by `where` makes floats of it.
        self._states = np.nan_to_num(self._array(states.STATE)).astype(np.uint8, copy=False)

    def _array(self, name: str) -> np.ndarray:
        """[points, seeds, ...]"""
        array = self._results[name].values
        return array.reshape(-1, *array.shape[len(self._recipe.axes) :])

    def _of_runs(self, array: np.ndarray, runs: Runs) -> np.ndarray:
        return array[self._rows[runs.points], self._columns[runs.seeds]]

    def optima(self) -> dict[str, np.ndarray]:
        """The optimum and the tolerance so far, as [points, seeds, log points]; NaN if unknown."""
        sizes = self._results[policy_value.name].sizes
        past = {}
        for name in OF_THE_MODEL:
            if name in self._results.coords:
                array = self._results[name].variable.set_dims(sizes).values
            else:
                array = np.full(tuple(sizes.values()), np.nan)
            past[name] = array.reshape(-1, *array.shape[-2:])[np.ix_(self._rows, self._columns)]
        return past

    def may_stall(self, point: int) -> bool:
        return states.may_stall(self._states[self._rows[point], self._columns[0]])

    def has_known_another(self, point: int, mdp: MDP, former: Former | None) -> bool:
        """Whether the point's runs have been in any other MDP than this one."""
        before = self._points[point]
        if "earlier_models" in before:
            return True
        if former and "former" not in before and before["model"] == former_name(mdp, former):
            return False
        return before["model"] != digest(Encoder({})(mdp))

    def restore(self, batch: Batch, runs: Runs) -> None:
        rows, forms = self._of_runs(self._states, runs), earlier_forms(batch.state())
        state = next(filter(None, (states.unpacked(rows, form) for form in forms)), None)
        if state is None or not batch.restore(state, self.log_steps[-1], len(self.log_steps)):
            raise ValueError(resuming.OTHER_MEMORY)

    def continued_by(self, recipe: Recipe, code_unchanged: bool) -> None:
        """Check the new sweep, and note in its recipe where the model changes."""
        if (precision := self._recipe.settings["precision"]) != recipe.settings["precision"]:
            raise ValueError(f"the results to resume are in {precision}")
        require_same_rule(self._recipe.settings.get("until"), recipe.settings.get("until"))

        def difference(old: Any, new: Any) -> str | None:
            return self._recipe.learner_difference(old, recipe, new, code_unchanged)

        renaming = Renaming(recipe)
        earlier = renaming.with_points(self._recipe, self._points)
        for stored, now, alike in zip(self._points, recipe.points, self._alike, strict=True):
            before = renaming.renamed(stored, [now])
            others = {renaming.renamed(x, [now])["model"] for x in alike} - {before["model"]}
            if now["model"] in others:  # The list is in another order.
                raise ValueError(_UNCLEAR)
            old, new = _origin(earlier, before), _origin(recipe, now)
            if "former" in now and old.task[0] is None:  # 0.3.0 kept no legal actions for it.
                new = new._replace(task=(None, new.task[1]))
            try:
                resuming.require_same_origin(old, new, difference)
            except ValueError as error:
                error.add_note(f"at the sweep's point {now['labels']}")
                raise
            changes = before.get("earlier_models", [])
            if before["model"] != now["model"]:
                changes = [*changes, [self.log_steps[-1], before["model"]]]
            if changes:
                now["earlier_models"] = changes
        recipe.versions = joined_versions(self._recipe.versions, recipe.versions)

    def fill(self, results: Results) -> None:
        """With the scores so far."""
        runs = Runs(*np.indices((len(self._rows), len(self._columns))).reshape(2, -1))
        for name, (dimensions, _) in results.schema.arrays.items():
            if name == "capped" and self.axis == "episode":  # Its curve keeps the gap.
                results.record(runs, name, self._of_runs(self._array(name), runs))
            if self.axis not in dimensions:
                continue
            if name not in self._results or self.axis not in self._results[name].dims:
                raise ValueError(f"{resuming.SAME_METRICS}, and the curve of {name!r} is new")
            for dimension in dimensions[1:]:
                self._require_all(dimension, results.schema.sizes[dimension])
            rows = self._of_runs(self._array(name), runs)
            own = (slice(results.schema.sizes[x]) for x in dimensions[1:])  # Others were larger.
            results.record(runs, name, rows[:, :, *own], slice(len(self.log_steps)))

    def _require_all(self, dimension: str, size: int) -> None:
        is_kept = dimension in self._results.dims
        if not (is_kept and np.array_equal(self._results[dimension][:size], np.arange(size))):
            raise ValueError(_SELECTED.format(dimension))


def _labelled_as_before(grid: Grid, results: Any) -> Grid:
    """Each row of a population goes on with the runs that had its numbers, wherever it stood."""
    coordinates = dict(grid.coordinates)
    for axis, rows in grid.rows.items():
        if (earlier := populations.rows_in(results, axis)) is None:
            continue
        labels = dict(
            zip(populations.identities(earlier), plain_labels(results, axis), strict=True)
        )
        found = populations.identities(rows)
        if missing := [number for number, row in enumerate(found) if row not in labels]:
            problem = f"the results to resume lack row {missing[0]} of axis {axis!r}"
            if rows.dtype != earlier.dtype:
                problem += (
                    f"; their rows are {earlier.dtype} and these are {rows.dtype}, which may round "
                    f"otherwise, so take the rows from their {populations.name_of_rows(axis)!r}"
                )
            raise ValueError(problem)
        coordinates[axis] = axis, label_array([labels[row] for row in found])
    return replace(grid, coordinates=coordinates)


def _origin(recipe: Recipe, point: dict[str, Any]) -> resuming.Origin:
    """Of the metrics, a run's state holds only the totals. `fill` looks for the others' curves."""
    model = recipe.models[point["model"]]["fields"]
    totals = needing(TOTALS, recipe.settings["metrics"])
    return resuming.Origin(point, (model.get("legal"), model.get("discount")), totals)


def _key(labels: dict[str, Any]) -> str:
    """A list of points shows NaN for a keyword that one lacks, and may turn 1 into 1.0."""
    named = {
        x: float(y) if type(y) is int else y for x, y in labels.items() if x != "point" and y == y
    }
    return json.dumps(named, sort_keys=True)


def _match(labels: dict[str, Any], candidates: list[Any], by_place: bool) -> tuple[int, Any]:
    """Where the labels do not tell points apart, their places in a whole list do."""
    if len(candidates) > 1:
        if not by_place:
            raise ValueError(_UNCLEAR)
        candidates = [x for x in candidates if x[1]["labels"].get("point") == labels.get("point")]
    if not candidates:
        raise ValueError(f"the results to resume lack the point {labels}")
    return candidates[0]
