"""The classic problems. Each function returns an `MDP`."""

from jaxrl_tabular.envs import features as features
from jaxrl_tabular.envs.benchmarks import (
    boyan_chain,
    deep_sea,
    forest,
    garnet,
    haddad_monmege,
    riverswim_osband,
    riverswim_strehl_littman,
)
from jaxrl_tabular.envs.grids import (
    cliff,
    dyna_maze,
    four_rooms,
    gridworld_4x4,
    gridworld_5x5,
    russell_norvig_4x3,
    windy_gridworld,
)
from jaxrl_tabular.envs.large import perishable_stock, savings
from jaxrl_tabular.envs.lecture_notes import (
    gamblers_ruin_stand_in,
    gould_grid_stand_in,
    greenwald_maze,
)
from jaxrl_tabular.envs.textbook import (
    access_control,
    baird,
    blackjack,
    gambler,
    jacks_car_rental,
    maximization_bias,
    random_walk,
)
from jaxrl_tabular.envs.toy_text import cliffwalking, frozenlake_4x4, frozenlake_8x8, taxi

__all__ = [
    "access_control",
    "baird",
    "blackjack",
    "boyan_chain",
    "cliff",
    "cliffwalking",
    "deep_sea",
    "dyna_maze",
    "forest",
    "four_rooms",
    "frozenlake_4x4",
    "frozenlake_8x8",
    "gambler",
    "gamblers_ruin_stand_in",
    "garnet",
    "gould_grid_stand_in",
    "greenwald_maze",
    "gridworld_4x4",
    "gridworld_5x5",
    "haddad_monmege",
    "jacks_car_rental",
    "maximization_bias",
    "perishable_stock",
    "random_walk",
    "riverswim_osband",
    "riverswim_strehl_littman",
    "russell_norvig_4x3",
    "savings",
    "taxi",
    "windy_gridworld",
]
