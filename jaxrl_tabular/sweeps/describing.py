"""Between a sweep's arguments and its recipe, in both directions."""

import functools
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np

from jaxrl_tabular import __version__
from jaxrl_tabular.core import machine
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Closure
from jaxrl_tabular.metrics.table import PLANNING, Need, needing
from jaxrl_tabular.records.encoding import Encoder, decoded
from jaxrl_tabular.records.recipe import Recipe
from jaxrl_tabular.records.states import STATE
from jaxrl_tabular.runs.draws import Draw
from jaxrl_tabular.runs.problem import Point, Problem, RunPlan
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.runs.until import StablePolicy, described
from jaxrl_tabular.sweeps import populations
from jaxrl_tabular.sweeps.grid import Grid, plain_labels
from jaxrl_tabular.sweeps.optima import has_changed_model
from jaxrl_tabular.sweeps.workload import Workload

if TYPE_CHECKING:
    import xarray


def recipe_of(workload: Workload, grid: Grid, settings: Settings, tables: bool | str) -> Recipe:
    length, used = (
        settings.log_steps[-1],
        {x for plan in workload.distinct_plans for x in plan.metrics},
    )
    # Earlier releases had none of these to list. A game would refuse to be asked for the others.
    is_game = workload.plans[0].players > 0
    unused = set(needing(PLANNING | Need.GAME if is_game else Need.FEATURES | Need.GAME)) - used
    recipe = Recipe(
        settings={
            **({"episodes": length, "steps": settings.cap} if settings.cap else {"steps": length}),
            **({} if settings.until is None else {"until": described(settings.until)}),
            "log_points": list(settings.log_steps),
            "metrics": [x for x in settings.metrics.built_in if x not in unused],
            "own_metrics": [name for name, _ in settings.metrics.own],
            "tables": tables,
            "precision": float_type().name,
        },
        axes=list(grid.axes),
        versions=f"jaxrl_tabular {__version__}, JAX {jax.__version__}",
    )
    encoded, alike = Encoder(recipe.arrays), dict[tuple[int, ...], Any]()
    models = dict[int, str]()

    def model_name(problem: Problem) -> str:
        if id(problem) not in models:
            model = encoded(problem.mdp)
            recipe.models[models.setdefault(id(problem), digest(model))] = model
        return models[id(problem)]

    def all_but_the_learner(point: Point, plan: RunPlan, draw: Draw | None) -> dict[str, Any]:
        # Only `fused` gives the same bits on every platform.
        engine = "fused" if plan.engine.name == "fused" else f"scan on {machine.platform()}"
        return ({"draw": {"code": "setup:the function that draws the MDPs"}} if draw else {}) | {
            "labels": None,
            "model": model_name(point.problem),
            "learner": None,
            "target": encoded(point.target),
            "engine": engine,
            "code": _code_of(point, draw, recipe.versions),
        }

    for point, plan, draw, former, labels in zip(
        workload.points,
        workload.plans,
        workload.draws,
        workload.formers,
        grid.labels(),
        strict=True,
    ):
        key = id(point.problem), id(point.target), id(point.code), id(plan)
        if key not in alike:
            alike[key] = all_but_the_learner(point, plan, draw)
        recipe.points.append(alike[key] | {"labels": labels, "learner": encoded(point.given)})
        if former:
            recipe.points[-1]["former"] = former.entry(point.code.description(), encoded)
    return recipe


def _code_of(point: Point, draw: Draw | None, release: str) -> dict[str, Any] | None:
    code = own = point.code.description()
    if not (storage := point.problem.mdp.storage).is_stored:
        parts = vars(storage).values()
        code = [code, *(x.program.digest for x in parts if isinstance(x, Closure))]
    if draw and draw.program:
        code = [code, draw.program.digest]
    if code is None:
        return None
    without_model = {} if code is own else {"without_model": own and digest(own)}
    return {"digest": digest(code), "release": release, **without_model}


def _until_not_stored(snapshot: Any) -> NoReturn:
    raise ValueError(
        "these runs were stopped by a function, which results do not hold; give it again, as in "
        'sweep(**sweep_arguments(results) | {"until": function})'
    )


def sweep_arguments(results: "xarray.Dataset") -> dict[str, Any]:
    """The keywords with which `sweep` makes these results again, but for your own functions.

    Give those of `metrics` and `until` again. Until you replace it, the latter raises an error.
    The classes of your own learners must be defined. JAX's precision must be as it was.
    """
    import xarray

    recipe, named = Recipe.of(results), functools.partial(plain_labels, results)
    settings = recipe.settings
    if settings["precision"] != float_type().name:
        raise ValueError(
            f"these results are in {settings['precision']}; "
            f'set jax.config.update("jax_enable_x64", {settings["precision"] == "float64"})'
        )
    if has_changed_model(recipe):
        raise ValueError("these runs went on in a changed MDP, so no single sweep makes them again")
    model = functools.cache(lambda name: decoded(recipe.models[name], recipe.arrays))
    points = {recipe.place(point): point for point in recipe.points}
    grid: Any = {axis: named(axis) for axis in recipe.axes}
    labels_of_rows = {}
    for axis in recipe.axes:
        if (rows := populations.rows_in(results, axis)) is not None:
            labels_of_rows[axis] = dict(zip(map(np.ndarray.tobytes, rows), grid[axis], strict=True))
            grid[axis] = xarray.DataArray(rows).assign_coords(dim_0=grid[axis])

    def setup(**labels: Any) -> Any:
        labels |= {axis: known[labels[axis].tobytes()] for axis, known in labels_of_rows.items()}
        place = labels["_place"] if recipe.axes == ["point"] else tuple(labels.values())
        point = points[place]
        mdp = decoded(point["draw"], {}) if "draw" in point else model(point["model"])
        return mdp, decoded(point["learner"], recipe.arrays)

    if recipe.axes == ["point"]:
        # A tuple is no label, so the result does not show it.
        listed = (dict(points[number,]["labels"]) for number in grid["point"])
        grid = [{"_place": (labels.pop("point"),), **labels} for labels in listed]
    engines = {point["engine"].split()[0] for point in recipe.points}
    stopping: dict[str, Any] = {}
    if (until := settings.get("until")) is not None:
        stopping["until"] = (
            StablePolicy(steps=until) if isinstance(until, int) else _until_not_stored
        )
    return {
        "setup": setup,
        "grid": grid,
        "seeds": named("seed"),
        "engine": engines.pop() if len(engines) == 1 else "auto",
        **{
            name: x
            for name, x in settings.items()
            if name not in ("own_metrics", "precision", "until")
        },
        **stopping,
        **({"resumable": True} if STATE in results else {}),
    }
