"""Games with each kind of learner, through each way of making a run, against exact scores."""

from dataclasses import asdict, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from game_oracle import GameModel
from operations import OPERATIONS
from oracles import PlainQ, control

import jaxrl_tabular as jt

HORIZON = 3
PAYOFFS = np.random.default_rng(0).integers(-4, 5, size=(2, 2, 3)) / 2
MIXED = np.tile([0.25, 0.75, 0], (6, 1))
MODELS = {
    "arrays": GameModel.random(0),
    "three players": GameModel.random(1, counts=(2, 3, 2)),
    "deterministic": GameModel.random(2, outcomes=1),
    "undiscounted": replace(GameModel.random(3, ending=0.6, outcomes=4), discount=1),
    "endless": GameModel.random(4, ending=0, time_limit=None),
    "short": GameModel.random(5, time_limit=HORIZON),
    "memory 1": GameModel.repeated(PAYOFFS, 1),
    "memory 2": GameModel.repeated(PAYOFFS, 2),
}


class Case(NamedTuple):
    model: str
    learners: list
    way: str
    options: dict


def thorough(*case):
    return pytest.param(Case(*case), marks=pytest.mark.thorough)


CASES = [
    Case("memory 2", [control(), control(jt.Sarsa)], "sweep", {}),
    thorough("three players", [PlainQ(), jt.ActorCritic(), jt.DynaQ()], "jit", {"engine": "scan"}),
    thorough("deterministic", [jt.QLambda(), jt.MonteCarloControl()], "vmap", {"episodes": 40}),
    thorough("undiscounted", [control(), control(jt.ExpectedSarsa)], "float64", {}),
    thorough("endless", [control(jt.DifferentialQLearning), control()], "plain", {}),
    thorough("short", [jt.UCBVI(horizon=HORIZON), control()], "jit", {}),
    thorough("memory 1", [control(), jt.TD(policy=MIXED)], "grad", {}),
]


def game_of(name, scale=1.0):
    model = MODELS[name]
    if name.startswith("memory"):
        return jt.from_payoffs(scale * PAYOFFS, discount=model.discount, memory=int(name[-1]))
    return jt.Game(**asdict(model) | {"reward": scale * model.reward})


def outcome(case, scale=1.0, seed=0):
    """The tables and the scores. At step 0 every action ties, and later few do."""
    options = {"steps": 2000, "log_points": [0], "seed": seed} | case.options
    run = jt.train(game_of(case.model, scale), case.learners, **options)
    scores = jnp.stack([run.metrics["policy_value"], run.metrics["best_response_gap"]], axis=1)
    return scores, (run.q, run.action_probability)


def outcome_in_its_way(case):
    if case.way == "sweep":
        pair, options = (game_of(case.model), case.learners), {"steps": 2000, "log_points": [0]}
        run = jt.sweep(lambda: pair, {}, seeds=3, tables=True, **options).sel(seed=2)
        return np.stack([run["policy_value"], run["best_response_gap"]], 1), (run["q"].values, None)
    if case.way == "jit":
        return jax.jit(lambda seed: outcome(case, seed=seed))(1)
    if case.way == "vmap":
        found = jax.jit(jax.vmap(lambda scale: outcome(case, scale)))(jnp.array([jnp.nan, 1]))
        assert np.isnan(found[0][0]).all()  # An invalid game spoils only its own run.
        return jax.tree.map(lambda x: x[1], found)
    if case.way == "grad":  # Under the same policies, every score is linear in the payoffs.
        return jax.jit(jax.jacrev(lambda scale: outcome(case, scale), has_aux=True))(1.0)
    with jax.enable_x64(case.way == "float64"):
        return outcome(case)


def exact_scores(case, tables):
    model, targets = MODELS[case.model], [learner.target() for learner in case.learners]
    policies = []
    for player, target in enumerate(targets):
        table = tables[1] if isinstance(target, jt.OptimalPolicy) else tables[0]
        is_fixed = isinstance(target, jt.PolicyValues)
        policies.append(MIXED if is_fixed else model.greedy_policy(player, table[player]))
    if isinstance(targets[0], jt.HorizonPolicy):
        return model.scores_within(HORIZON, policies)
    is_average = [isinstance(target, jt.AverageRewardQ) for target in targets]
    return np.where(is_average, model.gains(policies), model.scores(policies))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.model}, {case.way}")
def test_each_player_has_its_exact_scores(case):
    (first, last), tables = jax.tree.map(np.asarray, outcome_in_its_way(case))
    np.testing.assert_allclose(last, exact_scores(case, tables), atol=1e-5)
    if not isinstance(case.learners[0], jt.UCBVI):  # Its first table is not level.
        level = [None if x is None else np.zeros_like(x) for x in tables]
        np.testing.assert_allclose(first, exact_scores(case, level), atol=1e-5)


def test_a_derivative_by_a_players_exploration_is_refused():
    def reward(epsilon):
        learners = [control(), control(epsilon=epsilon)]
        run = jt.train(game_of("memory 1"), learners, steps=5, metrics="reward", engine="scan")
        return run.metrics["reward"].sum()

    with pytest.raises(NotImplementedError, match=r"QLearning\.exploration\.epsilon"):
        jax.grad(reward)(0.1)


LOG = {"state": [0], "action": [0], "reward": [0.0], "next_state": [0], "terminated": [False]}
ONLY_FOR_MDPS = {
    **{name: lambda game, x=x: x.call(game, "default", "auto") for name, x in OPERATIONS.items()},
    "action_values": lambda game: jt.action_values(game, np.zeros(6)),
    "check_learner": lambda game: jt.check_learner(game, control()),
    "replay": lambda game: jt.replay(control(), LOG, mdp=game),
    "rollout": lambda game: jt.rollout(game, np.zeros(6, int), steps=3),
    "save_mdp": lambda game: jt.save_mdp(game, "never written"),
    "to_dense": lambda game: jt.to_dense(game, layout="SAS"),
    "to_gymnasium": jt.to_gymnasium,
}


@pytest.mark.parametrize("name", ONLY_FOR_MDPS)
def test_what_takes_no_game_says_so(name):
    with pytest.raises(TypeError, match="not a Game, which only train and sweep take"):
        ONLY_FOR_MDPS[name](game_of("memory 1"))
