"""The updates of an episode that has outgrown its buffer, in a few numbers for each entry.

A return is `known + ahead * G`, where G is the return still to come. So is a weighted sum of such
returns, however many it has.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import RunningSum, float_type, lookup, stored
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.returns import Return


class Stretch(NamedTuple):
    """The steps from some point of the buffer to its end."""

    reward: Array  # Their discounted sum
    discount: Array  # Of what follows them
    ratio: Array  # The product of their importance ratios


class _Sums(NamedTuple):
    """Over some of an entry's visits, each times its weight. All are 0 if there is no visit."""

    known: Array
    ahead: Array
    weight: Array
    fading: Array  # What multiplies the weights of the visits that follow these
    visits: Array

    def faded(self, fading: Any) -> Array:
        return jnp.where(self.visits > 0, self.fading, 1) * fading


class Pending(NamedTuple):
    """All the visits that an episode made to one entry."""

    entry: Array
    total: Array  # The weighted sum of their returns
    weight: Array
    visits: Array


class Backlog(Struct):
    """A buffer's steps are `added` from the last to the first, and then `merged` with the earlier.

    An empty backlog holds only zeros.
    """

    latest: Array  # [entries, 5]: the `_Sums` of the buffer that is being added
    earlier: Array  # [entries, 6]: those of the buffers before it, and what `known` has lost
    listed: Array  # uint32. The first `count` are the entries that have a visit.
    count: Array

    @classmethod
    def empty(cls, entries: int) -> Self:
        columns = len(_Sums._fields)
        return cls(
            latest=jnp.zeros((entries, columns), float_type()),
            earlier=jnp.zeros((entries, columns + 1), float_type()),
            listed=jnp.zeros(entries, jnp.uint32),
            count=jnp.uint32(0),
        )

    def _sums(self, entry: Array) -> tuple[_Sums, _Sums, Array]:
        *earlier, lost = lookup(self.earlier, entry)
        return _Sums(*lookup(self.latest, entry)), _Sums(*earlier), lost

    def visits(self, entry: Array) -> Array:
        latest, earlier, _ = self._sums(entry)
        return latest.visits + earlier.visits

    def added(self, entry: Array, stretch: Stretch, weight: Any, fading: Any) -> Self:
        """With the visit that begins `stretch`. `fading` multiplies the later visits' weights."""
        later, is_new = self._sums(entry)[0], self.visits(entry) == 0
        sums = _Sums(
            known=weight * stretch.ratio * stretch.reward + fading * later.known,
            ahead=weight * stretch.ratio * stretch.discount + fading * later.ahead,
            weight=weight + fading * later.weight,
            fading=later.faded(fading),
            visits=later.visits + 1,
        )
        place = jnp.where(is_new, self.count, len(self.listed))
        return self.replace(
            latest=stored(self.latest, jnp.stack(sums), entry),
            listed=self.listed.at[place].set(entry, mode="drop"),
            count=self.count + is_new,
        )

    def added_alone(self, entry: Array, stretch: Stretch) -> Self:
        """`added` in place of the later visits. After one in an earlier buffer, it does nothing."""
        is_first = self._sums(entry)[1].visits == 0
        return lax.cond(is_first, lambda x: x.added(entry, stretch, 1, 0), lambda same: same, self)

    def merged(self, buffer: Stretch) -> Self:
        """Once all the steps of the `buffer` have been added."""

        def merge(place: Array, backlog: Self) -> Self:
            entry = lookup(self.listed, place)
            latest, earlier, lost = backlog._sums(entry)
            scale = earlier.faded(1)
            known = RunningSum(total=buffer.ratio * earlier.known, lost=buffer.ratio * lost).add(
                buffer.ratio * earlier.ahead * buffer.reward + scale * latest.known
            )
            sums = _Sums(
                known=known.total,
                ahead=buffer.ratio * earlier.ahead * buffer.discount + scale * latest.ahead,
                weight=earlier.weight + scale * latest.weight,
                fading=latest.faded(scale),
                visits=earlier.visits + latest.visits,
            )
            return backlog.replace(
                latest=stored(backlog.latest, jnp.zeros(len(latest)), entry),
                earlier=stored(backlog.earlier, jnp.stack([*sums, known.lost]), entry),
            )

        return lax.fori_loop(jnp.uint32(0), self.count, merge, self)

    def each(self, visit: Callable[..., Any], carry: Any, unseen: Return, where: Array) -> Any:
        """`carry = visit(carry, pending)` for each entry, but only `where` the episode is over.

        `unseen` is the value of the state that it reached.
        """

        def one(place: Array, carry: Any) -> Any:
            entry = lookup(self.listed, place)
            _, sums, lost = self._sums(entry)
            total = sums.known + (lost + sums.ahead * unseen.value)
            return visit(carry, Pending(entry, total, sums.weight, sums.visits.astype(jnp.uint32)))

        return lax.fori_loop(jnp.uint32(0), jnp.where(where, self.count, 0), one, carry)

    def emptied(self, where: Array) -> Self:
        def remove_last(backlog: Self) -> Self:
            place = backlog.count - 1
            nothing = jnp.zeros(backlog.earlier.shape[1])
            return backlog.replace(
                earlier=stored(backlog.earlier, nothing, lookup(backlog.listed, place)),
                listed=stored(backlog.listed, 0, place),
                count=place,
            )

        return lax.while_loop(lambda backlog: where & (backlog.count > 0), remove_last, self)
