"""Traced numbers that make no model give NaN, where plain ones would be refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import loop

import jaxrl_tabular as jt

VALID = {"start": 0, "scale": 1.0, "shift": 0, "discount": 0.9, "time_limit": 9, "reward_std": 0.0}
FAULTS = [
    *({"start": x} for x in (16, -1)),
    *({"discount": x} for x in (-0.5, np.nan)),
    {"scale": 0.9},
    {"shift": 1},
    {"time_limit": 0},
    {"reward_std": -1.0},
]
LAKE = jt.envs.frozenlake_4x4()


def for_each_fault(function, faults):
    def of_model(fields):
        lists = {
            "probability": fields.pop("scale") * LAKE.probability,
            "next_state": fields.pop("shift") + LAKE.next_state,
        }
        return function(LAKE.replace(**lists, **fields))

    batch = {x: np.array([(VALID | fault)[x] for fault in [{}, *faults]]) for x in VALID}
    return jax.jit(jax.vmap(of_model))(batch)


def test_a_run_has_no_score():
    runs = for_each_fault(
        lambda mdp: jt.train(mdp, jt.QLearning(), steps=50, log_points=[0, 50]),
        [*FAULTS, {"discount": 1.5}],
    )
    assert not runs.diverged[0] and runs.diverged[1:].all()
    for name in "value_error", "rms_error", "policy_value", "regret", "reward":
        assert (
            np.isfinite(runs.metrics[name][0]).all() and np.isnan(runs.metrics[name][1:, 1]).all()
        )


def test_a_rollout_has_no_return():
    returns = for_each_fault(lambda mdp: jt.rollout(mdp, [1] * 16, steps=5).returns[0, 0], FAULTS)
    assert np.isfinite(returns[0]) and np.isnan(returns[1:]).all()
    by_action = jax.vmap(lambda action: jt.rollout(loop(0.5), action[None], steps=2).returns[0, 0])
    np.testing.assert_array_equal(by_action(jnp.array([0, 1, -1, 0.5])), [1.5, *[np.nan] * 3])


def test_a_start_outside_the_states_has_no_occupancy():
    def visits(start):
        return jt.occupancy(LAKE.replace(start=start), [1] * 16).sum()

    assert np.isnan(jax.vmap(visits)(jnp.array([0, 16, -1]))).tolist() == [False, True, True]


@pytest.mark.thorough
@pytest.mark.parametrize("distribution", [jt.occupancy, jt.stationary_distribution])
def test_a_distribution_under_an_invalid_policy_has_no_slopes(distribution):
    mdp = jt.envs.garnet(0, 5, 2, 2)

    def total(discount, probability, policy):
        return distribution(mdp.replace(discount=discount, probability=probability), policy).sum()

    slopes = jax.jit(jax.grad(total, (0, 1, 2)))
    for entry in np.nan, 0, 1:
        by_discount, *others = slopes(0.9, mdp.probability, np.full((5, 2), entry, np.float32))
        assert all(np.isnan(x).all() for x in others)
        assert np.isnan(by_discount) or distribution is jt.stationary_distribution
