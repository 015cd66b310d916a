"""`sweep`: every point of a grid with every seed."""

import contextlib
import importlib
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.jax_internals import outside_any_trace
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.table import policy_value
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.records.checkpoint import Checkpoint, stored_settings
from jaxrl_tabular.records.recipe import Recipe, warn_if_mixed
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import Point, RunPlan
from jaxrl_tabular.runs.selection import Metrics
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.runs.until import STOPPED_AT, Until
from jaxrl_tabular.sweeps import describing, hosts, provenance
from jaxrl_tabular.sweeps.execution import Execution
from jaxrl_tabular.sweeps.former_names import Renaming
from jaxrl_tabular.sweeps.grid import Grid, checked_seeds
from jaxrl_tabular.sweeps.optima import with_past_optima
from jaxrl_tabular.sweeps.results import Results, Schema
from jaxrl_tabular.sweeps.resuming import Earlier
from jaxrl_tabular.sweeps.workload import Workload

if TYPE_CHECKING:
    import xarray

_BYTES_PER_POINT, _BYTES_PER_SEED = 4000, 40
_log = logging.getLogger("jaxrl_tabular")


def sweep(
    setup: Callable[..., tuple[MDP | Callable[[Any], MDP], Learner | Sequence[Learner]]],
    grid: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    seeds: int | Iterable[int],
    steps: int | None = None,
    episodes: int | None = None,
    until: Until = None,
    engine: str = "auto",
    metrics: Metrics = None,
    log_points: int | Iterable[int] = 25,
    tables: bool | Literal["all"] = False,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 2,
    code_unchanged: bool = False,
    resumable: bool = False,
    resume: "xarray.Dataset | None" = None,
) -> "xarray.Dataset":
    """Run a learner for every point of `grid` and every seed, on all cores, devices and hosts.

    Args:
        setup: Called with each point's keywords; returns `(mdp, learner)`, or a game and a list of
            learners. In place of the model it may give a function that draws one from a seed's key.
        grid: `{name: axis}`, where an axis is a list of values, `{label: object}`, or an array
            with a row for each point; or a list of points, each `{name: value}`.
        seeds: How many, counting from 0, or the seeds themselves.
        steps: The number of transitions in each run. With `episodes`, the most.
        episodes: The number of episodes in each run, which log points then count too.
        until: A rule that stops each run early: `StablePolicy`, or a function from a `Snapshot` to
            a bool, which is asked at the log points. A stopped run keeps its last scores.
        engine: "fused", "scan", or "auto" for fused where it can run.
        metrics: Names, and functions of a `Snapshot`; by default all built-in ones that apply.
        log_points: How many evenly spaced steps to record at, or the steps themselves.
        tables: True adds the final `q` or `values`, and "all" those at every log point.
        progress: Whether to draw a bar on standard error; by default only on a terminal.
        checkpoint: A folder to save the work in, and to resume from.
        checkpoint_seconds: The least time between two saves; 0 for as often as possible.
        code_unchanged: Your word that your learners and metrics are those of the checkpoint, where
            an upgrade of this library or of JAX keeps that from being checked.
        resumable: Whether the result keeps each run's last state.
        resume: Such a result, whose runs of these points and seeds go on until `steps` in all.

    Returns:
        A variable for each metric, with dimensions (*axes, seed, step), or episode for step.
    """
    require_own_jax()
    settings = Settings.checked(steps, log_points, metrics, engine, episodes, until)
    points, seeds = Grid.of(grid), checked_seeds(seeds)
    if tables not in (False, True, "all"):
        raise ValueError(f'tables must be False, True or "all", not {tables!r}')
    tables = tables if tables == "all" else bool(tables)
    seconds = checks.not_negative("checkpoint_seconds", checkpoint_seconds)
    code_unchanged = checks.flag("code_unchanged", code_unchanged)
    if taken := points.names & set(dict(settings.metrics.own)):
        raise ValueError(f"{taken.pop()!r} names both an axis and a metric")
    options = tables, progress, seconds, code_unchanged
    resumable = checks.flag("resumable", resumable)

    # A checkpoint of shorter runs is finished first. Their sequel has a folder within it.
    while checkpoint is not None and (shorter := _shorter(settings, checkpoint)):
        if resume is None or Recipe.of(resume).settings["log_points"][-1] < shorter.log_steps[-1]:
            resume = _swept(setup, points, seeds, shorter, *options, checkpoint, True, resume)
        checkpoint = Path(checkpoint) / "continued"
    return _swept(setup, points, seeds, settings, *options, checkpoint, resumable, resume)


def _shorter(settings: Settings, checkpoint: Any) -> Settings | None:
    stored = stored_settings(checkpoint)
    length = stored.get("episodes" if settings.cap else "steps", math.inf)
    if length >= settings.log_steps[-1] or ("episodes" in stored) != bool(settings.cap):
        return None
    return replace(
        settings, log_steps=tuple(stored["log_points"]), cap=settings.cap and stored["steps"]
    )


def _swept(
    setup: Callable[..., Any],
    points: Grid,
    seeds: Sequence[int],
    settings: Settings,
    tables: bool | str,
    progress: bool | None,
    seconds: float,
    code_unchanged: bool,
    checkpoint: Any,
    resumable: bool,
    resume: Any,
) -> "xarray.Dataset":
    from tqdm import tqdm

    count = math.prod(points.shape)

    def require_memory(schema: Schema, working_bytes: int) -> None:
        machine.require_memory(
            count * (len(seeds) * (schema.bytes_per_run + schema.copied_bytes) + _BYTES_PER_POINT)
            + len(seeds) * _BYTES_PER_SEED
            + working_bytes,
            f"a sweep of {count:,} points with {len(seeds):,} seeds",
            "use fewer points, seeds, log points, metrics or tables",
        )

    require_memory(Schema(settings, tables, []), 0)
    numbers = np.fromiter(seeds, np.int64)
    earlier = None if resume is None else Earlier(resume, points, numbers)
    settings = settings.after(earlier.log_steps, earlier.axis) if earlier else settings
    workload = _workload(setup, points, settings, numbers, earlier)
    owner = hosts.owners(workload, len(seeds))
    mine = owner == jax.process_index()
    schema = Schema(settings, tables, workload.distinct_plans, resumable)
    if taken := points.names & {*schema.arrays, *schema.sizes}:
        raise ValueError(f"the result uses the name {taken.pop()!r} itself; give the axis another")
    placements, threads, devices = _placed(workload, mine)
    require_memory(schema, _working_bytes(placements, min(threads, int(mine.sum()))))
    results = Results(schema, count, len(seeds))
    recipe = describing.recipe_of(workload, points, settings, tables)
    if earlier:
        earlier.continued_by(recipe, code_unchanged)
        earlier.fill(results)
    hosts.require_same_sweep(recipe.description(), numbers)

    with contextlib.ExitStack() as stack:
        saved = None
        if checkpoint is not None:
            renaming, process = Renaming(recipe), jax.process_index()
            saved = Checkpoint(checkpoint, recipe, renaming, seconds, process, code_unchanged)
            stack.enter_context(saved)
        bar = tqdm(
            total=int(mine.sum()) * settings.log_steps[-1],
            unit=f" {settings.axis}s",
            unit_scale=True,
            disable=None if progress is None else not progress,
        )
        report = stack.enter_context(bar).update
        worked = Execution(
            workload, numbers, settings, tables, results, placements, saved, earlier, report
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
    has_optimum = policy_value.name in schema.arrays and "player" not in schema.sizes
    of_points = _of_points(workload.points, has_optimum=has_optimum)
    dataset = results.dataset(points, numbers, settings, of_points, attributes)
    if earlier and has_optimum:
        dataset = with_past_optima(dataset, recipe, earlier.optima())
    provenance.vouch_for(dataset, recipe.settings, but=earlier.altered if earlier else ())
    _warn_of_failures(dataset, settings)
    return dataset


def _warn_of_failures(dataset: "xarray.Dataset", settings: Settings) -> None:
    runs = dataset.variables["diverged"].size
    if diverged := np.count_nonzero(dataset.variables["diverged"].values):
        _log.warning(
            '%d of %d runs diverged or took an illegal action; see results["diverged"]',
            *(diverged, runs),
        )
    if capped := settings.cap and np.count_nonzero(dataset.variables["capped"].values):
        _log.warning(
            '%d of %d runs did not finish their episodes in %d steps; see results["capped"]',
            *(capped, runs, settings.cap),
        )
    if settings.until is not None and (
        unstopped := int(dataset.variables[STOPPED_AT].isnull().sum())
    ):
        _log.warning(
            '%d of %d runs reached the end before their rule stopped them; see results["%s"]',
            *(unstopped, runs, STOPPED_AT),
        )


def _of_points(points: Sequence[Point], *, has_optimum: bool) -> dict[str, list[Any]]:
    """The coordinates that describe each point."""
    described: dict[str, list[Any]] = {"target": [x.target.name for x in points]}
    if has_optimum:
        keys = [(id(x.problem), id(x.target)) for x in points]
        ready = {key: x.prepared for key, x in dict(zip(keys, points, strict=True)).items()}
        found = {key: (x.problem.optimal_value, x.tolerance) for key, x in ready.items()}
        described["optimal_value"] = [found[key][0] for key in keys]
        described["policy_value_tolerance"] = [found[key][1] for key in keys]
    return described


def _placed(workload: Workload, mine: np.ndarray) -> tuple[dict[RunPlan, Placement], int, int]:
    """The placement of each plan, the batches to run at once, and the number of devices used."""
    runs = dict.fromkeys(workload.distinct_plans, 0)
    models = runs.copy()
    for group in workload.groups:
        runs[group.plan] = max(runs[group.plan], int(mine[group.points].sum()))
        models[group.plan] = max(models[group.plan], len(group.points_by_mdp))
    devices = machine.local_devices()[: max(runs.values())]
    placements = {
        plan: Placement.of(
            plan, devices[:count] or machine.local_devices()[:1], count, models[plan]
        )
        for plan, count in runs.items()
    }
    on_cpu = machine.platform() == "cpu"
    threads = max(machine.thread_count() // max(len(devices), 1), 1) if on_cpu else 1
    return placements, threads, len(devices)


def _working_bytes(placements: Mapping[RunPlan, Placement], batches: int) -> int:
    """A generous estimate of the host's memory that batches hold, copies and scratch included."""
    copies = 16 if machine.platform() == "cpu" else 1
    return batches * max(copies * x.capacity * plan.bytes_per_run for plan, x in placements.items())


def _workload(
    setup: Callable[..., Any],
    grid: Grid,
    settings: Settings,
    seeds: np.ndarray,
    earlier: Earlier | None,
) -> Workload:
    workload, points = Workload(settings, seeds, earlier), list(grid.points())

    def explain(error: Exception, number: int) -> None:
        error.add_note(f"at the sweep's point {points[number]!r:.200}")

    @contextlib.contextmanager
    def explaining(number: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            explain(error, number)
            raise

    may_be_traced = not outside_any_trace()
    for number, keywords in enumerate(points):
        try:
            pair = setup(**keywords)
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise TypeError(f"setup must return (mdp, learner), not {pair!r:.60}")
            if may_be_traced and checks.is_traced(pair):
                raise TypeError("sweep cannot run under jit, vmap or grad; use train there")
            if not number and "xarray" not in sys.modules:
                machine.in_background(lambda: importlib.import_module("xarray"))  # As XLA compiles
            workload.add(*pair)
        except Exception as error:
            explain(error, number)
            raise
    workload.complete(explaining)
    return workload
