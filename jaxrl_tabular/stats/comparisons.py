"""Which setting is better, and how sure that is."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy
import xarray as xr

from jaxrl_tabular.stats import intervals
from jaxrl_tabular.stats.location import mean
from jaxrl_tabular.stats.meanings import Meaning
from jaxrl_tabular.stats.recording import meaning_of, resolved
from jaxrl_tabular.stats.samples import (
    Over,
    checked,
    failures,
    final,
    has_players,
    names_of,
    pooled,
    ranked,
    resolution,
    summarised,
    unit_means,
)


def compare(
    first: xr.DataArray,
    second: xr.DataArray,
    *,
    over: Over = "seed",
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """`first` against `second`, paired on the seeds that they share.

    Returns:
        The mean of `first - second` as `estimate`, with `low`, `high` and a two-sided `p_value` by
        Student's paired test. `probability_of_improvement` is the share of seeds on which `first`
        is better, counting a tie as half; it has `probability_low` and `probability_high`, by
        Wilson. A pair counts as `diverged`, or as `minus_infinity`, if either of its runs does.
    """
    names = names_of(over)
    first, second = checked(first, *names), checked(second, *names)
    meaning = _in_common(meaning_of(first), meaning_of(second))
    shared = {name: np.intersect1d(first[name], second[name]) for name in names}
    if lacking := [name for name in names if not len(shared[name])]:
        raise ValueError(f"the two have no {lacking[0]} in common, so they cannot be paired")
    try:
        aligned = xr.align(first.sel(shared), second.sel(shared), join="exact")
    except ValueError as error:
        raise ValueError(f"the two differ in more than their seeds: {error}") from None
    (first, units), (second, _) = (pooled(x, over) for x in xr.broadcast(*aligned))
    second, sign = second.transpose(*first.dims), meaning.direction(higher_is_better)

    with np.errstate(invalid="ignore", divide="ignore"):
        margin = np.maximum(resolution(first, meaning).values, resolution(second, meaning).values)
        tied = np.abs(first.values - second.values) <= margin
        differences = unit_means(np.where(tied, 0, first.values - second.values), units)
        found, p_value = intervals.student(differences, confidence), np.nan * differences[..., 0]
        if units > 1:
            spread = differences.std(axis=-1, ddof=1) / np.sqrt(units)
            t = np.where(found["estimate"] == 0, 0, found["estimate"] / spread)
            p_value = 2 * scipy.stats.t.sf(np.abs(t), units - 1)
    ours, theirs = (np.where(tied, 0, sign * ranked(x, meaning, sign > 0)) for x in (first, second))
    wins = np.where(
        np.isnan(ours) | np.isnan(theirs), np.nan, (ours > theirs) + (ours == theirs) / 2
    )
    low, high = intervals.wilson(share := wins.mean(axis=-1), _worth(wins, units), confidence)

    common = [
        name for name, x in first.coords.items() if x.variable.equals(second.coords.get(name))
    ]
    pairs, others = first.copy(data=np.fmin(first.values, second.values)), failures(second)
    either = {
        name: (first.dims, x | others.get(name, False)) for name, x in failures(first).items()
    }
    pairs = pairs.drop_vars(set(first.coords) - set(common)).assign_coords(either)
    chances = {
        "probability_of_improvement": share,
        "probability_low": low,
        "probability_high": high,
    }
    difference = Meaning(
        f"difference in {meaning.label or 'value'}", has_tolerance=meaning.has_tolerance
    )
    return summarised(pairs, difference, **found, p_value=p_value, **chances)


def _in_common(first: Meaning, second: Meaning) -> Meaning:
    if first == second:
        return first
    agree = first.higher_is_better == second.higher_is_better
    return Meaning(higher_is_better=first.higher_is_better if agree else None)


def _worth(wins: np.ndarray, units: int) -> Any:
    """The number of independent pairs that would leave their share as uncertain (Kish)."""
    if units in (1, wins.shape[-1]):
        return units
    between = unit_means(wins, units).var(axis=-1, ddof=1)
    ratio = np.divide(wins.var(axis=-1), between, out=np.ones_like(between), where=between > 0)
    return np.clip(units * ratio, units, wins.shape[-1])


def merits(found: xr.Dataset, higher_is_better: bool) -> tuple[xr.DataArray, xr.DataArray]:
    """What ranks settings: their estimates, and where those are infinitely bad, their failures."""
    failed = found["diverged"] + found["minus_infinity"] + found.data_vars.get("capped", 0)
    return (found["estimate"] * (1 if higher_is_better else -1)).fillna(-np.inf), failed


def best_setting(
    values: xr.DataArray,
    over: str | Iterable[str] | None = None,
    *,
    random: Over = "seed",
    statistic: Callable[..., xr.Dataset] = mean,
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """Choose on the first half of the seeds, and score on the others, so that luck is not skill.

    Args:
        values: A metric, of which the last step counts.
        over: The axes to choose along; by default all. The others each get their own choice, and
            so does each player of a game.
        random: The random dimensions, which `over` names elsewhere. The first is the one halved.
        statistic: `mean`, `median` or `interquartile_mean`.
        confidence: Of the interval.
        higher_is_better: For a metric of your own, or after arithmetic.

    Returns:
        The statistic of the held-out seeds, with the chosen labels as coordinates, and
        `when_chosen`, which is the flattering value that it had on the first half.
    """
    names = names_of(random)
    values = final(resolved(checked(values, *names)))
    players = ["player"] if has_players(values) else []
    fixed = tuple(name for name in values.dims if name not in (*names, *players))
    axes = list(fixed if over is None else [over] if isinstance(over, str) else over)
    if set(axes) & set(players):
        raise ValueError(
            "a player is no setting, and each gets its own choice; leave it out of over"
        )
    if not axes or not set(axes) <= set(fixed):
        raise ValueError(
            f"over must name some of the axes {fixed}, not {axes}; here random= names what is "
            "random"
        )
    if (count := values.sizes[names[0]]) < 2:
        raise ValueError(f"choosing on some {names[0]}s and scoring on others takes at least two")
    is_higher = meaning_of(values).direction(higher_is_better) > 0
    options: dict[str, Any] = {} if statistic is mean else {"higher_is_better": is_higher}
    options |= {} if random == "seed" else {"over": random}
    tried = statistic(values.isel({names[0]: slice(count // 2)}), **options)

    merit, failed = merits(tried, is_higher)
    choice = failed.where(merit == merit.max(axes), np.inf).argmin(axes)
    held_out = values.isel(choice).isel({names[0]: slice(count // 2, None)})
    found = statistic(held_out, confidence=confidence, **options)
    return found.assign(when_chosen=tried["estimate"].isel(choice).variable)
