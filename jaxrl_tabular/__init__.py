"""Fast, exact tabular reinforcement learning on JAX."""

from jaxrl_tabular import envs
from jaxrl_tabular.alias import Categorical
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.formats.csv_model import from_csv
from jaxrl_tabular.formats.function import from_function
from jaxrl_tabular.formats.grid import from_grid
from jaxrl_tabular.formats.gymnasium import from_gymnasium, to_gymnasium
from jaxrl_tabular.formats.matrices import from_dense, from_sparse, to_dense
from jaxrl_tabular.formats.outcomes import from_outcomes
from jaxrl_tabular.formats.storage import load_mdp, save_mdp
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
from jaxrl_tabular.planning.average_reward import AverageSolution, average_reward
from jaxrl_tabular.planning.distributions import occupancy, stationary_distribution
from jaxrl_tabular.planning.estimate import ConvergenceError
from jaxrl_tabular.planning.finite_horizon import HorizonSolution, finite_horizon
from jaxrl_tabular.planning.operators import (
    action_values,
    bellman_backup,
    greedy_policy,
    is_proper,
    state_values,
)
from jaxrl_tabular.planning.solvers import (
    Evaluation,
    Solution,
    evaluate,
    modified_policy_iteration,
    policy_iteration,
    soft_value_iteration,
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
    "AverageSolution",
    "Categorical",
    "ConvergenceError",
    "EpsilonGreedy",
    "EpsilonGreedyQ",
    "Evaluation",
    "Exploration",
    "HorizonSolution",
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
    "action_values",
    "average_reward",
    "bellman_backup",
    "envs",
    "evaluate",
    "finite_horizon",
    "from_csv",
    "from_dense",
    "from_function",
    "from_grid",
    "from_gymnasium",
    "from_outcomes",
    "from_sparse",
    "greedy_policy",
    "is_proper",
    "load_mdp",
    "modified_policy_iteration",
    "occupancy",
    "policy_iteration",
    "save_mdp",
    "soft_value_iteration",
    "solve",
    "state_values",
    "static",
    "stationary_distribution",
    "sweep",
    "to_dense",
    "to_gymnasium",
    "train",
    "value_iteration",
]
