"""A model that varies in time: a stack of MDPs, one for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.core.structs import form_of
from jaxrl_tabular.model.factored_steps import factored_stack
from jaxrl_tabular.model.mdp import MDP, concrete_if_known, with_lists
from jaxrl_tabular.model.sharing import for_any_step, of_step
from jaxrl_tabular.model.storage import COLUMNS
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.padded import Padded


def varies(mdp: MDP) -> bool:
    return mdp.legal.ndim == 3


def is_factored(mdp: MDP) -> bool:
    return isinstance(mdp.storage, Factored)


def legal_next(stack: MDP) -> Any:
    """For each step, the legal actions of the next. After the last, no state needs any."""
    return jnp.concatenate([stack.legal[1:], jnp.ones_like(stack.legal[:1])])


def at_step(mdp: MDP, step: Any) -> MDP:
    return of_step(mdp, step) if varies(mdp) else mdp


def over_steps(function: Callable[..., Any], stack: MDP, *arrays: Any) -> Any:
    """`jax.vmap`. Factored steps go in turn, since that would repeat what they share."""
    if not is_factored(stack):
        return jax.vmap(function)(stack, *arrays)
    stack, steps = for_any_step(stack), jnp.arange(len(stack.legal), dtype=jnp.int32)
    return lax.map(lambda row: function(of_step(stack, row[0]), *row[1:]), (steps, *arrays))


def stack_of(mdps: Sequence[MDP], actions: int, first: int) -> MDP:
    """Of the steps from `first` on. One with fewer `actions` gets illegal ones after its own."""
    if all(map(is_factored, mdps)):
        return factored_stack(mdps, actions)
    listed = [
        concrete_if_known(with_lists(x).unnamed()._changed(time_limit=None, reward_std=None))
        for x in mdps
    ]
    for step in range(1, len(mdps)):
        require_actions(listed[step - 1], mdps[step], first + step)
    is_alike = len({*map(form_of, listed)}) == 1 and listed[0].num_actions == actions
    if not is_alike or not listed[0].storage.listed().strides.width:
        width = max(x.storage.shape[2] for x in listed)
        listed = [_padded(x, actions, width) for x in listed]
    return jax.tree.map(lambda *x: namespace(x).stack(x), *listed)


def require_actions(before: MDP, mdp: MDP, step: int) -> None:
    if checks.is_traced(before, mdp.legal):
        return
    acts: Any = np.asarray(mdp.legal).any(axis=1)
    if acts.all():
        return
    if (state := _entered(before, ~acts)) is not None:
        name = mdp.state_name(state)
        raise ValueError(
            f"state {name!r} has no legal action at step {step}, but an episode can go on there "
            f"from step {step - 1}; give it an action, or end the episodes that enter it"
        )


def _entered(mdp: MDP, states: np.ndarray) -> int | None:
    """One of these states in which an episode can go on after a step, if there is any."""
    storage = mdp.storage
    if isinstance(storage, Factored):
        if not (risks := np.asarray(storage.risks(states) & mdp.available)).any():
            return None
        pair: Any = checks.first_index(risks)
        row = storage.row(pair[0], pair[1], storage.shape[2])
        reached = np.asarray(row.next_state)[np.asarray(row.probability) > 0]
    else:
        entries = storage.listed().entries(mdp.available)
        reached = entries.next_state[~entries.terminated]
    return next(map(int, reached[states[reached]]), None)


def _padded(mdp: MDP, actions: int, width: int) -> MDP:
    lists: Any = mdp.storage.listed()
    room, xp = [(0, 0), (0, actions - lists.shape[1]), (0, width - lists.shape[2])], namespace(mdp)
    columns = {name: xp.pad(lists.padded(name), room) for name in COLUMNS}
    # A pair stays ruled out only if its padding pays -inf too.
    columns["reward"] = xp.pad(lists.padded("reward"), room, constant_values=-np.inf)
    return mdp._changed(storage=Padded(**columns), legal=xp.pad(mdp.legal, room[:2]))
