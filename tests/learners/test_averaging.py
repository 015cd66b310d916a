"""`PolyakAveraging` against the mean of the tables that its inner learner shows at every step."""

import numpy as np
import pytest
from oracles import Model, PlainQ

import jaxrl_tabular as jt
from jaxrl_tabular.learners.averaging import _knows_its_changes

MODEL = Model.random(5, shape=(12, 3, 3), time_limit=9)
UNIFORM = MODEL.uniform_policy()
STEPS, BURN_IN = 300, 50


class Forgetting(PlainQ):
    def update(self, memory, transition, key):
        return 0.99 * super().update(memory, transition, key)


class Generalising(jt.QLearning):
    def learn(self, memory, transition, key):
        neighbour = transition.replace(state=transition.next_state)
        target = self.one_step_target(memory, transition)
        where = transition.next_legal[transition.action]
        memory = self.moved(memory, self.entry(neighbour), target, where)
        return super().learn(memory, transition, key)


class Backward(jt.Wrapper):
    def update(self, memory, step, key):
        turned = step.replace(state=step.next_state, next_state=step.state)
        return self.inner.update(memory, turned, key)


class Halving(jt.OffPolicy):
    share: float = 0.5

    def next_value(self, memory, transition):
        return jt.Return(value=self.share * super().next_value(memory, transition).value)


QUICK = [
    jt.SarsaLambda(),
    jt.NStepSarsa(),
    jt.MonteCarloControl(buffer_size=4),
    jt.DynaQ(),
    Forgetting(),
    Generalising(),
]
OTHERS = [
    jt.TD(policy=UNIFORM),
    jt.TDLambda(policy=UNIFORM),
    jt.NStepTD(policy=UNIFORM, n=40),
    jt.MonteCarloPrediction(policy=UNIFORM, first_visit=False),
    jt.QLambda(),
    jt.Retrace(policy=UNIFORM),
    jt.TreeBackup(policy=UNIFORM),
    jt.ExpectedSarsa(),
    jt.DoubleQLearning(),
    jt.MaxminQLearning(),
    jt.DynaQ(planning_steps=0),
    jt.DynaQPlus(),
    jt.SpeedyQLearning(),
    jt.TDC(policy=UNIFORM, features=np.eye(12)[:, :5] + 0.1),
    jt.PolyakAveraging(inner=jt.QLearning()),
    Backward(inner=jt.TD(policy=UNIFORM)),
    Halving(),
]


@pytest.mark.parametrize(
    "inner",
    [*QUICK, *(pytest.param(x, marks=pytest.mark.thorough) for x in OTHERS)],
    ids=lambda learner: type(learner).__name__,
)
def test_the_average_is_the_mean_of_the_iterates(inner):
    mdp, metrics = MODEL.mdp(), {"table": lambda run: run.table}
    iterates = jt.train(mdp, inner, steps=STEPS, log_points=STEPS, metrics=metrics).metrics["table"]
    averaged = jt.PolyakAveraging(inner=inner, burn_in=BURN_IN)
    run = jt.train(mdp, averaged, steps=STEPS, metrics=(), engine="fused")
    expected = iterates[BURN_IN:].mean(axis=0, dtype=float)
    np.testing.assert_allclose(run.values if run.q is None else run.q, expected, atol=2e-6)


def test_a_variant_that_changes_only_its_target_is_still_read_an_entry_at_a_time():
    assert _knows_its_changes(Halving()) and not _knows_its_changes(Generalising())
