"""An environment that is known only by its `reset` and `step`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.concrete import computed_now
from jaxrl_tabular.core.numerics import float_type, strongly_typed
from jaxrl_tabular.core.programs import Closure, result_of
from jaxrl_tabular.core.randomness import key_from_words, key_type, philox
from jaxrl_tabular.formats.dynamics import checked_shape
from jaxrl_tabular.formats.origin import made_from
from jaxrl_tabular.model.mdp import MDP, unlisted_mdp
from jaxrl_tabular.model.storage.simulated import Simulated

_TRIAL_EPISODES, _TRIAL_STEPS = 64, 64


def from_simulator(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    index: Callable[..., Any],
    *,
    num_states: int,
    num_actions: int,
    discount: Any,
    time_limit: Any = None,
    max_outcomes: int | None = None,
) -> MDP:
    """An environment with no model, for `train`, `sweep` and `rollout`. All its actions are legal.

    Args:
        reset: A JAX function from a key to a hidden state, which is any pytree.
        step: From `(hidden, action, key)` to `(hidden, reward, terminated)`.
        index: From a hidden state to its row of the learner's table.
        num_states: How many rows.
        num_actions: How many actions.
        discount: From 0 to 1.
        time_limit: The steps after which an episode is cut short. It is not a termination.
        max_outcomes: The most distinct outcomes of a row and an action, which `DynaQ` must know.
    """
    for name, function in {"reset": reset, "step": step, "index": index}.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r:.60}")
    most = (
        0
        if max_outcomes is None
        else checks.whole_number("max_outcomes", max_outcomes, least=1, most=2**29)
    )
    sizes = *checked_shape(num_states, num_actions), most
    build = partial(_built, {"discount": discount, "time_limit": time_limit})
    return made_from((reset, step, index), partial(_traced, sizes), build)


def _reset(code: Any, key: Array) -> Any:
    hidden = strongly_typed(code[0](key))
    return hidden, result_of("the index", code[2](hidden), np.int32)


def _step(code: Any, hidden: Any, action: Array, key: Array) -> Any:
    found = code[1](hidden, action, key)
    if not isinstance(found, tuple | list) or len(found) != 3:
        raise TypeError(f"step must return (hidden, reward, terminated), not {found!r:.80}")
    after = strongly_typed(found[0])
    old, new = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (hidden, after))
    if jax.tree.flatten(old) != jax.tree.flatten(new):
        raise TypeError(
            f"step must return a hidden state of the form that reset made, {old}, not {new}"
        )
    row, reward = result_of("the index", code[2](after), np.int32), found[1]
    return (
        after,
        row,
        result_of("the reward", reward, float_type()),
        result_of("terminated", found[2], bool),
    )


def _traced(sizes: tuple[int, int, int], code: Any) -> Simulated:
    reset = Closure.of(_reset, code, key_type())
    step = Closure.of(_step, code, reset.program.result[0], np.int32(0), key_type())
    return Simulated(
        reset=reset, step=step, sizes=sizes, can_terminate=not step.program.is_false(-1)
    )


def _built(fields: dict[str, Any], simulator: Simulated) -> MDP:
    def tried(limit: int) -> None:
        with without_debugging():
            rows, rewards = jax.device_get(_trial(simulator, np.int32(limit)))
        if (wrong := (rows < 0) | (rows >= simulator.shape[0])).any():
            raise ValueError(
                f"index gave {rows[wrong][0]}, but the rows are 0 to {simulator.shape[0] - 1}"
            )
        if (wrong := ~np.isfinite(rewards)).any():
            raise ValueError(
                f"step gave the reward {rewards[wrong][0]} on reaching row {rows[:, 1:][wrong][0]}"
            )

    if not checks.is_traced(simulator):
        limit = fields["time_limit"]
        known = limit is not None and not checks.is_traced(limit)
        steps = (
            checks.whole_number("time_limit", limit, least=1, most=2**31 - 1)
            if known
            else _TRIAL_STEPS
        )
        computed_now(partial(tried, steps))
    return unlisted_mdp(storage=simulator, legal=np.ones(simulator.shape[:2], bool), **fields)


@cached_jit
def _trial(simulator: Simulated, limit: Any) -> tuple[Array, Array]:
    """The rows and the rewards of some episodes of random actions, and 0 once they are over."""

    def episode(number: Array) -> tuple[Array, Array]:
        def step(carry: Any, time: Array) -> Any:
            (hidden, alive), words = carry, philox(jnp.zeros(2, jnp.uint32), number, time, 0, 0)
            action = (words[2] % simulator.shape[1]).astype(jnp.int32)
            hidden, row, reward, ends = simulator.step(hidden, action, key_from_words(*words[:2]))
            shown = jnp.where(alive & ~ends, row, 0), jnp.where(alive, reward, 0)
            return (hidden, alive & ~ends & (time < limit)), shown

        hidden, first = simulator.reset(
            key_from_words(*philox(jnp.zeros(2, jnp.uint32), number, 0, 0, 0)[:2])
        )
        rows, rewards = lax.scan(step, (hidden, jnp.bool_(True)), jnp.arange(1, _TRIAL_STEPS + 1))[
            1
        ]
        return jnp.append(first, rows), rewards

    return jax.vmap(episode)(jnp.arange(_TRIAL_EPISODES))
