"""Every private or experimental name of JAX that the library uses."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import config, core, distributed, mesh, sharding_impls, xla_bridge
from jax._src.interpreters import pxla
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.multihost_utils import process_allgather
from jax.experimental.serialize_executable import deserialize_and_load, serialize

__all__ = [
    "buffer_callback",
    "coordinator",
    "current_settings",
    "deserialize_and_load",
    "expansion",
    "generator_of",
    "has_started",
    "outside_any_trace",
    "placed_on",
    "process_allgather",
    "serialize",
    "trace_context",
    "trace_key",
    "unconstrained",
]

# Within `with trace_key(value)`, JAX reuses only what it traced under that value. Making a context
# empties JAX's caches, so it is made here, before the library has compiled anything.
trace_key = jax.make_user_context()
outside_any_trace = core.trace_state_clean
trace_context = config.trace_context  # All the settings that a trace depends on, as a hashable


def has_started() -> bool:
    """Whether a backend, with its threads, is running."""
    return xla_bridge.backends_are_initialized()


def current_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context with this thread's settings, since JAX's hold for one thread only."""
    states = config.config_states.values()
    changed = [(state, state.value) for state in states if state.value != state.get_global()]

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state, value in changed:
                stack.enter_context(state(value))
            yield

    return restored


@contextlib.contextmanager
def unconstrained() -> Iterator[None]:
    """For the library's own calls on NumPy's arrays, amid a user's mesh or transfer guard.

    `jax.set_mesh` would refuse to work under a `vmap` that names its axis.
    """
    with (
        jax.transfer_guard("allow"),
        jax.sharding.use_abstract_mesh(mesh.empty_abstract_mesh),
        sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
    ):
        yield


def placed_on(device: Any, array: Any) -> jax.Array:
    """As `jax.device_put` of a NumPy array does it, uncommitted, in a quarter of the time."""
    form, sharding = _form_and_sharding(array.shape, array.dtype, device)
    return pxla.batched_device_put(form, sharding, [array], [device], committed=False)


@functools.lru_cache(256)
def _form_and_sharding(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return core.ShapedArray(shape, dtype), jax.sharding.make_single_device_sharding(device)


def coordinator() -> Any:
    """The client of the service that `jax.distributed` has started, or None."""
    return distributed.global_state.client


def generator_of(key_type: Any) -> Any:
    """The functions behind a type of random key."""
    return key_type._impl


def expansion(equation: Any) -> Any:
    """The jaxpr of an operation that JAX spells out late, as 0.12 does `einsum`; or None."""
    if equation.primitive.name != "call_hi_primitive":
        return None
    return _expanded(equation.primitive, equation.params["_prim"], trace_context())


@functools.lru_cache(1024)
def _expanded(primitive: Any, operation: Any, _settings: Any) -> Any:
    """It is kept, since lowering again must meet the very same equations."""
    spelled_out = functools.partial(primitive.to_lojax, _prim=operation)
    return jax.make_jaxpr(spelled_out)(*operation.in_avals_flat)
