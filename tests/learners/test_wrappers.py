"""Learners that are built around another."""

import numpy as np
import pytest
from oracles import Model, PlainQ

import jaxrl_tabular as jt

MODEL = Model.random(0)
MDP = MODEL.mdp()


class Forgetful(jt.Learner):
    """It forwards the methods, and none of the flags."""

    inner: jt.Learner

    def init(self, task, key):
        return self.inner.init(task, key)

    def act(self, memory, observation, key):
        return self.inner.act(memory, observation, key)

    def update(self, memory, transition, key):
        return self.inner.update(memory, transition, key)

    def table(self, memory):
        return self.inner.table(memory)


class OwnSarsa(PlainQ):
    needs_next_action = True

    def update(self, memory, step, key):
        following = memory[step.next_state, step.next_action].max()
        return memory.at[step.state, step.action].set(step.reward + step.discount * following)


@pytest.mark.parametrize("run", [jt.check_learner, lambda *pair: jt.train(*pair, steps=1)])
@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (jt.Sarsa(), "Sarsa needs the next action, and got none"),
        (jt.NStepSarsa(), "NStepSarsa needs the next action"),
        (jt.SarsaLambda(), "SarsaLambda needs the next action"),
        (OwnSarsa(), "OwnSarsa needs the next action"),
        (jt.Wrapper(inner=jt.Sarsa()), "Wrapper needs the next action"),
        (jt.SynchronousQLearning(), "needs an outcome of every pair"),
        (jt.MonteCarloControl(exploring_starts=True), "needs exploring starts, which Forgetful"),
    ],
)
def test_a_wrapper_that_drops_a_flag_is_refused(inner, message, run):
    with pytest.raises(TypeError, match=message + r".*jt\.Wrapper"):
        run(MDP, Forgetful(inner=inner))


class Same(jt.Wrapper):
    pass


@pytest.mark.parametrize(
    "inner",
    [
        jt.Sarsa(),
        jt.TD(policy=MODEL.uniform_policy()),
        pytest.param(jt.SynchronousQLearning(), marks=pytest.mark.thorough),
        pytest.param(jt.MonteCarloControl(exploring_starts=True), marks=pytest.mark.thorough),
        pytest.param(jt.UCBVI(horizon=4), marks=pytest.mark.thorough),
    ],
)
def test_the_public_base_gives_the_inner_learners_run(inner):
    plain, wrapped = (jt.train(MDP, x, steps=300) for x in (inner, Same(inner=Same(inner=inner))))
    assert wrapped.target == plain.target and wrapped.engine == "fused"
    np.testing.assert_array_equal(wrapped.values, plain.values)
    np.testing.assert_equal(wrapped.metrics, plain.metrics)


def test_the_public_base_forwards_the_checks():
    with pytest.raises(ValueError, match="initial must be one number or a table"):
        jt.train(MDP, Same(inner=jt.QLearning(initial=np.zeros((2, 2)))), steps=1)
    with pytest.raises(TypeError, match="inner must be a learner"):
        Same(inner=jt.Sarsa)
