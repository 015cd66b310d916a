import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import jaxrl_tabular as jt


def test_one_next_state_keeps_both_its_rewards():
    mdp = jt.from_gymnasium("CliffWalkingSlippery-v1", discount=0.99)
    np.testing.assert_allclose(
        (mdp.probability * mdp.reward)[36].sum(-1), [-34, -34, -34, -1], 1e-6
    )
    uniform = jt.evaluate(mdp, np.full((48, 4), 0.25))
    assert abs(uniform.values[36] + 1072.236) <= uniform.error_bound + 5e-4


def test_the_start_is_the_environments():
    assert np.count_nonzero(jt.from_gymnasium("Taxi-v4", discount=0.99).start) == 300
    assert jt.from_gymnasium("CliffWalking-v1", discount=0.99).start[36] == 1


def test_the_time_limit_is_the_one_in_force():
    short = gym.make("FrozenLake-v1", max_episode_steps=7)
    for env, limit in [
        ("FrozenLake-v1", 100),
        (short, 7),
        (gym.wrappers.TimeLimit(gym.wrappers.RecordEpisodeStatistics(short), 50), 7),
        (short.unwrapped, None),
        ("CliffWalking-v1", None),
    ]:
        assert jt.from_gymnasium(env, discount=0.9).time_limit == limit


def test_options_reach_gymnasium():
    mdp = jt.from_gymnasium("FrozenLake-v1", discount=0.9, is_slippery=False)
    np.testing.assert_allclose(jt.solve(mdp).values[0], 0.9**5, rtol=1e-5)


class OwnLake(FrozenLakeEnv):
    pass


class TaxedLake(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward - 1, *rest


def test_a_users_environment_that_follows_its_table_is_read():
    assert jt.from_gymnasium(OwnLake(), discount=0.9).num_states == 16


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gym.wrappers.TransformReward(gym.make("CliffWalking-v1"), abs), "TransformReward"),
        (lambda: "Blackjack-v1", "Blackjack-v1 does not publish its transition table"),
        (TaxedLake, "TaxedLake does not follow its table"),
    ],
)
def test_dynamics_outside_the_table_are_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        jt.from_gymnasium(make(), discount=0.99)
