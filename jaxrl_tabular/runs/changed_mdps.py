"""Makes room for the evidence of a run that goes on in another MDP.

A model-based learner has as many slots for a pair as one MDP has outcomes. After a change, the
pair may have led to more states than that, so it gets a slot for every state.
"""

from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.learners.parts.evidence import Evidence, ModelBased, lists_successors
from jaxrl_tabular.learners.parts.replanning import Plan
from jaxrl_tabular.model.game import Game
from jaxrl_tabular.model.mdp import MDP


def _parts(tree: Any, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in leaves if isinstance(x, kind)]


def keeps_evidence(learner: Any) -> bool:
    return bool(_parts(learner, ModelBased))


def for_several_mdps(learner: Any) -> Any:
    def widened(part: Any) -> Any:
        return part._with_room_for_every_state() if isinstance(part, ModelBased) else part

    return jax.tree.map(widened, learner, is_leaf=lambda x: isinstance(x, ModelBased))


def has_known_another(memory: Any, mdp: Any) -> bool:
    """Whether the memory's evidence needs more room than a new run in this MDP would get."""
    for evidence in _parts(memory, Evidence):
        task, is_listed = evidence.task, evidence.successors is not None
        if not is_listed and lists_successors(task):  # It has been given more room before.
            return True
        if not isinstance(mdp, MDP) or isinstance(mdp, Game) or mdp.legal.shape != task.legal.shape:
            continue
        outcomes = mdp.storage.shape[2]
        if not is_listed and lists_successors(task.replace(max_outcomes=outcomes)):
            return True
        if is_listed and (outcomes != task.max_outcomes or _contradicts(memory, evidence, mdp)):
            return True
    return False


def _contradicts(memory: Any, evidence: Evidence, mdp: MDP) -> bool:
    """Whether a pair is known to have led where this MDP cannot."""
    if checks.is_traced(memory, mdp) or not mdp.storage.has_outcomes:
        return False
    states, actions = mdp.legal.shape
    place = np.nonzero(np.asarray(evidence.arrivals))
    seen = [(place[0] * actions + place[1]) * (states + 1) + np.asarray(evidence.successors)[place]]
    for plan in _parts(memory, Plan):
        pairs, successors = (np.asarray(x, int) for x in (plan.visits.pair, plan.visits.successor))
        seen.append((pairs * (states + 1) + successors)[: int(plan.length)])
    found = mdp.storage.listed().entries(np.asarray(mdp.available))
    reached = np.where(found.terminated, states, found.next_state)
    possible = (found.state.astype(int) * actions + found.action) * (states + 1) + reached
    return not np.isin(np.concatenate(seen), possible).all()
