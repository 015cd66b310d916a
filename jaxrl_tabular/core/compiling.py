"""`jit` for the library's own functions, which a machine then traces and compiles only once."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxrl_tabular.core import cache_keys, checks, disk_cache, jax_internals, machine, structs
from jaxrl_tabular.core.structs import Struct

Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_IN_MEMORY = 128  # Of each function
_SMALL_BYTES = 2**18

# JAX 0.10 still has XLA's older CPU code generator, which takes half as long.
_OPTIONS: Any = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

# XLA loads an executable only once the custom calls in it have been registered.
before_loading: list[Callable[[], Any]] = []


@contextlib.contextmanager
def without_debugging() -> Iterator[None]:
    """For the library's own work on a model, which uses NaN and infinities on purpose."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        yield


def cached_jit(
    function: Function, *, static: tuple[int, ...] = (), donated: tuple[int, ...] = ()
) -> Function:
    """On one CPU device, a plain call takes its executable from the disk if it is there.

    The arguments are positional. `static` and `donated` give their numbers, as for `jit`.
    """
    usual = jax.jit(function, static_argnums=static, donate_argnums=donated)

    def compiled(structure: Any, types: Any) -> Any:
        results = []

        @functools.wraps(function)
        def flat(*leaves: Any) -> Any:
            outputs, tree = jax.tree.flatten(function(*_unflattened(structure, leaves)))
            results.append(tree)
            return outputs

        starts = np.cumsum([0, *(argument.num_leaves for argument in structure.children())])
        given_up = [leaf for i in donated for leaf in range(starts[i], starts[i + 1])]
        del flat.__wrapped__  # Its arguments are not those of `function`.
        lowered = jax.jit(flat, donate_argnums=tuple(given_up)).lower(*types)
        return lowered.compile(compiler_options=_OPTIONS), results[0]

    stored = _Stored(
        function,
        compiled,
        lambda found: (jax_internals.serialize(found[0]), found[1]),
        _loaded,
    )

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not _is_plain_call():
            return usual(*arguments)
        leaves, structure = _flattened(arguments, static)
        executable, results = stored(structure, leaves)
        return results.unflatten(executable(*leaves))

    return cast(Function, call)


class _Static(Struct):
    value: Any = structs.static()


def _flattened(arguments: tuple[Any, ...], static: tuple[int, ...]) -> tuple[list[Any], Any]:
    return jax.tree.flatten(
        [_Static(value=x) if i in static else x for i, x in enumerate(arguments)]
    )


def _unflattened(structure: Any, leaves: Any) -> list[Any]:
    return [x.value if isinstance(x, _Static) else x for x in structure.unflatten(leaves)]


def _loaded(saved: Any) -> Any:
    for prepare in before_loading:
        prepare()
    return jax_internals.deserialize_and_load(*saved[0]), saved[1]


def cached_by_shapes(function: Function, *, static: tuple[int, ...] = ()) -> Function:
    """For a function that traces, and gives plain values that depend on no array's content."""

    def found(structure: Any, types: Any) -> Any:
        return function(*_unflattened(structure, types))

    stored = _Stored(function, found, lambda value: value, lambda value: value)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves, structure = _flattened(arguments, static)
        return stored(structure, leaves) if _is_plain_call() else function(*arguments)

    return cast(Function, call)


def cached_on_disk(function: Function) -> Function:
    """For a function of plain values and of the library's own code, in which JAX has no part."""
    stored = _Stored(function, lambda given, _: function(*given), lambda x: x, lambda x: x)
    return cast(Function, functools.cache(lambda *arguments: stored(arguments, [])))


def is_small(tree: Any) -> bool:
    return machine.size_in_bytes(tree) <= _SMALL_BYTES


def numpy_if_small(function: Function) -> Function:
    """`cached_jit` for a function that works on NumPy's arrays too, which small ones then are.

    Compiling would take far longer than the work.
    """
    compiled = cached_jit(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if checks.is_traced(arguments) or not is_small(arguments):
            return compiled(*arguments)
        with np.errstate(all="ignore"):
            return machine.on_device(function(*jax.tree.map(np.asarray, arguments)))

    return cast(Function, call)


def _is_plain_call() -> bool:
    """Whether nothing asks for more than a stored executable can do."""
    config: Any = jax.config
    return (
        jax_internals.outside_any_trace()
        and not (checks.is_eager() or config.jax_debug_nans or config.jax_debug_infs)
        and not config.jax_compilation_cache_dir  # Then JAX's own cache is in charge.
        and _has_one_cpu_device()
    )


@functools.cache
def _has_one_cpu_device() -> bool:
    return [device.platform for device in jax.devices()] == ["cpu"]


class _Stored:
    """What `make(structure, types)` gives: from memory, or else from the disk, or else made."""

    def __init__(
        self,
        function: Any,
        make: Callable[[Any, Any], Any],
        save: Callable[[Any], Any],
        load: Callable[[Any], Any],
    ) -> None:
        self._function, self._make, self._save, self._load = function, make, save, load
        self._slots: Any = functools.lru_cache(_MOST_IN_MEMORY)(lambda *_: (threading.Lock(), []))
        self._finding_slot = threading.Lock()

    def __call__(self, structure: Any, leaves: list[Any]) -> Any:
        types = tuple(getattr(x, "aval", None) or jax.typeof(x) for x in leaves)
        with self._finding_slot:
            making, slot = self._slots(structure, types, jax_internals.trace_context())
        with making:  # Threads that need the same wait for the first.
            if not slot:
                slot.append(self._fetched(structure, types))
        return slot[0]

    def _fetched(self, structure: Any, types: Any) -> Any:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
        try:
            key = cache_keys.CacheKey(self._function, (structure, types))
        except cache_keys.Unnamable:
            return self._make(structure, shapes)
        if content := disk_cache.read(key.name):
            with contextlib.suppress(Exception):
                return self._load(key.unpickled(content))
        made = self._make(structure, shapes)
        with contextlib.suppress(Exception):  # As for a program that calls back into Python
            if disk_cache.folder() and cache_keys.source_is_as_loaded():
                disk_cache.write(key.name, key.pickled(self._save(made)))
        return made
