"""Which runs keep a second table. At discount 0.99, docs/learners.md puts the limit at 0.085."""

import numpy as np
import pytest

import jaxrl_tabular as jt
from jaxrl_tabular.learners.stalling import may_stall


@pytest.mark.parametrize(
    "make",
    [
        lambda size: jt.QLearning(step_size=size),
        lambda size: jt.LinearTD(policy=[0], features=np.ones((1, 1)), step_size=size),
        lambda size: jt.ActorCritic(critic_step_size=size, step_size=1e-6),
        lambda size: jt.Reinforce(critic_step_size=size, step_size=1e-6),
        lambda size: jt.PolyakAveraging(inner=jt.Sarsa(step_size=size)),
    ],
)
def test_a_small_step_or_a_schedule_may_stall(make):
    assert not may_stall(make(0.09), 0.99)
    assert may_stall(make(0.08), 0.99)
    assert may_stall(make(jt.Constant(start=0.5)), 0.99)


def test_average_reward_counts_as_discount_1():
    assert may_stall(jt.DifferentialQLearning(step_size=0.5), 0.5)
