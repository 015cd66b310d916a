"""A model from afterstates as an ordinary one, in which each half of a step is a step of its own.

After the states come more of them: the afterstates, and the stages between two matrices. Those have
one action, which pays nothing. Its size is that of the pairs plus the factors, as the model's is.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.model.mdp import MDP, concrete_if_known
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.lists import BYTES_TO_LIST
from jaxrl_tabular.model.storage.product import Layer
from jaxrl_tabular.model.storage.ragged import Ragged

_BYTES_FOR_A_PAIR = 96  # Of a planner's work
_ROOT_ROUNDINGS = 4


def steps_for_one(storage: Factored) -> int:
    return len(storage.transition.matrices) + 1


def bytes_in_layers(storage: Factored) -> int:
    states, actions, _ = storage.shape
    sizes = [(x.outer * x.rows * x.inner, x.matrix.shape[2]) for x in storage.transition.layers()]
    pairs = actions * (states + sum(size for size, _ in sizes))
    return _BYTES_FOR_A_PAIR * pairs + BYTES_TO_LIST * sum(size * width for size, width in sizes)


def in_layers(mdp: MDP) -> MDP:
    """Its discount is the root of the model's, so its first states have the same values and Q."""
    mdp = concrete_if_known(mdp.unnamed())
    storage: Any = mdp.storage
    require_memory(
        bytes_in_layers(storage), "searching the graph of this model, as this call must,"
    )
    xp: Any = np
    if checks.is_transformed(mdp):  # XLA would take minutes to fold constants of this size.
        xp, storage = jnp, lax.optimization_barrier(storage)
    states, actions, _ = storage.shape
    sizes = [x.outer * x.rows * x.inner for x in storage.transition.layers()]
    pairs = xp.arange((states + sum(sizes)) * actions + 1, dtype=np.int32)
    reached, chances, owners, offsets = [], [], [], pairs
    before, first = 0, states
    for layer, size in zip(storage.transition.layers(), sizes, strict=True):
        # The first action has the matrix's row, and each other has one outcome that is never used.
        padding, spare = [(0, 0), (0, actions - 1)], layer.matrix.shape[2] - 1
        next_state, probability = _lists(layer, before, xp)
        reached.append(xp.pad(next_state, padding).ravel())
        chances.append(xp.pad(probability, padding).ravel())
        own = pairs[first * actions : (first + size) * actions].reshape(size, actions)
        owners.append(xp.pad(own, [(0, 0), (spare, 0)], mode="edge").ravel())
        offsets = offsets + spare * xp.clip((pairs + actions - 1) // actions - first, 0, size)
        before, first = first, first + size
    probability = xp.concatenate([xp.ones(states * actions, storage.reward.dtype), *chances])
    lists = Ragged(
        next_state=xp.concatenate([before + xp.maximum(storage.afterstate, 0).ravel(), *reached]),
        probability=probability,
        reward=xp.pad(storage.reward.ravel(), (0, len(probability) - states * actions)),
        terminated=xp.zeros(len(probability), bool),
        offsets=offsets,
        pair=xp.concatenate([pairs[: states * actions], *owners]),
        num_actions=actions,
        longest=max(matrix.shape[2] for matrix in storage.transition.matrices),
    )
    legal = xp.concatenate([mdp.legal, xp.tile(xp.arange(actions) == 0, (first - states, 1))])
    return mdp._changed(storage=lists, legal=legal, start=None, **_root_of_discount(mdp, xp))


def _lists(layer: Layer, first: int, xp: Any) -> tuple[Any, Any]:
    """[outer * rows * inner, K] states, which are numbered from `first`, and probabilities."""
    column, chance = (xp.asarray(layer.matrix.padded(x)) for x in ("next_state", "probability"))
    outer = xp.arange(layer.outer, dtype=np.int32)[:, None, None, None]
    inner = xp.arange(layer.inner, dtype=np.int32)[None, None, :, None]
    reached = first + (outer * layer.columns + column[None]) * layer.inner + inner
    chance = xp.broadcast_to(chance[None], reached.shape)
    return reached.reshape(-1, reached.shape[3]), chance.reshape(-1, reached.shape[3])


def _root_of_discount(mdp: MDP, xp: Any) -> dict[str, Any]:
    storage: Any = mdp.storage
    discount, spacing = mdp.discount, np.finfo(mdp.discount.dtype).epsneg
    is_inside = (discount > 0) & (discount < 1)
    root = xp.minimum(discount ** (1 / steps_for_one(storage)), 1 - spacing)
    error = root * (mdp.rounded[2] / xp.where(is_inside, discount, 1) + _ROOT_ROUNDINGS * spacing)
    rounded = xp.append(mdp.rounded[:2], xp.where(is_inside, error, 0)).astype(discount.dtype)
    return {"discount": xp.where(is_inside, root, discount), "rounded": rounded}
