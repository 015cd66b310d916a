"""Learn TD(0)'s step size for each tenth of a run, by the gradient of its final error."""

import jax
import matplotlib.pyplot as plt
import optax

import jaxrl_tabular as jt


class Staircase(jt.Schedule):
    heights: jax.Array

    def remaining(self, n):
        return self.heights[(n / 800).astype(int)]


def error(logits, seed):
    learner = jt.TD(policy=[0] * 21, step_size=Staircase(heights=jax.nn.sigmoid(logits)))
    run = jt.train(jt.envs.random_walk(19), learner, seed=seed, steps=8000, metrics=["rms_error"])
    return run.metrics["rms_error"][-1]


def study(updates=150):
    """The step sizes, and the mean error before each update. Each update has seeds of its own."""
    gradients, optimizer = jax.jit(jax.vmap(jax.value_and_grad(error), (None, 0))), optax.adam(0.1)
    state, errors = optimizer.init(logits := jax.numpy.full(10, -2.0)), []
    for seeds in jax.numpy.arange(128 * updates).reshape(updates, 128):
        value, slopes = gradients(logits, seeds)
        change, state = optimizer.update(slopes.mean(axis=0), state)
        logits, errors = logits + change, [*errors, value.mean()]
    return jax.nn.sigmoid(logits), errors


def figure(found):
    left, right = plt.figure(figsize=(8, 3.5), layout="constrained").subplots(1, 2)
    left.stairs(found[0], range(0, 8001, 800), baseline=None)
    left.set(xlabel="Step", ylabel="Learned step size")
    right.plot(found[1])
    right.set(xlabel="Update of the schedule", ylabel="Final RMS error")
    return right


if __name__ == "__main__":
    found = study()
    print(f"The error fell from {found[1][0]:.3f} to {found[1][-1]:.3f}")
    figure(found).figure.savefig("learned_schedule.png", dpi=100)
