"""A log's rows as a step reads them.

Each column costs a kernel a load at every step, and a gradient a word of its tape. So the whole
numbers that nearly every learner reads share as few words as can hold them.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import float_type, lookup
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.logged_steps import Rows

_WORD_BITS = 32


def _places(task: Task) -> dict[str, tuple[int, int, int]]:
    """For each packed column: its word, its lowest bit, and how many bits it has."""
    state, action = (max((count - 1).bit_length(), 1) for count in task.legal.shape)
    widths = {"mask": 1, "terminated": 1, "action": action, "state": state, "next_state": state}
    places, word, used = {}, 0, 0
    for name, width in widths.items():
        if used + width > _WORD_BITS:
            word, used = word + 1, 0
        places[name] = word, used, width
        used += width
    return places


class PackedRows(Struct):
    words: dict[int, Any]
    reward: Any
    truncated: Any
    time: Any
    next_action: Any
    has_mask: bool = static()

    @classmethod
    def of(cls, rows: Rows, task: Task) -> Self:
        words: dict[int, Any] = {}
        for name, (word, shift, _) in _places(task).items():
            if (column := getattr(rows, name)) is not None:
                words[word] = words.get(word, np.uint32(0)) | column.astype(np.uint32) << shift
        return cls(
            words=words,
            reward=rows.reward,
            truncated=rows.truncated,
            time=rows.time,
            next_action=rows.next_action,
            has_mask=rows.mask is not None,
        )

    def __len__(self) -> int:
        return len(self.reward)

    def read(self, row: Array, task: Task) -> tuple[Transition, Array | None]:
        """The transition, and whether it counts, if not all do."""
        own = jax.tree.map(lambda column: lookup(column, row), self)
        numbers = {
            name: (own.words[word] >> shift & (1 << width) - 1).astype(np.int32)
            for name, (word, shift, width) in _places(task).items()
        }
        terminated = numbers["terminated"] == 1
        transition = Transition(
            state=numbers["state"],
            action=numbers["action"],
            reward=own.reward,
            next_state=numbers["next_state"],
            next_legal=lookup(task.legal, numbers["next_state"]),
            discount=jnp.where(terminated, 0, task.discount).astype(float_type()),
            terminated=terminated,
            truncated=own.truncated,
            time=own.time,
            next_action=own.next_action,
        )
        return transition, (numbers["mask"] == 1).all() if self.has_mask else None
