"""The values of a given policy."""

import math
from dataclasses import replace
from typing import Any

from jaxrl_tabular.compiler.routines import Flags, Floats, filled, flags, floats
from jaxrl_tabular.contract.request import MAX_ITERATIONS
from jaxrl_tabular.native.chains.iteration import Tolerance
from jaxrl_tabular.native.chains.long_run import gains, inflow, long_run
from jaxrl_tabular.native.chains.policies import (
    Followed,
    closed_states,
    divergent_states,
    follow,
    mean_under,
)
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.chains.solver import Solver, analyse, no_experience, reach, solver_of
from jaxrl_tabular.native.control.methods.planner import Planner, Progress, no_progress

_GAIN_ACCURACY = 1e-9


class Fixed(Planner):
    weights: Floats
    solver: Solver

    def converge(self, rows: Rows) -> None:
        progress, b = self.progress, floats(rows.states)
        for state in range(rows.states):
            b[state] = self.of_policy(rows, state, rows.reward, rows.stop[state])
        tolerance = Tolerance(absolute=progress.allowed, relative=progress.relative, slack=1.0)
        reach(self.solver, b, progress.values, tolerance, False)
        progress.iterated = progress.iterated or not self.solver.exact

    def best(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        return stop if stop > -math.inf else mean_under(rows, self.weights, state, per_pair)

    def reward_size(self, rows: Rows, state: int) -> float:
        return mean_under(rows, self.weights, state, rows.size)

    def fresh(self, rows: Rows) -> Any:
        progress = no_progress(rows.states, MAX_ITERATIONS)
        return replace(self, progress=progress, share=mixing_error(rows))

    def magnitudes(self, rows: Rows) -> tuple[Rows, Any]:
        return replace(rows, reward=rows.size), self.fresh(rows)


def mixing_error(rows: Rows) -> float:
    """Of a mean over actions: the sum of the weights, a division, two products and the sum."""
    return (2 * rows.actions + 3) * ROUNDOFF


def fixed_planner(rows: Rows, weights: Floats, progress: Progress, share: float) -> Fixed:
    solver = solver_of(follow(rows, weights).chain, no_experience())
    return Fixed(
        progress=progress,
        share=share + mixing_error(rows),
        noise=0.0,
        weights=weights,
        solver=solver,
    )


def stop_loops(rows: Rows, weights: Floats, progress: Progress, divergent: Flags) -> None:
    """At discount 1, make the policy stop where it idles for ever, and where it is `divergent`.

    A loop that pays anything must be proved to lose, or else `progress` is stuck.
    """
    followed = follow(rows, weights)
    parts = analyse(solver_of(followed.chain, no_experience()))
    closed = closed_states(followed.chain, parts)
    found, may_gain = divergent_states(followed, parts, closed), False
    for state in range(rows.states):
        may_gain = may_gain or (closed[state] and found[state] and _may_gain(rows, weights, state))
    if may_gain:
        looping = flags(rows.states)
        for state in range(rows.states):
            looping[state] = closed[state] and found[state]
        _find_culprit(rows, weights, followed, looping, progress)
    for state in range(rows.states):
        divergent[state] = found[state]
        if closed[state] or divergent[state]:
            rows.stop[state] = 0.0
            filled(weights[state * rows.actions :], rows.actions, 0.0)


def _may_gain(rows: Rows, weights: Floats, state: int) -> bool:
    size = mean_under(rows, weights, state, rows.size)
    rounding = (rows.rounding.reward + 2 * rows.rounding.stored) * size
    return mean_under(rows, weights, state, rows.reward) + rounding > 0


def _find_culprit(
    rows: Rows, weights: Floats, followed: Followed, closed: Flags, progress: Progress
) -> None:
    """A stationary share of n states moves by 2n times the rounding of each probability at most."""
    run = long_run(followed.chain, inflow(followed.chain), no_experience())
    raised = floats(rows.states)
    for state in range(rows.states):
        count = run.parts.size(run.parts.label[state])
        share = rows.rounding.reward + 4 * count * rows.rounding.stored + _GAIN_ACCURACY
        raised[state] = followed.reward[state] + share * mean_under(rows, weights, state, rows.size)
    gain = gains(run, raised)
    for state in range(rows.states - 1, -1, -1):
        is_losing = gain[state] < 0 and run.solved
        if closed[state] and _may_gain(rows, weights, state) and not is_losing:
            progress.stuck, progress.culprit = True, state
