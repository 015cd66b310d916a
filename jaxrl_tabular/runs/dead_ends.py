"""A learner needs finite rewards, so it is refused a model in which it can reach a dead end."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.model.feasibility import endangered_states
from jaxrl_tabular.model.mdp import MDP, concrete_if_known
from jaxrl_tabular.model.policies import action_probabilities, checked_policy
from jaxrl_tabular.model.targets import OfPolicy
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.model.validity import is_valid, spoiled_unless


def _starts_anywhere(learner: Learner) -> bool:
    return learner.is_synchronous or learner.exploring_starts


def _endangered_starts(learner: Learner, mdp: MDP) -> Any:
    """[S]. If it acts by a fixed policy it takes only those actions, and otherwise any."""
    taken: Any = np.ones(mdp.legal.shape, bool)
    target = target_of(learner)
    if isinstance(target, OfPolicy):
        taken = action_probabilities(checked_policy(target.acting, mdp), mdp.num_actions) > 0
    mdp = concrete_if_known(mdp)
    endangered = endangered_states(mdp.storage, mdp.legal, mdp.available, taken)
    return endangered if _starts_anywhere(learner) else endangered & (mdp.start > 0)


def require_no_dead_end(learner: Learner, task: Task) -> None:
    if (mdp := task._model) is None or not task._has_dead_end:
        return
    endangered = _endangered_starts(learner, mdp)
    if checks.is_traced(endangered) or not endangered.any():
        return
    remedy = "let the actions that risk one pay -inf too, so that no update looks at them"
    if _starts_anywhere(learner):
        remedy = "it starts in every state, so use a learner that does not"
    raise ValueError(
        f"from state {mdp.state_name(int(endangered.argmax()))!r}, {type(learner).__name__} can "
        f"reach an infeasible state, which is worth -inf; {remedy}, or give a finite penalty in "
        "place of -inf"
    )


def spoiled_unless_learnable(learner: Learner, task: Task, mdp: MDP) -> MDP:
    """What would be refused gives NaN instead if it is traced."""
    if not (checks.is_traced(mdp) or (task._has_dead_end and checks.is_traced(target_of(learner)))):
        return mdp
    valid = is_valid(mdp) & (mdp.discount <= 1)
    if mdp.storage.has_outcomes and not task.players:  # A game's rewards are finite.
        valid &= ~_endangered_starts(learner, mdp).any()
    return spoiled_unless(valid, mdp)
