"""`jit` for the library's own functions, which a machine then traces and compiles only once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxrl_tabular.core import cache_keys, checks, jax_internals, machine, structs
from jaxrl_tabular.core.executables import SavedExecutable
from jaxrl_tabular.core.memoising import Memo, fetched, fetched_value
from jaxrl_tabular.core.structs import Struct

Function = TypeVar("Function", bound=Callable[..., Any])
SMALL_BYTES = 2**18

# JAX 0.10 still has XLA's older CPU code generator, which takes half as long.
_OPTIONS: Any = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None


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

    def lowered(structure: Any, shapes: Any) -> tuple[jax.stages.Lowered, Any]:
        results = []

        @functools.wraps(function)
        def flat(*leaves: Any) -> Any:
            outputs, tree = jax.tree.flatten(function(*_unflattened(structure, leaves)))
            results.append(tree)
            return outputs

        starts = np.cumsum([0, *(argument.num_leaves for argument in structure.children())])
        given_up = [leaf for i in donated for leaf in range(starts[i], starts[i + 1])]
        del flat.__wrapped__  # Its arguments are not those of `function`.
        return jax.jit(flat, donate_argnums=tuple(given_up)).lower(*shapes), results[0]

    def compiled(structure: Any, shapes: Any, signature: Any) -> tuple[Any, Any]:
        def make() -> tuple[Any, Callable[[], Any]]:
            program, results = lowered(structure, shapes)
            executable = program.compile(compiler_options=_OPTIONS)
            return (executable, results), lambda: (SavedExecutable.of(program, executable), results)

        def load(saved: tuple[SavedExecutable, Any]) -> Any:
            executable, results = saved
            return executable.loaded(lambda: lowered(structure, shapes)), results

        return fetched(function, signature, make, load)

    stored = _once_for_each_signature(compiled)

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


def _once_for_each_signature(find: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Keeps `find(structure, shapes, signature)`, whose signature has all that it depends on."""
    memo = Memo()

    def first(structure: Any, types: Any, settings: cache_keys.Settings) -> Any:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
        signature = structure, types, settings, cache_keys.settings_of_jax()
        with settings.own_traces():
            return find(structure, shapes, signature)

    def kept(structure: Any, leaves: Any) -> Any:
        types = tuple(getattr(x, "aval", None) or jax.typeof(x) for x in leaves)
        key = structure, types, cache_keys.Settings.now()
        return memo.get((key, jax_internals.trace_context()), lambda: first(*key))

    return kept


def cached_by_shapes(function: Function, *, static: tuple[int, ...] = ()) -> Function:
    """For a function that traces, and gives plain values that depend on no array's content."""

    def found(structure: Any, shapes: Any, signature: Any) -> Any:
        return fetched_value(
            function, signature, lambda: function(*_unflattened(structure, shapes))
        )

    stored = _once_for_each_signature(found)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves, structure = _flattened(arguments, static)
        return stored(structure, leaves) if _is_plain_call() else function(*arguments)

    return cast(Function, call)


def cached_on_disk(function: Function) -> Function:
    """For a function of plain values and of the library's own code, in which JAX has no part."""
    memo = Memo()

    @functools.cache
    def call(*arguments: Any) -> Any:
        make = functools.partial(function, *arguments)
        return memo.get(arguments, lambda: fetched_value(function, arguments, make))

    return cast(Function, call)


def is_small(tree: Any) -> bool:
    return machine.size_in_bytes(tree) <= SMALL_BYTES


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
