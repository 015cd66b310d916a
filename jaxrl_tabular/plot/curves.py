"""Lines with bands."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxrl_tabular.plot import style
from jaxrl_tabular.plot.summaries import Statistic, failures, require_axis, shown_range, summarised
from jaxrl_tabular.stats.meanings import Meaning
from jaxrl_tabular.stats.samples import NOT_LABELS, Over, time_axis

_OPTIMUM: dict[str, Any] = {"color": "0.45", "linewidth": 1, "linestyle": (0, (6, 3)), "zorder": 1}


def learning_curves(
    values: xr.DataArray | xr.Dataset,
    *,
    statistic: Statistic | None = None,
    over: Over = "seed",
    higher_is_better: bool | None = None,
    optimum: bool | float = True,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A line against steps or episodes for each setting, in its 95% band.

    Args:
        values: A metric, such as `results["policy_value"]`, or a statistic of one.
        statistic: One of `jt.stats`; by default the mean, or the median if a run is not finite.
        over: The random dimensions, as in `jt.stats`.
        higher_is_better: As in `jt.stats`, for a statistic that must rank runs that failed.
        optimum: Whether to mark the exact optimum of `policy_value`; or a level to mark.
        log: Whether both axes are logarithmic, as suits an error.
        ax: Where to draw; by default a new figure.
    """
    summary, meaning = summarised(values, statistic, over, higher_is_better)
    require_axis(summary, axis := time_axis(summary))
    ax = style.axes(ax)
    if log:
        ax.set(xscale="log", yscale="log")
    else:
        ax.ticklabel_format(axis="x", scilimits=(-3, 5))
    return _draw(ax, summary, axis, summary[axis].values, meaning, optimum)


def sensitivity(
    values: xr.DataArray | xr.Dataset,
    along: str,
    *,
    statistic: Statistic | None = None,
    over: Over = "seed",
    higher_is_better: bool | None = None,
    optimum: bool | float = True,
    ax: Axes | None = None,
) -> Axes:
    """The last step's value against the axis `along`, with a line for each of the others.

    For a list of points, such as a random search's, `along` is one of their keywords. Each point is
    then a dot with a bar.
    """
    summary, meaning = summarised(values, statistic, over, higher_is_better, at_the_end=True)
    if not (
        is_scatter := along in summary.coords and summary[along].dims == ("point",) != (along,)
    ):
        require_axis(summary, along)
    ax, x = style.axes(ax), summary[along].values
    if x.dtype.kind in "iuf" and (is_scatter or np.isfinite(x).all()):
        summary, x = summary.sortby(along), np.sort(x)
        if x[0] > 0 and np.nanmax(x) / x[0] >= 20:
            ax.set_xscale("log")
    else:
        names = list(map(style.literal, x.tolist()))
        kinds = list(dict.fromkeys(names)) if is_scatter else names
        ax.set_xticks(np.arange(len(kinds)), kinds)
        x = np.array([kinds.index(name) for name in names]) if is_scatter else np.arange(len(x))
    return _draw(ax, summary, along, x, meaning, optimum, marker="o", markersize=4)


def _draw(
    ax: Axes,
    summary: xr.Dataset,
    along: str,
    x: np.ndarray,
    meaning: Meaning,
    optimum: bool | float,
    **options: Any,
) -> Axes:
    is_scatter = along not in summary.dims
    others = [name for name in summary["estimate"].dims if name not in summary[along].dims]
    shape = tuple(summary.sizes[name] for name in others)
    named = [name for name in others if summary.sizes[name] > 1]
    if named == ["point"]:
        own = (name for name, x in summary.coords.items() if x.dims == ("point",))
        named = [name for name in own if name not in ("point", *NOT_LABELS)] or named
    summary = summary.assign_coords({name: summary[name] for name in others})  # Or their numbers
    entries, bands = [], []
    for index, look in zip(np.ndindex(shape), style.line_styles(shape), strict=True):
        one = summary.isel(dict(zip(others, index, strict=True)))
        if one["estimate"].isnull().all() and not one["diverged"].any():
            continue  # The metric does not apply.
        lone: dict[str, Any] = {"marker": "o"} if np.isfinite(one["estimate"]).sum() == 1 else {}
        look = look | {"linestyle": "none"} if is_scatter else look
        (line,) = ax.plot(x, one["estimate"].values, **look, **lone | options)
        name, failed = ", ".join(style.plain(one[name].item()) for name in named), failures(one)
        entries.append((line, f"{name} ({failed})" if name and failed else name or failed))
        bands.append((one["low"].values, one["high"].values, look["color"]))
        ax.update_datalim(
            [
                (at, y)
                for edge in bands[-1][:2]
                for at, y in zip(x, edge, strict=True)
                if np.isfinite(y)
            ]
        )

    if len(entries) > style.MOST_NAMED_LINES:
        total = failures(summary)
        entries, named = (
            [(entries[0][0], f"{len(entries)} settings" + f" ({total})" * bool(total))],
            [],
        )
    entries = [entry for entry in entries if entry[1]]
    if optima := _draw_optima(ax, summary, meaning, optimum):
        entries.append((optima[0], "optimum"))
    ax.autoscale_view()
    bottom, top = (
        ax.get_ylim() if ax.get_yscale() == "log" else shown_range(summary, meaning, *ax.get_ylim())
    )
    for low, high, colour in bands:  # An infinite edge runs off the figure.
        edges = np.clip(low, bottom, top), np.clip(high, bottom, top)
        if is_scatter:
            ax.vlines(x, *edges, color=colour, alpha=0.5, linewidth=1)
        else:
            ax.fill_between(x, *edges, color=colour, alpha=0.18, linewidth=0)
    ax.set(xlabel=style.literal(along), ylabel=style.literal(meaning.label), ylim=(bottom, top))
    ax.spines[["top", "right"]].set_visible(False)
    if entries:
        style.legend(ax, entries, ", ".join(map(str, named)))
    return style.keep_as_text(ax)


def _draw_optima(
    ax: Axes, summary: xr.Dataset, meaning: Meaning, optimum: bool | float
) -> list[Line2D]:
    """A level for each distinct optimum, or a staircase where the MDP changed on the way."""
    if not isinstance(optimum, bool):
        return [ax.axhline(optimum, **_OPTIMUM)]
    if not (optimum and meaning.has_optimum and "optimal_value" in summary.coords):
        return []
    optima, axis = summary["optimal_value"], time_axis(summary)
    if axis not in optima.dims:
        return [ax.axhline(x, **_OPTIMUM) for x in np.unique(optima) if np.isfinite(x)]
    curves = optima.transpose(..., axis).values.reshape(-1, optima.sizes[axis])
    distinct = {curve.tobytes(): curve for curve in curves if np.isfinite(curve).any()}
    return [
        ax.plot(summary[axis].values, curve, drawstyle="steps-pre", **_OPTIMUM)[0]
        for curve in distinct.values()
    ]


def convergence(solution: Any, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The largest error of Q after each sweep, for a planner that was asked for `iterates=`."""
    if getattr(solution, "iterates", None) is None:
        raise ValueError(
            "this needs a planner's iterates, as from value_iteration(mdp, iterates=50)"
        )
    ax, q = style.axes(ax), np.asarray(solution.q, float)
    known = np.isfinite(q)
    errors = np.abs(np.asarray(solution.iterates)[:, known] - q[known]).max(axis=1)
    look = style.line_styles((len(ax.lines) % style.MOST_NAMED_LINES + 1,))[-1]
    ax.plot(np.arange(1, len(errors) + 1), errors, gid=label, **look)
    ax.set_yscale("log" if errors.any() else "linear")
    ax.set(xlabel="sweep", ylabel="largest error of Q")
    ax.spines[["top", "right"]].set_visible(False)
    if entries := [(line, name) for line in ax.lines if (name := line.get_gid())]:
        style.legend(ax, entries, "")
    return style.keep_as_text(ax)
