from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from game_oracle import GameModel
from oracles import Model, PlainQ, control
from recording import Recorder, Step
from studies import assert_same_bits

import jaxrl_tabular as jt

MODEL = GameModel.random(0)
DILEMMA = np.array([[[3, 0], [5, 1]], [[3, 5], [0, 1]]])  # Action 0 cooperates.
TIT_FOR_TAT = np.array([0, 0, 1, 1])  # Of player 1


def one_player_game(model):
    arrays = asdict(model) | {"reward": model.reward[None], "legal": [model.legal]}
    return jt.Game(**arrays)


def test_a_game_of_one_player_gives_the_bits_of_its_mdp():
    model, options = Model.random(0), {"steps": 500, "log_points": 3, "seed": 5}
    alone = jt.train(model.mdp(), control(jt.DoubleQLearning), **options)
    found = jt.train(one_player_game(model), [control(jt.DoubleQLearning)], **options)
    np.testing.assert_array_equal(found.q[0], alone.q)
    for name, curve in alone.metrics.items():
        assert found.metrics[name].tobytes() == curve.tobytes(), name
    gap = model.start @ model.optimal_values() - alone.metrics["policy_value"]
    np.testing.assert_allclose(found.metrics["best_response_gap"][:, 0], gap, atol=1e-5)


def test_against_tit_for_tat_q_learning_finds_the_best_response():
    def setup(discount):
        game = jt.from_payoffs(DILEMMA, discount=discount, start=0)
        return game, [control(epsilon=0.5), jt.TD(policy=TIT_FOR_TAT)]

    results = jt.sweep(setup, {"discount": [0.2, 0.8]}, seeds=8, steps=20_000, tables=True)
    assert results["policy_value"].dims == ("discount", "seed", "step", "player")
    last = results.isel(step=-1)
    # The impatient defect for ever, and get 5, 1, 1, ... The patient cooperate.
    expected = np.array([[5 + 0.2 / 0.8, 0.2 / 0.8], [3 / 0.2, 3 / 0.2]])
    np.testing.assert_allclose(last["policy_value"], np.stack([expected] * 8, 1), rtol=1e-6)
    assert (last["best_response_gap"].sel(player=0) == 0).all()
    # Against one who always defects, tit for tat loses 1 in the first round.
    np.testing.assert_allclose(last["best_response_gap"].sel(player=1, discount=0.2), 1, rtol=1e-6)
    assert last["q"].sel(player=1).isnull().all() and last["values"].sel(player=1).notnull().all()


def test_two_learners_see_their_own_steps_and_learn_as_numpy_does():
    steps, kinds = 400, (jt.QLearning, jt.Sarsa)
    learners = [Recorder(inner=control(kind), length=steps) for kind in kinds]
    own = {"now": lambda run: run.state, "largest": lambda run: run.table.max(axis=(1, 2))}
    run = jt.train(MODEL.game(), learners, steps=steps, metrics=["reward", own], log_points=2)
    logs = [[Step(*row) for row in np.asarray(memory[1], float)] for memory in run.memory]

    for first, second in zip(*logs, strict=True):
        place = int(first.state), int(first.action), int(second.action)
        outcomes = zip(MODEL.next_state[place], *MODEL.reward[:, *place], strict=True)
        assert (first.next_state, first.reward, second.reward) in outcomes
        assert first[3:8] == second[3:8] and first.state == second.state
    for player, (kind, log) in enumerate(zip(kinds, logs, strict=True)):
        q = np.where(MODEL.legal[player], 0.0, -np.inf)
        for step in log:
            pair, row = (int(step.state), int(step.action)), q[int(step.next_state)]
            ahead = row[int(step.next_action)] if kind is jt.Sarsa else row.max()
            q[pair] += 0.2 * (step.reward + step.discount * ahead - q[pair])
        np.testing.assert_allclose(run.q[player, :, : q.shape[1]], q, atol=1e-5)
        total = sum(step.reward for step in log)
        assert run.metrics["reward"][-1, player] == pytest.approx(total, abs=1e-4)
        assert run.metrics["largest"][-1, player] == run.q[player].max()
    assert (run.q[0, :, 2] == -np.inf).all()
    assert run.metrics["now"][0] == logs[0][steps // 2].state


class Dice(jt.Learner):
    """Keeps a number from each key that it is given."""

    def init(self, task, key):
        return task.q_table(), jax.random.bits(key), jnp.uint32(0), jnp.zeros(4, jnp.int32)

    def act(self, memory, observation, key):
        return jax.random.randint(key, (), 0, len(observation.legal))

    def update(self, memory, transition, key):
        q, first, _, counts = memory
        return q, first, jax.random.bits(key), counts.at[transition.next_state % 4].add(1)

    def table(self, memory):
        return memory[0]


@pytest.mark.thorough
def test_each_player_has_its_own_random_numbers_and_noise():
    game = jt.from_payoffs(np.zeros((3, 2, 2, 2)), discount=0.5, reward_std=1.0)
    run = jt.train(game, [Dice()] * 3, steps=40_000, metrics="reward", log_points=400)
    assert len({int(x) for memory in run.memory for x in memory[1:3]}) == 6
    np.testing.assert_allclose(run.memory[0][3], 10_000, atol=400)  # 4.6 standard deviations
    noise = np.diff(run.metrics["reward"], axis=0) / 10
    np.testing.assert_allclose(np.cov(noise.T), np.eye(3), atol=0.25)


class Copier(jt.Learner):
    """Tit for tat, with no table."""

    def init(self, task, key):
        return ()

    def act(self, memory, observation, key):
        return observation.state // 2

    def update(self, memory, transition, key):
        return memory

    def target(self):
        return None


@pytest.mark.thorough
def test_a_rival_with_no_table_leaves_the_rewards():
    game, learners = jt.from_payoffs(DILEMMA, discount=0.5, start=0), [control(epsilon=0), Copier()]
    learners[0] = learners[0].replace(initial=np.tile([-1.0, 0], (4, 1)))  # It always defects.
    own = {"largest": lambda run: run.table[0].max()}
    run = jt.train(game, learners, steps=10, log_points=1, metrics=["policy_value", "reward", own])
    assert run.metrics.keys() == {"reward", "largest"} and np.isnan(run.q[1]).all()
    np.testing.assert_array_equal(run.metrics["reward"], [[5 + 9, 9]])


@pytest.mark.thorough
def test_the_reward_per_step_is_averaged_over_the_starts():
    """Each of the two states keeps to itself. In the second, player 0 could earn 4 more."""
    next_state = np.broadcast_to(np.arange(2).reshape(2, 1, 1, 1), (2, 2, 1, 1))
    reward = np.reshape([[1, 0, 2, 6], [0, 0, 8, 0]], (2, 2, 2, 1))
    ones, start = np.ones(next_state.shape), [0.75, 0.25]
    game = jt.Game(next_state=next_state, probability=ones, reward=reward, discount=1, start=start)
    first = jt.DifferentialQLearning(initial=np.tile([1.0, 0], (2, 1)))
    run = jt.train(game, [first, jt.DifferentialQLearning()], steps=1, log_points=[0])
    np.testing.assert_allclose(run.metrics["policy_value"][0], [1.25, 2], rtol=1e-6)
    np.testing.assert_allclose(run.metrics["best_response_gap"][0], [1, 0], atol=1e-6)


class Beyond(PlainQ):
    def act(self, memory, observation, key):
        return jnp.int32(len(observation.legal))


@pytest.mark.thorough
def test_an_action_that_does_not_exist_is_not_taken_for_another_players():
    game = jt.from_payoffs(DILEMMA, discount=0.5)
    run = jt.train(game, [jt.TD(policy=[0] * 4), Beyond()], steps=3, log_points=1)
    assert run.diverged
    for name in "reward", "policy_value", "best_response_gap":
        assert np.isnan(run.metrics[name]).all()


@pytest.mark.thorough
def test_a_sweep_of_games_is_stored_merged_resumed_and_drawn(tmp_path, steps_taken):
    def study(**options):
        game, defaults = MODEL.game(), {"seeds": 6, "steps": 400, "log_points": [200]}
        return jt.sweep(
            lambda size: (game, [control(step_size=size), jt.ActorCritic()]),
            {"size": [0.1, 0.5]},
            **defaults | {"tables": "all"} | options,
        )

    whole = study()
    jt.save_results(whole, tmp_path / "games.nc")
    assert_same_bits(stored := jt.load_results(tmp_path / "games.nc"), whole)
    assert_same_bits(jt.sweep(**jt.sweep_arguments(stored)), whole)
    assert_same_bits(jt.merge([study(seeds=range(2)), study(seeds=range(2, 6))]), whole)
    assert_same_bits(study(resume=study(steps=200, resumable=True)), whole)
    study(steps=200, checkpoint=tmp_path / "saved")
    steps_taken.clear()
    assert_same_bits(study(checkpoint=tmp_path / "saved"), whole)
    assert sum(steps_taken) == 12 * 200

    gaps = stored["best_response_gap"]
    table = jt.stats.summary(gaps).set_index(["size", "player"])
    assert table["mean"][0.5, 1] == pytest.approx(gaps[1, :, -1, 1].mean().item())
    assert jt.stats.best_setting(gaps, "size")["estimate"].dims == ("player",)
    each = jt.stats.per_episode(stored)["estimate"].isel(step=0)
    sums = stored[["reward", "episodes"]].isel(step=0).sum("seed")
    np.testing.assert_allclose(each, sums["reward"] / sums["episodes"], rtol=1e-5)
    assert len(jt.plot.learning_curves(stored["policy_value"]).lines) == 4


@pytest.mark.thorough
def test_each_seed_can_have_a_game_of_its_own():
    def drawn(key):
        return jt.from_payoffs(jax.random.normal(key, (2, 2, 2)), discount=0.75)

    options = {"steps": 300, "log_points": 1, "tables": True}
    results = jt.sweep(lambda: (drawn, [control(), control()]), {}, seeds=3, **options)
    for seed in range(3):
        model = GameModel.repeated(
            np.asarray(jax.random.normal(jax.random.key(seed), (2, 2, 2))), 1
        )
        run = results.sel(seed=seed, step=300)
        expected = model.scores([model.greedy_policy(i, q) for i, q in enumerate(run["q"])])
        np.testing.assert_allclose(
            [run["policy_value"], run["best_response_gap"]], expected, atol=1e-5
        )


def test_a_best_response_that_lies_far_ahead_is_found():
    """On a line where only the end pays, policy iteration improves one state at a time."""
    states = np.arange(100)
    next_state = np.stack([states, np.minimum(states + 1, 99)], axis=1)[:, :, None, None]
    reward = np.zeros((2, 100, 2, 1))
    reward[:, -1] = 1
    ones = np.ones(next_state.shape)
    game = jt.Game(next_state=next_state, probability=ones, reward=reward, discount=0.99, start=0)
    idle = jt.TD(policy=0 * states)
    run = jt.train(game, [idle, idle], steps=1, metrics="best_response_gap")
    np.testing.assert_allclose(run.metrics["best_response_gap"], [[0.99**99 / 0.01, 0]], rtol=1e-5)


Q, PSRL = jt.QLearning(), jt.PSRL(horizon=3)


@pytest.mark.parametrize(
    ("learners", "options", "error", "message"),
    [
        (Q, {}, TypeError, "a learner for each of its 2 players"),
        ([Q] * 3, {}, ValueError, "2 players, and so needs as many learners, not 3"),
        ([Q, jt.QLearning(initial=np.ones((4, 3)))], {}, ValueError, "(?s)initial.*for player 1"),
        ([Q, jt.SynchronousQLearning()], {}, TypeError, "synchronous, so it plays no game"),
        ([Q, PSRL], {}, ValueError, "time_limit=3"),
        ([jt.PSRL(horizon=2), PSRL], {}, ValueError, "horizons 2 and 3"),
        ([Q, Q], {"metrics": "regret"}, ValueError, "'regret' needs an MDP that stays the same"),
        ([Q, Q], {"episodes": 5}, ValueError, "no episode of this MDP ever ends"),
    ],
)
def test_learners_that_do_not_suit_a_game_are_refused(learners, options, error, message):
    game = jt.from_payoffs(DILEMMA, discount=0.5)
    with pytest.raises(error, match=message):
        jt.train(game, learners, steps=10, **options)


def test_infinite_values_and_a_sweep_of_both_kinds_are_refused():
    game = jt.from_payoffs(DILEMMA, discount=1, time_limit=5)
    with pytest.raises(ValueError, match="infinite at discount 1"):
        jt.train(game, [Q, Q], steps=10)
    pairs = {"game": (game, [Q, Q]), "mdp": (jt.envs.forest(), Q)}
    with pytest.raises(ValueError, match="all games or all MDPs"):
        jt.sweep(lambda pair: pair, {"pair": pairs}, seeds=1, steps=10, metrics=(), engine="scan")
