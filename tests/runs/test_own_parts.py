"""Users' metrics, and the check of a user's learner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, PlainQ, loop

import jaxrl_tabular as jt


def visits(run):
    return run.memory.estimates.updates


def test_a_users_metrics_see_the_learners_state_and_may_not_apply():
    learners = {
        "counting": jt.QLearning(step_size=jt.Harmonic()),
        "synchronous": jt.SynchronousQLearning(step_size=1),
    }
    metrics = ["episodes", visits, {"rate": lambda run: run.table[0, 0] / run.step}]
    mdp = loop(0.5, time_limit=1)
    results = jt.sweep(
        lambda learner: (mdp, learner), {"learner": learners}, seeds=1, steps=2, metrics=metrics
    ).squeeze()
    np.testing.assert_array_equal(results["visits"], [[1, 2], [np.nan, np.nan]])
    np.testing.assert_array_equal(results["episodes"], [[1, 2], [np.nan, np.nan]])
    np.testing.assert_array_equal(results["rate"], [[1, 1.25 / 2], [1, 1.5 / 2]])

    traced = jax.jit(lambda learner: jt.train(mdp, learner, steps=2, metrics=metrics).metrics)
    np.testing.assert_array_equal(traced(learners["counting"])["visits"].ravel(), [1, 2])


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([lambda run: 0], "give this metric a name"),
        ({"regret": visits}, "the name 'regret' is taken"),
        ({"size": 3}, "a metric is a name or a function"),
        ({"alpha": visits}, "'alpha' names both an axis and a metric"),
        ({"size": lambda run: float(run.step)}, "in the metric 'size'"),
    ],
)
def test_bad_metrics_are_named(metrics, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.sweep(
            lambda alpha: (loop(0.5), jt.QLearning()),
            {"alpha": [1]},
            seeds=1,
            steps=1,
            metrics=metrics,
        )


class Waving(PlainQ):
    def act(self, memory, observation, key):
        return jnp.argmax(jnp.where(observation.legal, jnp.sin(observation.time), -2))


class Careless(PlainQ):
    def act(self, memory, observation, key):
        return jax.random.randint(key, (), 0, 3)


class Masking(PlainQ):
    def update(self, memory, transition, key):
        return memory.at[transition.state, transition.action].set(0 * memory.min())


class Impure(PlainQ):
    def update(self, memory, transition, key):
        return memory.at[transition.state, transition.action].set(np.random.default_rng().random())


@pytest.mark.thorough
def test_the_check_says_whether_a_learner_fuses():
    mdp = Model.random(0).mdp()
    report = jt.check_learner(mdp, PlainQ())
    assert (report.fuses, report.reason, report.same_bits) == (True, None, True)
    assert report.step_seconds.keys() == report.compile_seconds.keys() == {"scan", "fused"}
    assert min(report.step_seconds.values()) > 0 and "On fused, it compiled in" in str(report)
    report = jt.check_learner(mdp, Waving())
    assert not report.fuses and "the primitive 'sin'" in str(report)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("learner", "message"),
    [(Careless(), "took an illegal action"), (Masking(), "holds a NaN"), (Impure(), "is not pure")],
)
def test_the_check_names_what_a_learner_does_wrong(learner, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.check_learner(Model.random(0).mdp(), learner)
