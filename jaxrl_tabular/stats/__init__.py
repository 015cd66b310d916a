"""Statistics over the seeds of a sweep's result."""

from jaxrl_tabular.stats.comparisons import best_setting, compare
from jaxrl_tabular.stats.curves import (
    area_under_curve,
    convergence_rate,
    per_episode,
    steps_to_reach,
)
from jaxrl_tabular.stats.location import interquartile_mean, mean, median, quantile
from jaxrl_tabular.stats.report import summary

__all__ = [
    "area_under_curve",
    "best_setting",
    "compare",
    "convergence_rate",
    "interquartile_mean",
    "mean",
    "median",
    "per_episode",
    "quantile",
    "steps_to_reach",
    "summary",
]
