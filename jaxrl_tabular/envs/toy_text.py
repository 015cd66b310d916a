"""Gymnasium's own tabular problems. Further keywords go to `gymnasium.make`."""

from typing import Any

from jaxrl_tabular.formats.gymnasium import from_gymnasium
from jaxrl_tabular.model.mdp import MDP


def frozenlake_4x4(*, discount: Any = 0.99, **options: Any) -> MDP:
    return from_gymnasium("FrozenLake-v1", discount=discount, **options)


def frozenlake_8x8(*, discount: Any = 0.99, **options: Any) -> MDP:
    return from_gymnasium("FrozenLake8x8-v1", discount=discount, **options)


def taxi(*, discount: Any = 0.99, **options: Any) -> MDP:
    return from_gymnasium("Taxi-v4", discount=discount, **options)


def cliffwalking(*, discount: Any = 0.99, **options: Any) -> MDP:
    return from_gymnasium("CliffWalking-v1", discount=discount, **options)
