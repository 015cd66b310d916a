"""Runs an engine on each criterion, and makes its answer differentiable. Nothing here raises."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.planning import gain_gradients, gradients, robust
from jaxrl_tabular.planning.engines import Attempt, chosen
from jaxrl_tabular.planning.worst_model import Ambiguous
from jaxrl_tabular.xla.choices import CHOICES
from jaxrl_tabular.xla.robust.nature import Nature
from jaxrl_tabular.xla.watching import Watch

_UNWATCHED = Watch()


def total_reward(
    mdp: MDP,
    rule: Rule,
    goal: Goal,
    request: Request,
    engine: str,
    watch: Watch = _UNWATCHED,
    ambiguity: Any = None,
) -> Attempt[Estimate]:
    """Discounted or not. A soft rule's `advantage` must be kept, and is the log of its policy."""
    if nature := robust.nature_of(ambiguity, mdp):
        engines, attempt = robust.total_reward(mdp, nature, rule, goal, request, engine, watch)
    else:
        # Lists are better at discount 1, where they cope with loops.
        prefers_lists = not mdp.storage.is_listed and (
            checks.is_known(mdp.discount, 1)
            or request.has_policy
            or request.method == Method.IN_PLACE
        )
        mdp, engines = chosen(engine, mdp, rule, prefers_lists=prefers_lists)
        attempt = engines.attempt(lambda x: x.total_reward(mdp, rule, goal, request, watch))
    if not checks.is_traced(mdp, rule, nature):
        return attempt
    found = attempt.answer
    known = gradients.Known(
        values=found.values,
        q=found.q,
        endless=found.endless,
        converged=attempt.converged,
        factors=found.factors,
    )
    if rule.is_soft():
        known = known.replace(log_policy=found.advantage)
        values, q, logs = gradients.of_soft_policy(engines, mdp.unnamed(), rule.temperature, known)
        return _with(attempt, values=values, q=q, advantage=logs)
    values, q = gradients.of_policy(engines, _model(mdp, nature), _weights(mdp, rule, found), known)
    return _with(attempt, values=values, q=q)


def over_horizon(
    mdp: MDP,
    rule: Rule,
    goal: Goal,
    horizon: int,
    engine: str,
    final: Any = None,
    *,
    keeps_advantage: bool = False,
    watch: Watch = _UNWATCHED,
    ambiguity: Any = None,
) -> Attempt[Estimate]:
    size = 24 * horizon * mdp.num_states * mdp.num_actions
    require_memory(size, f"a horizon of {horizon:,} steps")
    final = np.zeros(mdp.num_states, float_type()) if final is None else final
    question = rule, goal, final, horizon, keeps_advantage, watch
    if nature := robust.nature_of(ambiguity, mdp):
        engines, attempt = robust.finite_horizon(mdp, nature, engine, question)
    else:
        mdp, engines = chosen(engine, mdp, rule, prefers_lists=rule.per_step)
        attempt = engines.attempt(lambda x: x.finite_horizon(mdp, *question))
    if not checks.is_traced(mdp, rule, final, nature):
        return attempt
    found, model = attempt.answer, _model(mdp, nature)
    known = gradients.Known(values=found.values, q=found.q, converged=attempt.converged)
    if rule.is_soft():
        known = known.replace(log_policy=found.advantage, policy=found.probabilities)
        values, q, logs, policy = gradients.of_soft_stages(
            engines, model, rule.temperature, final, known
        )
        return _with(attempt, values=values, q=q, advantage=logs, probabilities=policy)
    weights = jnp.broadcast_to(_weights(mdp, rule, found), found.q.shape)
    values, q = gradients.of_stages(engines, model, weights, final, known)
    return _with(attempt, values=values, q=q)


def long_run(
    mdp: MDP, rule: Rule, goal: Goal, engine: str, watch: Watch = _UNWATCHED
) -> Attempt[Estimate]:
    """The average reward."""
    mdp, engines = chosen(engine, mdp, rule)
    attempt = engines.attempt(lambda x: x.average_reward(mdp, rule, goal, watch))
    if not checks.is_traced(mdp, rule):
        return attempt
    found = attempt.answer
    known = gain_gradients.Known(
        gains=found.gains, bias=found.values, q=found.q, converged=attempt.converged
    )
    mdp = mdp.unnamed()._changed(discount=np.ones((), float_type()), start=None)
    gains, bias, q = gain_gradients.of_policy(engines, mdp, _weights(mdp, rule, found), known)
    return _with(attempt, gains=gains, values=bias, q=q)


def _model(mdp: MDP, nature: Nature | None) -> MDP | Ambiguous:
    return mdp.unnamed() if nature is None else Ambiguous(mdp=mdp.unnamed(), nature=nature)


def _weights(mdp: MDP, rule: Rule, found: Estimate) -> Any:
    """The [S, A] policy that earns the values, and so has their derivative."""
    if rule.is_given() or rule.choice == Choice.GREEDY:
        policy = rule.policy() if rule.is_given() else found.policy
        return action_probabilities(policy, mdp.num_actions)
    rows = found.q.reshape(-1, mdp.num_actions)
    return CHOICES[rule.choice].combine(rule, rows)[1].reshape(found.q.shape)


def _with(attempt: Attempt[Estimate], **arrays: jax.Array) -> Attempt[Estimate]:
    return dataclasses.replace(attempt, answer=dataclasses.replace(attempt.answer, **arrays))
