"""Each pair's advantage, and the most that it can be in the model that was meant."""

import math

from jaxrl_tabular.compiler.routines import Floats, Record, floats, in_parallel, unordered
from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.control.methods.planner import Planner

# Beside two sums over the outcomes: a difference, a product, the division, the two products with
# the discount, 1 - discount, and the two sums that join these to the reward.
_OTHER_ROUNDINGS = 8
_FAR_BELOW = 8  # Times the largest value. A backup adds at most twice that to a reward.


class Residuals(Record):
    advantage: Floats  # -inf where the action is not available
    upper: Floats
    policy: Floats  # Of each state: the policy's advantage,
    noise: Floats  # how much higher that can be,
    highest: Floats  # and the most that the best choice can gain.
    reward_size: Floats  # The mean magnitude of the policy's next reward


def backup_error(rows: Rows, pair: int, own: float, change: float, spread: float) -> float:
    """How far an advantage can be from the exact one, given `rows.change(pair, values, own)`.

    Rounding a probability matters only as far as its outcome differs from the mean, so it does not
    for a certain one. The discount multiplies the mean of V(next), which is `own + change`.
    """
    count, rounding = rows.end[pair] - rows.begin[pair], rows.rounding
    onward = rows.discount + rounding.discount
    terms = onward * spread + abs(1 - rows.discount) * abs(own)
    deviation = spread + abs(change) if count > 1 else 0.0
    return (
        rounding.reward * rows.size[pair]
        + rounding.probability * onward * deviation
        + SLACK * rounding.discount * (abs(own + change) + ROUNDOFF * count * spread)
        + (2 * count + _OTHER_ROUNDINGS) * ROUNDOFF * terms
        + rounding.absolute
    )


def measure(rows: Rows, planner: Planner) -> Residuals:
    return _measure(rows, planner, -math.inf)


def highest_residuals(rows: Rows, planner: Planner) -> Floats:
    """For a model of errors, whose rewards are exact, and mostly far below any of its values.

    Half of such a reward is above its advantage, and that is all that a greedy rule needs to know.
    """
    largest, values = 0.0, planner.progress.values
    for state in unordered(0, rows.states):
        largest = max(largest, abs(values[state]))
    floor = -_FAR_BELOW * (largest + planner.noise + rows.tiny)
    is_needed = not planner.is_greedy() or not largest < math.inf
    return _measure(rows, planner, -math.inf if is_needed else floor).highest


def _measure(rows: Rows, planner: Planner, floor: float) -> Residuals:
    states, pairs = rows.states, rows.states * rows.actions
    found = Residuals(
        advantage=floats(pairs),
        upper=floats(pairs),
        policy=floats(states),
        noise=floats(states),
        highest=floats(states),
        reward_size=floats(states),
    )
    in_parallel(_measure_pairs, states, rows.work + 4 * pairs, rows, planner, floor, found)
    in_parallel(_measure_states, states, 2 * pairs + 4 * states, rows, planner, found)
    return found


def _measure_pairs(
    rows: Rows, planner: Planner, floor: float, found: Residuals, start: int, end: int
) -> float:
    values = planner.progress.values
    for state in range(start, end):
        own = values[planner.owner(state)]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            advantage = rows.reward[pair]
            upper = advantage / 2
            if advantage > floor:
                change, spread = rows.change(pair, values, own)
                advantage += rows.discount * change - (1 - rows.discount) * own
                noise = backup_error(rows, pair, own, change, spread)
                upper = advantage + (noise + planner.noise + planner.share * abs(advantage))
            found.advantage[pair], found.upper[pair] = advantage, upper
    return 0.0


def _measure_states(rows: Rows, planner: Planner, found: Residuals, start: int, end: int) -> float:
    for state in range(start, end):
        stop = rows.stop[state] - planner.progress.values[state]
        found.policy[state] = planner.of_policy(rows, state, found.advantage, stop)
        upper = planner.of_policy(rows, state, found.upper, stop)
        found.noise[state] = max(upper - found.policy[state], 0.0)
        found.highest[state] = planner.best(rows, state, found.upper, stop)
        found.reward_size[state] = planner.reward_size(rows, state)
    return 0.0
