"""A metric over two hyperparameters."""

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxrl_tabular.plot import style
from jaxrl_tabular.plot.summaries import Statistic, failures, require_axis, shown_range, summarised
from jaxrl_tabular.stats.samples import Over

_MOST_LABELLED_CELLS, _MOST_TICKS = 150, 20


def heat_map(
    values: xr.DataArray | xr.Dataset,
    x: str,
    y: str,
    *,
    statistic: Statistic | None = None,
    over: Over = "seed",
    higher_is_better: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The last step's value over the axes `x` and `y`. A star marks a cell with failed runs."""
    summary, meaning = summarised(values, statistic, over, higher_is_better, at_the_end=True)
    for name in x, y:
        require_axis(summary, name)
    others = [name for name in summary["estimate"].dims if name not in (x, y)]
    if x == y or (wide := [name for name in others if summary.sizes[name] > 1]):
        raise ValueError(
            "a heat map shows two axes; "
            + ("give two" if x == y else f"select one label of {wide[0]!r}")
        )
    summary, ax = summary.squeeze(others).transpose(y, x, ...), style.axes(ax)
    cells = summary["estimate"].values
    colours = mpl.colormaps[style.COLOUR_MAP].with_extremes(bad="0.85")
    image = ax.imshow(cells, cmap=colours, origin="lower", aspect="auto")
    if np.isfinite(cells).any():
        image.set_clim(shown_range(summary, meaning, *image.get_clim()))
    bar = ax.figure.colorbar(image, ax=ax, label=style.literal(meaning.label))
    failed = (
        summary["diverged"] + summary["minus_infinity"] + summary.data_vars.get("capped", 0)
    ).values > 0
    for (row, column), value in np.ndenumerate(cells):
        text = (
            f"{value:.3g}" * (cells.size <= _MOST_LABELLED_CELLS) + "*" * failed[row, column].item()
        )
        shade = style.text_colour(image.to_rgba(value)[:3] if np.isfinite(value) else "0.85")
        if text:
            size = min(9, 70 / cells.shape[1])
            ax.text(column, row, text, ha="center", va="center", color=shade, fontsize=size)
    for axis, name in (ax.xaxis, x), (ax.yaxis, y):
        labels = list(map(style.literal, summary[name].values.tolist()))
        stride = -(-len(labels) // _MOST_TICKS)
        axis.set_ticks(range(0, len(labels), stride), labels[::stride])
        axis.set_label_text(style.literal(name))
    if sum(len(tick.get_text()) for tick in ax.get_xticklabels()) > 45:
        ax.tick_params(axis="x", labelrotation=60)
    if failed.any():
        ax.set_title(f"* {failures(summary)}", fontsize="small")
    style.keep_as_text(bar.ax)
    return style.keep_as_text(ax)
