"""Sharing a sweep among the processes that `jax.distributed` has joined."""

from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core.hosts import first_to_differ, from_all, wait_for_all
from jaxrl_tabular.sweeps.results import Results, Runs
from jaxrl_tabular.sweeps.workload import Workload

_BYTES_AT_ONCE = 2**24


def require_same_sweep(description: Any, seeds: np.ndarray) -> None:
    if jax.process_count() == 1:
        return
    if (other := first_to_differ([description, seeds.tolist()])) is not None:
        raise ValueError(
            f"every process must make the same sweep, but process {other}'s differs from "
            "process 0's; to compute parts of one, do not join the processes, and use merge"
        )


def owners(workload: Workload, seeds: int) -> np.ndarray:
    """[points, seeds]: the process of each run. Each gets the same share of each kind of work."""
    count = jax.process_count()
    owner = np.zeros((len(workload.points), seeds), np.min_scalar_type(count))
    for turn, group in enumerate(workload.groups if count > 1 else ()):
        runs = len(group.points) * seeds
        owner[group.points] = ((np.arange(runs) * count // runs + turn) % count).reshape(-1, seeds)
    return owner


def total(number: int) -> int:
    return int(from_all(np.array([number])).sum())


def exchange(results: Results, owner: np.ndarray) -> None:
    """Give every process all the results."""
    if (count := jax.process_count()) == 1:
        return
    wait_for_all()
    shares = [np.flatnonzero(owner == process) for process in range(count)]
    longest, seeds = max(map(len, shares)), owner.shape[1]
    at_once = min(max(_BYTES_AT_ONCE // results.schema.bytes_per_run, 1), longest)
    for first in range(0, longest, at_once):
        pieces = [share[first : first + at_once] for share in shares]
        padded = np.resize(pieces[jax.process_index()], at_once)
        for name, rows in results.rows(Runs(*np.divmod(padded, seeds))).items():
            for piece, theirs in zip(pieces, from_all(rows), strict=True):
                results.record(Runs(*np.divmod(piece, seeds)), name, theirs[: len(piece)])
