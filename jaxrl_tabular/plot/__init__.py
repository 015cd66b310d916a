"""Figures of sweeps, planners and grid worlds. Each function takes `ax`, and returns it."""

from jaxrl_tabular.plot.curves import convergence, learning_curves, sensitivity
from jaxrl_tabular.plot.grids import q_iterates, q_values, values
from jaxrl_tabular.plot.heat import heat_map

__all__ = [
    "convergence",
    "heat_map",
    "learning_curves",
    "q_iterates",
    "q_values",
    "sensitivity",
    "values",
]
