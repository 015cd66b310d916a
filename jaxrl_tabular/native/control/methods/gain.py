"""The best reward per step: by sweeps while they make headway, and then by policy iteration.

A policy may have several closed classes. An action is better if it leads to a higher gain, or else
to a higher bias (Howard, 1960).
"""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    scratch,
    unordered,
)
from jaxrl_tabular.contract.request import Method
from jaxrl_tabular.native.chains.long_run import find_bias, gains, inflow, long_run
from jaxrl_tabular.native.chains.policies import Followed, follow
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.solver import no_experience
from jaxrl_tabular.native.control.methods.passes import rounding_of
from jaxrl_tabular.native.control.methods.policy_iteration import Greedy

_FEW_STATES = 64  # Elimination then costs no more than a few sweeps.
_MOST_SWEEPS, _FIRST_SWEEPS = 256, 6
_DAMPING = 7 / 8  # It keeps a periodic chain from oscillating.
_SPARE_STEPS = 100
_GAIN_ROUNDING = 2.0**-40  # A share of the gains that their solution can be off by


class Gains(Record):
    """The planner's values are the bias."""

    gain: Floats  # Of each state
    busy: Floats  # Ranks the states by their share of the steps
    least: float
    most: float


def followed_by(rows: Rows, policy: Ints) -> Followed:
    weights = filled(floats(rows.states * rows.actions), rows.states * rows.actions, 0.0)
    for state in range(rows.states):
        weights[policy[state]] = 1.0
    return follow(rows, weights)


def sweep_gain(rows: Rows, planner: Greedy, enough: float, _alike: float) -> Gains:
    """Sweeps stop at a range of `enough`. If they crawl, the planner turns to policy iteration."""
    states, progress = rows.states, planner.progress
    found = Gains(gain=floats(states), busy=floats(states), least=0.0, most=0.0)
    if planner.method == Method.POLICY_ITERATION and progress.iterations < progress.limit:
        return found
    if _sweep(rows, planner, found, enough):
        with scratch():
            copied(found.busy, states, inflow(followed_by(rows, planner.policy).chain))
    else:
        planner.method = Method.POLICY_ITERATION
    return found


def improve_gain(rows: Rows, planner: Greedy, enough: float, alike: float) -> Gains:
    """After `sweep_gain`, by policy iteration if need be. Gains within `alike` count as equal."""
    states, progress, experience = rows.states, planner.progress, no_experience()
    found, first = sweep_gain(rows, planner, enough, alike), progress.iterations
    settled = planner.method != Method.POLICY_ITERATION
    last = min(progress.limit, progress.iterations + states + _SPARE_STEPS)
    while not settled and progress.iterations < last:
        with scratch():
            followed = followed_by(rows, planner.policy)
            busy = inflow(followed.chain) if progress.iterations == first else found.busy
            run = long_run(followed.chain, busy, experience)
            copied(found.busy, states, run.shares)
            copied(found.gain, states, gains(run, followed.reward))
            find_bias(run, followed.reward, found.gain, progress.values)
        _find_range(found, states)
        progress.iterations += 1
        several = found.most - found.least > alike
        settled = in_parallel(_improve, states, 2 * rows.work, rows, planner, found, several) == 0
    return found


def _find_range(found: Gains, states: int) -> None:
    least, most = math.inf, -math.inf
    for state in unordered(0, states):
        least, most = min(least, found.gain[state]), max(most, found.gain[state])
    found.least, found.most = least, most


def _back_up(rows: Rows, planner: Greedy, best: Floats, start: int, end: int) -> float:
    values = planner.progress.values
    for state in range(start, end):
        choice, most = -1, -math.inf
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if rows.reward[pair] > -math.inf:
                advantage = rows.advantage(pair, values, values[state])
                if advantage > most or choice < 0:
                    choice, most = pair, advantage
        planner.policy[state], best[state] = choice, most
    return 0.0


def _sweep(rows: Rows, planner: Greedy, found: Gains, enough: float) -> bool:
    """Relative value iteration. Every gain lies within the range of one backup's changes."""
    progress, earlier, before = planner.progress, math.inf, math.inf
    for count in range(_MOST_SWEEPS):
        in_parallel(_back_up, rows.states, rows.work, rows, planner, found.gain)
        _find_range(found, rows.states)
        span = found.most - found.least
        if span <= enough or progress.iterations >= progress.limit:
            found.least = found.most = found.least + span / 2
            return True
        crawls = not math.log(span / enough) < math.log(earlier / span) / 2 * (_MOST_SWEEPS - count)
        if rows.states <= _FEW_STATES or (crawls and count >= _FIRST_SWEEPS):
            break
        for state in range(rows.states):
            progress.values[state] += _DAMPING * (found.gain[state] - found.gain[0])
        progress.iterations, earlier, before = progress.iterations + 1, before, span
    return False


def _improve(
    rows: Rows, planner: Greedy, found: Gains, several: bool, start: int, end: int
) -> float:
    """Gives 1 if any action has changed, and otherwise 0."""
    bias, switched = planner.progress.values, False
    level = _GAIN_ROUNDING * max(abs(found.least), abs(found.most))
    for state in range(start, end):
        choice = planner.policy[state]
        best, highest = rows.advantage(choice, bias, bias[state]), 0.0
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if rows.reward[pair] > -math.inf and pair != choice:
                advantage, rise = rows.advantage(pair, bias, bias[state]), 0.0
                if several:
                    rise = _rise(rows, pair, state, found, level)
                is_better = rise > highest
                if rise == highest and advantage > best:
                    rounding = rounding_of(rows, pair, state, bias)
                    is_better = advantage - best > rounding + rounding_of(rows, choice, state, bias)
                if is_better:
                    choice, best, highest = pair, advantage, rise
        switched, planner.policy[state] = switched or choice != planner.policy[state], choice
    return 1.0 if switched else 0.0


def _rise(rows: Rows, pair: int, state: int, found: Gains, level: float) -> float:
    """The mean change of the gain, or 0 if rounding could explain it. A rare move counts too."""
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    rise = leaving = 0.0
    for k in range(rows.end[pair] - rows.begin[pair]):
        change = found.gain[successor[k]] - found.gain[state] if probability[k] > 0 else 0.0
        if abs(change) > level:
            rise, leaving = rise + probability[k] * change, leaving + probability[k]
    return rise if abs(rise) > level * leaving else 0.0
