"""How the error of each offline estimate of a policy's value falls with the size of the data."""

import jax
import numpy as np
import pandas as pd

import jaxrl_tabular as jt

mdp = jt.envs.russell_norvig_4x3(discount=0.9)
behaviour = mdp.legal / mdp.legal.sum(axis=1, keepdims=True)
policy = 0.7 * behaviour + 0.3 * jax.nn.one_hot(jt.solve(mdp).policy, mdp.num_actions)


def errors(episodes, seed):
    """The doubly robust estimate takes Q from half of the episodes, and corrects it by the rest."""
    log = jt.rollout(mdp, behaviour, episodes=episodes, steps=100, seed=seed)
    halves = [jax.tree.map(lambda x, half=half: x[half::2], log) for half in (0, 1)]
    models = [jt.from_experience(x, shape=mdp.legal.shape, discount=0.9)[0] for x in (log, *halves)]
    exact, whole, *parts = (jt.evaluate(model, policy) for model in (mdp, *models))
    robust = [jt.off_policy_value(halves[i], policy, behaviour, q=parts[1 - i].q) for i in (0, 1)]
    found = {"doubly_robust": sum(robust) / 2, "model": models[0].start @ whole.values}
    for method in "ordinary", "weighted", "per_decision":
        found[method] = jt.off_policy_value(log, policy, behaviour, method=method)
    return {name: x - mdp.start @ exact.values for name, x in found.items()}


def study(sizes=(16, 64, 256, 1024), logs=100):
    each = jax.jit(jax.vmap(errors, (None, 0)), static_argnums=0)
    squares = [(pd.DataFrame(each(size, np.arange(logs))) ** 2).mean() for size in sizes]
    return pd.DataFrame(squares, index=pd.Index(sizes, name="Logged episodes")) ** 0.5


def figure(found):
    return found.plot(loglog=True, marker="o", ylabel="RMS error of the start value")


if __name__ == "__main__":
    print(found := study())
    figure(found).figure.savefig("offline_estimates.png", dpi=100)
