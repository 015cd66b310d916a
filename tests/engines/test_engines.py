import logging
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from oracles import Model, PlainQ, control, loop

import jaxrl_tabular as jt

BONUS = np.linspace(0.5, 1.5, 200, dtype=np.float32)


class CountingDoubleQ(jt.Learner):
    """A user's learner: two tables, visit counts, a key of its own and a constant array."""

    epsilon: float = 0.2

    def init(self, task, key):
        shape = task.num_states, task.num_actions
        return {"q": jnp.zeros((2, *shape)), "visits": jnp.zeros(shape, jnp.int32), "key": key}

    def act(self, memory, observation, key):
        coin, die = jax.random.split(key)
        row = memory["q"][0, observation.state] + memory["q"][1, observation.state]
        scores = jnp.where(
            jax.random.bernoulli(coin, self.epsilon), jax.random.uniform(die, row.shape), row
        )
        return jnp.argmax(jnp.where(observation.legal, scores, -jnp.inf))

    def update(self, memory, step, key):
        q, pair = memory["q"], (step.state, step.action)
        own_key, coin = jax.random.split(memory["key"])
        side = jax.random.randint(coin, (), 0, 2)
        visits = memory["visits"].at[pair].add(1)
        best = jnp.argmax(jnp.where(step.next_legal, q[side, step.next_state], -jnp.inf))
        error = step.reward + step.discount * q[1 - side, step.next_state, best] - q[side, *pair]
        change = (
            error * jnp.asarray(BONUS)[visits[pair]] / jnp.sqrt(visits[pair].astype(q.dtype) + 3)
        )
        q = jax.lax.cond(step.truncated, lambda: q, lambda: q.at[side, *pair].add(change / 3))
        return {"q": q, "visits": visits, "key": own_key}

    def table(self, memory):
        return memory["q"].mean(axis=0)


class Waving(PlainQ):
    def update(self, memory, transition, key):
        return jnp.sin(memory)


class Multiplying(PlainQ):
    def update(self, memory, transition, key):
        return memory + 1e-6 * memory @ memory


class QuantileTD(jt.Learner):
    """Its update compares all pairs of quantiles. Its sums are of whole numbers, so exact."""

    def init(self, task, key):
        return jnp.zeros((task.num_states, 40))

    def act(self, memory, observation, key):
        return jax.random.choice(key, len(observation.legal), p=1.0 * observation.legal)

    def update(self, memory, step, key):
        targets = jnp.sort(step.reward + step.discount * memory[step.next_state])
        below = (targets[None] < memory[step.state][:, None]).sum(axis=1)
        return memory.at[step.state].add((jnp.arange(40) + 0.5 - below) / 128)

    def table(self, memory):
        return memory[:, :3]


class Forgetting(PlainQ):
    def update(self, memory, transition, key):
        return 0.99 * super().update(memory, transition, key)


def all_learners(model):
    return {
        "q-learning": control(jt.QLearning),
        "sarsa": control(jt.Sarsa),
        "td": jt.TD(policy=model.uniform_policy(), step_size=0.2),
    }


def assert_engines_agree(learners=all_learners):
    """On random models with illegal actions and time limits, in batches that share one and not."""
    models = [Model.random(seed, time_limit=3 + seed) for seed in range(5)]

    def setup(model, learner):
        return models[model].mdp(), learners(models[model])[learner]

    grid = {"model": range(5), "learner": list(learners(models[0]))}
    for seeds in 9, 70:
        scan, fused = (
            jt.sweep(
                setup,
                grid,
                seeds=seeds,
                steps=1500,
                engine=engine,
                tables=True,
                metrics=("reward", "episodes"),
                log_points=2,
            )
            for engine in ("scan", "fused")
        )
        assert (scan.attrs["engine"], fused.attrs["engine"]) == ("scan", "fused")
        assert not fused["diverged"].any()
        for name in scan.data_vars:
            assert scan[name].values.tobytes() == fused[name].values.tobytes(), name


@pytest.mark.thorough
def test_the_engines_give_the_same_bits_in_float64(x64):
    assert_engines_agree()


@pytest.mark.thorough
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag names an x86 instruction set")
@pytest.mark.parametrize("flags", ["", "--xla_cpu_max_isa=AVX"])
def test_the_engines_give_the_same_bits_with_fused_multiply_add_on_and_off(flags):
    environment = os.environ | {"XLA_FLAGS": flags}
    script = "import family; family.assert_engines_agree()"
    subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[1], check=True
    )


@pytest.mark.thorough
@pytest.mark.parametrize("cpu", ["avx2", "scalar"])
def test_lesser_cpus_give_the_same_bits(cpu, monkeypatch):
    if cpu == "avx2" and not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("JAXRL_TABULAR_CPU", cpu)
    assert_engines_agree(lambda _: {"monte carlo": control(jt.MonteCarloControl)})


@pytest.mark.thorough
def test_a_users_learner_fuses_unchanged():
    assert_engines_agree(lambda _: {"double": CountingDoubleQ()})


@pytest.mark.thorough
@pytest.mark.parametrize("states", [7, 50])
def test_a_table_may_be_rewritten_whole(states):
    mdp = Model.random(0, shape=(states, 3, 3)).mdp()
    scan, fused = (
        jt.train(mdp, Forgetting(), steps=500, metrics=(), engine=e) for e in ("scan", "fused")
    )
    np.testing.assert_array_equal(scan.q, fused.q)


@pytest.mark.thorough
@pytest.mark.parametrize(("actions", "learner"), [(200, control()), (3, QuantileTD())])
def test_long_vectors_fuse_with_the_bits_of_scan(actions, learner):
    mdp = Model.random(0, shape=(7, actions, 3)).mdp()
    scan, fused = (
        jt.sweep(lambda: (mdp, learner), {}, seeds=19, steps=900, metrics=(), tables=True, engine=e)
        for e in ("scan", "fused")
    )
    assert not scan["diverged"].any() and len(np.unique(scan["q"])) > 50
    np.testing.assert_array_equal(scan["q"], fused["q"])


def test_auto_leaves_products_of_matrices_to_scan():
    mdp = jt.envs.garnet(0, 16, 16, 2)
    auto, fused = (
        jt.train(mdp, Multiplying(), steps=5, metrics=(), engine=e) for e in ("auto", "fused")
    )
    assert (auto.engine, fused.engine) == ("scan", "fused")


def test_what_cannot_be_fused_runs_on_scan_and_the_log_says_why(caplog):
    mdp, learner, reason = Model.random(0).mdp(), Waving(), "the primitive 'sin'"
    with pytest.raises(jt.Unsupported, match=reason) as refusal:
        jt.train(mdp, learner, steps=10, metrics=(), engine="fused")
    with caplog.at_level(logging.WARNING, "jaxrl_tabular"):
        results = jt.sweep(lambda: (mdp, learner), {}, seeds=2, steps=10, metrics=())
    assert results.attrs["engine"] == "scan"
    assert str(refusal.value).split(";")[0] in caplog.text


def test_both_engines_flush_denormals_and_leave_the_thread_as_it_was(engine):
    mdp = jt.from_outcomes([[[(1, 0, 2e-38, True)]]], discount=0.9)
    run = jax.jit(lambda mdp: jt.train(mdp, control(), steps=1, metrics=(), engine=engine))(mdp)
    assert np.asarray(run.q).view(np.int32) == 0
    assert np.float32(2e-38) * np.float32(0.2) > 0


class Adding(PlainQ):
    amount: object = jt.static()

    def update(self, memory, transition, key):
        return memory.at[0, 0].add(self.amount())


def test_a_traced_value_outside_the_fields_is_refused_rather_than_given_no_gradient(engine):
    def q(amount):
        return jt.train(
            loop(0.9), Adding(amount=lambda: amount), steps=5, metrics=(), engine=engine
        ).q[0, 0]

    with pytest.raises(TypeError, match="make that value one of its fields"):
        jax.jit(jax.grad(q))(0.1)


class Straying(PlainQ):
    def act(self, memory, observation, key):
        return 1


def test_an_action_that_does_not_exist_marks_the_run(engine):
    run = jt.train(loop(0.9), Straying(), steps=5, engine=engine)
    assert run.diverged and all(
        np.isnan(run.metrics[name][-1]) for name in ("policy_value", "regret")
    )


class WrongType(PlainQ):
    def update(self, memory, transition, key):
        return memory.astype(jnp.int32)


class WrongAction(PlainQ):
    def act(self, memory, observation, key):
        return memory[observation.state]


class WrongTable(PlainQ):
    def table(self, memory):
        return memory.T


class WrongField(PlainQ):
    name: str = "mine"


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (WrongType(), "WrongType.update must return a memory of the form"),
        (WrongAction(), "WrongAction.act must return one integer"),
        (WrongTable(), r"WrongTable.table must give floats of shape \(7, 3\)"),
        (WrongField(), r"WrongField.name, unless it is declared with static\(\)"),
    ],
)
def test_a_learner_that_breaks_the_protocol_is_told_how(learner, message, engine):
    with pytest.raises(TypeError, match=message):
        jt.train(Model.random(0).mdp(), learner, steps=10, metrics=(), engine=engine)
