"""Planning with an `ambiguity`: its checks, its engines, and the errors that name a cause."""

from typing import Any

import numpy as np

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.contract.request import Request
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.core import checks
from jaxrl_tabular.model.ambiguity import Ambiguity
from jaxrl_tabular.model.ambiguity.protocol import Bounded
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.steps import at_step, varies
from jaxrl_tabular.planning.engines import Attempt, Engines, chosen_for_nature
from jaxrl_tabular.xla.robust.nature import Nature
from jaxrl_tabular.xla.watching import Watch

Question = tuple[Rule, Goal, Any, int, bool, Watch]  # As for `Engine.finite_horizon`


def nature_of(ambiguity: Any, mdp: MDP) -> Nature | None:
    if ambiguity is None:
        return None
    if not isinstance(ambiguity, Ambiguity):
        raise TypeError(
            "ambiguity must be an L1Ball, KLBall, Intervals or CVaR, or an instance of your own "
            f"subclass of Ambiguity, not {ambiguity!r:.60}"
        )
    if not mdp.storage.has_outcomes:
        mdp.storage.listed()  # It raises the error that says why there is no model.
    if isinstance(ambiguity, Bounded):
        ambiguity.require_fit(mdp)
    return Nature.of(ambiguity, mdp.storage)


def total_reward(
    mdp: MDP, nature: Nature, rule: Rule, goal: Goal, request: Request, engine: str, watch: Watch
) -> tuple[Engines, Attempt[Estimate]]:
    """With the engines for its derivatives."""
    if checks.is_known(mdp.discount, 1):
        raise ValueError(
            "ambiguity needs a discount below 1, since nature may keep an episode from ending; "
            "at discount 1, use finite_horizon"
        )
    own, ordinary = chosen_for_nature(engine)
    attempt = Engines(own).attempt(
        lambda _: own.total_reward(mdp, rule, goal, request, watch, nature)
    )
    _require_sound(attempt, mdp, nature)
    return ordinary, attempt


def finite_horizon(
    mdp: MDP, nature: Nature, engine: str, question: Question
) -> tuple[Engines, Attempt[Estimate]]:
    """Likewise."""
    own, ordinary = chosen_for_nature(engine)
    attempt = Engines(own).attempt(lambda _: own.finite_horizon(mdp, *question, nature))
    _require_sound(attempt, mdp, nature)
    return ordinary, attempt


def _require_sound(attempt: Attempt[Estimate], mdp: MDP, nature: Nature) -> None:
    """Raise an error that names the pair for which the set makes no sense, if there is one."""
    if checks.is_traced(attempt.status) or attempt.status != Status.INVALID:
        return
    state, action = np.asarray(attempt.answer.culprits)
    if state < 0:
        return
    for step in reversed(range(len(mdp.legal) if varies(mdp) else 1)):
        own = at_step(mdp, step)
        if own.available[state, action] and (fault := _fault(own, nature, state, action)):
            when = f"at step {step}, " if varies(mdp) else ""
            name = action if mdp.action_names is None else mdp.action_names[action]
            raise ValueError(
                f"{when}in state {mdp.state_name(int(state))!r}, action {name}: {fault}"
            )


def _fault(mdp: MDP, nature: Nature, state: Any, action: Any) -> str | None:
    row = mdp.storage.row(state, action, mdp.storage.shape[2])
    probability, reward = np.asarray(row.probability), np.asarray(row.reward)
    if nature.goes_anywhere and len(distinct := np.unique(reward[probability > 0])) > 1:
        return (
            "with anywhere=True, a reward must not depend on the outcome, but this pair pays "
            f"{distinct[0]:g} or {distinct[-1]:g}; give the model rewards of shape "
            "[states, actions]"
        )
    return nature.groups[0].ambiguity.fault(probability, state, action)
