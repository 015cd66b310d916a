"""Rust's (1987) engine replacement: simulate a fleet, and fit its costs by maximum likelihood."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize

import jaxrl_tabular as jt

TRUTH, mileage = np.array([10.0, 2.3]), np.arange(90)
driven = np.stack(
    [np.minimum(mileage[:, None] + np.arange(3), 89), np.tile(np.arange(3), (90, 1))], 1
)
chances = np.broadcast_to([0.39, 0.6, 0.01], driven.shape)
fleet = jt.MDP(
    next_state=driven, probability=chances, reward=np.zeros((90, 2)), discount=0.9999, start=0
)


def log_policy(costs):
    """Of keeping and of replacing. Logit errors make the choice a softmax at temperature 1."""
    reward = jnp.stack([-0.001 * costs[1] * mileage, jnp.full(90, -costs[0])], axis=1)
    return jt.soft_value_iteration(fleet.replace(reward=reward)).log_policy


def study(buses=200, months=120):
    seen = jt.rollout(fleet, jnp.exp(log_policy(TRUTH)), episodes=buses, steps=months).transitions
    counts = jnp.zeros((90, 2)).at[seen.state, seen.action].add(1)

    def loss(costs):
        return -(counts * log_policy(costs)).sum()

    both = jax.jit(jax.value_and_grad(loss))
    fit = optimize.minimize(
        lambda x: [np.array(y, float) for y in both(x)], [2, 10], jac=True, tol=1e-2
    )
    return fit.x, np.sqrt(np.diag(np.linalg.inv(jax.jit(jax.hessian(loss))(fit.x)))), counts


def figure(found):
    costs, _, counts = found
    axes, binned = plt.figure(layout="constrained").subplots(), counts.reshape(18, 5, 2).sum(axis=1)
    axes.plot(mileage[2::5], binned[:, 1] / binned.sum(axis=1), "o", label="Simulated")
    axes.plot(mileage, np.exp(log_policy(costs)[:, 1]), label="Fitted")
    axes.set(xlabel="Mileage", ylabel="Chance of a replacement in a month")
    axes.legend()
    return axes


if __name__ == "__main__":
    found = study()
    for name, *numbers in zip(("Replacement", "Maintenance"), *found[:2], TRUTH, strict=True):
        print(name, "{:.2f}, with a standard error of {:.2f}; truly {}".format(*numbers))
    figure(found).figure.savefig("discrete_choice.png", dpi=100)
