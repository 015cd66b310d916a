"""The `native` engine: hands an MDP's arrays to the routines, and takes their results."""

import dataclasses
from collections.abc import Container
from typing import Any, ClassVar

import numpy as np

from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.contract.request import Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.steps import varies
from jaxrl_tabular.native.chains import equations, stages
from jaxrl_tabular.native.chains.rows import Table
from jaxrl_tabular.native.control import average_reward, distributions, induction, total_reward
from jaxrl_tabular.xla.watching import Watch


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

    def total_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, request: Request, watch: Watch
    ) -> tuple[Any, Estimate]:
        pairs, number = mdp.legal.shape, float_type()
        answer = Estimate(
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
        if rule.choice == Choice.GREEDY:
            status, found = _filled(total_reward.optimise, table_of(mdp), goal, request, answer)
        else:
            routine = total_reward.evaluate if rule.is_given() else total_reward.mix
            status, found = _filled(routine, table_of(mdp), goal, rule, request, answer)
        found.advantage = found.advantage if request.keeps_advantage else None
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
            gain=to_fill((), number),
            bias_error_bound=to_fill((), number),
        )
        return _filled(average_reward.optimise, table_of(mdp), goal, answer)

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
        shape, number = (horizon, *mdp.legal.shape[-2:]), float_type()
        has_advantage = keeps_advantage or rule.is_soft()
        answer = Estimate(
            values=to_fill((horizon + 1, shape[1]), number),
            q=to_fill(shape, number),
            policy=to_fill(shape[:2], np.int32),
            error_bound=to_fill((), number),
            advantage=to_fill(shape if has_advantage else (1,), number),
            probabilities=to_fill(shape if rule.is_soft() else (1,), number),
        )
        model = _table_and_steps(mdp, horizon)
        status, found = _filled(
            induction.induct, *model, goal, rule, final, keeps_advantage, answer
        )
        found.advantage = found.advantage if has_advantage else None
        found.probabilities = found.probabilities if rule.is_soft() else None
        return status, found

    def policy_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        arguments = table_of(mdp), weights, transpose, given, to_fill(given.shape, given.dtype)
        status, (answer,) = run(equations.solve_equations, *arguments)
        return status, answer

    def stage_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        model, like = _table_and_steps(mdp, len(weights)), to_fill(given.shape, given.dtype)
        status, (answer,) = run(stages.add_up, *model, weights, transpose, given, like)
        return status, answer

    def loops(self, mdp: MDP, rule: Rule) -> Any:
        marks = to_fill((mdp.num_states,), bool)
        status, found = run(distributions.mark_loops, table_of(mdp), rule, mdp.start, marks, marks)
        return status, tuple(found)

    def stationary(self, mdp: MDP, rule: Rule) -> Any:
        results = (to_fill((mdp.num_states,), dtype) for dtype in (float_type(), np.int32))
        status, found = run(distributions.stationary, table_of(mdp), rule, mdp.start, *results)
        return status, tuple(found)

    def stage_visits(self, mdp: MDP, rule: Rule, start: Any, horizon: int) -> Any:
        like = to_fill((horizon, *mdp.legal.shape[-2:]), float_type())
        status, (visits,) = run(stages.visit, *_table_and_steps(mdp, horizon), rule, start, like)
        return status, visits


def _filled(routine: Any, *arguments: Any) -> tuple[Any, Estimate]:
    """The last argument is the estimate to fill."""
    status, arrays = run(routine, *arguments)
    names = (name for name, array in vars(arguments[-1]).items() if array is not None)
    return status, Estimate(**dict(zip(names, arrays, strict=True)))


def table_of(mdp: MDP) -> Table:
    """A model made in float64 gives results in float32 if JAX's x64 mode has ended since."""
    storage = mdp.storage.listed()
    info = np.finfo(min(storage.probability.dtype, float_type()))
    states, actions, longest = storage.shape
    return Table(
        **storage.strides._asdict(),
        states=states,
        step_states=states,
        actions=actions,
        longest=longest,
        next_state=storage.next_state,
        probability=storage.probability,
        reward=storage.reward,
        terminated=storage.terminated,
        legal=mdp.legal,
        discount=mdp.discount,
        rounded=mdp.rounded,
        roundoff=info.epsneg,
        tiny=info.tiny,
        largest=info.max,
    )


def _table_and_steps(mdp: MDP, horizon: int) -> tuple[Table, stages.Steps]:
    discounts, rounded = (checks.numeric_array("it", x) for x in (mdp.discount, mdp.rounded))
    table, states = table_of(mdp), mdp.num_states
    if varies(mdp):
        are_valid = ((discounts >= 0) & (discounts < np.inf)).all()
        discount = namespace(discounts).where(are_valid, discounts[0], np.nan)
        table.states, table.rounded = horizon * states, rounded.max(axis=0)
        table.discount = discount.astype(discounts.dtype)
    each = {"discounts": discounts.reshape(-1), "discount_errors": rounded[..., 2].reshape(-1)}
    return table, stages.Steps(horizon=horizon, states=states, varies=varies(mdp), **each)
