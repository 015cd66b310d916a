from . import envs, plot, stats
from .compiler.ir import Unsupported
from .compiler.launch.ffi import register_kernel_handler
from .core.elementary import exp, log
from .core.numerics import lookup, pairwise_sum
from .core.structs import Struct, static
from .formats.afterstates import from_afterstates
from .formats.csv_model import from_csv
from .formats.dynamics import from_dynamics
from .formats.function import from_function
from .formats.grid import from_grid
from .formats.gymnasium import from_gymnasium, to_gymnasium
from .formats.kronecker import Kronecker
from .formats.matrices import from_dense, from_pairs, from_sparse, to_dense
from .formats.model_files import load_mdp, save_mdp
from .formats.outcomes import from_outcomes
from .formats.payoffs import from_payoffs
from .formats.simulator import from_simulator
from .learners.averaging import PolyakAveraging
from .learners.differential_q import DifferentialQLearning
from .learners.double_q import DoubleQLearning
from .learners.dyna_q import DynaQ
from .learners.dyna_q_plus import DynaQPlus
from .learners.linear import GTD2, TDC, TDRC, EmphaticTD, LinearTD
from .learners.maxmin_q import MaxminQLearning
from .learners.monte_carlo import MonteCarloControl, MonteCarloPrediction
from .learners.n_step import NStepSarsa, NStepTD
from .learners.one_step import TD, ExpectedSarsa, QLearning, Sarsa
from .learners.optimistic_q import OptimisticQLearning
from .learners.parts.clock import Clock
from .learners.parts.estimates import Estimates
from .learners.parts.exploration import (
    UCB,
    EpsilonGreedy,
    Exploration,
    Softmax,
    best_actions,
    best_value,
    pick_evenly,
)
from .learners.parts.returns import Return
from .learners.parts.schedules import Constant, Exponential, Harmonic, Linear, Polynomial, Schedule
from .learners.parts.tabular import OffPolicy, OnPolicy, Prediction, TableLearner
from .learners.policy_gradient import ActorCritic, Reinforce
from .learners.protocol import Learner, SynchronousLearner
from .learners.psrl import PSRL
from .learners.retrace import Retrace, TreeBackup
from .learners.speedy_q import SpeedyQLearning
from .learners.synchronous_q import SynchronousQLearning
from .learners.traces import QLambda, SarsaLambda, TDLambda
from .learners.ucbvi import UCBVI
from .learners.ucrl2 import UCRL2
from .learners.wrapper import Wrapper
from .metrics.projection import td_fixed_point
from .model.alias import Categorical
from .model.ambiguity import Ambiguity, CVaR, Intervals, KLBall, L1Ball
from .model.game import Game
from .model.mdp import MDP
from .model.sampler import Observation, Sampler, Transition
from .model.targets import (
    AverageRewardQ,
    EpsilonGreedyQ,
    HorizonPolicy,
    LinearValues,
    OptimalPolicy,
    OptimalQ,
    PolicyQ,
    PolicyValues,
    Target,
)
from .model.task import Task
from .offline.empirical import from_experience
from .offline.importance import off_policy_value
from .planning.average_reward import AverageSolution, average_reward
from .planning.constrained.solver import ConstrainedSolution, solve_constrained
from .planning.distributions import is_proper, occupancy, stationary_distribution
from .planning.finite_horizon import HorizonSolution, finite_horizon
from .planning.operators import (
    action_values,
    bellman_backup,
    greedy_policy,
    state_values,
)
from .planning.results import ConvergenceError
from .planning.solvers import (
    Evaluation,
    Solution,
    evaluate,
    modified_policy_iteration,
    policy_iteration,
    soft_value_iteration,
    solve,
    value_iteration,
)
from .runs.own_metrics import Snapshot
from .runs.protocol_check import LearnerReport, check_learner
from .runs.replay import replay
from .runs.rollout import Rollout, rollout
from .runs.run import Run
from .runs.selection import METRICS
from .runs.training import train
from .runs.until import StablePolicy
from .sweeps.describing import sweep_arguments
from .sweeps.halving import Search, successive_halving
from .sweeps.merging import merge
from .sweeps.saving import load_results, save_results
from .sweeps.sweep import sweep

__version__: str
__all__ = [
    "GTD2",
    "MDP",
    "METRICS",
    "PSRL",
    "TD",
    "TDC",
    "TDRC",
    "UCB",
    "UCBVI",
    "UCRL2",
    "ActorCritic",
    "Ambiguity",
    "AverageRewardQ",
    "AverageSolution",
    "CVaR",
    "Categorical",
    "Clock",
    "Constant",
    "ConstrainedSolution",
    "ConvergenceError",
    "DifferentialQLearning",
    "DoubleQLearning",
    "DynaQ",
    "DynaQPlus",
    "EmphaticTD",
    "EpsilonGreedy",
    "EpsilonGreedyQ",
    "Estimates",
    "Evaluation",
    "ExpectedSarsa",
    "Exploration",
    "Exponential",
    "Game",
    "Harmonic",
    "HorizonPolicy",
    "HorizonSolution",
    "Intervals",
    "KLBall",
    "Kronecker",
    "L1Ball",
    "Learner",
    "LearnerReport",
    "Linear",
    "LinearTD",
    "LinearValues",
    "MaxminQLearning",
    "MonteCarloControl",
    "MonteCarloPrediction",
    "NStepSarsa",
    "NStepTD",
    "Observation",
    "OffPolicy",
    "OnPolicy",
    "OptimalPolicy",
    "OptimalQ",
    "OptimisticQLearning",
    "PolicyQ",
    "PolicyValues",
    "PolyakAveraging",
    "Polynomial",
    "Prediction",
    "QLambda",
    "QLearning",
    "Reinforce",
    "Retrace",
    "Return",
    "Rollout",
    "Run",
    "Sampler",
    "Sarsa",
    "SarsaLambda",
    "Schedule",
    "Search",
    "Snapshot",
    "Softmax",
    "Solution",
    "SpeedyQLearning",
    "StablePolicy",
    "Struct",
    "SynchronousLearner",
    "SynchronousQLearning",
    "TDLambda",
    "TableLearner",
    "Target",
    "Task",
    "Transition",
    "TreeBackup",
    "Unsupported",
    "Wrapper",
    "action_values",
    "average_reward",
    "bellman_backup",
    "best_actions",
    "best_value",
    "check_learner",
    "envs",
    "evaluate",
    "exp",
    "finite_horizon",
    "from_afterstates",
    "from_csv",
    "from_dense",
    "from_dynamics",
    "from_experience",
    "from_function",
    "from_grid",
    "from_gymnasium",
    "from_outcomes",
    "from_pairs",
    "from_payoffs",
    "from_simulator",
    "from_sparse",
    "greedy_policy",
    "is_proper",
    "load_mdp",
    "load_results",
    "log",
    "lookup",
    "merge",
    "modified_policy_iteration",
    "occupancy",
    "off_policy_value",
    "pairwise_sum",
    "pick_evenly",
    "plot",
    "policy_iteration",
    "register_kernel_handler",
    "replay",
    "rollout",
    "save_mdp",
    "save_results",
    "soft_value_iteration",
    "solve",
    "solve_constrained",
    "state_values",
    "static",
    "stationary_distribution",
    "stats",
    "successive_halving",
    "sweep",
    "sweep_arguments",
    "td_fixed_point",
    "to_dense",
    "to_gymnasium",
    "train",
    "value_iteration",
]
