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
from jaxrl_tabular.native.control.methods.evaluation import fixed_plan, mixing_error
from jaxrl_tabular.native.control.methods.plan import Plan, Progress, leak_of, no_progress
from jaxrl_tabular.native.control.methods.policy_iteration import FORCING

_HIGHEST_FLOOR, _SPARE_STEPS = 2.0**-40, 100
_ROUGH, _LINGERING = 1e-6, 1e9  # A share; and steps
_LOG_POLICY_ROUNDINGS = 16  # In roundings of the model's floats


class Mixing(Plan):
    temperature: float  # Or 0, and then
    epsilon: float  # is the chance of a uniform choice.
    weights: Floats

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
        target = Tolerance(absolute=progress.allowed, relative=progress.relative, slack=1.0)
        if fine > 0:
            target.relative = ROUNDOFF
            for state in range(states):
                progress.allowed[state] = min(progress.allowed[state], fine)
        experience, before, tight, tight_steps = no_experience(), math.inf, False, 0
        while True:
            worst = in_parallel(
                _weigh, states, rows.work + 16 * states * rows.actions, rows, self, target, step
            )
            if not 1 < worst < math.inf or progress.iterations >= progress.limit or progress.stuck:
                return
            if tight and worst > before / 2:  # It may be that only rounding is left.
                step.floor, tight_steps = min(2 * step.floor, _HIGHEST_FLOOR), tight_steps + 1
                if tight_steps > states + _SPARE_STEPS:
                    return
            target.slack, before = max(worst / (FORCING * FORCING), 1.0), worst
            budget = max(16.0 * rows.work, (spent() - started) / 2)
            with scratch():
                followed = follow(rows, self.weights)
                for state in range(states):
                    followed.reward[state] += step.bonus[state]
                solver = solver_of(followed.chain, experience)
                if rows.discount == 1 and self.temperature > 0:
                    met = _evaluate_fully(solver, followed.reward, step.x, target, progress)
                else:
                    met = approach(solver, followed.reward, step.x, target, False, budget)
                tight = met and (solver.exact or target.slack == 1)
            copied(progress.values, states, step.x)
            progress.iterations += 1

    def begin_undiscounted(self, rows: Rows, doomed: Flags) -> None:
        """From the values of the uniform policy, each step can only raise them.

        A loop that the policy cannot leave has no finite value, unless it has nothing to choose.
        """
        progress = self.progress
        for state in range(rows.states - 1, -1, -1):
            count = 0
            for pair in range(state * rows.actions, (state + 1) * rows.actions):
                count += rows.reward[pair] > -math.inf
            if doomed[state] or (rows.stop[state] == 0 and count > 1):
                progress.stuck, progress.culprit = True, state
        filled(progress.values, rows.states, 0.0)
        followed = follow(rows, self.weights)
        solve(
            solver_of(followed.chain, no_experience()),
            followed.reward,
            progress.values,
            False,
            _ROUGH,
        )

    def blame_lingering(self, rows: Rows) -> None:
        """Where entropy just makes up for a loop's cost, its values grow ever more slowly."""
        steps, ones = floats(rows.states), filled(floats(rows.states), rows.states, 1.0)
        solve(
            solver_of(follow(rows, self.weights).chain, no_experience()), ones, steps, False, _ROUGH
        )
        longest = _LINGERING
        for state in range(rows.states if self.progress.culprit < 0 else 0):
            if not steps[state] <= longest * (1 + _ROUGH):
                longest, self.progress.culprit = steps[state], state

    def best(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        return _mixed(rows, self, state, per_pair, stop, False)

    def held(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        return self.best(rows, state, per_pair, stop)

    def paid(self, rows: Rows, state: int) -> float:
        return mean_under(rows, self.weights, state, rows.size)

    def fresh(self, rows: Rows) -> Any:
        progress, weights = (
            no_progress(rows.states, MAX_ITERATIONS),
            floats(rows.states * rows.actions),
        )
        return replace(self, progress=progress, share=mixing_error(rows), weights=weights)

    def magnitudes(self, rows: Rows) -> tuple[Rows, Any]:
        progress = no_progress(rows.states, MAX_ITERATIONS)
        return replace(rows, reward=rows.size), fixed_plan(rows, self.weights, progress, 0.0)


def mixing_plan(rows: Rows, temperature: float, epsilon: float, progress: Progress) -> Mixing:
    """The temperature or epsilon has been rounded once."""
    return Mixing(
        progress=progress,
        share=2 * rows.rounding.stored + mixing_error(rows),
        noise=(rows.actions + 8) * ROUNDOFF * temperature,  # A sum of exponentials, and its log
        temperature=temperature,
        epsilon=epsilon,
        weights=floats(rows.states * rows.actions),
    )


def _evaluate_fully(
    solver: Solver, b: Floats, x: Floats, target: Tolerance, progress: Progress
) -> bool:
    """A better policy that never ends shows a loop that gains for ever."""
    closed, target.slack = closed_states(solver.chain, analyse(solver)), 1.0
    met = reach(solver, b, x, target, False)
    for state in range(solver.chain.size - 1, -1, -1):
        if closed[state] or not x[state] < math.inf:
            progress.stuck, progress.culprit = True, state
    return met


class _Step(Record):
    advantage: Floats
    bonus: Floats  # What a state is paid besides the policy's mean reward
    x: Floats
    floor: float  # The share of a residual's terms that counts as rounding


def _mixed(
    rows: Rows, plan: Mixing, state: int, per_pair: Floats, stop: float, keep: bool
) -> float:
    """If told to `keep` them, it leaves the shares of the actions as the policy."""
    first, weights = state * rows.actions, plan.weights
    if stop > -math.inf:
        filled(weights[first:], rows.actions if keep else 0, 0.0)
        return stop
    choice, count, total = first, 0, 0.0
    for pair in range(first, first + rows.actions):
        choice = pair if per_pair[pair] > per_pair[choice] else choice
        count += rows.reward[pair] > -math.inf
    for pair in range(first, first + rows.actions):
        if rows.reward[pair] == -math.inf:
            weight = 0.0
        elif plan.temperature > 0:
            weight = math.exp((per_pair[pair] - per_pair[choice]) / plan.temperature)
            total += weight
        else:
            weight = plan.epsilon / count + (1 - plan.epsilon) * (pair == choice)
            total += weight * per_pair[pair]
        if keep:
            weights[pair] = weight
    if plan.temperature == 0:
        return total
    for pair in range(first, first + rows.actions if keep else 0):
        weights[pair] /= total
    return per_pair[choice] + plan.temperature * math.log(total)


def _weigh(rows: Rows, plan: Mixing, target: Tolerance, step: _Step, start: int, end: int) -> float:
    """Gives the largest residual, over what its state is allowed."""
    values, advantage, worst = plan.progress.values, step.advantage, 0.0
    for state in range(start, end):
        own = values[state]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            usable = rows.reward[pair] > -math.inf
            advantage[pair] = rows.advantage(pair, values, own) if usable else -math.inf
        residual = _mixed(rows, plan, state, advantage, rows.stop[state] - own, True)
        step.x[state], step.bonus[state] = own + residual, rows.stop[state]
        size = abs(own) + plan.temperature
        if rows.stop[state] == -math.inf:
            step.bonus[state] = 0.0
            size += plan.paid(rows, state)
            for pair in range(state * rows.actions, (state + 1) * rows.actions):
                if plan.weights[pair] > 0 and plan.temperature > 0:
                    step.bonus[state] += plan.weights[pair] * (residual - advantage[pair])
        allowed = target.absolute[state] + target.relative * abs(own) + step.floor * size
        worst = max(worst, abs(residual) / allowed)
    return worst
