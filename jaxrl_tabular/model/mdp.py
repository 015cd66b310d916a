"""The model: a finite Markov decision process as lists of outcomes."""

import copy
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.validation import available_actions, checked_fields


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
        state_names, action_names: Distinct hashable labels, in order, or None.
    """

    next_state: Array
    probability: Array
    reward: Array
    terminated: Array = None  # type: ignore[assignment]
    legal: Array = None  # type: ignore[assignment]
    start: Array = None  # type: ignore[assignment]
    discount: Array
    time_limit: Array | None = None
    state_names: tuple[Any, ...] | None = static(default=None)
    action_names: tuple[Any, ...] | None = static(default=None)

    # Set by validation if outcome k leads to state k, none ends, and each pair has one reward: how
    # far any row is from summing to 1. It is no field, so a transformed copy does not inherit it.
    matrix_excess: ClassVar[float | None] = None

    if TYPE_CHECKING:  # The fields are arrays, but anything like an array may be passed.

        def __init__(self, **fields: Any) -> None: ...

    def __post_init__(self) -> None:
        require_own_jax()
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

    def state_name(self, state: int) -> Any:
        return state if self.state_names is None else self.state_names[state]

    def unnamed(self) -> "MDP":
        """The same model without names, which are static: jit would compile anew for others."""
        return self._changed(state_names=None, action_names=None)

    def with_arrays(self, **arrays: Array) -> "MDP":
        """Like `replace` for the library's own use: nothing is checked, and names are dropped."""
        return self.unnamed()._changed(**arrays, matrix_excess=None)

    def with_pair_rewards(self, reward: Array) -> "MDP":
        """`with_arrays` for rewards that are the same over K, so a matrix stays one."""
        return self.unnamed()._changed(reward=reward)

    def _changed(self, **attributes: Any) -> "MDP":
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed


def require_one_mdp(mdp: Any) -> None:
    """Refuse what is not an MDP, and a stack of them outside `jax.vmap`."""
    require_own_jax()
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"expected an MDP, not {type(mdp).__name__}; "
            "build one with MDP, from_outcomes or from_gymnasium"
        )
    if jnp.ndim(mdp.discount) or any(x.ndim != 3 for x in (mdp.probability, mdp.reward)):
        raise ValueError("this is a batch of MDPs; map over it with jax.vmap")


def tidied(mdp: MDP) -> MDP:
    """The same problem in a form that arithmetic can use without masks.

    Every entry is finite and in range, and illegal actions end the episode for nothing. So do the
    actions of a terminal state that had none, which become legal so that every state has a maximum.
    """
    available, xp = mdp.available, namespace(mdp)
    used, first = available[..., None], xp.arange(mdp.probability.shape[-1])[None, None] == 0
    counts = used & ((mdp.probability > 0) | xp.isfinite(mdp.reward))
    return mdp.with_arrays(
        next_state=xp.clip(mdp.next_state, 0, len(mdp.start) - 1),
        probability=xp.where(used, mdp.probability, first).astype(float_type()),
        reward=xp.where(counts, mdp.reward, 0).astype(float_type()),
        terminated=mdp.terminated | ~used,
        legal=available | ~available.any(axis=-1, keepdims=True),
    )
