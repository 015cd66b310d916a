"""A choice leads to an afterstate for certain, and chance follows. The two are kept apart."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.compiling import numpy_if_small
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import bitcast_to_int, float_type, lookup, namespace
from jaxrl_tabular.core.structs import Struct, optional, static
from jaxrl_tabular.model.storage.lists import BYTES_TO_LIST, Lists
from jaxrl_tabular.model.storage.padded import Padded
from jaxrl_tabular.model.storage.product import Product, ProductDraws, as_padded
from jaxrl_tabular.model.storage.protocol import Row, Storage, packed

MOST_LISTED = 2**21  # Outcomes. Up to here, what has no factored form lists them as it goes.


class Factored(Storage):
    """Nothing ends, and every state has a legal action. An illegal one pays -inf.

    In a stack, each of the first three fields is a `model.sharing.Shared`.
    """

    afterstate: Any  # [S, A] int32, and -1 for one that is out of range and never used
    reward: Any  # [S, A]
    transition: Product
    used: Array | None = optional(default=None)  # [S, A], as `onward` has set it
    sizes: tuple[int, int, int] = static()

    is_stored: ClassVar[bool] = True

    @staticmethod
    def of(afterstate: Any, reward: Any, transition: Product) -> "Factored":
        states, actions = reward.shape
        sizes = states, actions, transition.longest
        return Factored(afterstate=afterstate, reward=reward, transition=transition, sizes=sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    @property
    def is_listed(self) -> bool:  # type: ignore[override]
        return math.prod(self.sizes) <= MOST_LISTED

    def listed(self) -> Lists:
        if self.reward.ndim > 2:
            return jax.vmap(Factored.listed)(self)
        require_memory(
            BYTES_TO_LIST * math.prod(self.shape),
            f"listing the {math.prod(self.shape):,} outcomes of this model, as this call must,",
        )
        return _listed(self)

    def row(self, state: Array, action: Array, width: int) -> Row:
        afterstate = jnp.maximum(lookup(self.afterstate, state, action), 0)
        next_state, probability = self.transition.lists_of(afterstate)
        reward = jnp.full(probability.shape, lookup(self.reward, state, action))
        return Row(next_state, probability, reward, jnp.zeros(probability.shape, bool))

    def arguments(self) -> dict[str, Any]:
        """Lists that give the same runs describe it as they describe any model."""
        if self.is_listed and len(self.transition.matrices) == 1:
            return self.listed().arguments()
        return super().arguments()

    def available(self, legal: Any) -> Any:
        return legal & (self.reward != -np.inf)

    def is_valid(self, available: Array, terminal: Array) -> Array:
        is_sound = jnp.isfinite(self.reward) & ~self.risks(terminal)
        return self.transition.is_valid() & (is_sound | ~available).all()

    def extent(self, available: Any) -> tuple[Any, Any]:
        xp = namespace(self, available)
        least = xp.where(available, self.reward, np.inf).min()
        greatest = xp.where(available, self.reward, -np.inf).max()
        return xp.stack([least, greatest]), np.False_

    def onward(self, used: Array) -> Self:
        return self.replace(used=used)

    def mean_reward(self, used: Array) -> Array:
        """As in lists, a reward counts for as much as its row sums to, which a derivative sees."""
        return jnp.where(used, self.reward, 0) * self.by_pair(self.transition.totals())

    def ahead(self, values: Array) -> Array:
        return self.by_pair(self.transition.ahead(values))

    def risks(self, lost: Any) -> Any:
        return self.by_pair(self.transition.reaches(lost))

    def staying(self) -> Any:
        """[S, A]: whether the pair leads back to its own state for certain."""
        states = np.arange(self.shape[0], dtype=np.int32)[:, None]
        return self.transition.only_successors()[self.afterstate] == states

    def by_pair(self, by_afterstate: Any) -> Any:
        """[S, A] from [M], with 0 outside the pairs that are `used`."""
        xp = namespace(self, by_afterstate)
        found = (
            by_afterstate[self.afterstate] if xp is np else lookup(by_afterstate, self.afterstate)
        )
        return found if self.used is None else xp.where(self.used, found, found.dtype.type(0))

    def drawn(self, available: Any, refused: Any) -> "FactoredDraws":
        xp = namespace(self, available, refused)
        reward = xp.where(available, self.reward, refused[:, None]).astype(float_type())
        choices = packed(xp.maximum(self.afterstate, 0), ~available, reward)
        return FactoredDraws(choices=choices, transition=self.chance_drawn(self.transition))

    def chance_drawn(self, transition: Product) -> ProductDraws:
        """A model that is listed cheaply draws just what its lists would."""
        return (transition.with_matrices(as_padded) if self.is_listed else transition).drawn()


@numpy_if_small
def _listed(storage: Factored) -> Lists:
    xp, afterstate = namespace(storage), storage.afterstate
    next_state, probability = storage.transition.lists_of(afterstate)
    return Padded(
        next_state=xp.where(afterstate[..., None] < 0, 0, next_state),
        probability=probability,
        reward=xp.broadcast_to(storage.reward[..., None], storage.shape),
        terminated=xp.zeros(storage.shape, bool),
    )


class FactoredDraws(Struct):
    choices: Array  # [S, A] `packed` rows, with an afterstate in place of the next state
    transition: Any  # `ProductDraws`, or in a stack a `Shared` of them

    def draw(self, key: Array, state: Array, action: Array) -> Array:
        choice = lookup(self.choices, state, action)
        destination = bitcast_to_int(choice[..., 0])
        next_state = self.transition.state(key, (destination >> 1).astype(jnp.uint32))
        return packed(next_state, destination & 1, choice[..., 1])
