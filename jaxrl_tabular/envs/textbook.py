"""Sutton and Barto's examples that are no grids (Reinforcement Learning, second edition)."""

import functools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.envs.building import Listed, numbered, size
from jaxrl_tabular.formats.matrices import from_dense
from jaxrl_tabular.formats.outcomes import from_outcomes
from jaxrl_tabular.model.mdp import MDP

_CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}


def gambler(
    *, goal: int = 100, win: float = 0.4, zero_stake: bool = False, discount: Any = 1.0
) -> MDP:
    """Example 4.3. The state is the capital and the action the stake; reaching `goal` pays 1."""
    goal, win = size("goal", goal, 2), checks.fraction("win", win)
    require_memory(500 * goal**2, f"a goal of {goal:,}")

    def outcomes(capital: int, stake: int) -> Listed:
        if capital in (0, goal):
            return [] if stake else [(1, capital, 0, True)]
        if not (0 if zero_stake else 1) <= stake <= min(capital, goal - capital):
            return []
        won, lost = capital + stake, capital - stake
        return [(win, won, won == goal, won == goal), (1 - win, lost, 0, lost == 0)]

    P = [
        [outcomes(capital, stake) for stake in range(goal // 2 + 1)] for capital in range(goal + 1)
    ]
    return from_outcomes(P, start=goal // 2, discount=discount)


def random_walk(
    states: int = 5,
    *,
    left_reward: float | None = None,
    right: float = 0.5,
    steered: bool = False,
    discount: Any = 1.0,
) -> MDP:
    """Examples 6.2 and 7.1: `states` inner states between two ends, of which the right pays 1.

    As in the book, the left end pays -1 in the walk of 19 states and otherwise 0, unless
    `left_reward` is given. `right` is the chance of a step to the right. If it is `steered`, the
    actions 0 and 1 go left and right instead, so that two policies can differ.
    """
    last, right = size("states", states) + 1, checks.fraction("right", right)
    pay = {0: -(states == 19) if left_reward is None else left_reward, last: 1}

    def outcomes(state: int, action: int) -> Listed:
        moves = (1 - right, state - 1), (right, state + 1)
        return [
            (p, to, pay.get(to, 0)) for p, to in ([(1, moves[action][1])] if steered else moves)
        ]

    actions = ("left", "right") if steered else 1
    return numbered(outcomes, last + 1, actions, terminal=pay, start=last // 2, discount=discount)


def baird(*, discount: Any = 0.99) -> MDP:
    """Baird's counterexample, Figure 11.1. Nothing pays, and nothing ends.

    Action 0, dashed, leads to any of the states 0 to 5, and action 1, solid, to state 6.
    """

    def outcomes(_: int, solid: int) -> Listed:
        return [(1, 6, 0)] if solid else [(1 / 6, state, 0) for state in range(6)]

    return numbered(outcomes, 7, ("dashed", "solid"), discount=discount)


def maximization_bias(*, actions: int = 10, mean: float = -0.1, discount: Any = 1.0) -> MDP:
    """Example 6.7. From A (0), action 1 ends and action 0 leads to B (1), whose actions all end.

    Their normal reward is replaced by `mean` plus or minus 1, which has the same variance.
    """

    def outcomes(state: int, action: int) -> Listed:
        if state == 1:
            return [(0.5, 2, mean + 1), (0.5, 2, mean - 1)]
        return [(1, 1 + action, 0)] if action < 2 else []

    return numbered(
        outcomes, 3, size("actions", actions, 2), terminal={2}, start=0, discount=discount
    )


def _drawn(total: int, usable: bool, card: int) -> tuple[int, bool]:
    hard = total - 10 * usable + card
    usable = (usable or card == 1) and hard <= 11
    return hard + 10 * usable, usable


@functools.cache
def _dealer_finishes(total: int, usable: bool) -> dict[int, float]:
    if total >= 17:
        return {total if total <= 21 else 0: 1.0}
    finishes: dict[int, float] = defaultdict(float)
    for card, chance in _CARDS.items():
        for final, p in _dealer_finishes(*_drawn(total, usable, card)).items():
            finishes[final] += chance * p
    return finishes


def blackjack(*, discount: Any = 1.0) -> MDP:
    """Example 5.1, with an endless deck and no special naturals. It starts as Example 5.4 does.

    The state is 100 * usable ace + 10 * (total - 12) + (dealer's card - 1), with an ace as 1.
    """

    def outcomes(state: int, hit: bool) -> Listed:
        usable, total, shown = state >= 100, 12 + state % 100 // 10, 1 + state % 10
        merged: dict[tuple[int, int, bool], float] = defaultdict(float)
        if hit:
            for card, chance in _CARDS.items():
                new, soft = _drawn(total, usable, card)
                onward = 100 * soft + 10 * (new - 12) + shown - 1, 0, False
                merged[(state, -1, True) if new > 21 else onward] += chance
        else:
            for final, chance in _dealer_finishes(*_drawn(0, False, shown)).items():
                merged[state, (total > final) - (total < final), True] += chance
        return [(chance, *outcome) for outcome, chance in merged.items()]

    P = [[outcomes(state, False), outcomes(state, True)] for state in range(200)]
    return from_outcomes(P, start=111, discount=discount).replace(action_names=("stick", "hit"))


def _capped_poisson(mean: float, cap: int) -> np.ndarray:
    """The chances of 0 to `cap`, where `cap` takes the whole tail."""
    from scipy.stats import poisson

    return np.append(poisson.pmf(np.arange(cap), mean), poisson.sf(cap - 1, mean))


def _site(cars: int, requests: float, returns: float) -> tuple[np.ndarray, np.ndarray]:
    """By morning and evening stock: its chance, and the mean number of rentals given both."""
    chance, rentals = np.zeros((2, cars + 1, cars + 1))
    returned = [_capped_poisson(returns, cars - left) for left in range(cars + 1)]
    for stock in range(cars + 1):
        for rented, p in enumerate(_capped_poisson(requests, stock)):
            chance[stock, stock - rented :] += p * returned[stock - rented]
            rentals[stock, stock - rented :] += rented * p * returned[stock - rented]
    return chance, np.divide(rentals, chance, out=rentals, where=chance > 0)


def jacks_car_rental(
    *,
    cars: int = 20,
    moves: int = 5,
    requests: tuple[float, float] = (3, 4),
    returns: tuple[float, float] = (3, 2),
    rent: float = 10.0,
    move_cost: float = 2.0,
    discount: Any = 0.9,
) -> MDP:
    """Example 4.2. The state is (cars + 1) * n1 + n2; action a moves a - `moves` cars to site 2.

    A transition pays the mean income given its two states.
    """
    cars, moves = size("cars", cars), size("moves", moves, 0)
    if min(*requests, *returns) < 0:
        raise ValueError("the mean requests and returns must not be negative")
    require_memory(64 * (cars + 1) ** 4 * (2 * moves + 1), f"a rental of {cars} cars a site")
    first, second = (n[:, None] for n in np.divmod(np.arange((cars + 1) ** 2), cars + 1))
    shift = np.arange(-moves, moves + 1)[None]
    (p1, r1), (p2, r2) = (
        [table[np.clip(stock, 0, cars)] for table in _site(cars, asked, back)]
        for stock, asked, back in zip(
            (first - shift, second + shift), requests, returns, strict=True
        )
    )
    shape = first.size, shift.size, first.size
    income = rent * (r1[..., None] + r2[..., None, :]).reshape(shape)
    return from_dense(
        (p1[..., None] * p2[..., None, :]).reshape(shape),
        income - move_cost * np.abs(shift)[..., None],
        layout="SAS",
        legal=(shift <= first) & (-shift <= second),
        discount=discount,
    )


def access_control(
    *, servers: int = 10, release: float = 0.06, accept_first: bool = True, discount: Any = 0.99
) -> MDP:
    """Example 10.2, for `average_reward`. The state is 4 * free servers + j; the customer pays 2^j.

    The book leaves open whether a server just taken can be released in the same step. With
    `accept_first` it can.
    """
    servers, release = size("servers", servers), checks.fraction("release", release)

    def outcomes(state: int, accept: int) -> Listed:
        free, priority = divmod(state, 4)
        busy = servers - free + (accept if accept_first else 0)
        return [
            (
                math.comb(busy, freed) * release**freed * (1 - release) ** (busy - freed) / 4,
                4 * (free - accept + freed) + following,
                accept * 2**priority,
            )
            for freed in range(busy + 1 if free >= accept else 0)
            for following in range(4)
        ]

    start = {4 * servers + priority: 0.25 for priority in range(4)}
    return numbered(outcomes, 4 * servers + 4, ("reject", "accept"), start=start, discount=discount)
