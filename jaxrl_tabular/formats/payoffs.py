"""Repeated games, from the payoffs of one round."""

import math
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.game import Game, assembled_game
from jaxrl_tabular.model.storage.joint import Joint

_MOST_PAIRS = 2**26  # Of a state and a joint action


def from_payoffs(
    payoffs: Any,
    *,
    discount: Any,
    memory: int = 1,
    start: Any = None,
    time_limit: Any = None,
    reward_std: Any = None,
) -> Game:
    """A repeated game, whose state is the last `memory` joint actions.

    States are numbered in C order, with the oldest round and the first player most significant.
    There may be 2^26 pairs of a state and a joint action.

    Args:
        payoffs: [N, A1, ..., AN]: what each of the N players gets for each joint action.
        discount: As in `Game`, like `time_limit` and `reward_std`.
        memory: A number of rounds. With 0 there is one state.
        start: [S] probabilities, or one state. By default uniform.
    """
    payoffs = _checked_payoffs(payoffs)
    memory = checks.whole_number("memory", memory, least=0, most=2**31 - 1)
    counts = payoffs.shape[1:]
    actions = math.prod(counts)
    if (memory + 1) * math.log2(actions) > math.log2(_MOST_PAIRS):
        raise ValueError(
            f"this game is too large: with memory={memory}, its {actions:,} joint actions make "
            f"{actions:,}^{memory} states, and the limit on states times joint actions is "
            f"{_MOST_PAIRS:,}; use a shorter memory or fewer actions"
        )
    states = actions**memory
    shape = max(states // actions, 1), actions, 1
    reward = payoffs.reshape(len(counts), 1, actions, 1)
    storage = Joint(
        next_state=np.arange(math.prod(shape), dtype=np.int32).reshape(shape) % states,
        probability=np.ones(shape, float_type()),
        reward=namespace(reward).repeat(reward, shape[0], axis=1),
        terminated=np.zeros(shape, bool),
        states=states,
        action_counts=counts,
    )
    return assembled_game(
        storage,
        np.ones((states, actions), bool),
        discount=discount,
        start=start,
        time_limit=time_limit,
        reward_std=reward_std,
        rounded={"probability": False},
    )


def _checked_payoffs(given: Any) -> Any:
    given = checks.numeric_array("payoffs", given)
    if given.ndim < 2 or len(given) != given.ndim - 1 or not given.size:
        raise ValueError(
            "payoffs must have shape [N, A1, ..., AN], with a table for each of N players and an "
            f"axis for each one's actions, such as (2, 3, 4), not {given.shape}"
        )
    with np.errstate(over="ignore"):
        payoffs = given.astype(float_type())
    if not checks.is_traced(payoffs) and (wrong := ~np.isfinite(payoffs)).any():
        place = checks.first_index(wrong)
        raise ValueError(f"payoffs{list(place)} is {given[place]}, not a finite {float_type()}")
    return payoffs
