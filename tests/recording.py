"""A learner that wraps another and writes down what it is shown."""

from collections import namedtuple

import jax.numpy as jnp
import numpy as np

import jaxrl_tabular as jt

Step = namedtuple(
    "Step", "state action reward next_state discount terminated truncated time next_action"
)
FIELDS = Step._fields


class Recorder(jt.Wrapper):
    length: int = jt.static()

    def init(self, task, key):
        return self.inner.init(task, key), jnp.zeros((self.length, len(FIELDS))), 0

    def inner_memory(self, memory):
        return memory[0]

    def update(self, memory, transition, key):
        inner, log, count = memory
        row = [getattr(transition, name) for name in FIELDS]
        row = jnp.array([-1 if field is None else field for field in row], log.dtype)
        return self.inner.update(inner, transition, key), log.at[count].set(row), count + 1


def record(mdp, learner, *, steps, metrics=(), **options):
    run = jt.train(
        mdp, Recorder(inner=learner, length=steps), steps=steps, metrics=metrics, **options
    )
    return run, [
        Step(
            *(
                x if name in ("reward", "discount") else int(x)
                for name, x in zip(FIELDS, row, strict=True)
            )
        )
        for row in np.asarray(run.memory[1])
    ]
