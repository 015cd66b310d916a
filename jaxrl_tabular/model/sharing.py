"""What many steps of a stack have in common, which is kept once."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.core.structs import Struct, static


class Shared(Struct):
    """Trees of one form, in place of one tree with an axis of steps.

    They stay as their models hold them, since stacking would take longer than backward induction.
    """

    items: tuple[Any, ...]  # Or only one, with a row for each, if it `is_stacked`
    which: tuple[int, ...] = static()  # For each step
    is_stacked: bool = static(default=False)

    @classmethod
    def of(cls, trees: Sequence[Any]) -> Self:
        """Steps share an item if they have the very same arrays."""
        numbers: dict[tuple[int, ...], int] = {}
        distinct = {id(x): x for x in trees}
        keys = {number: _identity(x) for number, x in distinct.items()}
        which = tuple(numbers.setdefault(keys[id(x)], len(numbers)) for x in trees)
        return cls(items=tuple(dict(zip(which, trees, strict=True)).values()), which=which)

    def each(self, change: Callable[[Any], Any]) -> Self:
        return self.replace(items=tuple(map(change, self.items)))

    def stacked(self) -> Self:
        if self.is_stacked or len(self.items) == 1:
            return self
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.items)
        return self.replace(items=(stack,), is_stacked=True)

    def at(self, step: Any) -> Any:
        if self.is_stacked:
            row = lookup(jnp.array(self.which, np.int32), step)
            return jax.tree.map(lambda x: lookup(x, row), self.items[0])
        return self.items[0] if len(self.items) == 1 else self.items[self.which[step]]


def _identity(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(id, leaves)


def _is_shared(node: Any) -> bool:
    return isinstance(node, Shared)


def for_any_step(stack: Any) -> Any:
    """Such that `of_step` takes a traced step."""
    return jax.tree.map(lambda x: x.stacked() if _is_shared(x) else x, stack, is_leaf=_is_shared)


def of_step(stack: Any, step: Any) -> Any:
    """From a tree whose arrays have an axis of steps in front, unless they are `Shared`."""

    def row(node: Any) -> Any:
        if _is_shared(node):
            return node.at(step)
        return node[step] if isinstance(step, int) else lookup(node, step)

    return jax.tree.map(row, stack, is_leaf=_is_shared)
