"""`sweep`: every point of a grid with every seed."""

import contextlib
import importlib
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.jax_internals import outside_any_trace
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.records.checkpoint import Checkpoint
from jaxrl_tabular.records.recipe import warn_if_mixed
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import Plan
from jaxrl_tabular.runs.selection import Metrics
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.sweeps import describing, hosts
from jaxrl_tabular.sweeps.execution import Execution
from jaxrl_tabular.sweeps.grid import Grid, checked_seeds
from jaxrl_tabular.sweeps.results import Results, Schema
from jaxrl_tabular.sweeps.workload import Workload

if TYPE_CHECKING:
    import xarray

_BYTES_PER_POINT, _BYTES_PER_SEED = 4000, 40
_log = logging.getLogger("jaxrl_tabular")


def sweep(
    setup: Callable[..., tuple[MDP, Learner]],
    grid: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    seeds: int | Iterable[int],
    steps: int,
    engine: str = "auto",
    metrics: Metrics = None,
    log_points: int | Iterable[int] = 25,
    tables: bool | Literal["all"] = False,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 2,
    code_unchanged: bool = False,
) -> "xarray.Dataset":
    """Run a learner for every point of `grid` and every seed, on all cores, devices and hosts.

    Args:
        setup: Called with each point's keywords; returns `(mdp, learner)`.
        grid: `{name: axis}`, where an axis is a list of values or `{label: object}`; or a list of
            points, each `{name: value}`.
        seeds: How many, counting from 0, or the seeds themselves.
        steps: The number of transitions in each run.
        engine: "fused", "scan", or "auto" for fused where it can run.
        metrics: Names, and functions of a `Snapshot`; by default all built-in ones that apply.
        log_points: How many evenly spaced steps to record at, or the steps themselves.
        tables: True adds the final `q` or `values`, and "all" those at every log point.
        progress: Whether to draw a bar on standard error; by default only on a terminal.
        checkpoint: A folder to save the work in, and to resume from.
        checkpoint_seconds: The least time between two saves; 0 for as often as possible.
        code_unchanged: Your word that your learners and metrics are those of the checkpoint, where
            an upgrade of this library or of JAX keeps that from being checked.

    Returns:
        A variable for each metric, with dimensions (*axes, seed, step).
    """
    from tqdm import tqdm

    require_own_jax()
    settings = Settings.checked(steps, log_points, metrics, engine)
    points, seeds = Grid.of(grid), checked_seeds(seeds)
    if tables not in (False, True, "all"):
        raise ValueError(f'tables must be False, True or "all", not {tables!r}')
    tables = tables if tables == "all" else bool(tables)
    seconds = checks.not_negative("checkpoint_seconds", checkpoint_seconds)
    code_unchanged = checks.flag("code_unchanged", code_unchanged)
    if taken := set(points.coordinates) & set(dict(settings.metrics.own)):
        raise ValueError(f"{taken.pop()!r} names both an axis and a metric")
    count = math.prod(points.shape)

    def require_memory(schema: Schema, working_bytes: int) -> None:
        machine.require_memory(
            count * (len(seeds) * schema.bytes_per_run + _BYTES_PER_POINT)
            + len(seeds) * _BYTES_PER_SEED
            + working_bytes,
            f"a sweep of {count:,} points with {len(seeds):,} seeds",
            "use fewer points, seeds, log points, metrics or tables",
        )

    require_memory(Schema(settings, tables, []), 0)
    workload = _workload(setup, points, settings)
    owner, numbers = hosts.owners(workload, len(seeds)), np.fromiter(seeds, np.int64)
    mine, schema = (
        owner == jax.process_index(),
        Schema(settings, tables, [*dict.fromkeys(workload.plans)]),
    )
    placements, threads, devices = _placed(workload, mine)
    require_memory(schema, _working_bytes(placements, min(threads, int(mine.sum()))))
    results = Results(schema, count, len(seeds))
    recipe = describing.recipe_of(workload, points, settings, tables)
    hosts.require_same_sweep(recipe.description(), numbers)

    with contextlib.ExitStack() as stack:
        saved = None
        if checkpoint is not None:
            saved = Checkpoint(checkpoint, recipe, seconds, jax.process_index(), code_unchanged)
            stack.enter_context(saved)
        bar = tqdm(
            total=int(mine.sum()) * settings.log_steps[-1],
            unit=" steps",
            unit_scale=True,
            disable=None if progress is None else not progress,
        )
        report = stack.enter_context(bar).update
        worked = Execution(
            workload, numbers, settings.log_steps, tables, results, placements, saved, report
        ).run(mine, threads)
    hosts.exchange(results, owner)
    if saved:
        recipe.versions = saved.versions if hosts.total(worked) else saved.earlier_versions
        warn_if_mixed(recipe.versions)

    attributes = {
        "engine": ", ".join(sorted({plan.engine.name for plan in placements})),
        "devices": hosts.total(devices),
        **recipe.attributes(),
    }
    of_points: dict[str, list[Any]] = {"target": [x.target.name for x in workload.points]}
    if "policy_value" in schema.arrays:
        of_points["optimal_value"] = [x.problem.optimal_value for x in workload.points]
        of_points["policy_value_tolerance"] = [x.tolerance for x in workload.points]
    dataset = results.dataset(points, numbers, settings, of_points, attributes)
    if diverged := int(dataset["diverged"].sum()):
        _log.warning(
            '%d of %d runs diverged or took an illegal action; see results["diverged"]',
            diverged,
            count * len(seeds),
        )
    return dataset


def _placed(workload: Workload, mine: np.ndarray) -> tuple[dict[Plan, Placement], int, int]:
    """The placement of each plan, the batches to run at once, and the number of devices used."""
    runs = dict.fromkeys(workload.plans, 0)
    for group in workload.groups:
        runs[group.plan] = max(runs[group.plan], int(mine[group.points].sum()))
    devices = machine.local_devices()[: max(runs.values())]
    placements = {
        plan: Placement.of(plan, devices[:count] or machine.local_devices()[:1], count)
        for plan, count in runs.items()
    }
    on_cpu = machine.platform() == "cpu"
    threads = max(machine.thread_count() // max(len(devices), 1), 1) if on_cpu else 1
    return placements, threads, len(devices)


def _working_bytes(placements: Mapping[Plan, Placement], batches: int) -> int:
    """A generous estimate of the host's memory that batches hold, copies and scratch included."""
    copies = 16 if machine.platform() == "cpu" else 1
    return batches * max(copies * x.capacity * plan.bytes_per_run for plan, x in placements.items())


def _workload(setup: Callable[..., Any], grid: Grid, settings: Settings) -> Workload:
    workload, points = Workload(settings), list(grid.points())

    @contextlib.contextmanager
    def explaining(number: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"at the sweep's point {points[number]!r:.200}")
            raise

    for number, keywords in enumerate(points):
        with explaining(number):
            pair = setup(**keywords)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"setup must return (mdp, learner), not {pair!r:.60}")
            if not outside_any_trace() and checks.is_traced(pair):
                raise TypeError("sweep cannot run under jit, vmap or grad; use train there")
            if not number and "xarray" not in sys.modules:
                machine.in_background(lambda: importlib.import_module("xarray"))  # As XLA compiles
            workload.add(*pair)
    workload.complete(explaining)
    return workload
