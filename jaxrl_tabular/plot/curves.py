"""Lines with bands."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxrl_tabular.plot import style
from jaxrl_tabular.plot.summaries import Statistic, failures, require_axis, shown_range, summarised
from jaxrl_tabular.stats.samples import NOT_LABELS, Over, final, time_axis


def learning_curves(
    values: xr.DataArray | xr.Dataset,
    *,
    statistic: Statistic | None = None,
    over: Over = "seed",
    optimum: bool | float = True,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A line against steps or episodes for each setting, in its 95% band.

    Args:
        values: A metric, such as `results["policy_value"]`, or a statistic of one.
        statistic: One of `jt.stats`; by default the mean, or the median if a run is not finite.
        over: The random dimensions, as in `jt.stats`.
        optimum: Whether to mark the exact optimum of `policy_value`; or a level to mark.
        log: Whether both axes are logarithmic, as suits an error.
        ax: Where to draw; by default a new figure.
    """
    summary, label = summarised(values, statistic, over)
    require_axis(summary, axis := time_axis(summary))
    ax = style.axes(ax)
    if log:
        ax.set(xscale="log", yscale="log")
    else:
        ax.ticklabel_format(axis="x", scilimits=(-3, 5))
    return _draw(ax, summary, axis, summary[axis].values, label, optimum)


def sensitivity(
    values: xr.DataArray | xr.Dataset,
    along: str,
    *,
    statistic: Statistic | None = None,
    over: Over = "seed",
    optimum: bool | float = True,
    ax: Axes | None = None,
) -> Axes:
    """The last step's value against the axis `along`, with a line for each of the others.

    For a list of points, such as a random search's, `along` is one of their keywords. Each point is
    then a dot with a bar.
    """
    summary, label = summarised(final(values), statistic, over)  # type: ignore[arg-type]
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
    return _draw(ax, summary, along, x, label, optimum, marker="o", markersize=4)


def _draw(
    ax: Axes,
    summary: xr.Dataset,
    along: str,
    x: np.ndarray,
    label: str,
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
    for number, level in enumerate(_optima(summary, optimum)):
        line = ax.axhline(level, color="0.45", linewidth=1, linestyle=(0, (6, 3)), zorder=1)
        entries += [(line, "optimum")] * (not number)
    ax.autoscale_view()
    bottom, top = (
        ax.get_ylim() if ax.get_yscale() == "log" else shown_range(summary, *ax.get_ylim())
    )
    for low, high, colour in bands:  # An infinite edge runs off the figure.
        edges = np.clip(low, bottom, top), np.clip(high, bottom, top)
        if is_scatter:
            ax.vlines(x, *edges, color=colour, alpha=0.5, linewidth=1)
        else:
            ax.fill_between(x, *edges, color=colour, alpha=0.18, linewidth=0)
    ax.set(xlabel=style.literal(along), ylabel=style.literal(label), ylim=(bottom, top))
    ax.spines[["top", "right"]].set_visible(False)
    if entries:
        style.legend(ax, entries, ", ".join(map(str, named)))
    return style.keep_as_text(ax)


def _optima(summary: xr.Dataset, optimum: bool | float) -> list[float]:
    if not isinstance(optimum, bool):
        return [optimum]
    if (
        optimum
        and summary.attrs.get("metric") == "policy_value"
        and "optimal_value" in summary.coords
    ):
        return [x for x in np.unique(summary["optimal_value"]) if np.isfinite(x)]
    return []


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
