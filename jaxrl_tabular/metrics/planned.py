"""Planning for the library's own scores, which stay on the host wherever the model is stored."""

from typing import Any

from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.asking import request_of, rule_of
from jaxrl_tabular.planning.criteria import total_reward
from jaxrl_tabular.planning.engines import Attempt


def engine_for(mdp: MDP) -> str:
    return "native" if mdp.storage.is_listed else "auto"


def evaluated(mdp: MDP, goal: Goal, policy: Any) -> Attempt[Estimate]:
    return total_reward(mdp, rule_of(policy=policy), goal, request_of(), engine_for(mdp))
