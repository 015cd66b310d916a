"""A step of inverse RL beside SciPy and plain JAX, and importing pairs beside QuantEcon."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from problems import SEED
from quantecon.markov import DiscreteDP
from real_models import from_mdp, garnet
from reporting import in_turns, print_table, ratio, spread

import jaxrl_tabular as jt

SIDE, HORIZON = 32, 100


def inverse_rl():
    """From the rewards to the expected visits, which are the gradient but for a constant."""
    grid = jt.from_grid(["S" * SIDE] * SIDE, rewards={}, slip=0.2, discount=1)
    reward = np.random.default_rng(SEED).normal(size=(SIDE**2, 1)).repeat(4, 1)
    P, start = from_mdp(grid).P, np.asarray(grid.start, float)
    transposed, next_state, probability = P.T.tocsr(), grid.next_state, grid.probability

    def ours(reward):
        mdp = grid.replace(reward=reward)
        policy = jt.finite_horizon(mdp, HORIZON, temperature=1).policy
        return jt.occupancy(mdp, policy, HORIZON).sum(axis=0)

    def by_gradient(reward):
        return (
            jt.finite_horizon(grid.replace(reward=reward), HORIZON, temperature=1).values[0]
            @ grid.start
        )

    def in_scipy(reward):
        values, policies, now, total = np.zeros(SIDE**2), [], start, 0
        for _ in range(HORIZON):
            q = (reward + (P @ values).reshape(-1, 4)).T.copy()
            weights = np.exp(q - (top := q.max(axis=0)))
            values = top + np.log(sums := weights.sum(axis=0))
            policies.append(weights / sums)
        for policy in policies[::-1]:
            visits = (now * policy).T
            now, total = transposed @ visits.ravel(), total + visits
        return total

    def in_jax(reward):
        def back(values, _):
            q = reward + (probability * values[next_state]).sum(axis=2)
            return jax.nn.logsumexp(q, axis=1), jax.nn.softmax(q)

        def forth(now, policy):
            visits = now[:, None] * policy
            return jnp.zeros_like(now).at[next_state].add(visits[..., None] * probability), visits

        policies = lax.scan(back, jnp.zeros(SIDE**2), length=HORIZON, reverse=True)[1]
        return lax.scan(forth, grid.start, policies)[1].sum(axis=0)

    steps = {
        "ours": ours,
        "ours, jit": jax.jit(ours),
        "ours, jit of grad": jax.jit(jax.grad(by_gradient)),
        "SciPy": in_scipy,
        "plain JAX": jax.jit(in_jax),
    }
    for step in steps.values():
        np.testing.assert_allclose(step(reward), in_scipy(reward), rtol=1e-3, atol=1e-5)
    times = in_turns({name: lambda f=f: np.asarray(f(reward)) for name, f in steps.items()}, 15)
    peer = np.minimum(times["SciPy"], times["plain JAX"])
    rows = [[name, spread(1e3 * x), ratio(peer / x)] for name, x in times.items()]
    print_table("A step of inverse RL", ["", "ms", "the faster peer over it"], rows)


def pairs():
    problem = garnet(2.5)
    states, actions = np.divmod(np.arange(problem.R.size), 4)
    rows = []
    for name, order in (
        ("sorted", slice(None)),
        ("shuffled", np.random.default_rng(SEED).permutation(10**6)),
    ):
        P, R, s, a = (x[order] for x in (problem.P, problem.R.ravel(), states, actions))
        calls = {
            "ours": lambda x=(P, R), s=s, a=a: jt.from_pairs(
                *x, states=s, actions=a, discount=0.99
            ),
            "theirs": lambda x=(R, P, 0.99, s, a): DiscreteDP(*x),
        }
        times = in_turns(calls)
        rows.append(
            [
                name,
                *(spread(1e3 * x) for x in times.values()),
                ratio(times["ours"] / times["theirs"]),
            ]
        )
    print_table("A million pairs", ["", "ours, ms", "QuantEcon, ms", "ours over it"], rows)


if __name__ == "__main__":
    inverse_rl()
    pairs()
