"""An MDP for each seed, from a user's function of a key."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular.core import machine
from jaxrl_tabular.core.compiling import cached_jit, is_small, without_debugging
from jaxrl_tabular.core.hashing import fingerprint
from jaxrl_tabular.core.jax_internals import trace_key
from jaxrl_tabular.core.jaxprs import with_substitutes
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.core.sources import source_of
from jaxrl_tabular.core.structs import form_of, row_of, stacked
from jaxrl_tabular.core.threefry import unrolled_bits
from jaxrl_tabular.model.mdp import MDP, require_one_model
from jaxrl_tabular.model.validity import is_valid

_AT_ONCE = 64
_SEED_0 = np.zeros(2, np.uint32)


def drawn(function: Callable[[Array], MDP], seed: Any) -> MDP:
    """For the two words of seed n, the key is `jax.random.key(n)`."""
    try:
        mdp = function(jax.random.wrap_key_data(seed, impl="threefry2x32"))
    except TypeError as error:
        error.add_note("A function in place of an MDP is called with a key, to draw one.")
        raise
    require_one_model(mdp)
    if not mdp.storage.is_listed:
        raise TypeError("an MDP that is drawn for each seed must be stored; return mdp.listed()")
    return mdp.unnamed()


def in_blocks(function: Callable[[np.ndarray], Any], count: int, example: MDP) -> Any:
    """A stack of NumPy's arrays, from `function` of `count` indices, a block on each thread.

    XLA rounds by the width of a block, so that depends on the model alone. The last is padded.
    """
    width = _AT_ONCE if is_small(example) else 1
    stacks, allocating = list[Any](), threading.Lock()

    def room_for_all(part: np.ndarray) -> np.ndarray:
        return machine.aligned_empty((count, *part.shape[1:]), part.dtype)

    def work(first: int) -> None:
        with without_debugging():
            block = function(np.minimum(np.arange(first, first + width), count - 1))
            block = jax.tree.map(np.asarray, block)
        with allocating:
            if not stacks:
                stacks.append(jax.tree.map(room_for_all, block))
        for whole, part in zip(*map(jax.tree.leaves, (stacks[0], block)), strict=True):
            whole[first : first + width] = part[: count - first]

    def work_on_one_core(first: int) -> None:
        with machine.on_one_core():
            work(first)

    machine.run_in_parallel(work_on_one_core if width > 1 else work, range(0, count, width))
    return stacks[0]


class Draw:
    """A function that JAX can trace draws a batch at a time. Any other is called for each seed.

    Attributes:
        example: The MDP of seed 0.
        program: The function as it was traced, or None.
    """

    def __init__(self, function: Callable[[Array], MDP]) -> None:
        self._function, self.example = function, drawn(function, _SEED_0)
        if fingerprint(self.example) != fingerprint(drawn(function, _SEED_0)):
            name = getattr(function, "__qualname__", type(function).__qualname__)
            raise ValueError(
                f"{name} gave two MDPs for one key; take all its random numbers from the key"
            )
        self.program: Program | None
        try:
            with trace_key(source_of(function).digest):
                self.program = Program(functools.partial(drawn, function), _SEED_0)
        except (TypeError, ValueError):  # It has just worked on a plain key.
            self.program = None
        self.example = self.one(_SEED_0)

    def one(self, seed: Any) -> MDP:
        return machine.on_device(row_of(self.stack(np.asarray(seed)[None]), 0))

    def stack(self, seeds: np.ndarray) -> MDP:
        """With a row for each of the [n, 2] words."""
        size = 8 * len(seeds) * machine.size_in_bytes(self.example)
        machine.require_memory(size, f"drawing {len(seeds):,} MDPs", "use fewer seeds")
        if (program := self.program) is None:
            mdps = [self._checked(seed) for seed in seeds]
            return stacked(mdps, np.arange(len(seeds)))
        stack, valid = in_blocks(lambda x: _batch(program, seeds[x]), len(seeds), self.example)
        if not valid.all():
            self._checked(seed := seeds[valid.argmin()])  # Its error names the entry.
            raise ValueError(f"the MDP of seed {_number(seed)} is not valid")
        return stack

    def _checked(self, seed: np.ndarray) -> MDP:
        try:
            mdp = drawn(self._function, seed)
        except Exception as error:
            error.add_note(f"in the MDP of seed {_number(seed)}")
            raise
        if form_of(mdp) != form_of(self.example):
            raise ValueError(
                f"the MDPs of seeds 0 and {_number(seed)} differ in their shapes or storage, as "
                "when their longest lists of outcomes do; make them with MDP, from lists that are "
                "padded to one length, or put them on an axis of the grid"
            )
        return mdp


def _number(seed: np.ndarray) -> int:
    return int(seed[0]) << 32 | int(seed[1])


@functools.partial(cached_jit, static=(0,))
def _batch(program: Program, seeds: Array) -> tuple[MDP, Array]:
    def one(seed: Array) -> tuple[MDP, Array]:
        draw = with_substitutes(lambda seed: program(seed), unrolled_bits, seed)
        mdp = rounded_as_written(draw, seed)(seed)
        return mdp, is_valid(mdp) & (mdp.discount <= 1)

    return jax.vmap(one)(seeds)
