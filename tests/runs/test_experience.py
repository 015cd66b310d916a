import itertools

import jax
import numpy as np
import pytest
from oracles import Model

import jaxrl_tabular as jt

MODEL = Model.random(5, ending=0.2, time_limit=None)
MOVES = {"DF": 2, "EF": 1, "CE": 1, "AC": 2, "BA": 0, "DB": 0, "EB": 3, "BD": 1}
PATHS = "DF", "EF", "CEF", "ACEF", "BACEF", "DBACEF", "EBDF"


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def maze_steps(path):
    moves = ["".join(pair) for pair in itertools.pairwise(path)]
    return [
        {
            "state": "ABCDEF".index(move[0]),
            "action": MOVES[move],
            "reward": 100 * (move[1] == "F"),
            "next_state": "ABCDEF".index(move[1]),
            "terminated": move[1] == "F",
            "next_action": MOVES.get(following, 0),
        }
        for move, following in itertools.zip_longest(moves, moves[1:])
    ]


@pytest.mark.parametrize(
    ("learner", "order", "last"),
    [(jt.QLearning, 1, 65.61), (jt.Sarsa, 1, 0), (jt.QLearning, -1, 81), (jt.Sarsa, -1, 81)],
)
def test_greenwalds_trajectories_online_and_backward(learner, order, last):
    mdp = jt.envs.greenwald_maze()
    rows = columns([step for path in PATHS for step in maze_steps(path)[::order]])
    if order == 1:
        del rows["next_action"]
    expected = np.where(mdp.legal, 0, -np.inf)
    learned = dict(DF=100, EF=100, CE=90, AC=81, BA=72.9, DB=65.61, BD=90, EB=last)  # noqa: C408
    for move, value in learned.items():
        expected["ABCDEF".index(move[0]), MOVES[move]] = value
    np.testing.assert_allclose(jt.replay(learner(step_size=1), rows, mdp).q, expected, 1e-6)


@pytest.mark.parametrize(
    ("learner", "stages"),
    [
        (
            jt.MonteCarloPrediction,
            [[0, 0, 0.1], [0, 0.1, 0.19], [0, 0.09, 0.19], [0.1, 0.181, 0.271]],
        ),
        (jt.TD, [[0, 0, 0.1], [0, 0.01, 0.19], [0, 0.009, 0.19], [0.0009, 0.041761, 0.256339]]),
    ],
)
def test_the_stages_of_the_gamblers_ruin(learner, stages):
    rows, mdp = [], jt.envs.gamblers_ruin_stand_in()
    for path, stage in zip(([3, 4], [2, 3, 4], [2, 1, 0], [1, 2, 3, 2, 3, 4]), stages, strict=True):
        rows += [
            {"state": s, "action": 0, "reward": t == 4, "next_state": t, "terminated": t in (0, 4)}
            for s, t in itertools.pairwise(path)
        ]
        run = jt.replay(learner(policy=[0] * 5, step_size=0.1), columns(rows), mdp)
        np.testing.assert_allclose(run.values, [0, *stage, 0], 1e-6)


@pytest.fixture(scope="module")
def episodes():
    found = jt.rollout(MODEL.mdp(), MODEL.uniform_policy(), episodes=20_000, steps=100, seed=1)
    return jax.tree.map(np.asarray, found)


def test_the_returns_of_a_rollout_average_to_the_policys_value(episodes):
    returns = episodes.returns[:, 0]
    expected = MODEL.start @ MODEL.values_of(MODEL.uniform_policy())
    assert abs(returns.mean() - expected) < 4 * returns.std() / len(returns) ** 0.5


def test_a_rollout_is_masked_past_its_end_and_says_if_it_was_cut(episodes):
    short = jt.rollout(MODEL.mdp(), MODEL.uniform_policy(), episodes=50, steps=3, seed=1)
    steps, mask = episodes.transitions, episodes.mask
    assert (steps.done.sum(axis=1) == 1).all()
    np.testing.assert_array_equal(episodes.lengths, steps.done.argmax(axis=1) + 1)
    np.testing.assert_array_equal(
        steps.state[:, 1:][mask[:, 1:]], steps.next_state[:, :-1][mask[:, 1:]]
    )
    assert MODEL.legal[steps.state, steps.action][mask].all() and not steps.reward[~mask].any()
    np.testing.assert_array_equal(short.transitions.reward, steps.reward[:50, :3])
    np.testing.assert_array_equal(short.complete, episodes.lengths[:50] <= 3)
    expected = steps.reward[:50, :3] @ 0.9 ** np.arange(3)
    np.testing.assert_allclose(short.returns[:, 0], expected, atol=1e-6)


def test_a_rollout_can_be_replayed_with_many_step_sizes_at_once(episodes):
    def values(size):
        learner = jt.TD(policy=MODEL.uniform_policy(), step_size=size)
        return jt.replay(learner, episodes, MODEL.mdp()).values

    found, reached = jax.vmap(values)(np.float32([0, 0.003])), MODEL.reachable(MODEL.legal)
    assert not found[0].any()
    expected = MODEL.values_of(MODEL.uniform_policy())
    np.testing.assert_allclose(found[1][reached], expected[reached], atol=0.2)


ROWS = {
    "state": [0, 1],
    "action": [0, 1],
    "reward": [1.0, 2.0],
    "next_state": [2, 0],
    "terminated": [False, True],
}


def test_dynas_model_holds_logged_outcomes_that_the_mdp_lacks():
    mdp = jt.from_outcomes([[[(1, 0, 1, True)]]], discount=1)
    rows = dict.fromkeys(["state", "action"], np.zeros(100)) | {"terminated": np.ones(100)}
    rows |= {"reward": np.arange(100) < 99, "next_state": np.full(100, np.nan)}
    assert jt.replay(jt.DynaQ(step_size=0.02, planning_steps=50), rows, mdp).q > 0.9


def test_a_gap_in_a_log_cuts_the_episode_and_columns_may_be_spelled_freely():
    import pandas

    frame = pandas.DataFrame(ROWS).rename(columns={"state": "State", "next_state": "Next state"})
    learner = jt.MonteCarloPrediction(policy=[0, 1, 0], step_size=1, initial=[0, 0, 10])
    run = jt.replay(learner, frame.assign(time=1.7e12).astype(object), shape=(3, 2), discount=0.5)
    np.testing.assert_array_equal(run.values, [6, 2, 10])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "in row 0, the episode is cut, so the next action is unknown"),
        ({"state": [0, 3]}, "in row 1, state is 3, but must be a whole number from 0 to 2"),
        ({"action": [0.5, 1]}, "in row 0, action is 0.5"),
        ({"reward": [1, np.nan]}, "in row 1, the reward is not finite"),
        ({"reward": [1]}, r"the column 'reward' must have shape \(2,\)"),
        ({"terminated": [0, 2]}, r"terminated\[1\] must be true or false"),
        ({"terminated": None}, "the column 'terminated' is missing"),
        ({"next_action": [2, 0]}, "in row 0, next_action is 2"),
    ],
)
def test_bad_rows_are_named(change, message):
    rows = {name: column for name, column in (ROWS | change).items() if column is not None}
    with pytest.raises(ValueError, match=message):
        jt.replay(jt.Sarsa(), rows, shape=(3, 2), discount=0.5)


def test_a_new_label_cuts_the_episode():
    learner = jt.MonteCarloPrediction(policy=[0, 1, 0], step_size=1, initial=[0, 8, 0])
    for labels, first in ("aa", 1 + 2 / 2), ("ab", 1 + 8 / 2):
        rows = ROWS | {"next_state": [1, 0], "episode": list(labels)}
        assert jt.replay(learner, rows, shape=(3, 2), discount=0.5).values[0] == first


class Listener(jt.Learner):
    def init(self, task, key):
        return task.reward_range, task.can_terminate

    def act(self, memory, observation, key):
        return 0

    def update(self, memory, transition, key):
        return memory

    def target(self):
        return None


def test_a_learner_is_told_of_the_mdp_if_there_is_one_and_otherwise_of_the_log():
    mdp = jt.from_outcomes([[[(0.5, 0, -1, False), (0.5, 0, 3, True)]]], discount=0.5)
    rows = dict.fromkeys(ROWS, (0, 0)) | {"reward": [0.5, 50]}

    def told(*model, **options):
        rewards, can_terminate = jt.replay(
            Listener(), rows, *model, engine="scan", **options
        ).memory
        return rewards.tolist(), can_terminate

    assert told(mdp) == ([-1, 3], True)
    assert told(shape=(1, 1), discount=0.5) == ([0.5, 50], False)
