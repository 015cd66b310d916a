"""Models and environments from JAX functions, beside mdpax and hand-written JAX.

python benchmarks/functions.py [--only WORK ...]

mdpax asks for JAX's CUDA build, so install it without that:

pip install --no-deps mdpax && pip install numpyro orbax-checkpoint loguru hydra-core jaxtyping
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from reporting import (
    in_new_process,
    in_turns,
    own_task,
    peak_megabytes,
    print_table,
    ratio,
    seconds,
    spread,
)

import jaxrl_tabular as jt


def our_stock(life, x64):
    """The seconds of a first call and of a second, the megabytes, the bound, and the policy."""
    jax.config.update("jax_enable_x64", x64)
    found = []

    def solve():
        found[:] = [jax.block_until_ready(jt.solve(jt.envs.perishable_stock(life), tolerance=0.01))]

    first, memory = seconds(solve), peak_megabytes()
    policy = found[0].policy.tolist() if life == 5 else None
    return first, seconds(solve), memory, float(found[0].error_bound), policy


def their_stock(method):
    from mdpax import solvers
    from mdpax.problems import DeMoorSingleProductPerishable

    jax.config.update("jax_enable_x64", True)
    started = time.perf_counter()
    problem = DeMoorSingleProductPerishable(max_useful_life=5, issue_policy="fifo")
    # Its threshold is epsilon * (1 - gamma) / gamma, on the span of a backup's changes.
    solver = getattr(solvers, method)(problem=problem, gamma=0.99, epsilon=0.99, verbose=0)
    policy = np.asarray(solver.solve().policy).ravel()
    return time.perf_counter() - started, policy.tolist()


def stock():
    in_new_process(our_stock, 5, False)  # It fills the cache.
    own = {x64: in_new_process(our_stock, 5, x64) for x64 in (False, True)}
    rows = [
        [f"ours, float{64 if x64 else 32}", f"{first:.2f}", f"{again:.2f}", f"bound {bound:.2g}"]
        for x64, (first, again, _, bound, _) in own.items()
    ]
    for method in "ValueIteration", "PolicyIteration":
        took, policy = in_new_process(their_stock, method)
        same = np.mean(np.equal(policy, own[False][4]))
        rows.append([f"mdpax, {method}", f"{took:.1f}", "", f"{same:.2%} of actions are ours"])
    print_table("Perishable stock", ["solver", "a new process, s", "again, s", ""], rows)


def large_stock():
    _, again, memory, bound, _ = in_new_process(our_stock, 6, False)
    print(f"\nShelf life 6: {again:.1f} s, a peak of {memory:.0f} MB, bound {bound:.2g}")


@jax.jit
def howard(cash, assets, chain, discount):
    """Policy iteration on [assets, incomes] arrays."""
    spent = cash[..., None] - assets
    reward = jnp.where(spent > 0, -1 / spent, -jnp.inf)

    def improved(last):
        policy, values, _, rounds = last
        paid = jnp.take_along_axis(reward, policy[..., None], 2)[..., 0]

        def product(x):
            return x - discount * jnp.take_along_axis(x @ chain.T, policy, 0)

        values = jax.scipy.sparse.linalg.bicgstab(product, paid, values, tol=1e-7)[0]
        better = (reward + discount * (values @ chain.T).T[None]).argmax(axis=2)
        return better, values, (better != policy).any(), rounds + 1

    first = reward.argmax(axis=2), jnp.zeros_like(cash), True, 0
    return lax.while_loop(lambda last: last[2] & (last[3] < 50), improved, first)[1]


def household():
    mdp, assets = jt.envs.savings(1000, 20), np.linspace(0, 40, 1000)
    cash = 1.03 * assets[:, None] + np.exp(0.4 * 19**0.5 * np.linspace(-1, 1, 20))
    chain = np.asarray(mdp.storage.transition.matrices[0].probability[:, 0], float)

    def theirs():
        with jax.enable_x64(True):  # In float32 its policy never settles.
            return np.asarray(howard(cash, assets, chain / chain.sum(1, keepdims=True), 0.96))

    def ours():
        return np.asarray(jt.solve(mdp).values)

    np.testing.assert_allclose(ours(), theirs().ravel(), rtol=1e-5)
    times = in_turns({"ours": ours, "theirs": theirs})
    row = [*(spread(x) for x in times.values()), ratio(times["theirs"] / times["ours"])]
    print_table("Savings", ["ours, s", "Howard's method, s", "over ours"], [row])


SIDE = 10


def moved(cell, action, slips):
    """On a grid, where a move goes astray one time in five."""
    action = jnp.where(slips, (action + 1) % 4, action)
    row = jnp.clip(cell // SIDE + (action == 2) - (action == 0), 0, SIDE - 1)
    cell = row * SIDE + jnp.clip(cell % SIDE + (action == 1) - (action == 3), 0, SIDE - 1)
    return cell, -1.0, cell == SIDE**2 - 1


def step(cell, action, key):
    return moved(cell, action, jax.random.uniform(key) < 0.2)


@functools.partial(jax.jit, static_argnums=(0, 1))
def plain_q_learning(runs, steps):
    def one_step(carry, _):
        q, cell, key = carry
        key, coin, die, chance = jax.random.split(key, 4)
        rank = jnp.cumsum((q[cell] == q[cell].max()) | (jax.random.uniform(coin) < 0.1))
        action = jnp.argmax(rank > jax.random.uniform(die) * rank[-1])
        reached, reward, ends = step(cell, action, chance)
        target = reward + jnp.where(ends, 0, 0.99 * q[reached].max())
        return (
            q.at[cell, action].add(0.1 * (target - q[cell, action])),
            reached * ~ends,
            key,
        ), None

    def run(key):
        return lax.scan(one_step, (jnp.zeros((SIDE**2, 4)), 0, key), length=steps)[0][0]

    return jax.vmap(run)(jax.random.split(jax.random.key(0), runs))


def simulator():
    def outcome(cell, action, slips):
        return jnp.where(slips, 0.2, 0.8), *moved(cell, action, slips)

    models = {
        "simulator": jt.from_simulator(
            lambda key: 0, step, lambda cell: cell, num_states=SIDE**2, num_actions=4, discount=0.99
        ),
        "table": jt.from_dynamics(
            outcome, states=SIDE**2, actions=4, events=2, discount=0.99, start=0
        ),
    }

    def sweep(mdp):
        return jt.sweep(
            lambda: (mdp, jt.QLearning()), {}, seeds=1024, steps=100_000, metrics=(), tables=True
        )

    calls = {name: functools.partial(sweep, mdp) for name, mdp in models.items()}
    times = in_turns(calls | {"plain": lambda: plain_q_learning(1024, 2500).block_until_ready()})
    own = times["simulator"]
    row = [spread(own), ratio(own / times["table"]), spread(40 * times["plain"] / own)]
    print_table("Q-learning", ["simulator, s", "over the table", "plain JAX over it"], [row])


WORK = {work.__name__: work for work in (large_stock, stock, household, simulator)}

if __name__ == "__main__":
    own_task(globals())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK)
    for name in parser.parse_args().only or WORK:
        WORK[name]()
