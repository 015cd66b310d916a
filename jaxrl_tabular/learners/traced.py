"""A user's learner as it stood when it was traced, and the checks that it keeps the protocol."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import float_type, strongly_typed
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.randomness import key_type
from jaxrl_tabular.core.structs import static
from jaxrl_tabular.learners.protocol import Learner, table_in, target_of
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.targets import Target, is_open, with_shape
from jaxrl_tabular.model.task import Task


@dataclass(frozen=True)
class Methods:
    """All of a learner but its leaves. Each program takes those first."""

    init: Program
    act: Program
    update: Program
    table: Program
    target: Any  # The tree's structure, since runs need none of its numbers
    needs_next_action: bool
    exploring_starts: bool
    ignores_final_state: bool
    is_synchronous: bool

    @classmethod
    def of(cls, learner: Learner, task: Task, source: Any = None) -> Self:
        """`source` is as for `Program`."""
        key = key_type()
        init = Program(_init, learner, task, key, source=source)
        observation, transition = experience_of(learner, task)
        target, pairs = target_of(learner), task.legal.shape
        shape = None if is_open(target) else tuple(target.table_axes(*pairs).values())
        table = Program(partial(_table, shape=shape), learner, init.result, source=source)
        return cls(
            init=init,
            table=table,
            act=Program(_act, learner, init.result, observation, key, source=source),
            update=Program(_update, learner, init.result, transition, key, source=source),
            target=jax.tree.structure(with_shape(target, table.result.shape, pairs)),
            needs_next_action=bool(learner.needs_next_action),
            exploring_starts=bool(learner.exploring_starts),
            ignores_final_state=bool(learner.ignores_final_state),
            is_synchronous=bool(learner.is_synchronous),
        )

    def description(self) -> list[Any]:
        """As JSON, and the same in every process."""
        parts = (x for name, x in vars(self).items() if name != "target")
        return [getattr(part, "digest", part) for part in parts]


class TracedLearner(Learner):
    leaves: list[Array]
    methods: Methods = static()

    needs_next_action = property(lambda self: self.methods.needs_next_action)
    exploring_starts = property(lambda self: self.methods.exploring_starts)
    ignores_final_state = property(lambda self: self.methods.ignores_final_state)
    is_synchronous = property(lambda self: self.methods.is_synchronous)

    def init(self, task: Task, key: Array) -> Any:
        return self.methods.init(self, task, key)

    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        return self.methods.act(self, memory, observation, key)

    def update(self, memory: Any, transition: Transition, key: Array) -> Any:
        return self.methods.update(self, memory, transition, key)

    def table(self, memory: Any) -> Array:
        return self.methods.table(self, memory)

    def target(self) -> Target:
        return self.methods.target.unflatten([None] * self.methods.target.num_leaves)


def experience_of(learner: Learner, task: Task) -> tuple[Observation, Transition]:
    """The shapes and types of what it is shown."""
    pairs = task.legal.shape if learner.is_synchronous else ()

    def of_type(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    whole, number, flag = (of_type(dtype, *pairs) for dtype in (np.int32, float_type(), bool))
    observation = Observation(
        state=of_type(np.int32), legal=of_type(bool, task.num_actions), time=of_type(np.int32)
    )
    return observation, Transition(
        state=whole,
        action=whole,
        reward=number,
        next_state=whole,
        next_legal=of_type(bool, *pairs, task.num_actions),
        discount=number,
        terminated=flag,
        truncated=flag,
        time=whole,
        next_action=whole if learner.needs_next_action else None,
    )


def _init(learner: Learner, task: Task, key: Array) -> Any:
    return strongly_typed(learner.init(task, key))


def _act(learner: Learner, memory: Any, observation: Observation, key: Array) -> Array:
    action = jnp.asarray(learner.act(memory, observation, key))
    if action.shape or not jnp.issubdtype(action.dtype, jnp.integer):
        raise TypeError(
            f"{type(learner).__name__}.act must return one integer, not {jax.typeof(action)}"
        )
    return action


def _update(learner: Learner, memory: Any, transition: Transition, key: Array) -> Any:
    after = learner.update(memory, transition, key)
    old, new = (
        jax.tree.map(lambda leaf: f"{jax.typeof(leaf).dtype}{list(jnp.shape(leaf))}", tree)
        for tree in (memory, after)
    )
    if jax.tree.flatten(old) != jax.tree.flatten(new):
        raise TypeError(
            f"{type(learner).__name__}.update must return a memory of the form that init made, "
            f"{old}, not {new}"
        )
    return after


def _table(learner: Learner, memory: Any, shape: tuple[int, ...] | None) -> Array:
    """With None, any shape will do."""
    table, target = table_in(learner, memory), target_of(learner)
    is_float = hasattr(table, "dtype") and jnp.issubdtype(table.dtype, jnp.floating)
    if not is_float or shape not in (None, table.shape):
        wanted = f"an array of floats for {type(target).__name__}"
        if shape is not None:
            wanted = f"floats of shape {shape} for the target {target.name!r}"
        raise TypeError(
            f"{type(learner).__name__}.table must give {wanted}, "
            f"not {jax.tree.map(jax.typeof, table)}"
        )
    return table
