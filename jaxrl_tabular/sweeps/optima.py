"""The optimum and the tolerance at each log point, for runs that went on in a changed MDP."""

from typing import TYPE_CHECKING

import numpy as np

from jaxrl_tabular.records.recipe import Recipe
from jaxrl_tabular.sweeps.provenance import DIGESTS

if TYPE_CHECKING:
    import xarray

OF_THE_MODEL = "optimal_value", "policy_value_tolerance"


def has_changed_model(recipe: Recipe) -> bool:
    return any("earlier_models" in point for point in recipe.points)


def with_past_optima(
    results: "xarray.Dataset", recipe: Recipe, past: dict[str, np.ndarray]
) -> "xarray.Dataset":
    """`past` has each coordinate at the earlier log points, as [points, seeds, log points]."""
    import xarray

    runs = results["diverged"].sizes
    curves = {}
    for name in OF_THE_MODEL:
        now = results[name].variable.set_dims({**runs, recipe.axis: results.sizes[recipe.axis]})
        curves[name] = curve = now.values.copy()
        curve[..., : past[name].shape[-1]] = past[name].reshape(*runs.values(), -1)

    # The recipe knows only seed 0 of the MDPs that a function draws.
    optimum, tolerance = (curves[name] for name in OF_THE_MODEL)
    with np.errstate(invalid="ignore"):
        has_moved = (np.abs(optimum - optimum[..., -1:]) > tolerance[..., -1:]).any()
    if not (has_moved or has_changed_model(recipe)):
        return results
    dimensions = (*runs, recipe.axis)
    results = results.assign_coords({k: xarray.Variable(dimensions, x) for k, x in curves.items()})
    return without_needless_seeds(results, recipe)


def without_needless_seeds(results: "xarray.Dataset", recipe: Recipe) -> "xarray.Dataset":
    """The optimum has the dimension `seed` only if the seeds have, or had, MDPs of their own."""
    if any("draw" in point for point in recipe.points):
        return results
    each = {name: results[name].variable for name in OF_THE_MODEL if name in results.coords}
    first = {name: x.isel(seed=0, missing_dims="ignore") for name, x in each.items()}
    if all(first[name].broadcast_equals(x) for name, x in each.items()):
        return results.assign_coords(first)
    return results


def without_false_optima(results: "xarray.Dataset", recipe: Recipe) -> "xarray.Dataset":
    """Release 0.3.0 kept only the last MDP and its optimum, so the earlier optima become NaN."""
    import xarray

    needed = {*recipe.axes, recipe.axis, "target", *OF_THE_MODEL}
    if DIGESTS in results.attrs or not has_changed_model(recipe) or needed - set(results.coords):
        return results
    changes = {
        recipe.place(point): point["earlier_models"][-1][0]
        for point in recipe.points
        if "earlier_models" in point
    }
    settings = results["target"].variable
    labels = [results[x].variable.set_dims(settings.sizes).values for x in recipe.axes]
    last_change = np.empty(settings.shape)
    for index in np.ndindex(settings.shape):
        last_change[index] = changes.get(tuple(x[index] for x in labels), -np.inf)
    is_known = xarray.Variable(settings.dims, last_change) < results[recipe.axis].variable
    return results.assign_coords({x: results[x].variable.where(is_known) for x in OF_THE_MODEL})
