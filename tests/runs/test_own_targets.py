"""Targets that users define, no target, and a robust one, through each way to run a learner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import PlainQ, loop

import jaxrl_tabular as jt

OFFSET = 0.0


def coin(heads=0.75):
    """State 0 leads to 1, which pays 1 or 0 and ends. State 2 is never reached."""
    return jt.MDP(
        next_state=np.ones((3, 1, 2), int),
        probability=jnp.array([[1, 0], [1 - heads, heads], [1, 0]])[:, None],
        reward=np.array([[0, 0], [0, 1], [5, 5]])[:, None],
        terminated=np.array([[0, 0], [1, 1], [1, 1]], bool)[:, None],
        start=0,
        discount=1,
    )


def drawn_coin(key):
    return coin(jax.random.uniform(key))


class Returns(jt.Target):
    """The chances of the returns 0 and 1."""

    name = "distribution of returns"

    def answer(self, mdp):
        return jnp.broadcast_to(mdp.probability[1, 0], (3, 1, 2)) + OFFSET


class InNumPy(Returns):
    def answer(self, mdp):
        return np.broadcast_to(np.asarray(mdp.probability)[1, 0], (3, 1, 2))


class CategoricalTD(jt.Learner):
    step_size: float = 0.01
    aim: jt.Target | None = Returns()

    def init(self, task, key):
        return jnp.full((*task.legal.shape, 2), 0.5)

    def act(self, memory, observation, key):
        return jnp.int32(0)

    def update(self, memory, transition, key):
        final = jnp.stack([1 - transition.reward, transition.reward])
        seen = jnp.where(transition.terminated, final, memory[transition.next_state, 0])
        return memory.at[transition.state, 0].add(
            self.step_size * (seen - memory[transition.state, 0])
        )

    def target(self):
        return self.aim


def largest_error(table, heads):
    return abs(np.asarray(table)[..., :2, 0, 1] - np.asarray(heads)[..., None]).max(axis=-1)


def test_a_table_of_any_shape_is_scored_where_it_can_be_learned():
    run = jt.train(coin(), CategoricalTD(), steps=4000, log_points=2)
    assert run.target == "distribution of returns" and run.q is None and not run.diverged
    assert run.metrics["value_error"][-1] == pytest.approx(largest_error(run.table, 0.75), abs=1e-6)
    assert run.metrics["value_error"][-1] < 0.1 and "policy_value" not in run.metrics
    with jax.disable_jit():
        assert jt.train(coin(), CategoricalTD(), steps=2, log_points=1).table.shape == (3, 1, 2)


@pytest.mark.thorough
def test_an_answer_in_jax_follows_a_traced_model_and_one_in_numpy_says_why_not():
    def trained(heads, step_size=0.01, aim=Returns()):  # noqa: B008
        learner = CategoricalTD(step_size=step_size, aim=aim)
        run = jt.train(coin(heads), learner, steps=100, log_points=1, metrics="value_error")
        return run.metrics["value_error"][0], run.table

    errors, tables = jax.vmap(trained)(heads := np.array([0.1, 0.9], np.float32))
    np.testing.assert_allclose(errors, largest_error(tables, heads), atol=1e-6)
    with pytest.raises(jax.errors.TracerArrayConversionError, match="must be written in JAX"):
        jax.jit(lambda x: trained(x, aim=InNumPy()))(0.5)
    assert jax.grad(lambda x: trained(0.9, x, InNumPy())[0])(0.01) < 0


@pytest.mark.parametrize("aim", [Returns(), pytest.param(InNumPy(), marks=pytest.mark.thorough)])
def test_each_drawn_model_has_its_own_answer(aim, tmp_path):
    results = jt.sweep(
        lambda: (drawn_coin, CategoricalTD(aim=aim)), {}, seeds=3, steps=50, tables=True
    )
    jt.save_results(results, tmp_path / "results.nc")
    results = jt.load_results(tmp_path / "results.nc")
    heads = [jax.random.uniform(jax.random.key(seed)) for seed in range(3)]
    right = largest_error(results["table"], heads)
    np.testing.assert_allclose(results["value_error"][:, -1], right, atol=1e-6)
    assert results["target"] == "distribution of returns"


def test_an_edited_answer_takes_effect_and_a_checkpoint_notices(tmp_path, monkeypatch):
    def swept(offsets, **options):
        def setup(offset):
            monkeypatch.setitem(globals(), "OFFSET", offset + edit)
            return coin(), CategoricalTD(step_size=0.0)

        return jt.sweep(setup, {"offset": offsets}, seeds=1, steps=1, **options)["value_error"]

    edit = 0
    np.testing.assert_allclose(swept([0, 1], checkpoint=tmp_path).squeeze(), [0.25, 1.25])
    np.testing.assert_allclose(swept([0, 1], checkpoint=tmp_path).squeeze(), [0.25, 1.25])
    edit = 2
    with pytest.raises(FileExistsError, match=r"target\.answer"):
        swept([0, 1], checkpoint=tmp_path)


class Counting(CategoricalTD):
    aim: None = None

    def init(self, task, key):
        return {"visits": jnp.zeros(task.num_states, int)}

    def update(self, memory, transition, key):
        return {"visits": memory["visits"].at[transition.state].add(1)}


class Untargeted(PlainQ):
    def target(self):
        return None


def test_a_learner_with_no_target_has_no_errors_and_need_have_no_table():
    learners = {"counting": Counting(), "q": Untargeted()}
    grid = {"learner": learners}
    results = jt.sweep(lambda learner: (coin(), learner), grid, seeds=2, steps=10, tables=True)
    assert set(results) == {"policy_value", "regret", "reward", "episodes", "q"}
    assert (results["target"] == "none").all() and not results["diverged"].any()
    np.testing.assert_allclose(results["policy_value"][:, 0, -1], [np.nan, 0.75])
    run = jt.train(coin(), Counting(), steps=10)
    assert run.table is None and run.memory["visits"].tolist() == [5, 5, 0]


class RobustQ(PlainQ):
    """Nature may move a share of each step's probability to the worst state."""

    share: float = 0.1

    def update(self, memory, transition, key):
        pair, values = (transition.state, transition.action), memory.max(axis=1)
        onward = (1 - self.share) * values[transition.next_state] + self.share * values.min()
        error = transition.reward + transition.discount * onward - memory[pair]
        return memory.at[pair].add(self.step_size * error)

    def target(self):
        return jt.OptimalQ(ambiguity=jt.L1Ball(radius=2 * self.share, anywhere=True))


@pytest.mark.thorough
def test_a_robust_learner_reaches_its_robust_target():
    cycle = jt.from_outcomes([[[(1, 1, 1, False)]], [[(1, 0, 0, False)]]], discount=0.5)
    grid = {"share": [0, 0.25]}
    results = jt.sweep(
        lambda share: (cycle, RobustQ(share=share)), grid, seeds=1, steps=2000, tables=True
    )
    # V0 = 1 + V1 / 2, and V1 = ((1 - share) V0 + share V1) / 2.
    np.testing.assert_allclose(results["q"][:, 0, 0, 0], [4 / 3, 14 / 11], rtol=1e-4)
    assert (results["value_error"][..., -1] < 1e-4).all()
    assert (results["target"] == "robust optimal Q").all()


def test_a_faulty_target_gets_its_cause():
    class Unanswered(jt.Target):
        pass

    class Flat(jt.OptimalQ):
        def answer(self, mdp):
            return np.zeros((1, 1))

    with pytest.raises(TypeError, match=r"Unanswered must define answer\(mdp\)"):
        jt.train(coin(), CategoricalTD(aim=Unanswered()), steps=1)
    with pytest.raises(ValueError, match=r"Flat\.answer gives shape \(1, 1\), but .* \(3, 1, 2\)"):
        jt.train(coin(), CategoricalTD(aim=Flat()), steps=1)
    run = jt.train(loop(0.5), CategoricalTD(aim=Flat()), steps=1, metrics=())
    assert run.target == "Flat"
