"""Picks the method, runs it, and makes the answer differentiable. Nothing here checks or raises."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from jaxrl_tabular.chains.policies import policy_of
from jaxrl_tabular.chains.rows import table_of
from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.mdp import MDP, with_lists
from jaxrl_tabular.planning import gradients
from jaxrl_tabular.planning.estimate import Estimate
from jaxrl_tabular.planning.goal import Goal
from jaxrl_tabular.planning.matrix_free.rounds import Rule
from jaxrl_tabular.planning.matrix_free.total_reward import estimate
from jaxrl_tabular.planning.matrix_free.watching import Watch
from jaxrl_tabular.planning.methods import total_reward
from jaxrl_tabular.planning.methods.policy_iteration import ADAPTIVE, EXACT
from jaxrl_tabular.planning.methods.total_reward import Answer, Start
from jaxrl_tabular.planning.methods.value_iteration import back_up

Request = Literal["fastest", "backups", "exact"] | int  # A number is of sweeps after each pass.
_MOST_BACKUPS, _MOST_UNASKED_BACKUPS = 100_000, 1000  # They crawl, so policy iteration takes over.
_WORTH_AN_ACCELERATOR = 2**20  # Outcomes
_MOST_LISTED = 2**26


def is_computed(mdp: MDP) -> bool:
    return mdp.storage.has_outcomes and not mdp.storage.is_listed


def can_be_listed(mdp: MDP) -> bool:
    return math.prod(mdp.storage.shape) <= _MOST_LISTED


def _is_matrix_free(mdp: MDP, needs_lists: bool = False) -> bool:
    """Lists are better at discount 1, where they cope with loops, so they are made if they fit."""
    if needs_lists or not is_computed(mdp):
        return False
    return not checks.is_known(mdp.discount, 1) or not can_be_listed(mdp)


def _method(mdp: MDP, request: Request) -> tuple[int, int]:
    """The most backups to make as array code, and the `sweeps` of the routine that goes on."""
    if request == "backups":
        return _MOST_BACKUPS, ADAPTIVE
    if request == "fastest":
        large = math.prod(mdp.storage.shape) >= _WORTH_AN_ACCELERATOR
        return _MOST_UNASKED_BACKUPS * (large and machine.platform() != "cpu"), ADAPTIVE
    return 0, EXACT if request == "exact" else request


def optimise(
    mdp: MDP,
    goal: Goal,
    request: Request = "fastest",
    *,
    values: Any = None,
    policy: Any = None,
    order: Any = None,
    advantage: bool = False,
    watch: Watch | None = None,
) -> Estimate:
    """The optimum, from a guess of the `values` or of the `policy`. Passes go in `order`."""
    if _is_matrix_free(mdp, needs_lists=policy is not None or order is not None):
        sweeps = request if isinstance(request, int) else -(request != "backups")
        found = estimate(mdp, goal, Rule(), values, sweeps, watch, advantage)
        return gradients.of_policy(mdp, found.policy, found)
    mdp = with_lists(mdp)
    (backups, sweeps), start = _method(mdp, request), _start(values)
    if backups and not checks.is_known(mdp.discount, 1):
        values = np.zeros(mdp.num_states, float_type()) if values is None else values
        inputs: Any = (
            mdp.unnamed(),
            values,
            goal.tolerance,
            goal.relative,
            np.int32(min(backups, goal.limit)),
        )
        done = back_up(*(lax.stop_gradient(inputs) if checks.is_traced(inputs) else inputs))
        start = dataclasses.replace(_start(done.values), backups=done.count, settled=done.settled)
    if policy is not None:
        start.has_policy, start.policy = True, policy
    if order is not None:
        start.has_order, start.order = True, order
    found = _estimate(total_reward.optimise, mdp, goal, sweeps, start, advantage=advantage)
    return gradients.of_policy(mdp, found.policy, found)


def evaluated(
    mdp: MDP, goal: Goal, policy: Any, values: Any = None, watch: Watch | None = None
) -> Estimate:
    if _is_matrix_free(mdp):
        found = estimate(mdp, goal, Rule(policy=policy), values, -1, watch, False)
    else:
        mdp = with_lists(mdp)
        found = _estimate(total_reward.evaluate, mdp, goal, policy_of(policy), _start(values))
    return gradients.of_policy(mdp, policy, found)


def softened(
    mdp: MDP, goal: Goal, temperature: Any, values: Any = None, watch: Watch | None = None
) -> Estimate:
    """Its `advantage` is the log of the policy."""
    rule = _number(temperature), _number(0)
    if _is_matrix_free(mdp):
        found = estimate(mdp, goal, Rule(temperature=rule[0]), values, -1, watch)
    else:
        mdp = with_lists(mdp)
        found = _estimate(total_reward.mix, mdp, goal, *rule, _start(values), advantage=True)
    return gradients.of_soft_policy(mdp, rule[0], found)


def exploring(mdp: MDP, goal: Goal, epsilon: Any) -> Estimate:
    """The best policy that takes a uniformly random action with chance `epsilon`, above 0."""
    mdp = with_lists(mdp)
    found = _estimate(total_reward.mix, mdp, goal, _number(0), _number(epsilon), _start(None))
    if not checks.is_traced(mdp, epsilon):
        return found
    uniform = mdp.available / jax.numpy.maximum(mdp.available.sum(axis=1, keepdims=True), 1)
    greedy = jax.nn.one_hot(found.policy, mdp.num_actions)
    return gradients.of_policy(mdp, epsilon * uniform + (1 - epsilon) * greedy, found)


def _number(value: Any) -> Any:
    return namespace(*[value] * checks.is_traced(value)).asarray(value, float_type())


def _start(values: Any) -> Start:
    return Start(
        has_values=values is not None,
        values=np.zeros(1, float_type()) if values is None else values,
        has_policy=False,
        policy=np.zeros(1, np.int32),
        has_order=False,
        order=np.zeros(1, np.int32),
        backups=np.int32(0),
        settled=np.False_,
    )


def _estimate(
    routine: Callable[..., int], mdp: MDP, *arguments: Any, advantage: bool = False
) -> Estimate:
    pairs, number = mdp.legal.shape, float_type()
    answer = Answer(
        values=to_fill(pairs[:1], number),
        q=to_fill(pairs, number),
        policy=to_fill(pairs[:1], np.int32),
        state_bounds=to_fill(pairs[:1], number),
        error_bound=to_fill((), number),
        iterations=to_fill((), np.int32),
        method=to_fill((), np.int32),
        culprit=to_fill((), np.int32),
        endless=to_fill(pairs[:1], bool),
        has_advantage=advantage,
        advantage=to_fill(pairs if advantage else (1,), number),
    )
    status, arrays = run(routine, table_of(mdp), *arguments, answer)
    names = (name for name in vars(answer) if name != "has_advantage")
    return Estimate(**dict(zip(names, arrays, strict=True)), converged=np.True_ & (status == 1))
