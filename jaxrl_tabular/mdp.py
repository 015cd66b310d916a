"""The model: a finite Markov decision process as lists of outcomes."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.mdp_checks import available_actions, checked_fields
from jaxrl_tabular.numerics import float_type
from jaxrl_tabular.structs import Struct


class MDP(Struct):
    """A finite MDP with S states, A actions and at most K outcomes of each pair.

    Concrete input is validated; traced input only has its shapes checked.

    Attributes:
        next_state: [S, A, K] integers.
        probability: [S, A, K], summing to 1 over K. Short lists are padded with 0.
        reward: [S, A, K]. A reward of -inf rules its action out.
        terminated: [S, A, K], whether the outcome ends the episode. By default none does.
        legal: [S, A]. The rows of illegal actions are ignored. By default all are legal.
        start: [S] probabilities, or one state. By default uniform.
        discount: From 0 to 1.
        time_limit: The steps after which an episode is cut short, or None.
    """

    next_state: Array
    probability: Array
    reward: Array
    terminated: Array = None  # type: ignore[assignment]
    legal: Array = None  # type: ignore[assignment]
    start: Array = None  # type: ignore[assignment]
    discount: Array
    time_limit: Array | None = None

    if TYPE_CHECKING:  # The fields are arrays, but anything like an array may be passed.

        def __init__(self, **fields: Any) -> None: ...

    def __post_init__(self) -> None:
        vars(self).update(checked_fields(**vars(self)))

    @property
    def num_states(self) -> int:
        return self.next_state.shape[-3]

    @property
    def num_actions(self) -> int:
        return self.next_state.shape[-2]

    @property
    def available(self) -> Array:
        """[S, A]: the legal actions that no reward of -inf rules out."""
        return available_actions(self.legal, self.probability, self.reward)


def require_one_mdp(mdp: Any) -> None:
    """Refuse what is not an MDP, and a stack of them outside `jax.vmap`."""
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"expected an MDP, not {type(mdp).__name__}; "
            "build one with MDP, from_outcomes or from_gymnasium"
        )
    if jnp.ndim(mdp.discount) or any(x.ndim != 3 for x in (mdp.probability, mdp.reward)):
        raise ValueError("this is a batch of MDPs; map over it with jax.vmap")


def tidied(mdp: MDP) -> MDP:
    """The same problem in a form that arithmetic can use without masks. Call it under jit.

    Padding holds zeros, and illegal actions end the episode for nothing. So do the actions of a
    terminal state that had none, which become legal so that every state has a maximum.
    """
    available = mdp.available
    possible = available[..., None] & (mdp.probability > 0)
    first = jnp.arange(mdp.probability.shape[-1]) == 0
    filler = ~available[..., None] & first[None, None]
    return mdp.replace(
        next_state=jnp.where(possible, jnp.clip(mdp.next_state, 0, mdp.num_states - 1), 0),
        probability=jnp.where(possible, mdp.probability, filler).astype(float_type()),
        reward=jnp.where(possible, mdp.reward, 0).astype(float_type()),
        terminated=mdp.terminated | ~possible,
        legal=available | ~available.any(axis=-1, keepdims=True),
    )
