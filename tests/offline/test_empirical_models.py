from collections import defaultdict

import jax
import numpy as np
import pytest
from oracles import Model

import jaxrl_tabular as jt


def random_log(states, rows, seed=0):
    """On six of the states, so that outcomes repeat and most pairs of a large model are unseen."""
    rng = np.random.default_rng(seed)
    used = rng.choice(states, min(states, 6), replace=False)
    path = rng.choice(used, rows + 1)
    return {
        "state": path[:-1],
        "action": rng.integers(2, size=rows),
        "reward": rng.normal(size=rows),
        "next_state": path[1:],
        "terminated": rng.random(rows) < 0.3,
        "mask": rng.random(rows) < 0.9,
    }


def counted(log, states, unseen):
    """The uniform policy's Q, the visits and the start, with 3 actions at discount 0.9."""
    rows, starts, goes_on_in = defaultdict(list), np.zeros(states), None
    for state, action, reward, reached, ends, counts in zip(*log.values(), strict=True):
        if counts:
            rows[state, action].append((reward, reached, ends))
            starts[state] += state != goes_on_in
            goes_on_in = None if ends else reached
    q, visits = np.full((states, 3), float(unseen)), np.zeros((states, 3), int)
    for _ in range(60):
        for pair, seen in rows.items():
            reward, reached, ends = map(np.array, zip(*seen, strict=True))
            q[pair], visits[pair] = np.mean(reward + 0.9 * ~ends * q[reached].mean(1)), len(seen)
    return q, visits, starts / starts.sum()


def summary(log, states, unseen=-2):
    mdp, visits = jt.from_experience(log, shape=(states, 3), discount=0.9, unseen=unseen)
    return jt.evaluate(mdp, np.full((states, 3), 1 / 3)).q, visits, mdp.start


@pytest.mark.parametrize("states", [4, 50])
def test_the_model_has_the_logs_frequencies_and_mean_rewards(states):
    log = random_log(states, 200)
    for found, expected in zip(summary(log, states), counted(log, states, -2), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("states", "rows"), [(4, 200), (50, 200), (50, 3), (7, 100)])
def test_traced_logs_give_the_same_models_and_an_invalid_one_nan(states, rows):
    logs = [random_log(states, rows, seed) for seed in range(3)]
    data = {name: np.stack([log[name] for log in logs]) for name in logs[0]}
    data["reward"][~data["mask"]] = np.nan
    data["next_state"][2, data["mask"][2].argmax()] = states
    found = jax.jit(jax.vmap(lambda log: summary(log, states)))(data)
    for number, log in enumerate(logs[:2]):
        for ours, expected in zip(found, counted(log, states, -2), strict=True):
            np.testing.assert_allclose(ours[number], expected, atol=1e-5)
    assert np.isnan(found[0][2]).all() and (found[1][2] == -1).all()


@pytest.mark.thorough
def test_a_value_is_differentiable_by_the_rewards_and_by_unseen():
    log = random_log(9, 30)

    def value(reward, unseen, log):
        return summary(log | {"reward": reward}, 9, unseen)[0].sum()

    base = counted(log, 9, 0)[0].sum()
    direction = np.random.default_rng(1).normal(size=30)
    moved = counted(log | {"reward": log["reward"] + direction}, 9, 1)[0].sum()
    for gradient in jax.grad(value, (0, 1)), jax.jit(jax.grad(value, (0, 1))):
        by_reward, by_unseen = gradient(log["reward"], 0.0, log)
        np.testing.assert_allclose(by_reward @ direction + by_unseen, moved - base, 1e-4)


@pytest.mark.thorough
def test_memory_grows_with_the_data():
    log, shape = random_log(100_000, 1000), (100_000, 3)

    def model(log):
        return jt.from_experience(log, shape=shape, discount=0.9)[0]

    for mdp in model(log), jax.jit(model)(log):
        assert sum(x.nbytes for x in jax.tree.leaves(mdp)) < 40 * 300_000


@pytest.mark.thorough
def test_a_long_traced_log_keeps_the_digits_of_its_mean_rewards():
    zeros = np.zeros(2_000_000, int)
    log = dict.fromkeys(["state", "action", "next_state", "terminated"], zeros)
    model = jax.jit(lambda log: jt.from_experience(log, shape=(1, 1), discount=0)[0])
    np.testing.assert_allclose(model(log | {"reward": zeros + 0.1}).reward[0, 0, 0], 0.1, 1e-5)


@pytest.mark.thorough
def test_a_rollouts_model_comes_near_the_true_one_and_can_rule_out_what_it_has_not_seen():
    model = Model.random(3, ending=0.2, time_limit=None)
    episodes = jt.rollout(model.mdp(), model.uniform_policy(), episodes=20_000, steps=30)
    mdp, visits = jt.from_experience(episodes, shape=(7, 3), discount=0.9, unseen=-np.inf)
    assert visits.sum() == episodes.mask.sum()
    np.testing.assert_array_equal(mdp.available, visits > 0)
    np.testing.assert_allclose(mdp.start, model.start, atol=0.02)
    values, seen = np.arange(7.0) / 7, np.asarray(visits > 0)
    errors = np.asarray(jt.action_values(mdp, values))[seen] - model.q_of(values)[seen]
    assert (abs(errors) < 5 / np.sqrt(visits[seen])).all()  # One sample's deviation is about 1.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (2, 3)}, r"in row \d+, state is"),
        ({"unseen": np.nan}, "unseen must be finite or -inf"),
        ({"unseen": [1, 2]}, r"unseen must be one number or have shape \(4, 3\)"),
        ({"shape": (2**20, 2**20)}, "may be at most 1,073,741,824"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jt.from_experience(random_log(4, 20), **{"shape": (4, 3), "discount": 0.9} | change)


def test_labels_tell_the_first_states_even_where_a_row_is_missing():
    log = {"state": [0, 1, 2, 3, 0], "next_state": [1, 2, 3, 0, 1], "episode": list("aabbb")}
    log |= dict.fromkeys(["action", "reward", "terminated"], [0] * 5) | {"mask": [1, 1, 1, 0, 1]}
    mdp, _ = jt.from_experience(log, shape=(4, 3), discount=0.9)
    np.testing.assert_array_equal(mdp.start, [0.5, 0, 0.5, 0])
