"""Simulate 100 subjects who learn to choose, and recover their parameters by maximum likelihood."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxrl_tabular as jt

# Each trial shows one of 20 cues, for which each of three buttons pays with a chance of its own.
chance = np.random.default_rng(0).random((20, 3))
trials = [[[(p, cue, 1, True), (1 - p, cue, 0, True)] for p in x] for cue, x in enumerate(chance)]
mdp = jt.from_outcomes(trials, discount=0, start=np.full(20, 1 / 20))


def subject(x):
    """The step size is a logistic function of x[0], and the temperature is exp(x[1])."""
    exploration = jt.Softmax(temperature=jnp.exp(x[1]))
    return jt.QLearning(step_size=jax.nn.sigmoid(x[0]), initial=0.5, exploration=exploration)


def simulate(x, keys):
    learner, sampler = subject(x), jt.Sampler.of(mdp)

    def trial(memory, key):
        cue = sampler.reset(key[0])
        transition = sampler.step(cue, learner.act(memory, cue, key[1]), key[2])
        return learner.update(memory, transition, key[3]), transition

    return jax.lax.scan(trial, learner.init(jt.Task.of(mdp), keys[0, 3]), keys)[1]


def study(subjects=100, choices=1000, updates=300):
    """The true parameters and the fitted ones."""
    truth = np.random.default_rng(1).normal([-1, -1.5], [0.8, 0.5], (subjects, 2))
    logs = jax.vmap(simulate)(truth, jax.random.split(jax.random.key(0), (subjects, choices, 4)))
    gradient = jax.grad(lambda x, log: -jt.replay(subject(x), log, mdp).log_likelihood.sum())
    optimizer, first = optax.adam(0.05), jnp.zeros((subjects, 2))

    def update(carry, _):
        x, state = carry
        change, state = optimizer.update(jax.vmap(gradient)(x, logs), state)
        return (x + change, state), None

    return truth, jax.lax.scan(update, (first, optimizer.init(first)), length=updates)[0][0]


def figure(found):
    panels = plt.figure(figsize=(8, 4), layout="constrained").subplots(1, 2)
    truth, fitted = (jax.vmap(subject)(x) for x in found)
    panels[0].plot(truth.step_size, fitted.step_size, ".")
    panels[1].plot(truth.exploration.temperature, fitted.exploration.temperature, ".")
    for axes, name in zip(panels, ("step size", "temperature"), strict=True):
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        axes.set(xlabel=f"True {name}", ylabel=f"Fitted {name}")
    return panels[0]


if __name__ == "__main__":
    found = study()
    for name, *pair in zip(("step size", "temperature"), *map(np.transpose, found), strict=True):
        print(f"Correlation of the true and the fitted {name}: {np.corrcoef(pair)[0, 1]:.3f}")
    figure(found).figure.savefig("subjects.png", dpi=100)
