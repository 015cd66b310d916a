"""What the figures share: colours, and labels that stay text."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart, but for the faint yellow
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_DASHES = "-", "--", ":", "-."
MOST_NAMED_LINES = len(_COLOURS) * len(_DASHES)
COLOUR_MAP = "viridis"


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def plain(label: Any) -> str:
    return f"{label:.6g}" if isinstance(label, float) else str(label)


def literal(label: Any) -> str:
    """So that Matplotlib finds no formula in it."""
    return plain(label).replace("$", r"\$")


def keep_as_text(ax: Axes) -> Axes:
    """Whatever the user's settings, since LaTeX would read an underscore."""
    legend = ax.get_legend()
    ticks = *ax.get_xticklabels(), *ax.get_yticklabels()
    for text in (
        ax.xaxis.label,
        ax.yaxis.label,
        ax.title,
        *ticks,
        *(legend.findobj(mpl.text.Text) if legend else ()),
    ):
        text.set(usetex=False, parse_math=True)
    return ax


def line_styles(shape: tuple[int, ...]) -> list[dict[str, Any]]:
    """With two axes of lines that fit, the dashes show the shorter and the colour the other."""
    count, shape = int(np.prod(shape)), tuple(n for n in shape if n > 1)
    if count > MOST_NAMED_LINES:
        shades = mpl.colormaps[COLOUR_MAP](np.linspace(0, 0.9, count))
        return [{"color": shade, "linewidth": 0.8} for shade in shades]
    pairs: Any = (divmod(i, len(_COLOURS)) for i in range(count))
    if len(shape) == 2 and min(shape) <= len(_DASHES) and max(shape) <= len(_COLOURS):
        pairs = (index[:: 1 if shape[0] <= shape[1] else -1] for index in np.ndindex(shape))
    return [{"linestyle": _DASHES[dash], "color": _COLOURS[colour]} for dash, colour in pairs]


def legend(ax: Axes, entries: list[tuple[Any, str]], title: str) -> None:
    # The texts are set afterward, since a label that begins with an underscore would be left out.
    beside = len(entries) > 6 or max(len(label) for _, label in entries) > 44
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside else {}
    handles, size = [handle for handle, _ in entries], "x-small" if len(entries) > 16 else "small"
    made = ax.legend(handles, ["-"] * len(entries), fontsize=size, frameon=not beside, **place)
    made.set_title(literal(title), mpl.font_manager.FontProperties(size="small"))
    for text, (_, label) in zip(made.get_texts(), entries, strict=True):
        text.set_text(literal(label))


def text_colour(background: Any) -> str:
    red, green, blue = mpl.colors.to_rgb(background)
    return "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 0.5 else "white"
