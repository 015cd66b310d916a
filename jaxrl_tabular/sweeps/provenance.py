"""Which of a result's metrics are as their sweep recorded them, in memory and in a file.

In memory, `stats.recording` knows. A file has the digests of those metrics among its attributes.
"""

import zlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_tabular.metrics.table import TABLE
from jaxrl_tabular.runs.until import STOPPED_AT

if TYPE_CHECKING:
    import xarray

    from jaxrl_tabular.stats.meanings import Meaning

DIGESTS = "metric_digests"  # Of the metrics as the sweep gave them. Up to 0.3.0 there were none.
SAVED_DIGESTS = "saved_metric_digests"  # Of the selection from those that was saved


def _curves(results: "xarray.Dataset", settings: Mapping[str, Any]) -> list[str]:
    """The metrics of one number. A larger one is not worth a copy for the sake of its label."""
    own = (name for name in settings["own_metrics"] if f"{name}_axis_0" not in results.coords)
    return [name for name in (*settings["metrics"], *own) if name in results.data_vars]


def _digest(results: "xarray.Dataset", name: str) -> str:
    """CRC-32 notices any accident, and SHA-256 would slow a sweep of many short runs."""
    numbers = np.ascontiguousarray(results.variables[name].values)
    return f"{zlib.crc32(numbers.data, zlib.crc32(name.encode())):08x}"


def digests(results: "xarray.Dataset", settings: Mapping[str, Any], *, but: Collection[str]) -> str:
    names = [name for name in _curves(results, settings) if name not in but]
    return " ".join(_digest(results, name) for name in names) or "none"


def altered(results: "xarray.Dataset", settings: Mapping[str, Any]) -> set[str]:
    """The curves that arithmetic has changed, or may have."""
    from jaxrl_tabular.stats import recording

    lists = [results.attrs[name] for name in (DIGESTS, SAVED_DIGESTS) if name in results.attrs]

    def is_altered(name: str) -> bool:
        if recording.was_recorded(results[name]):
            return recording.recorded_meaning(results[name]) is None
        return bool(lists) and _digest(results, name) not in " ".join(lists).split()

    return set(filter(is_altered, _curves(results, settings)))


def meaning_of_metric(name: str, *, is_built_in: bool) -> "Meaning":
    """A user's metric may have the name of a built-in one that the sweep does not record."""
    from jaxrl_tabular.stats.meanings import Meaning

    if not is_built_in or name not in TABLE:
        return Meaning(name)
    metric = TABLE[name]
    return Meaning(
        name,
        higher_is_better=metric.higher_is_better,
        is_length=metric.is_length,
        has_optimum=metric.has_optimum,
        has_tolerance=metric.has_optimum,
    )


def give_meanings(
    results: "xarray.Dataset", settings: Mapping[str, Any], *, but: Collection[str]
) -> None:
    from jaxrl_tabular.stats import recording
    from jaxrl_tabular.stats.meanings import Meaning

    known: dict[Any, Any] = {
        name: meaning_of_metric(name, is_built_in=name not in settings["own_metrics"])
        for name in _curves(results, settings)
    }
    if "until" in settings and STOPPED_AT in results.coords:
        known[STOPPED_AT] = Meaning(STOPPED_AT, is_length=True)
    recording.record(results, known | dict.fromkeys(known.keys() & but))


def vouch_for(
    results: "xarray.Dataset", settings: Mapping[str, Any], *, but: Collection[str]
) -> None:
    """Mark the curves of a new result as recorded, `but` for those that it took over altered."""
    results.attrs.pop(SAVED_DIGESTS, None)
    results.attrs[DIGESTS] = digests(results, settings, but=but)
    give_meanings(results, settings, but=but)
