"""`sweep`: every point of a grid with every seed."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxrl_tabular import checks, machine
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.metrics.selection import Metrics
from jaxrl_tabular.randomness import words_of_seeds
from jaxrl_tabular.runs.batch import Batch
from jaxrl_tabular.runs.problem import Plan
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.sweeps.grid import Grid, checked_seeds
from jaxrl_tabular.sweeps.results import Layout, Results, Runs
from jaxrl_tabular.sweeps.schedule import Schedule

if TYPE_CHECKING:
    import xarray

_BYTES_PER_POINT, _BYTES_PER_SEED = 1000, 40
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
) -> "xarray.Dataset":
    """Run a learner for every point of `grid` and every seed, on all cores.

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

    Returns:
        A variable for each metric, with dimensions (*axes, seed, step).
    """
    from tqdm import tqdm

    settings = Settings.checked(steps, log_points, metrics, engine)
    points, seeds = Grid.of(grid), checked_seeds(seeds)
    if tables not in (False, True, "all"):
        raise ValueError(f'tables must be False, True or "all", not {tables!r}')
    if taken := set(points.coordinates) & set(dict(settings.metrics.own)):
        raise ValueError(f"{taken.pop()!r} names both an axis and a metric")
    count = math.prod(points.shape)

    def require_room(layout: Layout, working_bytes: int) -> None:
        machine.require_memory(
            count * (len(seeds) * layout.bytes_per_run + _BYTES_PER_POINT)
            + len(seeds) * _BYTES_PER_SEED
            + working_bytes,
            f"a sweep of {count:,} points with {len(seeds):,} seeds",
            "use fewer points, seeds, log points, metrics or tables",
        )

    require_room(Layout(settings, tables, []), 0)
    schedule = _schedule(setup, points, settings)
    plans = [group.plan for group in schedule.groups.values()]
    layout = Layout(settings, tables, plans)
    require_room(layout, schedule.working_bytes(count * len(seeds)))

    results, numbers = Results(layout, count, len(seeds)), np.fromiter(seeds, np.int64)
    words = words_of_seeds(numbers)
    logs = settings.metrics.built_in or settings.metrics.own or tables == "all"
    stretches = settings.stretches if logs else settings.log_steps[-1:]
    bar = tqdm(
        total=count * len(seeds) * settings.log_steps[-1],
        unit=" steps",
        unit_scale=True,
        disable=None if progress is None else not progress,
    )
    counting = threading.Lock()

    def report(taken: int) -> None:
        with counting:
            bar.update(taken)

    def work(job: tuple[Plan, Runs]) -> None:
        plan, runs = job
        batch = Batch(plan, [schedule.points[i] for i in runs[0]], words[runs[1]])
        for log_point in batch.log_points(stretches, report):
            for name, values in batch.scores().items():
                results.record(runs, name, values, log_point)
            if tables == "all":
                results.record(runs, plan.table.name, batch.tables()[0], log_point)
        final, diverged = batch.tables()
        results.record(runs, "diverged", diverged)
        if tables and tables != "all":
            results.record(runs, plan.table.name, final)

    with bar:
        groups = schedule.groups.values()
        machine.run_in_parallel(
            work, ((group.plan, runs) for group in groups for runs in group.batches(len(seeds)))
        )
    targets = [point.learner.target().name for point in schedule.points]
    dataset = results.dataset(
        points, numbers, settings, targets, [plan.engine.name for plan in plans]
    )
    if diverged := int(dataset["diverged"].sum()):
        _log.warning(
            '%d of %d runs diverged or took an illegal action; see results["diverged"]',
            diverged,
            count * len(seeds),
        )
    return dataset


def _schedule(setup: Callable[..., Any], grid: Grid, settings: Settings) -> Schedule:
    schedule = Schedule(settings)
    for keywords in grid.points():
        try:
            pair = setup(**keywords)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"setup must return (mdp, learner), not {pair!r:.60}")
            if checks.is_traced(pair):
                raise TypeError("sweep cannot run under jit, vmap or grad; use train there")
            schedule.add(*pair)
        except Exception as error:
            error.add_note(f"at the sweep's point {keywords!r:.200}")
            raise
    return schedule
