"""What the library needs of a model's outcomes, however they are kept."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from jax import Array

from jaxrl_tabular.core.numerics import bitcast_to_float, float_type, namespace
from jaxrl_tabular.core.structs import Struct

if TYPE_CHECKING:
    from jaxrl_tabular.model.storage.lists import Lists


class Row(NamedTuple):
    """The outcomes of one pair. Where the probability is 0, the rest may be anything."""

    next_state: Array
    probability: Array
    reward: Array
    terminated: Array


class Draws(Protocol):
    def draw(self, key: Array, state: Array, action: Array) -> Array:
        """The `packed` row of a random outcome of each pair, from one word of `key` for each."""


def packed(next_state: Any, terminated: Any, reward: Any) -> Any:
    """The destination and the reward, side by side for one load."""
    destination = bitcast_to_float(2 * next_state + terminated, reward)
    return namespace(destination, reward).stack([destination, reward], axis=-1)


class Storage(Struct, ABC):
    is_stored: ClassVar[bool] = False  # Whether it is all arrays, with no function to call
    is_listed: ClassVar[bool] = False  # Whether `listed` costs little
    has_outcomes: ClassVar[bool] = True  # If not, it can only be sampled.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """S, A and the length K of the longest list."""

    @abstractmethod
    def listed(self) -> "Lists":
        """With every outcome in memory, or an error that says why not."""

    @abstractmethod
    def available(self, legal: Any) -> Any:
        """[S, A]: the legal actions that no reward of -inf rules out."""

    @abstractmethod
    def extent(self, available: Any) -> tuple[Any, Any]:
        """The least and the greatest reward, as [2]; and whether any outcome ends the episode."""

    @abstractmethod
    def drawn(self, available: Any, refused: Any) -> Any:
        """Its `Draws`. An action that is not `available` ends the episode.

        It pays its state's entry of `refused`, which is [S], or [1] for all.
        """

    @abstractmethod
    def is_valid(self, available: Array, terminal: Array) -> Array:
        """Whether the `available` pairs are sound, and none goes on in a `terminal` state."""

    def row(self, state: Array, action: Array, width: int) -> Row:
        """Its columns are [K]. Lists that differ in length are cut or padded to this `width`."""
        return self.listed().row(state, action, width)

    def arguments(self) -> dict[str, Any]:
        """The keywords with which `checked_mdp` makes it again."""
        return {"storage": self}

    def onward(self, used: Array) -> "Storage":
        """With probability 0 for endings, and outside the [S, A] pairs that are `used`."""
        return self.listed().onward(used)

    def mean_reward(self, used: Array) -> Array:
        """[S, A], and 0 outside the pairs that are `used`."""
        return self.listed().mean_reward(used)

    def ahead(self, values: Array) -> Array:
        """[S, A]: the sum of probability times the next state's value, which is finite."""
        return self.listed().ahead(values)

    def risks(self, lost: Array) -> Array:
        """[S, A]: whether the pair can go on in a state that is `lost`, after `onward`."""
        return self.ahead(lost.astype(float_type())) > 0
