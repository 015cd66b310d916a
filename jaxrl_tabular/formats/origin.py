"""Ties a model to the functions that it was made from, so that an edit of theirs takes effect."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.concrete import computed_now
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.hashing import fingerprint
from jaxrl_tabular.core.programs import without_numbers
from jaxrl_tabular.core.sources import source_of
from jaxrl_tabular.model.mdp import MDP


@dataclass(frozen=True)
class _Origin:
    code: Any
    trace: Callable[[Any], Any]
    build: Callable[[Any], MDP]
    source: str
    traced: Hashable

    def remade(self) -> MDP | None:
        if (source := _source(self.code)) == self.source:
            return None
        return computed_now(lambda: self._again(source))

    def _again(self, source: str) -> MDP | None:
        if fingerprint(traced := self.trace(self.code)) == self.traced:
            return None
        origin = replace(self, source=source, traced=fingerprint(traced))
        return self.build(traced)._changed(_origin=origin)


def made_from(
    code: tuple[Any, ...], trace: Callable[[Any], Any], build: Callable[[Any], MDP]
) -> MDP:
    """`build(trace(code))`, which is done again whenever it is used after the code has changed."""
    require_own_jax()
    traced = trace(code)
    mdp = build(traced)
    if checks.is_traced(mdp) or not any(map(callable, code)):
        return mdp
    return mdp._changed(_origin=_Origin(code, trace, build, _source(code), fingerprint(traced)))


def _source(code: Any) -> str:
    return source_of(without_numbers(code)).digest
