"""Likelihoods of logged choices and the offline estimates, beside what a user would write."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from problems import SEED
from reporting import in_turns, print_table, ratio, seconds, spread
from scipy import sparse

import jaxrl_tabular as jt

DISCOUNT, SUBJECTS, CHOICES = 0.9, 1000, 500


def random_log(rng, shape, size):
    path = rng.integers(shape[0], size=(*size[:-1], size[-1] + 1), dtype=np.int32)
    return {
        "state": path[..., :-1].copy(),
        "action": rng.integers(shape[1], size=size, dtype=np.int32),
        "reward": rng.random(size, np.float32),
        "next_state": path[..., 1:].copy(),
        "terminated": rng.random(size) < 0.05,
    }


def replayed(parameters, log):
    size, temperature, initial = parameters
    exploration = jt.Softmax(temperature=temperature)
    learner = jt.QLearning(step_size=size, initial=initial, exploration=exploration)
    return jt.replay(learner, log, shape=initial.shape, discount=DISCOUNT).log_likelihood.sum()


def scanned(parameters, log):
    size, temperature, initial = parameters

    def step(q, row):
        state, action, counts = row["state"], row["action"], row.get("mask", True)
        ahead = jnp.where(row["terminated"], 0, DISCOUNT * q[row["next_state"]].max())
        change = size * (row["reward"] + ahead - q[state, action])
        likelihood = jax.nn.log_softmax(q[state] / temperature)[action]
        return q.at[state, action].add(counts * change), counts * likelihood

    return lax.scan(step, initial, log)[1].sum()


def waited_for(function, *arguments):
    return lambda: jax.block_until_ready(function(*arguments))


def likelihoods(shape, masked=False):
    """Each subject's gradient by its step size, its temperature and its first table."""
    rng = np.random.default_rng(SEED)
    log = random_log(rng, shape, (SUBJECTS, CHOICES))
    if masked:
        log["mask"] = rng.random((SUBJECTS, CHOICES)) < 0.95
    parameters = rng.random(SUBJECTS), 0.2 + rng.random(SUBJECTS), rng.random((SUBJECTS, *shape))
    arguments = jax.tree.map(jnp.asarray, (parameters, log))
    gradients = {"ours": jax.grad(replayed), "grad": jax.grad(scanned)}
    if shape[0] * shape[1] < 20:
        gradients["jacfwd"] = jax.jacfwd(scanned)
    calls = {name: waited_for(jax.jit(jax.vmap(x)), *arguments) for name, x in gradients.items()}
    first = {name: seconds(call) for name, call in calls.items()}
    for ours, theirs in zip(calls["ours"](), calls["grad"](), strict=True):
        assert np.median(abs(ours - theirs)) < 1e-4 * np.median(abs(theirs))
    times = in_turns(calls)
    peer = min(times.keys() - {"ours"}, key=lambda name: np.median(times[name]))
    return [
        "{} x {}".format(*shape) + (", masked" if masked else ""),
        *(spread(1e9 * times[name] / SUBJECTS / CHOICES) for name in ("ours", peer)),
        ratio(times[peer] / times["ours"]),
        f"{first['ours']:.2f}; {first[peer]:.2f}",
    ]


def counted(log, shape):
    """Sparse matrices of the chances of going on and of ending, and the mean rewards."""
    pair, pairs = log["state"] * shape[1] + log["action"], shape[0] * shape[1]
    visits = np.bincount(pair, minlength=pairs)
    share, reached = 1 / visits[pair], 2 * log["next_state"] + log["terminated"]
    chances = sparse.csr_array((share, (pair, reached)), (pairs, 2 * shape[0]))
    return chances, np.bincount(pair, share * log["reward"], pairs), visits


def empirical_model(shape, rows):
    log = random_log(np.random.default_rng(SEED), shape, (rows,))
    ours = functools.partial(jt.from_experience, shape=shape, discount=DISCOUNT)
    assert (ours(log)[1].ravel() == counted(log, shape)[2]).all()
    calls = {
        "ours": waited_for(ours, log),
        "jitted": waited_for(jax.jit(ours), jax.device_put(log)),
        "peer": lambda: counted(log, shape),
    }
    return row("`from_experience`, {:,} x {}".format(*shape), rows, calls)


def by_cumulative_product(episodes, policy, behaviour, q, method):
    steps, mask = episodes.transitions, episodes.mask
    weights = jnp.where(mask, (policy / behaviour)[steps.state, steps.action], 1).cumprod(axis=1)
    fading = DISCOUNT ** jnp.arange(mask.shape[1])[None]
    if method == "doubly_robust":
        values = (policy * q).sum(axis=1)
        errors = steps.reward + steps.discount * values[steps.next_state]
        errors = mask * (errors - q[steps.state, steps.action])
        return (values[steps.state[:, 0]] + (fading * weights * errors).sum(axis=1)).mean()
    if method == "per_decision":
        return (fading * weights * steps.reward).sum(axis=1).mean()
    total = weights[:, -1] @ (fading * steps.reward).sum(axis=1)
    return total / (weights[:, -1].sum() if method == "weighted" else len(mask))


def estimate(method, count, steps):
    rng, mdp = np.random.default_rng(SEED), jt.envs.frozenlake_8x8().replace(discount=DISCOUNT)
    mdp = mdp.replace(reward=rng.random((64, 4)))
    behaviour = np.full((64, 4), 0.25, np.float32)
    policy, q = rng.dirichlet([50] * 4, 64).astype(np.float32), rng.random((64, 4), np.float32)
    episodes = jt.rollout(mdp, behaviour, episodes=count, steps=steps, seed=SEED)
    ours = functools.partial(jt.off_policy_value, method=method)
    peer = jax.jit(functools.partial(by_cumulative_product, method=method))
    calls = {
        name: waited_for(functools.partial(function, q=q), episodes, policy, behaviour)
        for name, function in {"ours": ours, "jitted": jax.jit(ours), "peer": peer}.items()
    }
    np.testing.assert_allclose(calls["ours"](), calls["peer"](), 1e-3)
    return row(f"`off_policy_value`, {method}", count * steps, calls)


def row(name, rows, calls):
    times = in_turns(calls)
    milliseconds = (spread(1e3 * x) for x in times.values())
    return [name, f"{rows:,}", *milliseconds, ratio(times["peer"] / times["ours"])]


def offline_rows():
    for shape in (64, 4), (100_000, 4):
        yield empirical_model(shape, 1_000_000)
    for method in "ordinary", "weighted", "per_decision", "doubly_robust":
        yield estimate(method, 10_000, 100)


if __name__ == "__main__":
    tables = sys.argv[1:] or ["likelihoods", "estimates"]
    if "likelihoods" in tables:
        print_table(
            f"The gradient of the likelihood of {SUBJECTS:,} subjects' {CHOICES} choices",
            ["Table", "Ours, ns a choice", "Scan, ns a choice", "Speed-up", "First call, s"],
            (likelihoods(shape, masked) for masked in (False, True) for shape in ((3, 2), (64, 4))),
        )
    if "estimates" in tables:
        print_table(
            "Offline estimates, beside SciPy's sparse matrices and a jitted cumulative product",
            ["Work", "Rows", "Ours, ms", "Under jit, ms", "By hand, ms", "Speed-up"],
            offline_rows(),
        )
