"""How the error of each offline estimate of a policy's value falls with the size of the data."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxrl_tabular as jt

mdp = jt.envs.russell_norvig_4x3(discount=0.9)
behaviour = mdp.legal / mdp.legal.sum(axis=1, keepdims=True)
policy = 0.7 * behaviour + 0.3 * jax.nn.one_hot(jt.solve(mdp).policy, mdp.num_actions)


def estimates(episodes, seed):
    """The doubly robust one takes Q from half of the episodes, and corrects it with the others."""
    log = jt.rollout(mdp, behaviour, episodes=episodes, steps=100, seed=seed)
    halves = [jax.tree.map(lambda x, half=half: x[half::2], log) for half in (0, 1)]
    models = [jt.from_experience(x, shape=mdp.legal.shape, discount=0.9)[0] for x in (log, *halves)]
    whole, *parts = (jt.evaluate(model, policy) for model in models)
    robust = [jt.off_policy_value(halves[i], policy, behaviour, q=parts[1 - i].q) for i in (0, 1)]
    methods = "ordinary", "weighted", "per_decision"
    found = {x: jt.off_policy_value(log, policy, behaviour, method=x) for x in methods}
    return found | {"doubly_robust": sum(robust) / 2, "model": models[0].start @ whole.values}


def study(sizes=(16, 64, 256, 1024), logs=100):
    """The sizes, and each estimate's root mean squared error at them."""
    exact, each = mdp.start @ jt.evaluate(mdp, policy).values, jax.vmap(estimates, (None, 0))
    found = [jax.jit(each, static_argnums=0)(size, jnp.arange(logs)) for size in sizes]
    return sizes, jax.tree.map(lambda *x: np.sqrt(((np.stack(x) - exact) ** 2).mean(1)), *found)


def figure(found):
    (sizes, errors), axes = found, plt.figure(layout="constrained").subplots()
    for name, curve in errors.items():
        axes.loglog(sizes, curve, "o-", label=name.replace("_", " ").capitalize())
    axes.set(xlabel="Logged episodes", ylabel="Root mean squared error of the start value")
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.legend()
    return axes


if __name__ == "__main__":
    found = study()
    for name, curve in found[1].items():
        print(f"{name}: an error of {curve[-1]:.4f} with {found[0][-1]:,} episodes")
    figure(found).figure.savefig("offline_estimates.png", dpi=100)
