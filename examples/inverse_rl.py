"""Maximum-entropy inverse RL (Ziebart et al., 2010): find the rewards behind demonstrations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrl_tabular as jt

SIDE, HORIZON = 8, 20
grid = jt.from_grid(["S" * SIDE] * SIDE, rewards={}, slip=0.2, discount=1)
rows, columns = np.divmod(np.arange(SIDE**2), SIDE)
truth = np.exp(-((rows - 1) ** 2 + (columns - 6) ** 2) / 4) - np.exp(
    -((rows - 4) ** 2 + (columns - 3) ** 2) / 4
)


def planned(reward):
    return jt.finite_horizon(
        grid.replace(reward=reward[:, None].repeat(4, 1)), HORIZON, temperature=1
    )


def study(demonstrations=20_000, updates=400):
    """The rewards that make the demonstrated actions likeliest, up to a constant."""
    visits = np.asarray(jt.occupancy(grid, planned(truth).policy, horizon=HORIZON), float)
    counts = np.random.default_rng(0).poisson(demonstrations * visits)
    optimizer = optax.adam(0.05)

    def update(carry, _):
        reward, state = carry
        slope = jax.grad(lambda reward: -(counts * planned(reward).log_policy).sum())(reward)
        change, state = optimizer.update(slope, state)
        return (reward + change, state), None

    first = jnp.zeros(SIDE**2)
    reward = jax.lax.scan(update, (first, optimizer.init(first)), length=updates)[0][0]
    return reward - reward.mean() + truth.mean()


def figure(reward):
    return jt.plot.values(grid, reward)


if __name__ == "__main__":
    found = study()
    print(f"Correlation with the true rewards: {np.corrcoef(found, truth)[0, 1]:.3f}")
    figure(found).figure.savefig("inverse_rl.png", dpi=100)
