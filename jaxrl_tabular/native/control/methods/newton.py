"""Policies that mix their actions by a rule: a softmax, or greed with a chance of exploring.

The policy for the present values is evaluated, with its entropy as a reward, and so on. That is
Newton's method on the Bellman equation, and it needs no more steps near discount 1.
"""

import math
from dataclasses import replace
from typing import Any

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    scratch,
    spent,
    unusual,
)
from jaxrl_tabular.contract.request import MAX_ITERATIONS
from jaxrl_tabular.native.chains.iteration import ROUNDING_FLOOR, Tolerance
from jaxrl_tabular.native.chains.policies import closed_states, follow, mean_under
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.chains.solver import (
    Solver,
    analyse,
    approach,
    no_experience,
    reach,
    solve,
    solver_of,
)
from jaxrl_tabular.native.control.methods.evaluation import fixed_planner, mixing_error
from jaxrl_tabular.native.control.methods.planner import Planner, Progress, leak_of, no_progress
from jaxrl_tabular.native.control.methods.policy_iteration import FORCING
from jaxrl_tabular.native.control.methods.softmax import Softmax, softmax_for

_HIGHEST_FLOOR, _SPARE_STEPS = 2.0**-40, 100
_ROUGH, _ENDLESS = 1e-6, 1e9  # A share; and steps
_LOG_POLICY_ROUNDINGS = 16  # In roundings of the model's floats


class Mixing(Planner):
    temperature: float  # Or 0, and then
    epsilon: float  # is the chance of a uniform choice.
    weights: Floats
    softmax: Softmax  # Room to work in

    def converge(self, rows: Rows) -> None:
        progress, states, started = self.progress, rows.states, spent()
        step = _Step(
            advantage=floats(states * rows.actions),
            bonus=floats(states),
            x=floats(states),
            floor=ROUNDING_FLOOR,
        )
        # The policy depends on differences of values, on the scale of the temperature.
        fine = _LOG_POLICY_ROUNDINGS * rows.rounding.stored * self.temperature * leak_of(rows)
        tolerance = Tolerance(absolute=progress.allowed, relative=progress.relative, slack=1.0)
        if fine > 0:
            tolerance.relative = ROUNDOFF
            for state in range(states):
                progress.allowed[state] = min(progress.allowed[state], fine)
        experience, before, tight, tight_steps = no_experience(), math.inf, False, 0
        while True:
            worst = in_parallel(
                _weigh, states, rows.work + 16 * states * rows.actions, rows, self, tolerance, step
            )
            if not 1 < worst < math.inf or progress.iterations >= progress.limit or progress.stuck:
                return
            if tight and worst > before / 2:  # It may be that only rounding is left.
                step.floor, tight_steps = min(2 * step.floor, _HIGHEST_FLOOR), tight_steps + 1
                if tight_steps > states + _SPARE_STEPS:
                    return
            tolerance.slack, before = max(worst / (FORCING * FORCING), 1.0), worst
            budget = max(16.0 * rows.work, (spent() - started) / 2)
            with scratch():
                followed = follow(rows, self.weights)
                for state in range(states):
                    followed.reward[state] += step.bonus[state]
                solver = solver_of(followed.chain, experience)
                if unusual(rows.discount == 1 and self.temperature > 0):
                    met = _evaluate_fully(solver, followed.reward, step.x, tolerance, progress)
                else:
                    met = approach(solver, followed.reward, step.x, tolerance, False, budget)
                tight = met and (solver.exact or tolerance.slack == 1)
            copied(progress.values, states, step.x)
            progress.iterations += 1

    def begin_undiscounted(self, rows: Rows, divergent: Flags) -> None:
        """From the values of the uniform policy, each step can only raise them.

        A loop that the policy cannot leave has no finite value, unless it has nothing to choose.
        """
        progress = self.progress
        for state in range(rows.states - 1, -1, -1):
            if divergent[state] or (rows.stop[state] == 0 and rows.count_available(state) > 1):
                progress.stuck, progress.culprit = True, state
        filled(progress.values, rows.states, 0.0)
        followed = follow(rows, self.weights)
        solver = solver_of(followed.chain, no_experience())
        solve(solver, followed.reward, progress.values, False, _ROUGH)

    def find_slowest_loop(self, rows: Rows) -> None:
        """Where entropy just makes up for a loop's cost, its values grow ever more slowly."""
        if self.progress.culprit >= 0:
            return
        steps, ones = floats(rows.states), filled(floats(rows.states), rows.states, 1.0)
        solver = solver_of(follow(rows, self.weights).chain, no_experience())
        solve(solver, ones, steps, False, _ROUGH)
        longest = _ENDLESS
        for state in range(rows.states):
            if not steps[state] <= longest * (1 + _ROUGH):
                longest, self.progress.culprit = steps[state], state

    def best(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        if stop > -math.inf:
            return stop
        if self.temperature == 0:
            return self.explore(rows, state, per_pair, self.softmax.probabilities)
        self.softmax.apply(per_pair, state, state + 1, self.softmax.exponents)
        return self.softmax.top[state] + self.softmax.bonus[state]

    def explore(self, rows: Rows, state: int, per_pair: Floats, weights: Floats) -> float:
        """Sets the weights of the epsilon-greedy policy, and gives its mean."""
        first, chance = state * rows.actions, self.epsilon / rows.count_available(state)
        choice = first
        for pair in range(first, first + rows.actions):
            choice = pair if per_pair[pair] > per_pair[choice] else choice
            weights[pair] = chance if rows.reward[pair] > -math.inf else 0.0
        weights[choice] += 1 - self.epsilon
        return mean_under(rows, weights, state, per_pair)

    def reward_size(self, rows: Rows, state: int) -> float:
        return mean_under(rows, self.weights, state, rows.size)

    def fresh(self, rows: Rows) -> Any:
        progress = no_progress(rows.states, MAX_ITERATIONS)
        weights = floats(rows.states * rows.actions)
        return replace(self, progress=progress, share=mixing_error(rows), weights=weights)

    def magnitudes(self, rows: Rows) -> tuple[Rows, Any]:
        progress = no_progress(rows.states, MAX_ITERATIONS)
        return replace(rows, reward=rows.size), fixed_planner(rows, self.weights, progress, 0.0)


def mixing_planner(rows: Rows, temperature: float, epsilon: float, progress: Progress) -> Mixing:
    """The temperature or epsilon has been rounded once."""
    return Mixing(
        progress=progress,
        share=2 * rows.rounding.stored + mixing_error(rows),
        noise=(rows.actions + 8) * ROUNDOFF * temperature,  # A sum of exponentials, and its log
        temperature=temperature,
        epsilon=epsilon,
        weights=floats(rows.states * rows.actions),
        softmax=softmax_for(rows.states, rows.actions, temperature, is_quick=False),
    )


def _evaluate_fully(
    solver: Solver, b: Floats, x: Floats, tolerance: Tolerance, progress: Progress
) -> bool:
    """A better policy that never ends shows a loop that gains for ever."""
    closed, tolerance.slack = closed_states(solver.chain, analyse(solver)), 1.0
    met = reach(solver, b, x, tolerance, False)
    for state in range(solver.chain.size - 1, -1, -1):
        if closed[state] or not x[state] < math.inf:
            progress.stuck, progress.culprit = True, state
    return met


class _Step(Record):
    advantage: Floats
    bonus: Floats  # A state's reward besides the mean of its actions'
    x: Floats
    floor: float  # The share of a residual's terms that counts as rounding


def _weigh(
    rows: Rows, planner: Mixing, tolerance: Tolerance, step: _Step, start: int, end: int
) -> float:
    """Gives the largest residual, over what its state is allowed."""
    values, advantage, worst = planner.progress.values, step.advantage, 0.0
    softmax = planner.softmax
    for state in range(start, end):
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            usable = rows.reward[pair] > -math.inf
            advantage[pair] = rows.advantage(pair, values, values[state]) if usable else -math.inf
    if planner.temperature > 0:
        softmax.apply(advantage, start, end, softmax.exponents)
    for state in range(start, end):
        own, first, step.bonus[state] = values[state], state * rows.actions, 0.0
        if rows.stop[state] > -math.inf:
            residual, step.bonus[state] = rows.stop[state] - own, rows.stop[state]
            filled(planner.weights[first:], rows.actions, 0.0)
        elif planner.temperature == 0:
            residual = planner.explore(rows, state, advantage, planner.weights)
        else:
            residual = softmax.top[state] + softmax.bonus[state]
            for pair in range(first, first + rows.actions):
                planner.weights[pair] = weight = softmax.probabilities[pair]
                if weight > 0:
                    step.bonus[state] += weight * (residual - advantage[pair])
        step.x[state] = own + residual
        size = abs(own) + planner.temperature + planner.reward_size(rows, state)
        allowed = tolerance.absolute[state] + tolerance.relative * abs(own) + step.floor * size
        worst = max(worst, abs(residual) / allowed)
    return worst
