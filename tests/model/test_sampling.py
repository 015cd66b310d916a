import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, loop
from scipy import stats

import jaxrl_tabular as jt
from jaxrl_tabular.core.randomness import key_from_words, philox

TOP = 2**32 - 1


def draws_of_each_outcome(probability):
    """How many of the 2^32 words give each outcome, by bisecting each column of the table."""
    table = jt.Categorical.of(jnp.array(probability))
    sample = jax.jit(jax.vmap(lambda word: table.sample(key_from_words(word))))
    columns = len(table.columns)
    first = np.arange(columns) * (2**32 // columns)
    last = first + 2**32 // columns - 1
    opening, closing = sample(np.uint32(first)), sample(np.uint32(last))
    low, high = first.copy(), last.copy()
    for _ in range(32):
        middle = (low + high) // 2
        closed = np.asarray(sample(np.uint32(middle)) == closing)
        low, high = np.where(closed, low, middle + 1), np.where(closed, middle, high)
    return np.bincount(opening, low - first, columns) + np.bincount(
        closing, last + 1 - low, columns
    )


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2, 3, 12, 300, 100_000])
def test_each_outcome_gets_its_share_of_the_words(size):
    rng = np.random.default_rng(size)
    rows = [rng.dirichlet(np.full(size, spread)) for spread in (0.02, 1, 50)]
    rows += [rng.multinomial(16, row) / 16 for row in rows] + [np.full(size, 1 / size)]
    for row in [*rows, 1.0 * (np.arange(size) == 1)]:
        counts = draws_of_each_outcome(row)
        np.testing.assert_allclose(counts[:size], row * 2.0**32, rtol=(size + 1000) / 2**32, atol=2)
        assert not counts[:size][row == 0].any()
        assert counts[:size].sum() == 2**32  # So none goes to an outcome that does not exist.


@pytest.mark.parametrize("row", [[1 - 1e-8, 1e-8], [1e-8, 1 - 1e-8]])
def test_a_rare_outcome_keeps_its_chance_wherever_it_stands(row):
    assert draws_of_each_outcome(row).min() == 43  # 1e-8 * 2^32 = 42.9


def test_sampled_steps_and_starts_match_the_model(precision):
    model, count = Model.random(2), 40_000
    sampler, keys = jt.Sampler.of(model.mdp()), jax.random.split(jax.random.key(0), count)

    def assert_fits(counts, probability):
        assert counts[probability > 0].sum() == count
        if (probability > 0).sum() > 1:
            assert (
                stats.chisquare(counts[probability > 0], count * probability[probability > 0])[1]
                > 1e-4
            )

    assert_fits(np.bincount(jax.vmap(sampler.reset)(keys).state, minlength=7), model.start)
    for state, action in np.argwhere(model.legal):
        steps = jax.vmap(sampler.step, (None, None, 0))(sampler.observe(state), action, keys)
        # Rewards are all different, so they tell which outcome was drawn.
        k = np.abs(np.array(steps.reward)[:, None] - model.reward[state, action]).argmin(1)
        assert_fits(np.bincount(k, minlength=3), model.probability[state, action])
        np.testing.assert_array_equal(
            steps.reward, model.reward[state, action, k].astype(precision)
        )
        np.testing.assert_array_equal(steps.next_state, model.next_state[state, action, k])
        np.testing.assert_array_equal(steps.terminated, model.terminated[state, action, k])


def test_two_rewards_for_one_next_state_are_sampled_and_not_averaged():
    sampler = jt.Sampler.of(jt.from_gymnasium("CliffWalkingSlippery-v1", discount=0.99))
    keys = jax.random.split(jax.random.key(0), 200)
    steps = jax.vmap(sampler.step, (None, None, 0))(sampler.observe(36), 2, keys)
    assert set(steps.reward.tolist()) == {-1, -100}


def test_the_last_step_before_the_limit_can_also_terminate():
    mdp = jt.from_gymnasium("FrozenLake-v1", discount=0.9, is_slippery=False, max_episode_steps=6)
    sampler, key = jt.Sampler.of(mdp), jax.random.key(0)
    observation, flags = sampler.reset(key), []
    for action in 1, 1, 2, 1, 2, 2:
        step = sampler.step(observation, action, key)
        observation = step.next_observation
        flags.append((bool(step.terminated), bool(step.truncated)))
    assert flags == [(False, False)] * 5 + [(True, True)]
    assert step.discount == 0 and step.reward == 1


@pytest.mark.parametrize("action", [1, 2, -1])
def test_an_illegal_action_pays_nan(action):
    sampler = jt.Sampler.of(jt.from_outcomes([[[(1, 0, -1, False)], []]], discount=0.9))
    step = sampler.step(sampler.observe(0), action, jax.random.key(0))
    assert np.isnan(step.reward) and step.terminated


def test_the_time_of_an_endless_episode_does_not_wrap():
    sampler = jt.Sampler.of(loop(0.9))
    step = sampler.step(sampler.observe(0, time=2**31 - 1), 0, jax.random.key(0))
    assert step.next_observation.time == 2**31 - 1 and not step.done


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (TOP, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_random123s_known_answers(word, expected):
    words = np.full(4, word, np.uint32)
    assert [int(x) for x in philox(jnp.array(words[:2]), *words)] == expected


def test_draws_from_a_learners_key_are_uniform_and_unrelated(precision):
    def draw(number):
        key = key_from_words(*philox(jnp.zeros(2, jnp.uint32), number, 0, 0, 0)[:2])
        keys = [
            key,
            *jax.random.split(key, 3),
            jax.random.fold_in(key, 0),
            jax.random.fold_in(key, 1),
        ]
        return jnp.concatenate(
            [jnp.stack([*map(jax.random.uniform, keys)]), jax.random.uniform(key, (5,))]
        )

    draws = np.array(jax.jit(jax.vmap(draw))(jnp.arange(20_000, dtype=jnp.uint32))).T
    assert min(stats.kstest(row, "uniform").pvalue for row in draws) > 1e-4
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 4.5 / 20_000**0.5


def test_negative_indices_count_from_the_end():
    table, key = jt.Categorical.of(np.eye(3)), jax.random.key(0)
    assert [table.sample(key, row) for row in (-1, -2, -4)] == [2, 1, 0]
    sampler = jt.Sampler.of(jt.from_outcomes([[[(1, s, s, False)]] for s in range(3)], discount=0))
    assert sampler.step(sampler.observe(-2), 0, key).reward == 1
    with pytest.raises(TypeError, match="integer"):
        table.sample(key, 1.5)


@pytest.mark.parametrize("outcomes", [1, 5, 70])
def test_numpy_and_xla_prepare_a_model_to_the_same_bits(outcomes, precision):
    mdp = Model.random(outcomes, shape=(11, 3, outcomes)).mdp()
    small, compiled = (jax.tree.leaves(f(mdp)) for f in (jt.Sampler.of, jax.jit(jt.Sampler.of)))
    assert [np.asarray(x).tobytes() for x in small] == [np.asarray(x).tobytes() for x in compiled]
