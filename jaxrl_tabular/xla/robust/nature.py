"""A set of distributions, fitted to the lists of a model."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.ambiguity import Ambiguity, CVaR, Intervals, KLBall, L1Ball
from jaxrl_tabular.model.ambiguity.own import Own
from jaxrl_tabular.model.ambiguity.protocol import Bounded
from jaxrl_tabular.model.storage import Storage
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.product import as_padded
from jaxrl_tabular.model.storage.ragged import Ragged
from jaxrl_tabular.xla.robust.pairs import Job, Outlook

_GROWTH = 4  # Of the widths, from one group to the next


class Group(Struct):
    """Pairs whose lists are of a like length, so that a few long ones do not slow the others."""

    ambiguity: Bounded
    pairs: Array | None  # state * A + action, and perhaps S * A as padding; or None for all
    width: int = static()


class Nature(Struct):
    groups: tuple[Group, ...]

    @staticmethod
    def of(ambiguity: Ambiguity, storage: Storage) -> "Nature":
        everything = [(None, storage.shape[2])]
        parts = [*_by_length(storage)] if isinstance(storage, Ragged) else everything
        try:
            return Nature(groups=tuple(_group(ambiguity, *part) for part in parts))
        except (TypeError, ValueError):  # A user's set may hold a number for each of K outcomes.
            if parts is everything:
                raise
            return Nature(groups=(_group(ambiguity, *everything[0]),))

    @property
    def is_whole(self) -> bool:
        """Whether one group has all the pairs, in order."""
        return self.groups[0].pairs is None

    @property
    def is_optimistic(self) -> bool:
        return self.groups[0].ambiguity.optimistic

    @property
    def goes_anywhere(self) -> bool:
        return isinstance(ambiguity := self.groups[0].ambiguity, L1Ball) and ambiguity.anywhere

    @property
    def is_alike_everywhere(self) -> bool:
        """Whether the set is known not to depend on the pair."""
        ambiguity = self.groups[0].ambiguity
        return not isinstance(ambiguity, Own) and not any(map(np.ndim, jax.tree.leaves(ambiguity)))

    def outlook(
        self,
        values: Array,
        discount: Array,
        discount_error: Any,
        *,
        lost: Array | None,
        centres: Array | None = None,
        errors: Array | None = None,
    ) -> Outlook:
        """From [S, 2] values, and perhaps their [S] errors."""
        first = values[:, 0]
        if lost is not None:
            first = jnp.where(lost & (discount > 0), -np.inf, first)
        target = None
        if self.goes_anywhere:
            costs, rest = (-x if self.is_optimistic else x for x in (first, values[:, 1]))
            above = jnp.where(costs == costs.min(), 0, costs - costs.min()) + rest
            target = (above if errors is None else above - errors).argmin().astype(jnp.int32)
        return Outlook(
            table=jnp.stack([first, values[:, 1], *([] if errors is None else [errors])], axis=1),
            centres=values if centres is None else centres,
            discount=discount.astype(values.dtype),
            discount_error=jnp.asarray(discount_error, values.dtype),
            target=target,
        )

    def jobs(
        self, storage: Storage, outlook: Outlook, roundoff: float, actions: Array | None = None
    ) -> list[Job]:
        """For all pairs; or if it `is_whole`, perhaps for those of [S] actions."""
        states, count = storage.shape[:2]
        pairs = jnp.arange(states * count, dtype=jnp.int32)
        if actions is not None:
            pairs = count * jnp.arange(states, dtype=jnp.int32) + jnp.clip(actions, 0, count - 1)
        shared: Any = {"storage": _with_rows(storage), "outlook": outlook, "roundoff": roundoff}
        return [
            Job(
                ambiguity=group.ambiguity,
                pairs=pairs if group.pairs is None else group.pairs,
                width=group.width,
                **shared,
            )
            for group in self.groups
        ]

    def joined(self, parts: list[Array], shape: tuple[int, ...]) -> Array:
        """[S, A], or [S, 1] for some actions, from the results of the `jobs`."""
        if self.is_whole:
            return parts[0].reshape(shape[0], -1)
        whole = jnp.zeros(shape[0] * shape[1], parts[0].dtype)
        for group, part in zip(self.groups, parts, strict=True):
            whole = whole.at[group.pairs].set(part, mode="drop")
        return whole.reshape(shape[:2])


def _group(ambiguity: Any, pairs: Any, width: int) -> Group:
    is_ours = type(ambiguity) in (L1Ball, KLBall, Intervals, CVaR)
    return Group(
        ambiguity=ambiguity if is_ours else Own.of(ambiguity, width), pairs=pairs, width=width
    )


def _by_length(storage: Ragged) -> Iterator[tuple[Any, int]]:
    """Each group's pairs and width. If the lengths are traced, it has room for all that may be."""
    is_traced = checks.is_traced(storage.offsets)
    lengths: Any = jnp.diff(storage.offsets) if is_traced else np.diff(storage.offsets)
    shorter = 0
    for power in itertools.count(1):
        width = min(_GROWTH**power, storage.longest)
        is_member = (lengths > shorter) & (lengths <= width)
        if is_traced:
            room = min(len(lengths), len(storage.pair) // (shorter + 1))
            pairs = jnp.flatnonzero(is_member, size=room, fill_value=len(lengths))
            yield pairs.astype(jnp.int32), width
        elif is_member.any():
            yield np.flatnonzero(is_member).astype(np.int32), int(lengths[is_member].max())
        if (shorter := width) == storage.longest:
            return


def _with_rows(storage: Storage) -> Storage:
    """Factors are padded once, and not for each row."""
    if not isinstance(storage, Factored):
        return storage

    def padded(matrix: Any) -> Any:
        return as_padded(matrix) if isinstance(matrix, Ragged) else matrix

    return storage.replace(transition=storage.transition.with_matrices(padded))
