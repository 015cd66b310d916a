"""Sets of distributions, from which nature picks one for each pair. All is plain JAX on one row."""

from jaxrl_tabular.model.ambiguity.protocol import Ambiguity
from jaxrl_tabular.model.ambiguity.sets import CVaR, Intervals, KLBall, L1Ball

__all__ = ["Ambiguity", "CVaR", "Intervals", "KLBall", "L1Ball"]
