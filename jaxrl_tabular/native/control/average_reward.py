"""The routines behind `average_reward`: from a model's arrays to proved gains."""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    ints,
)
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import SLACK, Goal
from jaxrl_tabular.contract.request import Method
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.chains.long_run import find_bias, inflow, long_run
from jaxrl_tabular.native.chains.policies import follow, mean_under, read_policy
from jaxrl_tabular.native.chains.reading import Table, read_model
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.chains.solver import no_experience
from jaxrl_tabular.native.control.bounds.gain import bound_bias, proved_gain, to_scale
from jaxrl_tabular.native.control.bounds.multichain import Multichain, best_gains, ends_of
from jaxrl_tabular.native.control.methods.evaluation import mixing_error
from jaxrl_tabular.native.control.methods.feasibility import (
    rule_out_infeasible,
    rule_out_infeasible_under,
    stand_in_for_infeasible,
)
from jaxrl_tabular.native.control.methods.gain import Gains, followed_by, sweep_gain
from jaxrl_tabular.native.control.methods.nodes import separate
from jaxrl_tabular.native.control.methods.policy_iteration import Greedy, greedy_planner


class _Found(Record):
    gains: Floats
    bias: Floats  # [S + 1]
    policy: Ints
    bound: float
    bias_bound: float
    iterations: int
    converged: bool


def optimise(table: Table, goal: Goal, answer: Estimate) -> int:
    table.discount = 1.0
    rows = read_model(table)
    if _is_refused(rows, answer):
        return Status.TERMINATES if rows.valid else Status.INVALID
    infeasible = rule_out_infeasible(rows)
    _fill(rows, -math.inf, 0.0, answer)
    if rows.has_dead_end and not stand_in_for_infeasible(rows, infeasible):
        return Status.CONVERGED
    found = _best(rows, infeasible, goal)
    for state in range(rows.states):
        if not infeasible[state]:
            answer.policy[state] = found.policy[state] - state * rows.actions
    return _report(rows, goal, found, infeasible, answer)


def evaluate(table: Table, goal: Goal, rule: Rule, answer: Estimate) -> int:
    """A policy's gains are the best of a model that has no other action."""
    table.discount = 1.0
    rows = read_model(table)
    weights = read_policy(rows, rule)
    if _is_refused(rows, answer):
        return Status.TERMINATES if rows.valid else Status.INVALID
    infeasible = rule_out_infeasible_under(rows, weights)
    _fill(rows, -math.inf, 0.0, answer)
    rounding = 2 * rows.rounding.stored if rule.choice == Choice.PROBABILITIES else 0.0
    chain = _as_one_action(rows, weights, infeasible, rounding)
    if rows.has_dead_end and not stand_in_for_infeasible(chain, infeasible):
        return Status.CONVERGED
    return _report(rows, goal, _best(chain, infeasible, goal), infeasible, answer)


def _best(rows: Rows, infeasible: Flags, goal: Goal) -> _Found:
    """Sweeps settle only if the gain is one number, so then the graph need not be searched."""
    planner = greedy_planner(rows, separate(rows.states), ints(rows.states), goal.limit)
    swept = to_scale(sweep_gain, rows, planner, goal)
    if planner.method != Method.POLICY_ITERATION:
        return _with_one_gain(rows, planner, goal, swept)
    ends = ends_of(rows)
    if ends.count == 1:
        return _with_one_gain(rows, planner, goal, swept)
    apart = best_gains(rows, ends, infeasible, goal)
    if _may_be_equal(rows, apart, infeasible):  # Then the bias can be optimal, and have a bound.
        for state in range(rows.states):
            if not infeasible[state]:
                planner.policy[state] = apart.policy[state]
        found = _with_one_gain(rows, planner, goal, swept)
        if found.converged:
            return found
    return _with_bias(rows, apart, infeasible, planner.policy)


def _with_one_gain(rows: Rows, planner: Greedy, goal: Goal, swept: Gains) -> _Found:
    proved, bias_bound = proved_gain(rows, planner, goal, swept), math.inf
    if proved.converged:
        bias_bound = bound_bias(rows, planner, proved.busy, proved.gain, proved.bound)
    return _Found(
        gains=filled(floats(rows.states), rows.states, proved.gain),
        bias=planner.progress.values,
        policy=planner.policy,
        bound=proved.bound,
        bias_bound=bias_bound,
        iterations=planner.progress.iterations,
        converged=proved.converged,
    )


def _may_be_equal(rows: Rows, apart: Multichain, infeasible: Flags) -> bool:
    least, most = math.inf, -math.inf
    for state in range(rows.states):
        if not infeasible[state]:
            least = min(least, apart.gains[state] + apart.errors[state])
            most = max(most, apart.gains[state] - apart.errors[state])
    return not most > least


def _with_bias(rows: Rows, apart: Multichain, infeasible: Flags, policy: Ints) -> _Found:
    """That of its policy, which is 0 in one state of each closed class."""
    states, bound = rows.states, 0.0
    for state in range(states):
        if not infeasible[state]:
            policy[state], bound = apart.policy[state], max(bound, apart.errors[state])
    followed, bias = followed_by(rows, policy), filled(floats(states + 1), states + 1, 0.0)
    run = long_run(followed.chain, inflow(followed.chain), no_experience())
    find_bias(run, followed.reward, apart.gains, bias)
    return _Found(
        gains=apart.gains,
        bias=bias,
        policy=policy,
        bound=bound,
        bias_bound=math.inf,
        iterations=apart.iterations,
        converged=apart.converged,
    )


def _as_one_action(rows: Rows, weights: Floats, infeasible: Flags, rounding: float) -> Rows:
    """The policy's chain as a model. `rounding` is that of the weights, as a share of each."""
    states, followed = rows.states, follow(rows, weights)
    chain, outcomes, longest = followed.chain, followed.chain.edges() + states, 0
    begin, end, size, stop = ints(states), ints(states), floats(states), floats(states)
    successor, probability, slot = ints(outcomes), floats(outcomes), 0
    for state in range(states):
        count, staying = chain.end[state] - chain.begin[state], 1 - chain.diagonal[state]
        copied(successor[slot:], count, chain.target[chain.begin[state] :])
        copied(probability[slot:], count, chain.weight[chain.begin[state] :])
        successor[slot + count], probability[slot + count] = state, max(staying, 0.0)
        begin[state], slot = slot, slot + count + 1
        end[state], size[state] = slot, mean_under(rows, weights, state, rows.size)
        stop[state] = 0.0 if infeasible[state] else -math.inf
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            longest = max(longest, rows.end[pair] - rows.begin[pair])
    # A chance is a sum over actions and outcomes, and the chance of staying is what those leave.
    share = SLACK * rounding + mixing_error(rows) + (3 + rows.actions) * longest * ROUNDOFF
    own = rows.rounding
    return replace(
        rows,
        actions=1,
        outcomes=outcomes,
        begin=begin,
        end=end,
        probability=probability,
        successor=successor,
        is_shared=False,
        contiguous=False,
        is_certain=False,
        reward=followed.reward,
        size=size,
        stop=stop,
        rounding=replace(own, probability=2 * own.probability + share, reward=own.reward + share),
        work=outcomes + 4 * states,
    )


def _is_refused(rows: Rows, answer: Estimate) -> bool:
    filled(answer.culprits, 2, _state_that_ends(rows))
    if answer.culprits[0] >= 0 or not rows.valid:
        _fill(rows, math.nan, math.inf, answer)
        return True
    return False


def _state_that_ends(rows: Rows) -> int:
    for pair in range(rows.states * rows.actions):
        state = pair // rows.actions
        if rows.ending[pair] > 0 or (rows.stop[state] == 0 and not rows.dead_end[state]):
            return state
    return -1


def _fill(rows: Rows, value: float, bound: float, answer: Estimate) -> None:
    answer.error_bound[0], answer.bias_error_bound[0], answer.iterations[0] = bound, bound, 0
    filled(answer.gains, rows.states, value)
    filled(answer.values, rows.states, value)
    filled(answer.q, rows.states * rows.actions, value)
    filled(answer.advantage, rows.states * rows.actions, value)
    for state in range(rows.states):
        answer.policy[state] = rows.first_with_outcomes(state)


def _report(rows: Rows, goal: Goal, found: _Found, infeasible: Flags, answer: Estimate) -> int:
    first = 0
    while infeasible[first]:
        first += 1
    in_parallel(_write, rows.states, rows.work, rows, found, infeasible, first, answer)
    answer.error_bound[0], answer.bias_error_bound[0] = found.bound, found.bias_bound
    answer.iterations[0] = found.iterations
    if found.converged:
        return Status.CONVERGED
    return Status.FELL_SHORT if found.iterations < goal.limit else Status.OUT_OF_ITERATIONS


def _write(
    rows: Rows, found: _Found, infeasible: Flags, first: int, answer: Estimate, start: int, end: int
) -> float:
    """The bias is measured from the `first` feasible state."""
    for state in range(start, end):
        if infeasible[state]:
            continue
        own, best = found.bias[state], -math.inf
        answer.gains[state], answer.values[state] = found.gains[state], own - found.bias[first]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if rows.reward[pair] > -math.inf:
                best = max(best, rows.advantage(pair, found.bias, own))
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if rows.reward[pair] > -math.inf:
                advantage = rows.advantage(pair, found.bias, own)
                answer.q[pair] = own - found.bias[first] + (advantage - found.gains[state])
                answer.advantage[pair] = advantage - best
    return 0.0
