"""Fast, exact tabular reinforcement learning on JAX."""

from jaxrl_tabular import envs
from jaxrl_tabular.alias import Categorical
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.elementary import exp, log
from jaxrl_tabular.experience.replay import replay
from jaxrl_tabular.experience.rollout import Rollout, rollout
from jaxrl_tabular.formats.csv_model import from_csv
from jaxrl_tabular.formats.function import from_function
from jaxrl_tabular.formats.grid import from_grid
from jaxrl_tabular.formats.gymnasium import from_gymnasium, to_gymnasium
from jaxrl_tabular.formats.matrices import from_dense, from_sparse, to_dense
from jaxrl_tabular.formats.outcomes import from_outcomes
from jaxrl_tabular.formats.storage import load_mdp, save_mdp
from jaxrl_tabular.learners.clock import Clock
from jaxrl_tabular.learners.differential_q import DifferentialQLearning
from jaxrl_tabular.learners.double_q import DoubleQLearning
from jaxrl_tabular.learners.dyna_q import DynaQ
from jaxrl_tabular.learners.exploration import UCB, EpsilonGreedy, Exploration, Softmax
from jaxrl_tabular.learners.monte_carlo import MonteCarloControl, MonteCarloPrediction
from jaxrl_tabular.learners.n_step import NStepSarsa, NStepTD
from jaxrl_tabular.learners.one_step import TD, ExpectedSarsa, QLearning, Sarsa
from jaxrl_tabular.learners.policy_gradient import ActorCritic, Reinforce
from jaxrl_tabular.learners.protocol import Learner, SynchronousLearner
from jaxrl_tabular.learners.psrl import PSRL
from jaxrl_tabular.learners.schedules import (
    Constant,
    Exponential,
    Harmonic,
    Linear,
    Polynomial,
    Schedule,
)
from jaxrl_tabular.learners.synchronous_q import SynchronousQLearning
from jaxrl_tabular.learners.targets import (
    AverageRewardQ,
    EpsilonGreedyQ,
    HorizonPolicy,
    OptimalPolicy,
    OptimalQ,
    PolicyValues,
    Target,
)
from jaxrl_tabular.learners.task import Task
from jaxrl_tabular.learners.traces import QLambda, SarsaLambda, TDLambda
from jaxrl_tabular.learners.ucbvi import UCBVI
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.metrics.own import Snapshot
from jaxrl_tabular.metrics.selection import METRICS
from jaxrl_tabular.numerics import pairwise_sum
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
from jaxrl_tabular.records.netcdf import load_results, save_results
from jaxrl_tabular.runs.protocol_check import LearnerReport, check_learner
from jaxrl_tabular.runs.run import Run
from jaxrl_tabular.runs.training import train
from jaxrl_tabular.sampler import Observation, Sampler, Transition
from jaxrl_tabular.structs import Struct, static
from jaxrl_tabular.sweeps.describing import sweep_arguments
from jaxrl_tabular.sweeps.merging import merge
from jaxrl_tabular.sweeps.sweep import sweep

__all__ = [
    "MDP",
    "METRICS",
    "PSRL",
    "TD",
    "UCB",
    "UCBVI",
    "ActorCritic",
    "AverageRewardQ",
    "AverageSolution",
    "Categorical",
    "Clock",
    "Constant",
    "ConvergenceError",
    "DifferentialQLearning",
    "DoubleQLearning",
    "DynaQ",
    "EpsilonGreedy",
    "EpsilonGreedyQ",
    "Evaluation",
    "ExpectedSarsa",
    "Exploration",
    "Exponential",
    "Harmonic",
    "HorizonPolicy",
    "HorizonSolution",
    "Learner",
    "LearnerReport",
    "Linear",
    "MonteCarloControl",
    "MonteCarloPrediction",
    "NStepSarsa",
    "NStepTD",
    "Observation",
    "OptimalPolicy",
    "OptimalQ",
    "PolicyValues",
    "Polynomial",
    "QLambda",
    "QLearning",
    "Reinforce",
    "Rollout",
    "Run",
    "Sampler",
    "Sarsa",
    "SarsaLambda",
    "Schedule",
    "Snapshot",
    "Softmax",
    "Solution",
    "Struct",
    "SynchronousLearner",
    "SynchronousQLearning",
    "TDLambda",
    "Target",
    "Task",
    "Transition",
    "Unsupported",
    "action_values",
    "average_reward",
    "bellman_backup",
    "check_learner",
    "envs",
    "evaluate",
    "exp",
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
    "load_results",
    "log",
    "merge",
    "modified_policy_iteration",
    "occupancy",
    "pairwise_sum",
    "policy_iteration",
    "replay",
    "rollout",
    "save_mdp",
    "save_results",
    "soft_value_iteration",
    "solve",
    "state_values",
    "static",
    "stationary_distribution",
    "sweep",
    "sweep_arguments",
    "to_dense",
    "to_gymnasium",
    "train",
    "value_iteration",
]
