"""Every private or experimental name of JAX that the library uses.

Any release of JAX may rename one, so each is looked up when it is first needed. Without it, the
function here takes a slower way or does without a safeguard, or else raises `MissingFromJax`.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

# Within `with trace_key(value)`, JAX reuses only what it traced under that value. Making a context
# empties JAX's caches, so it is made here, before the library has compiled anything.
trace_key = jax.make_user_context()


class MissingFromJax(RuntimeError):
    def __init__(self, name: str, purpose: str) -> None:
        super().__init__(
            f"JAX {jax.__version__} has no {name}, which is needed for {purpose}; "
            "upgrade jaxrl_tabular, or install an earlier JAX"
        )


@functools.cache
def _found(name: str) -> Any:
    """What "module:attribute" names, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _required(name: str, purpose: str) -> Any:
    if (thing := _found(name)) is None:
        raise MissingFromJax(name.replace(":", "."), purpose)
    return thing


def outside_any_trace() -> bool:
    """Whether that is known. It allows short cuts, so False is always a safe answer."""
    is_clean = _found("jax._src.core:trace_state_clean")
    return is_clean is not None and is_clean()


def trace_context() -> Hashable:
    """All the settings that a trace depends on."""
    if context := _found("jax._src.config:trace_context"):
        return context()
    return trace_key.value, jax.sharding.get_abstract_mesh(), repr(jax.config.values)


def has_started() -> bool:
    """Whether a backend, with its threads, is known to be running."""
    are_initialized = _found("jax._src.xla_bridge:backends_are_initialized")
    return are_initialized is not None and are_initialized()


def current_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context with this thread's settings, since JAX's hold for one thread only."""
    changed = [(state, state.value) for state in _states() if state.value != state.get_global()]

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state, value in changed:
                stack.enter_context(state(value))
            yield

    return restored


def _states() -> list[Any]:
    if states := _found("jax._src.config:config_states"):
        return list(states.values())
    return [x for x in list(vars(jax).values()) if isinstance(x, type(jax.enable_x64))]


def placed_on(device: Any, array: Any) -> jax.Array:
    """As `jax.device_put` of a NumPy array does it, uncommitted, in a quarter of the time."""
    if put := _found("jax._src.interpreters.pxla:batched_device_put"):
        form, sharding = _form_and_sharding(array.shape, array.dtype, device)
        return put(form, sharding, [array], [device], committed=False)
    with jax.default_device(device), jax.ensure_compile_time_eval():
        return jax.device_put(array)


@functools.lru_cache(256)
def _form_and_sharding(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return jax.core.ShapedArray(shape, dtype), jax.sharding.make_single_device_sharding(device)


def serialize(executable: jax.stages.Compiled) -> Any:
    name = "jax.experimental.serialize_executable:serialize"
    return _required(name, "storing executables")(executable)


def deserialize_and_load(serialized: Any) -> jax.stages.Compiled:
    name = "jax.experimental.serialize_executable:deserialize_and_load"
    return _required(name, "loading executables")(*serialized)


def buffer_callback(*arguments: Any, **options: Any) -> Any:
    name = "jax.experimental.buffer_callback:buffer_callback"
    return _required(name, "running kernels on a GPU")(*arguments, **options)


def process_allgather(array: Any) -> Any:
    name = "jax.experimental.multihost_utils:process_allgather"
    return _required(name, "working on several hosts")(array)


def broadcast_one_to_all(array: Any) -> Any:
    name = "jax.experimental.multihost_utils:broadcast_one_to_all"
    return _required(name, "working on several hosts")(array)


def wait_at_barrier(name: str, milliseconds: int) -> None:
    """Through the service that `jax.distributed` has started. Some TPU pods have none."""
    state = _required("jax._src.distributed:global_state", "working on several hosts")
    if not hasattr(state, "client"):
        raise MissingFromJax("client in its distributed state", "working on several hosts")
    if state.client is not None:
        state.client.wait_at_barrier(name, milliseconds)


def generator_of(key_type: Any) -> Any:
    """The functions behind a type of random key, or None if they cannot be found."""
    return getattr(key_type, "_impl", None)


def expansion(equation: Any) -> Any:
    """The jaxpr of an operation that JAX spells out late, as 0.12 does `einsum`; or None."""
    if equation.primitive.name != "call_hi_primitive" or "_prim" not in equation.params:
        return None
    return _expanded(equation.primitive, equation.params["_prim"], trace_context())


@functools.lru_cache(1024)
def _expanded(primitive: Any, operation: Any, _settings: Any) -> Any:
    """It is kept, since lowering again must meet the very same equations."""
    spelled_out = functools.partial(primitive.to_lojax, _prim=operation)
    return jax.make_jaxpr(spelled_out)(*operation.in_avals_flat)
