"""Whichever way a model is stored, it is the same model."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, control

import jaxrl_tabular as jt
from jaxrl_tabular.model.storage import choice

COLUMNS = "next_state", "probability", "reward", "terminated"


def ragged(model):
    kept = model.probability > 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_FEW_OUTCOMES", 0)
        patch.setattr(choice, "_MOST_PADDING", 0)
        return jt.MDP(
            **{name: getattr(model, name)[kept] for name in COLUMNS},
            lengths=kept.sum(-1),
            **{name: getattr(model, name) for name in ("legal", "start", "discount", "time_limit")},
        )


def dense(seed=0):
    rng = np.random.default_rng(seed)
    P, R = rng.dirichlet(np.ones(7), (7, 3)), rng.normal(size=(7, 3))
    R[::2, 1] = -np.inf
    return jt.from_dense(P, R, layout="SAS", discount=0.9, time_limit=6)


@pytest.fixture(params=["Ragged", "Dense"])
def mdp(request):
    mdp = ragged(Model.random(0, shape=(7, 3, 5))) if request.param == "Ragged" else dense()
    assert type(mdp.storage).__name__ == request.param
    return mdp


def oracle(mdp):
    model = Model.of(mdp, 0.9)
    model.legal, model.reward = np.asarray(mdp.available), np.nan_to_num(model.reward, neginf=0)
    return model


def test_importers_pad_only_where_that_costs_little():
    def storage(states, longest):
        lengths = np.r_[longest, np.ones(states - 1, int)][:, None]
        chances = np.r_[np.full(longest, 1 / longest), np.ones(states - 1)]
        lists = {"next_state": 0 * chances, "probability": chances, "reward": chances}
        return type(jt.MDP(**lists, lengths=lengths, discount=0.9).storage).__name__

    assert [storage(100, 100), storage(10**5, 3), storage(1000, 1000)] == [
        "Padded",
        "Padded",
        "Ragged",
    ]
    everywhere = np.broadcast_to(np.arange(400), (400, 2, 400))
    matrix = jt.MDP(
        next_state=everywhere,
        probability=0 * everywhere + 1 / 400,
        reward=np.ones((400, 2)),
        discount=0.9,
    )
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(matrix)) < 1.1 * 4 * everywhere.size


def test_the_fields_are_padded_lists_and_the_storage_survives_transformations(mdp):
    model, structure = oracle(mdp), jax.tree.structure(mdp)
    assert {getattr(mdp, name).shape for name in COLUMNS} == {mdp.storage.shape}
    batch = jax.vmap(lambda x: mdp.replace(discount=x))(jnp.array([0.5, 0.9]))
    np.testing.assert_array_equal(batch.reward[1], mdp.reward)
    np.testing.assert_array_equal(batch.available[1], mdp.available)
    for copy in jax.jit(lambda x: x)(mdp), jax.device_put(mdp), jax.tree.map(lambda x: x[1], batch):
        assert jax.tree.structure(copy) == structure
        np.testing.assert_allclose(jt.solve(copy).values, model.optimal_values(), atol=2e-5)
    np.testing.assert_allclose(
        jax.vmap(jt.solve)(batch).values[1], model.optimal_values(), atol=2e-5
    )


def test_array_code_agrees_with_numpy(mdp):
    model, values = oracle(mdp), np.arange(7.0)
    np.testing.assert_allclose(jt.action_values(mdp, values), model.q_of(values), atol=1e-5)
    for options in {}, {"in_place": True}:
        found = jt.value_iteration(mdp, iterates=200, **options)
        np.testing.assert_allclose(found.values, model.optimal_values(), atol=2e-5)
        np.testing.assert_allclose(found.iterates[-1], found.q, atol=2e-5)
    P, R = jt.to_dense(mdp, layout="SAS")
    np.testing.assert_allclose(
        (R + 0.9 * P @ np.r_[values, 0][: len(P)])[:7], model.q_of(values), atol=1e-5
    )


def test_any_field_can_be_replaced(mdp):
    model = oracle(mdp)
    by_pair = np.where(model.legal, np.arange(21.0).reshape(7, 3), -np.inf)
    for change in (
        {"reward": by_pair},
        {"reward": 2 * mdp.reward},
        {"terminated": None},
        {"next_state": 6 - mdp.next_state},
    ):
        changed = mdp.replace(**change)
        for name, given in change.items():
            possible = np.asarray(mdp.probability) > 0
            given = np.broadcast_to(
                np.atleast_3d(False if given is None else given), possible.shape
            )
            np.testing.assert_array_equal(getattr(changed, name)[possible], given[possible])
        np.testing.assert_allclose(
            jt.solve(changed).values, oracle(changed).optimal_values(), rtol=2e-5, atol=2e-5
        )


def test_the_gradient_by_the_rewards_is_the_occupancy(mdp):
    def start_value(reward):
        return jt.solve(mdp.replace(reward=reward)).values @ mdp.start

    model = oracle(mdp)
    policy = model.greedy_policy(model.q_of(model.optimal_values()))
    visits = np.linalg.solve(np.eye(7) - 0.9 * model.chain(policy)[0].T, model.start)
    expected = (visits[:, None] * policy)[..., None] * model.probability
    np.testing.assert_allclose(jax.jit(jax.grad(start_value))(mdp.reward), expected, atol=1e-5)


def test_outcomes_are_drawn_as_often_as_they_should_be(mdp):
    model, sampler, draws = oracle(mdp), jax.jit(jt.Sampler.of)(mdp), 20_000
    jax.tree.map(np.testing.assert_array_equal, sampler, jt.Sampler.of(mdp))
    each = jax.vmap(sampler.step_everywhere)(jax.random.split(jax.random.key(0), draws))
    values = np.random.default_rng(0).normal(size=7)
    returns = np.asarray(each.reward + each.discount * values[each.next_state])[:, model.legal]
    errors = np.abs(returns.mean(0, dtype=float) - model.q_of(values)[model.legal])
    assert (errors <= 4.5 * returns.std(0) / draws**0.5 + 1e-5).all()


def test_a_long_ragged_row_keeps_its_shares_and_draws_nothing_impossible():
    chances = np.r_[0, 0, np.full(50_000, 1e-5), 0, 0.5, 0, 0]
    count = len(chances)
    mdp = jt.MDP(
        next_state=np.zeros(count + 9, int),
        probability=np.r_[chances, np.ones(9)],
        reward=np.arange(count + 9),
        lengths=np.r_[count, np.ones(9, int)][None],
        discount=0.5,
    )
    sampler, keys = jt.Sampler.of(mdp), jax.random.split(jax.random.key(0), 200_000)
    drawn = jax.vmap(lambda key: sampler.step(sampler.observe(0), 0, key).reward)(keys).astype(int)
    assert (chances[drawn] > 0).all()
    shares = np.histogram(drawn, [0, 10_002, 40_002, 50_002, count])[0] / len(keys)
    np.testing.assert_allclose(shares, [0.1, 0.3, 0.1, 0.5], atol=0.005)


def test_runs_are_scored_exactly_and_their_model_is_kept(mdp, engine, tmp_path):
    model = oracle(mdp)
    results = jt.sweep(
        lambda: (mdp, control()), {}, seeds=2, steps=3000, tables=True, engine=engine
    )
    for seed in range(2):
        expected = model.start @ model.values_of(model.greedy_policy(results["q"].values[seed]))
        np.testing.assert_allclose(results["policy_value"][seed, -1], expected, atol=1e-3)
    assert results["rms_error"][:, -1].max() < results["rms_error"][:, 0].min()
    kept = jt.sweep_arguments(results)["setup"]()[0]
    jt.save_mdp(mdp, tmp_path / "m.npz")
    for copy in kept, jt.load_mdp(tmp_path / "m.npz"):
        for name in COLUMNS:
            np.testing.assert_array_equal(getattr(copy, name), getattr(mdp, name))


def test_errors_name_the_pair_in_ragged_lists():
    for column, value, message in [
        ("probability", -0.1, "probabilities of state 2, action 1 must be finite and not negative"),
        ("probability", 3.0, "probabilities of state 2, action 1 sum to"),
        ("reward", np.nan, "state 2, action 1 has reward nan"),
        ("next_state", 7, "state 2, action 1 has next state 7"),
    ]:
        model = Model.random(0)
        model.legal[2, 1], model.probability[2, 1] = True, [0.25, 0.25, 0.5]
        mdp = ragged(model)
        lists = {name: np.array(x) for name, x in mdp._arguments().items() if x is not None}
        lists[column][lists["lengths"].ravel()[:7].sum() + 1] = value
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=message):
            patch.setattr(choice, "_FEW_OUTCOMES", 0)
            patch.setattr(choice, "_MOST_PADDING", 0)
            jt.MDP(**lists)
    with pytest.raises(ValueError, match="must sum to the length of next_state"):
        jt.MDP(next_state=[0], probability=[1], reward=[0], lengths=[[2]], discount=0.5)


def test_a_model_file_of_format_2_opens():
    """State 0 goes evenly to all 600. Each other one stays, and is paid its number."""
    mdp = jt.load_mdp(Path(__file__).parents[1] / "stored/model_2.npz")
    assert type(mdp.storage).__name__ == "Ragged" and mdp.state_names[:2] == ("hub", 1)
    expected = np.arange(600) / 0.1
    expected[0] = 0.9 * expected.mean() / (1 - 0.9 / 600)
    found = jt.solve(mdp)
    assert (np.abs(found.values - expected) <= found.state_bounds).all()
