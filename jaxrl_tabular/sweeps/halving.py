"""Successive halving: a search that spends its steps on the points that do well."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.records.states import STATE
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.runs.until import Until
from jaxrl_tabular.sweeps.grid import Grid, checked_seeds
from jaxrl_tabular.sweeps.provenance import meaning_of_metric
from jaxrl_tabular.sweeps.sweep import sweep

if TYPE_CHECKING:
    import xarray

_NUMBER = "candidate"
_log = logging.getLogger("jaxrl_tabular")


@dataclass(frozen=True)
class Search:
    """What `successive_halving` found."""

    winner: dict[str, Any]  # Its keywords for `setup`
    score: "xarray.Dataset"  # Its statistic over seeds that took no part in choosing it
    results: "xarray.Dataset"  # The sweep of those seeds
    rounds: list["xarray.Dataset"]  # The sweep of each round, where `candidate` numbers the points


def successive_halving(
    setup: Callable[..., Any],
    grid: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    seeds: int | Iterable[int],
    steps: int | None = None,
    episodes: int | None = None,
    until: Until = None,
    metric: Any = "policy_value",
    factor: int = 2,
    rounds: int | None = None,
    statistic: Callable[..., "xarray.Dataset"] | None = None,
    higher_is_better: bool | None = None,
    engine: str = "auto",
    log_points: int = 25,
    progress: bool | None = None,
) -> Search:
    """Run all points briefly, and go on with the best `1 / factor` for `factor` times as long.

    The last round ends at `steps` or `episodes`. Its winner then runs on as many new seeds, which
    follow the largest of `seeds`. The other arguments are those of `sweep`.

    Args:
        metric: What to choose by, at the end of a round: a name, or a function of a `Snapshot`.
        factor: A whole number from 2 up.
        rounds: By default as many as leave one point. With fewer, the first is longer.
        statistic: `mean`, the default, `median` or `interquartile_mean` of `jt.stats`.
        higher_is_better: For a metric of your own.
    """
    from jaxrl_tabular import stats
    from jaxrl_tabular.stats.comparisons import merits
    from jaxrl_tabular.stats.samples import final

    points, seeds = Grid.of(grid), checked_seeds(seeds)
    if _NUMBER in points.coordinates:
        raise ValueError(f"the search uses the name {_NUMBER!r} itself; give the axis another")
    keywords = list(points.points())
    labels = [
        {k: x for k, x in own.items() if k != "point"} | {_NUMBER: i}
        for i, own in enumerate(points.labels())
    ]
    factor = checks.whole_number("factor", factor, least=2, most=2**31)
    needed = next(n for n in range(1, 64) if factor**n >= len(keywords))
    rounds = (
        needed
        if rounds is None
        else min(checks.whole_number("rounds", rounds, least=1, most=2**31), needed)
    )
    settings = Settings.checked(steps, log_points, metric, engine, episodes)
    names = [*settings.metrics.built_in, *dict(settings.metrics.own)]
    if len(names) != 1:
        raise ValueError(f"give one metric to choose by, not {metric!r:.60}")
    meaning = meaning_of_metric(names[0], is_built_in=not settings.metrics.own)
    is_higher = meaning.direction(higher_is_better) > 0
    ranking: Any = {} if statistic in (None, stats.mean) else {"higher_is_better": is_higher}
    lengths = sorted({max(settings.log_steps[-1] // factor**n, 1) for n in range(rounds)})

    def swept(numbers: Any, seeds: Any, length: int, **more: Any) -> tuple[Any, Any]:
        more |= {"steps": steps, f"{settings.axis}s": length, "log_points": log_points}
        results = sweep(
            lambda **own: setup(**keywords[own[_NUMBER]]),
            [labels[number] for number in numbers],
            seeds=seeds,
            until=until,
            metrics=metric,
            engine=engine,
            progress=progress,
            **more,
        )
        if names[0] in results and "player" in results[names[0]].dims:
            raise ValueError(
                f"{names[0]!r} gives a number for each player; as the metric, give a function of a "
                "Snapshot that gives one, or use sweep and stats.best_setting, which chooses for "
                "each player"
            )
        if names[0] not in results or results[names[0]].ndim != 3:
            raise ValueError(f"{names[0]!r} must give one number for each run of these learners")
        return results, (statistic or stats.mean)(final(results[names[0]]), **ranking)

    left, history, results = np.arange(len(keywords)), [], None
    for length in lengths:
        results, found = swept(left, seeds, length, resume=results, resumable=length < lengths[-1])
        history.append(results.drop_vars(STATE, errors="ignore"))
        merit, failures = merits(found, is_higher)
        kept = math.ceil(len(left) / factor) if length < lengths[-1] else 1
        ranks = list(zip(-merit.values, failures.values, strict=True))
        cut = sorted(ranks)[kept - 1]  # A tie is no reason to drop a point.
        left = left[[rank <= cut for rank in ranks]]
    if len(left) > 1:
        _log.warning("%d points tie for the best %s, and the first is taken", len(left), names[0])
    first = max(seeds) + 1
    results, score = swept(left[:1], range(first, first + len(seeds)), lengths[-1])
    return Search(keywords[left[0]], score.squeeze("point"), results, history)
