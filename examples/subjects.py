"""Simulate 100 subjects who learn to choose, and recover their parameters by maximum likelihood."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxrl_tabular as jt

mdp = jt.envs.garnet(0, 20, 3, 3, discount=0.5)


def subject(x):
    rule = jt.Softmax(temperature=jax.numpy.exp(x[1]))
    return jt.QLearning(step_size=jax.nn.sigmoid(x[0]), initial=1.0, exploration=rule)


def simulate(x, keys):
    def trial(carry, key):
        step = sampler.step(carry[1], learner.act(*carry, key[0]), key[1])
        return (learner.update(carry[0], step, key[2]), step.next_observation), step

    learner, sampler, key = subject(x), jt.Sampler.of(mdp), keys[0, 2]
    return jax.lax.scan(trial, (learner.init(jt.Task.of(mdp), key), sampler.reset(key)), keys)[1]


def study(subjects=100, choices=1000, updates=300):
    truth = np.random.default_rng(1).normal([-1, -1.5], [0.8, 0.5], (subjects, 2))
    logs = jax.vmap(simulate)(truth, jax.random.split(jax.random.key(0), (subjects, choices, 3)))
    loss = jax.vmap(lambda x, log: -jt.replay(subject(x), log, mdp).log_likelihood.sum())
    gradient, optimizer = jax.jit(jax.grad(lambda x: loss(x, logs).sum())), optax.adam(0.05)
    state = optimizer.init(fitted := jax.numpy.zeros((subjects, 2)))
    for _ in range(updates):
        change, state = optimizer.update(gradient(fitted), state)
        fitted += change
    return truth, fitted


def figure(found):
    panels = plt.figure(figsize=(8, 4), layout="constrained").subplots(1, 2)
    for i, name in enumerate(["logit of the step size", "log of the temperature"]):
        panels[i].plot(found[0][:, i], found[1][:, i], ".", found[0][:, i], found[0][:, i], "grey")
        panels[i].set(xlabel=f"True {name}", ylabel=f"Fitted {name}")
    return panels[0]


if __name__ == "__main__":
    print("Median errors:", np.median(abs(np.subtract(*(found := study()))), axis=0))
    figure(found).figure.savefig("subjects.png", dpi=100)
