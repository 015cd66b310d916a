"""Outcomes that a function computes whenever they are needed, and that are never stored."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.core.programs import Closure
from jaxrl_tabular.core.randomness import key_from_words
from jaxrl_tabular.core.structs import Struct, optional, static
from jaxrl_tabular.core.wide_product import high_word
from jaxrl_tabular.model.alias import Categorical
from jaxrl_tabular.model.storage.lists import BYTES_TO_LIST, COLUMNS, Lists
from jaxrl_tabular.model.storage.padded import Padded
from jaxrl_tabular.model.storage.protocol import Draws, Row, Storage, packed

_ACTIONS_TOGETHER, _OUTCOMES_IN_A_BLOCK = 16, 2**20


class Survey(Struct):
    """What one pass over all outcomes has found."""

    reward_range: Array  # [2]
    least_reward: Array  # The smallest magnitude above 0
    can_terminate: Array
    valid: Array  # Traced numbers cannot raise an error.
    dead_ends: Array | None = optional(default=None)  # [S], unless there is known to be none


class Computed(Storage):
    """`outcome(state, action, event)` gives the probability, successor, reward and ending.

    The successor is a state's number, or -1 if it is out of range.
    """

    outcome: Closure
    survey: Survey | None
    used: Array | None = None  # [S, A], as `onward` has set it
    states: int = static()
    actions: int = static()
    events: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.states, self.actions, self.events

    def _arguments(self) -> dict[str, Any]:
        """Stored sweeps know their model by a digest of a description that has this entry."""
        return super()._arguments() | {"transition": None}

    def over_events(self, add: Callable[..., Any], first: Any, state: Array, action: Array) -> Any:
        """`total = add(total, probability, successor, reward, terminated)` for each event."""

        def one(event: Any, total: Any) -> Any:
            return add(total, *self.outcome(state, action, event))

        if self.events == 1:
            return one(np.int32(0), first)
        return lax.fori_loop(np.int32(0), np.int32(self.events), one, first)

    def over_actions(self, visit: Callable[[Any, Array], Any], carry: Any) -> Any:
        """`lax.scan` over groups of actions, within which what they have in common is done once.

        The last group may repeat its last action. What `visit` gives for each action comes as [A].
        """
        groups = -(-self.actions // _ACTIONS_TOGETHER)
        size = -(-self.actions // groups)
        if groups == 1:
            return visit(carry, jnp.arange(size, dtype=jnp.int32))

        def group(carry: Any, first: Array) -> Any:
            actions = first + jnp.arange(size, dtype=jnp.int32)
            return visit(carry, jnp.minimum(actions, self.actions - 1))

        carry, rows = lax.scan(group, carry, size * jnp.arange(groups, dtype=jnp.int32))
        return carry, jax.tree.map(lambda x: x.reshape(-1)[: self.actions], rows)

    def outcomes_of(self, state: Array, actions: Any) -> Any:
        """Each column as [actions, events]."""
        each = jax.vmap(jax.vmap(self.outcome, (None, None, 0)), (None, 0, None))
        return each(state, actions, jnp.arange(self.events, dtype=jnp.int32))

    def row(self, state: Array, action: Array, width: int) -> Row:
        probability, successor, reward, ends = self.outcomes_of(state, action[None])
        return Row(successor[0], probability[0], reward[0], ends[0])

    def listed(self) -> Lists:
        require_memory(
            BYTES_TO_LIST * math.prod(self.shape),
            f"listing the {math.prod(self.shape):,} outcomes of this model, as this call must,",
        )
        return _listed(self)

    def available(self, legal: Any) -> Any:
        """The survey has already made the other actions that pay -inf illegal."""
        assert self.survey
        dead_ends = self.survey.dead_ends
        return legal if dead_ends is None else legal & ~dead_ends[:, None]

    def is_valid(self, available: Array, terminal: Array) -> Array:
        assert self.survey
        return self.survey.valid

    def extent(self, available: Any) -> tuple[Any, Any]:
        assert self.survey
        return self.survey.reward_range, self.survey.can_terminate

    def onward(self, used: Array) -> Self:
        return self.replace(used=used)

    def mean_reward(self, used: Array) -> Array:
        def paid(probability: Array, successor: Array, reward: Array, _: Array) -> Array:
            return probability * jnp.where((probability > 0) | jnp.isfinite(reward), reward, 0)

        return self._sums(paid, used)

    def ahead(self, values: Array, actions: Array | None = None) -> Array:
        """With [S] `actions` it is for those alone, and has one column."""

        def reached(probability: Array, successor: Array, _: Array, ends: Array) -> Array:
            return jnp.where(ends, 0, probability) * lookup(values, successor)

        return self._sums(reached, self.used, actions)

    def _sums(self, term: Callable[..., Array], used: Any, actions: Any = None) -> Array:
        """In blocks of states, which a derivative computes again rather than keep."""

        @jax.checkpoint
        def block(states: Array) -> Array:
            every = np.arange(self.actions, dtype=np.int32)[None].repeat(len(states), 0)
            chosen = every if actions is None else actions[states, None]
            probability, successor, reward, ends = jax.vmap(self.outcomes_of)(states, chosen)
            if used is not None:
                counts = used[states[:, None], chosen][..., None]
                probability, reward = (jnp.where(counts, x, 0) for x in (probability, reward))
            return term(probability, successor, reward, ends).sum(axis=2)

        work = self.events * (self.actions if actions is None else 1)
        size = min(max(_OUTCOMES_IN_A_BLOCK // work, 1), self.states)
        states = np.minimum(np.arange(self.states + -self.states % size), self.states - 1)
        sums = lax.map(block, states.astype(np.int32).reshape(-1, size))
        return sums.reshape(-1, sums.shape[2])[: self.states]

    def drawn(self, available: Any, refused: Any) -> Draws:
        def chances(state: Array, action: Array) -> Array:
            return self.outcomes_of(state, action[None])[0][0]

        zero, events = jnp.zeros(1, jnp.int32), None
        # `vmap` objects if the chances depend on the pair. If not, one table serves all.
        with contextlib.suppress(ValueError):
            events = Categorical.of(jax.vmap(chances, out_axes=None)(zero, zero))
        if self.survey and self.survey.dead_ends is None:  # All states refuse alike.
            refused = refused[:1]
        storage = self.replace(survey=None)
        return _ComputedDraws(storage=storage, legal=available, refused=refused, events=events)


@cached_jit
def _listed(storage: Computed) -> Lists:
    actions, states = (jnp.arange(n, dtype=jnp.int32) for n in (storage.actions, storage.states))
    probability, successor, reward, ends = jax.vmap(storage.outcomes_of, (0, None))(states, actions)
    columns = jnp.broadcast_arrays(successor, probability, reward, ends)
    return Padded(**dict(zip(COLUMNS, columns, strict=True)))


class _ComputedDraws(Struct):
    storage: Computed
    legal: Array
    refused: Array
    events: Categorical | None

    def draw(self, key: Array, state: Array, action: Array) -> Array:
        state, action = jnp.broadcast_arrays(state.astype(jnp.int32), action.astype(jnp.int32))
        words = jax.random.bits(key, state.shape, jnp.uint32)
        each = functools.reduce(lambda f, _: jax.vmap(f), state.shape, self._one)
        return each(words, state, action)

    def _one(self, word: Array, state: Array, action: Array) -> Array:
        key = key_from_words(word)
        event = self.events.sample(key) if self.events else self._event(word, state, action)
        _, successor, reward, ends = self.storage.outcome(state, action, event)
        legal, refused = lookup(self.legal, state, action), lookup(self.refused, state)
        successor = jnp.clip(successor, 0, self.storage.states - 1)
        return packed(successor, ends | ~legal, jnp.where(legal, reward, refused))

    def _event(self, word: Array, state: Array, action: Array) -> Array:
        """In whole weights, whose sums are exact, so that an impossible event is never drawn."""

        def added(total: Array, probability: Array, *_: Array) -> Array:
            return total + jnp.round(probability * (2.0**32 - 2.0**22)).astype(jnp.uint32)

        def counted(sums: Any, *outcome: Array) -> Any:
            total = added(sums[0], *outcome)
            return total, sums[1] + (total <= mark)

        zero = jnp.uint32(0)
        mark = high_word(word, self.storage.over_events(added, zero, state, action))
        return self.storage.over_events(counted, (zero, jnp.int32(0)), state, action)[1]
