"""Fast, exact tabular reinforcement learning on JAX."""

from jaxrl_tabular.alias import Categorical
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.importers.gymnasium import from_gymnasium
from jaxrl_tabular.importers.outcomes import from_outcomes
from jaxrl_tabular.learners.exploration import EpsilonGreedy, Exploration
from jaxrl_tabular.learners.protocol import (
    EpsilonGreedyQ,
    Learner,
    OptimalQ,
    PolicyValues,
    Target,
    Task,
)
from jaxrl_tabular.learners.q_learning import QLearning
from jaxrl_tabular.learners.sarsa import Sarsa
from jaxrl_tabular.learners.td import TD
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.planning.solvers import (
    ConvergenceError,
    Evaluation,
    Solution,
    evaluate,
    solve,
    value_iteration,
)
from jaxrl_tabular.runs.training import Run, train
from jaxrl_tabular.sampler import Observation, Sampler, Transition
from jaxrl_tabular.structs import Struct, static
from jaxrl_tabular.sweeps.sweep import sweep

__all__ = [
    "MDP",
    "TD",
    "Categorical",
    "ConvergenceError",
    "EpsilonGreedy",
    "EpsilonGreedyQ",
    "Evaluation",
    "Exploration",
    "Learner",
    "Observation",
    "OptimalQ",
    "PolicyValues",
    "QLearning",
    "Run",
    "Sampler",
    "Sarsa",
    "Solution",
    "Struct",
    "Target",
    "Task",
    "Transition",
    "Unsupported",
    "evaluate",
    "from_gymnasium",
    "from_outcomes",
    "solve",
    "static",
    "sweep",
    "train",
    "value_iteration",
]
