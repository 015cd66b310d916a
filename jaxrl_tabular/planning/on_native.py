"""The `native` engine: hands an MDP's arrays to the routines, and takes their results."""

import dataclasses
from collections.abc import Container
from typing import Any, ClassVar

import numpy as np

from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.compiler.routines import ForDerivative
from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.native.chains import batch, equations, stages
from jaxrl_tabular.native.chains.reading import Table
from jaxrl_tabular.native.control import average_reward, distributions, induction, total_reward
from jaxrl_tabular.planning.tables import table_and_steps, table_of
from jaxrl_tabular.xla.watching import Watch

_MOST_IN_A_LANE = 2**16  # Outcomes and results. With more, a batch outgrows the cache.


@dataclasses.dataclass(frozen=True)
class Native:
    """Its methods are those of `planning.engines.Engine`."""

    name: ClassVar[str] = "native"
    choices: ClassVar[Container[Choice]] = {
        Choice.GREEDY,
        Choice.SOFT,
        Choice.EXPLORING,
        Choice.ACTIONS,
        Choice.PROBABILITIES,
    }
    keeps_factors: bool = False  # An estimate that may stand in for another engine's cannot.

    def total_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, request: Request, watch: Watch
    ) -> tuple[Any, Estimate]:
        answer = total_estimate(mdp, request)
        table = table_of(mdp)
        is_matrix = table.states <= batch.LARGEST_MATRIX and _fits_in_lanes(table)
        keeps = self.keeps_factors and is_matrix
        if rule.choice == Choice.GREEDY:
            # Passes over one larger model's graph are as quick as lanes.
            in_lanes = is_matrix and request.method in (Method.ADAPTIVE, Method.VALUE_ITERATION)
            status, found = filled(
                total_reward.optimise, table, goal, request, answer, in_lanes=in_lanes
            )
        else:
            routine = total_reward.evaluate if rule.is_given() else total_reward.mix
            if rule.is_given():
                room = to_fill((table.states * (table.states + 1) if keeps else 1,), float_type())
                answer.factors = ForDerivative(is_there=keeps, room=room)
            status, found = filled(
                routine, table, goal, rule, request, answer, in_lanes=_eliminates_in_lanes(table)
            )
        found.advantage = found.advantage if request.keeps_advantage else None
        found.factors = found.factors if keeps else None
        return status, found

    def average_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, watch: Watch
    ) -> tuple[Any, Estimate]:
        pairs, number = mdp.legal.shape, float_type()
        answer = Estimate(
            values=to_fill(pairs[:1], number),
            q=to_fill(pairs, number),
            policy=to_fill(pairs[:1], np.int32),
            error_bound=to_fill((), number),
            iterations=to_fill((), np.int32),
            culprits=to_fill((2,), np.int32),
            advantage=to_fill(pairs, number),
            gains=to_fill(pairs[:1], number),
            bias_error_bound=to_fill((), number),
        )
        if rule.is_given():
            return filled(average_reward.evaluate, table_of(mdp), goal, rule, answer)
        return filled(average_reward.optimise, table_of(mdp), goal, answer)

    def finite_horizon(
        self,
        mdp: MDP,
        rule: Rule,
        goal: Goal,
        final: Any,
        horizon: int,
        keeps_advantage: bool,
        watch: Watch,
    ) -> tuple[Any, Estimate]:
        has_advantage = keeps_advantage or rule.is_soft()
        answer = horizon_estimate(mdp, rule, horizon, keeps_advantage)
        model = table_and_steps(mdp, horizon)
        status, found = filled(
            induction.induct,
            *model,
            goal,
            rule,
            final,
            keeps_advantage,
            answer,
            in_lanes=_fits_in_lanes(model[0], horizon),
        )
        found.advantage = found.advantage if has_advantage else None
        found.probabilities = found.probabilities if rule.is_soft() else None
        return status, found

    def policy_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        arguments = weights, transpose, given, to_fill(given.shape, given.dtype)
        status, (answer,) = _on_chain(equations.solve_equations, mdp, *arguments)
        return status, answer

    def stage_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        arguments = weights, transpose, given, to_fill(given.shape, given.dtype)
        status, (answer,) = _on_stages(stages.add_up, mdp, len(weights), *arguments)
        return status, answer

    def loops(self, mdp: MDP, rule: Rule) -> Any:
        marks = to_fill((mdp.num_states,), bool)
        status, found = _on_chain(distributions.mark_loops, mdp, rule, mdp.start, marks, marks)
        return status, tuple(found)

    def stationary(self, mdp: MDP, rule: Rule) -> Any:
        results = (to_fill((mdp.num_states,), dtype) for dtype in (float_type(), np.int32))
        status, found = _on_chain(distributions.stationary, mdp, rule, mdp.start, *results)
        return status, tuple(found)

    def classes(self, mdp: MDP, rule: Rule) -> Any:
        status, (_, pins) = self.stationary(mdp, rule)
        return status, pins

    def stage_visits(self, mdp: MDP, rule: Rule, start: Any, horizon: int) -> Any:
        like = to_fill((horizon, *mdp.legal.shape[-2:]), float_type())
        status, (visits,) = _on_stages(stages.visit, mdp, horizon, rule, start, like)
        return status, visits


def transposed_again(mdp: MDP, weights: Any, factors: Any, given: Any) -> tuple[Any, Any]:
    """`Native.policy_equations`, transposed, with the factors of an estimate for these weights."""
    arguments = *weights.shape, weights, factors, given, to_fill(given.shape, given.dtype)
    status, (answer,) = _on_chain(equations.solve_transposed_again, mdp, *arguments)
    return status, answer


def _fits_in_lanes(table: Table, horizon: int = 1) -> bool:
    size = (
        table.states * table.actions * table.longest + horizon * table.step_states * table.actions
    )
    return size <= _MOST_IN_A_LANE


def _eliminates_in_lanes(table: Table) -> bool:
    return table.states <= batch.MOST_STATES and _fits_in_lanes(table)


def _on_chain(routine: Any, mdp: MDP, *arguments: Any) -> tuple[Any, list[Any]]:
    table = table_of(mdp)
    return run(routine, table, *arguments, in_lanes=_eliminates_in_lanes(table))


def _on_stages(routine: Any, mdp: MDP, horizon: int, *arguments: Any) -> tuple[Any, list[Any]]:
    table, steps = table_and_steps(mdp, horizon)
    return run(routine, table, steps, *arguments, in_lanes=_fits_in_lanes(table, horizon))


def total_estimate(mdp: MDP, request: Request) -> Estimate:
    pairs, number = mdp.legal.shape, float_type()
    return Estimate(
        values=to_fill(pairs[:1], number),
        q=to_fill(pairs, number),
        policy=to_fill(pairs[:1], np.int32),
        error_bound=to_fill((), number),
        state_bounds=to_fill(pairs[:1], number),
        iterations=to_fill((), np.int32),
        method=to_fill((), np.int32),
        culprits=to_fill((2,), np.int32),
        endless=to_fill(pairs[:1], bool),
        advantage=to_fill(pairs if request.keeps_advantage else (1,), number),
    )


def horizon_estimate(mdp: MDP, rule: Rule, horizon: int, keeps_advantage: bool) -> Estimate:
    shape, number = (horizon, *mdp.legal.shape[-2:]), float_type()
    has_advantage = keeps_advantage or rule.is_soft()
    return Estimate(
        values=to_fill((horizon + 1, shape[1]), number),
        q=to_fill(shape, number),
        policy=to_fill(shape[:2], np.int32),
        error_bound=to_fill((), number),
        advantage=to_fill(shape if has_advantage else (1,), number),
        probabilities=to_fill(shape if rule.is_soft() else (1,), number),
    )


def filled(routine: Any, *arguments: Any, in_lanes: bool = False) -> tuple[Any, Estimate]:
    """The last argument is the estimate to fill."""
    status, arrays = run(routine, *arguments, in_lanes=in_lanes)
    names = (name for name, array in vars(arguments[-1]).items() if array is not None)
    return status, Estimate(**dict(zip(names, arrays, strict=True)))
