"""`save_results` and `load_results`, which carry the metrics' meanings through a file."""

import json
import os
from typing import TYPE_CHECKING

from jaxrl_tabular.records import netcdf
from jaxrl_tabular.records.recipe import Recipe
from jaxrl_tabular.sweeps import provenance
from jaxrl_tabular.sweeps.optima import without_false_optima

if TYPE_CHECKING:
    import xarray


def _recipe(results: "xarray.Dataset") -> Recipe:
    """Without its arrays, which may be large."""
    return Recipe.from_description(json.loads(results.attrs["recipe"]))


def save_results(results: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Write a sweep's result to `path`. A file already there is replaced only on success."""
    import xarray

    if isinstance(results, xarray.Dataset) and "recipe" in results.attrs:
        settings = _recipe(results).settings
        saved = provenance.digests(results, settings, but=provenance.altered(results, settings))
        results = results.assign_attrs({provenance.SAVED_DIGESTS: saved})
    netcdf.save_results(results, path)


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read all of a file that `save_results` wrote.

    Raises:
        ValueError: If any byte of it is damaged.
    """
    results = netcdf.load_results(path)
    if "recipe" not in results.attrs:
        return results
    recipe = _recipe(results)
    results = without_false_optima(results, recipe)
    altered = provenance.altered(results, recipe.settings)
    provenance.give_meanings(results, recipe.settings, but=altered)
    results.attrs.pop(provenance.SAVED_DIGESTS, None)
    return results
