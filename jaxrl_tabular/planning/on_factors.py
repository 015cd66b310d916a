"""The `native` engine for a model from afterstates, which stays factored.

What needs the whole model's graph goes to the ordinary routines: total reward at discount 1, and
average reward. They get its lists if those are small, and otherwise its `model.layers`.
"""

import dataclasses
import math
from collections.abc import Callable, Container
from typing import Any, ClassVar

import numpy as np
from jax import lax

from jaxrl_tabular.compiler.launch.blocks import blocks_of
from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.goal import SLACK, Goal
from jaxrl_tabular.contract.request import MAX_ITERATIONS, Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.layers import bytes_in_layers, in_layers, steps_for_one
from jaxrl_tabular.model.mdp import MDP, with_lists
from jaxrl_tabular.model.sharing import Shared
from jaxrl_tabular.model.steps import varies
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.lists import BYTES_TO_LIST
from jaxrl_tabular.native.factored import distributions, equations, induction, total_reward
from jaxrl_tabular.native.factored.table import FactoredTable, Layout
from jaxrl_tabular.planning.on_native import Native, filled, horizon_estimate, total_estimate
from jaxrl_tabular.xla.factored import request_on_factors
from jaxrl_tabular.xla.watching import Watch

# In improvements. Good news then crawls along a chain, which the ordinary routines cope with.
_PATIENCE = 64
_MOST_IN_LANES = 2**12  # Outcomes


def stays_factored(mdp: MDP, rule: Rule) -> bool:
    """Under `vmap`, the lists of a tiny model get a lane each, which its factors would not."""
    if not isinstance(storage := mdp.storage, Factored):
        return False
    is_tiny = storage.is_listed and math.prod(storage.shape) <= _MOST_IN_LANES
    return not is_tiny or varies(mdp) or not checks.is_traced(mdp, rule)


def _lists_serve(mdp: MDP) -> bool:
    storage: Any = mdp.storage
    return storage.is_listed or BYTES_TO_LIST * math.prod(storage.shape) <= bytes_in_layers(storage)


@dataclasses.dataclass(frozen=True)
class Discounted:
    """Total reward below discount 1."""

    name: ClassVar[str] = "native"

    def total_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, request: Request, watch: Watch
    ) -> tuple[Any, Estimate]:
        is_hasty = request.method == Method.ADAPTIVE and mdp.storage.is_listed
        patience = _PATIENCE if is_hasty else max(goal.limit, MAX_ITERATIONS)
        arguments = factored_table(mdp), goal, rule, request, patience, total_estimate(mdp, request)
        status, found = filled(total_reward.plan, *arguments)
        found.advantage = found.advantage if request.keeps_advantage else None
        return status, found


@dataclasses.dataclass(frozen=True)
class Ordinary:
    """Total reward at any discount, by the ordinary routines."""

    name: ClassVar[str] = "native"

    def total_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, request: Request, watch: Watch
    ) -> tuple[Any, Estimate]:
        mdp = lax.stop_gradient(mdp.unnamed()) if checks.is_traced(mdp) else mdp
        if _lists_serve(mdp):
            return Native().total_reward(with_lists(mdp), rule, goal, request, watch)
        states, layered = mdp.num_states, in_layers(mdp)
        request = dataclasses.replace(
            request,
            values=_extended(request.values, layered) if request.has_values else request.values,
            policy=_extended(request.policy, layered) if request.has_policy else request.policy,
        )
        rule = _rule_in_layers(rule, layered)
        status, found = Native().total_reward(layered, rule, goal, request, watch)
        found = _of_first_states(found, states)
        return status, dataclasses.replace(found, error_bound=found.state_bounds.max())


def _extended(by_state: Any, layered: MDP, row: Any = 0) -> Any:
    xp = checks.namespace_for(by_state)
    rest = xp.broadcast_to(row, (layered.num_states - len(by_state), *by_state.shape[1:]))
    return xp.concatenate([by_state, rest.astype(by_state.dtype)])


def _rule_in_layers(rule: Rule, layered: MDP) -> Rule:
    if rule.choice == Choice.ACTIONS:
        return dataclasses.replace(rule, actions=_extended(rule.actions, layered))
    if rule.choice == Choice.PROBABILITIES:
        first_action = np.arange(layered.num_actions) == 0
        weights = _extended(rule.probabilities, layered, first_action)
        return dataclasses.replace(rule, probabilities=weights)
    return rule


def _of_first_states(found: Estimate, states: int) -> Estimate:
    names = "values", "q", "policy", "state_bounds", "endless", "advantage", "gains"
    arrays = {name: x[:states] for name in names if (x := getattr(found, name)) is not None}
    return dataclasses.replace(found, **arrays, culprits=found.culprits.clip(max=states - 1))


@dataclasses.dataclass(frozen=True)
class OnFactors:
    """Its methods are those of `planning.engines.Engine`."""

    name: ClassVar[str] = "native"
    choices: ClassVar[Container[Choice]] = Native.choices
    in_turn: Callable[..., Any]  # `Engines.attempt`, of `Discounted` and then `Ordinary`

    def total_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, request: Request, watch: Watch
    ) -> tuple[Any, Estimate]:
        request = request_on_factors(mdp, request)
        if checks.is_known(mdp.discount, 1) or request.method == Method.IN_PLACE:
            return Ordinary().total_reward(mdp, rule, goal, request, watch)
        attempt = self.in_turn(lambda x: x.total_reward(mdp, rule, goal, request, watch))
        return attempt.status, attempt.answer

    def average_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, watch: Watch
    ) -> tuple[Any, Estimate]:
        if _lists_serve(mdp):
            return Native().average_reward(with_lists(mdp), rule, goal, watch)
        steps = steps_for_one(mdp.storage)  # type: ignore[arg-type]
        goal = dataclasses.replace(goal, tolerance=goal.tolerance / (steps + 1))
        layered = in_layers(mdp)
        status, found = Native().average_reward(
            layered, _rule_in_layers(rule, layered), goal, watch
        )
        found = _of_first_states(found, mdp.num_states)
        # The bound covers one rounding of the gain, and the product adds another.
        bound = found.error_bound * (SLACK * (steps + 1))
        return status, dataclasses.replace(found, gains=found.gains * steps, error_bound=bound)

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
        answer = horizon_estimate(mdp, rule, horizon, keeps_advantage)
        model = factored_table(mdp), horizon
        status, found = filled(induction.induct, *model, goal, rule, final, keeps_advantage, answer)
        found.advantage = found.advantage if keeps_advantage or rule.is_soft() else None
        found.probabilities = found.probabilities if rule.is_soft() else None
        return status, found

    def policy_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        arguments = weights, transpose, given, to_fill(given.shape, given.dtype)
        status, (answer,) = run(equations.solve_equations, factored_table(mdp), *arguments)
        return status, answer

    def stage_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        arguments = weights, transpose, given, to_fill(given.shape, given.dtype)
        model = factored_table(mdp), len(weights)
        status, (answer,) = run(equations.add_up, *model, *arguments)
        return status, answer

    def loops(self, mdp: MDP, rule: Rule) -> Any:
        table, marks = factored_table(mdp), to_fill((mdp.num_states,), bool)
        status, found = run(distributions.mark_loops, table, rule, mdp.start, marks, marks)
        return status, tuple(found)

    def stationary(self, mdp: MDP, rule: Rule) -> Any:
        results = (to_fill((mdp.num_states,), dtype) for dtype in (float_type(), np.int32))
        table = factored_table(mdp)
        status, found = run(distributions.stationary, table, rule, mdp.start, *results)
        return status, tuple(found)

    classes = Native.classes

    def stage_visits(self, mdp: MDP, rule: Rule, start: Any, horizon: int) -> Any:
        like = to_fill((horizon, *mdp.legal.shape[-2:]), float_type())
        model = factored_table(mdp), horizon
        status, (visits,) = run(distributions.visit, *model, rule, start, like)
        return status, visits


def factored_table(mdp: MDP) -> FactoredTable:
    storage: Any = mdp.storage
    parts = storage.afterstate, storage.reward, storage.transition
    afterstate, reward, transition = parts if varies(mdp) else (Shared.of([x]) for x in parts)
    layers = [*transition.items[0].layers()]
    matrices = [matrix for product in transition.items for matrix in product.matrices]
    blocks = (np.array(transition.which)[:, None] * len(layers) + np.arange(len(layers))).ravel()
    strides = [x.matrix.strides for x in layers]
    layout = {
        name: [getattr(x, name) for x in layers] for name in ("outer", "rows", "columns", "inner")
    }
    layout |= {
        "width": [x.width for x in strides],
        "is_dense": [x.shares_successors for x in strides],
    }
    info = np.finfo(min(reward.items[0].dtype, float_type()))
    return FactoredTable(
        states=mdp.num_states,
        actions=mdp.num_actions,
        steps=len(reward.which),
        afterstate=blocks_of(afterstate.items, afterstate.which),
        reward=blocks_of(reward.items, reward.which),
        matrices=len(layers),
        layout=Layout(**{name: np.array(x, np.int32) for name, x in layout.items()}),
        next_state=blocks_of([x.next_state for x in matrices], blocks),
        probability=blocks_of([x.probability for x in matrices], blocks),
        offsets=blocks_of([x.strides.offsets for x in matrices], blocks),
        discounts=checks.numeric_array("discount", mdp.discount).reshape(-1),
        rounded=mdp.rounded,
        roundoff=info.epsneg,
        tiny=info.tiny,
        largest=info.max,
    )
