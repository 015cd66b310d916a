"""Tables of a grid world, drawn on its cells."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from jaxrl_tabular.core import checks
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import checked_policy
from jaxrl_tabular.plot import style
from jaxrl_tabular.plot.layout import Layout

_MOST_CELLS_WITH_TEXT, _MOST_PANELS = 400, 64


def _cells(ax: Axes | None, layout: Layout, inches: float) -> tuple[Axes, float]:
    """Axes with a unit square for each cell, and about how many points wide one is."""
    rows, columns = layout.shape
    inches = min(inches, 12 / max(rows, columns))
    ax = style.axes(ax, (inches * columns + 1.2, inches * rows + 0.5))
    ax.set(
        xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xticks=[], yticks=[], aspect="equal"
    )
    box, figure = ax.get_position(original=True), ax.figure.bbox
    points = min(box.width * figure.width / columns, box.height * figure.height / rows)
    return ax, 72 * points / ax.figure.dpi


def _number(value: float) -> str:
    return f"{value + 0.0:.0f}" if 100 <= abs(value) < 1e5 else f"{round(value, 3) + 0.0:.3g}"


def values(
    mdp: MDP,
    values: Any,
    policy: Any = None,
    *,
    shape: tuple[int, int] | None = None,
    actions: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """[S] values as colours, with an arrow for each action that `policy` takes.

    Args:
        mdp: A grid world. Cells in which no agent acts, such as walls and goals, are grey, and so
            are those worth -inf.
        values: V.
        policy: [S] actions, or [S, A] probabilities, which set the arrows' lengths.
        shape: (rows, columns); by default as the moves show.
        actions: Their directions, such as "URDL"; by default as the moves show.
        ax: Where to draw; by default a new figure.
    """
    layout = Layout.of(mdp, shape, actions)
    values = np.asarray(checks.shaped("values", values, (mdp.num_states,)), float)
    (ax, cell), shown = _cells(ax, layout, 0.7), np.where(layout.active, values, np.nan)
    colours = mpl.colormaps[style.COLOUR_MAP].with_extremes(bad="0.85")
    image = ax.imshow(shown.reshape(layout.shape), cmap=colours)
    ax.figure.colorbar(image, ax=ax, label="value", shrink=0.8)
    backgrounds = np.asarray(image.to_rgba(np.ma.masked_invalid(shown)))
    inks = np.array([style.text_colour(colour[:3]) for colour in backgrounds])
    rows, columns = np.divmod(np.arange(mdp.num_states), layout.shape[1])
    with_text = mdp.num_states <= _MOST_CELLS_WITH_TEXT
    for state in np.flatnonzero(layout.active & with_text):
        place = columns[state], rows[state] + 0.36 * (policy is not None)
        text, size = _number(values[state]), min(0.2 * cell, 10)
        ax.text(*place, text, ha="center", va="center", color=inks[state], fontsize=size)
    if policy is not None:
        policy = np.asarray(checked_policy(policy, mdp))
        chances = np.eye(4)[policy] if policy.ndim == 1 else policy
        largest = chances.max(axis=1, keepdims=True)
        lengths = chances / np.where(largest > 0, largest, 1)
        has_choice = layout.active & np.asarray(mdp.available).any(axis=1)
        states, action = np.nonzero((lengths > 0.05) & has_choice[:, None])
        alone = (lengths > 0.05).sum(axis=1)[states, None] == 1
        arrows = layout.moves[action] * lengths[states, action, None] * np.where(alone, 0.46, 0.3)
        tails = np.stack([rows[states] - 0.1 * with_text, columns[states]], 1) - alone * arrows / 2
        look: dict[str, Any] = {
            "angles": "xy",
            "scale_units": "xy",
            "scale": 1,
            "units": "xy",
            "width": 0.04,
        }
        ax.quiver(
            *tails.T[::-1],
            *arrows.T[::-1],
            color=inks[states],
            headwidth=4,
            headlength=4,
            headaxislength=3.6,
            **look,
        )
    return ax


def q_values(
    mdp: MDP,
    q: Any,
    *,
    shape: tuple[int, int] | None = None,
    actions: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """[S, A] Q at each cell's four compass points: the best in bold, and a cross if illegal."""
    layout = Layout.of(mdp, shape, actions)
    if mdp.num_states > _MOST_CELLS_WITH_TEXT:
        raise ValueError(f"Q can be read for up to {_MOST_CELLS_WITH_TEXT} cells; use plot.values")
    legal = np.asarray(mdp.available)
    q = np.where(legal, checks.shaped("q", q, legal.shape), -np.inf)
    ax, cell = _cells(ax, layout, 1.1)
    finite = np.isfinite(q)
    has_fractions = len(np.unique(q[finite] % 1)) > 1
    for state, row_of_q in enumerate(q):
        centre = np.array(divmod(state, layout.shape[1]))[::-1]
        face = "white" if layout.active[state] else "0.85"
        ax.add_patch(
            mpl.patches.Rectangle(
                centre - 0.5, 1, 1, facecolor=face, edgecolor="0.3", linewidth=0.8
            )
        )
        for action in range(4 * layout.active[state]):
            best = finite[state, action] and np.isclose(row_of_q[action], row_of_q.max(), 1e-6, 0)
            x, y = centre + layout.moves[action, ::-1] * (0.26, 0.33)
            ax.text(
                x,
                y,
                _number(row_of_q[action]) if legal[state, action] else "\N{MULTIPLICATION SIGN}",
                ha="center",
                va="center",
                fontsize=min(0.15 * cell if has_fractions else 0.22 * cell, 11),
                fontweight="bold" if best else "normal",
                color="black" if best else "0.4",
            )
    return ax


def q_iterates(
    mdp: MDP,
    iterates: Any,
    *,
    shape: tuple[int, int] | None = None,
    actions: str | None = None,
    axes: Any = None,
) -> np.ndarray:
    """`q_values` for each sweep of `value_iteration(mdp, iterates=n).iterates`, on n `axes`."""
    if np.ndim(iterates) != 3 or not 0 < len(iterates) <= _MOST_PANELS:
        raise ValueError(f"iterates must be [sweeps, S, A], for up to {_MOST_PANELS} sweeps")
    if axes is None:
        import matplotlib.pyplot as plt

        rows, columns = Layout.of(mdp, shape, actions).shape
        across = min(len(iterates), max(16 // columns, 1))
        down = -(-len(iterates) // across)
        figure = plt.figure(
            figsize=(0.75 * columns * across, (0.75 * rows + 0.3) * down), layout="constrained"
        )
        axes = [figure.add_subplot(down, across, i + 1) for i in range(len(iterates))]
    if len(axes := np.ravel(axes)) < len(iterates):
        raise ValueError(f"{len(iterates)} iterates need as many axes, not {len(axes)}")
    for sweep, (q, ax) in enumerate(zip(iterates, axes, strict=False), 1):
        q_values(mdp, q, shape=shape, actions=actions, ax=ax).set_title(f"sweep {sweep}")
    return axes
