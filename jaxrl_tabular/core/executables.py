"""XLA's executables as values for the disk, with what a process must do before it runs one.

Lowering a custom call has side effects, which loading its executable skips: JAX finds LAPACK's
functions then, for example. So a program is lowered again, unless all its calls have a preparer.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from jax.stages import Compiled, Lowered

from jaxrl_tabular.core import jax_internals

# By target: a function that is given a call's line of StableHLO, and does what its lowering did
preparers: dict[str, Callable[[str], None]] = {}

_CUSTOM_CALL = re.compile(r"custom_call\W+([\w.]*).*")


@dataclass(frozen=True)
class SavedExecutable:
    serialized: Any
    custom_calls: list[tuple[str, str]]  # The target and the line of each

    @classmethod
    def of(cls, lowered: Lowered, executable: Compiled) -> Self:
        calls = [(call[1], call[0]) for call in _CUSTOM_CALL.finditer(lowered.as_text())]
        return cls(jax_internals.serialize(executable), calls)

    def loaded(self, lower: Callable[[], Any]) -> Compiled:
        if all(target in preparers for target, _ in self.custom_calls):
            for target, line in self.custom_calls:
                preparers[target](line)
        else:
            lower()
        return jax_internals.deserialize_and_load(self.serialized)
