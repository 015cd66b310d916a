"""`run`: calls a compiled routine, straight from Python or as a JAX primitive.

A plain call compiles nothing for its shapes. A traced one is a single custom call on a CPU, whose
threads share the members of a batch; other devices hand it to the host.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch import ffi
from jaxrl_tabular.compiler.launch.kernel import batch_in_front, strides_of
from jaxrl_tabular.compiler.loop import PARAMETERS, Loop
from jaxrl_tabular.compiler.routines import Record, emitter, runtime, team
from jaxrl_tabular.compiler.routines.emitter import BOOL, INT, ArrayType, Emitter, Value, constant
from jaxrl_tabular.compiler.routines.translation import Module
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_on_disk

OUT_OF_MEMORY = -1
_WORTH_ALIGNING = 2**15  # Bytes
_Function = ctypes.PYFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32
)


def run(function: Callable[..., int], *arguments: Any) -> tuple[Any, list[Any]]:
    """The whole number that the routine returns, and the arrays that it has filled.

    An argument is an `int`, a `bool`, an array, a `ShapeDtypeStruct` for an array to fill, or a
    `Record` of these. The routine sees arrays flat, and a given one with no axes as a number. A
    plain call gives NumPy's arrays. No derivative passes through.

    Raises:
        MemoryError: If memory runs out. Under a transformation the number is `OUT_OF_MEMORY`.
    """
    numbers, given, wanted = list[int](), list[Any](), list[Any]()

    def form(x: Any) -> tuple[Any, ...]:
        if isinstance(x, Record):
            return "record", type(x), *((name, form(field)) for name, field in vars(x).items())
        if isinstance(x, int):
            numbers.append(x)
            return ("number", type(x))
        if isinstance(x, jax.ShapeDtypeStruct):
            wanted.append(x)
            return "wanted", x.dtype
        given.append(lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x)
        return "array" if x.shape else "scalar", x.dtype

    loop = _loop(function, tuple(map(form, arguments)))
    operands = [np.array([*numbers, 0], np.int32), *given]
    types = (*wanted, jax.ShapeDtypeStruct((), np.int32))
    if checks.is_transformed(given):
        *results, status = _routine_p.bind(*operands, loop=loop, types=types, batch=())
        return status, results
    *results, status = _on_host(loop, types, (), *operands)
    if status == OUT_OF_MEMORY:
        raise MemoryError("planning needs more memory than is free")
    return int(status), results


@cached_on_disk
def _loop(function: Any, forms: tuple[Any, ...]) -> Loop:
    """`%pointers` lists the integers, the given arrays, those to fill, and the status."""
    leaves = [leaf for form in forms for leaf in _leaves(form)]
    given, wanted = (
        [leaf[1] for leaf in leaves if leaf[0] in kinds]
        for kinds in (("array", "scalar"), ("wanted",))
    )
    dtypes = tuple(map(np.dtype, [np.int32, *given, *wanted, np.int32]))
    module, code = Module(), Emitter()
    arrays = [code.load(code.word("%pointers", i, ArrayType.of(x))) for i, x in enumerate(dtypes)]
    numbers, inputs, outputs = (
        iter(range(len(leaves))),
        iter(arrays[1:]),
        iter(arrays[1 + len(given) :]),
    )

    def unpacked(form: tuple[Any, ...]) -> Value:
        if form[0] == "record":
            return code.record(form[1], {name: unpacked(field) for name, field in form[2:]})
        if form[0] == "number":
            number = code.load(code.element(arrays[0], constant(next(numbers))))
            return code.emit(BOOL, f"icmp ne {number}, 0") if form[1] is bool else number
        array = next(outputs if form[0] == "wanted" else inputs)
        return code.load(code.element(array, constant(0))) if form[0] == "scalar" else array

    status = code.element(arrays[-1], constant(0))
    code.store(status, constant(OUT_OF_MEMORY))
    code.store(status, code.converted(module.call(code, function, [*map(unpacked, forms)]), INT))
    common = runtime.MODULE, team.MODULE, emitter.METADATA, runtime.entry(PARAMETERS)
    parts = *common, *module.definitions
    text = "\n".join([*parts, code.definition("main", ["ptr %pointers"], "void")])
    return Loop(text, width=1, dtypes=dtypes, scratch=())


def _leaves(form: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if form[0] == "record":
        for _, field in form[2:]:
            yield from _leaves(field)
    else:
        yield form


@functools.cache
def _machine_code(loop: Loop, processor: str) -> Any:
    return _Function(ffi.address_of(loop, processor))


def _on_host(loop: Loop, types: Any, batch: tuple[int, ...], *operands: Any) -> list[np.ndarray]:
    """Each operand has the axes of `batch` in front, with length 1 where its members share it."""
    function = _machine_code(loop, cpu.host_processor().name)
    arrays = [np.asarray(x, order="C") for x in operands]
    results = [_aligned(batch + x.shape, x.dtype) for x in types]
    for member in np.ndindex(batch):
        rows = (
            x[(*map(np.mod, member, x.shape), ...)] if batch else x for x in (*arrays, *results)
        )
        pointers = [row.ctypes.data for row in rows]
        function((ctypes.c_void_p * len(pointers))(*pointers), None, machine.thread_count(), 0)
    return results


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX takes a large array that begins on a cache line without copying it."""
    if (size := math.prod(shape) * dtype.itemsize) < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    room = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)


def _on_cpu(*operands: Array, loop: Loop, types: Any, batch: tuple[int, ...]) -> Sequence[Array]:
    results = [jax.ShapeDtypeStruct(batch + x.shape, x.dtype) for x in types]
    axes, threads = len(batch), machine.thread_count()
    shapes = [x.shape for x in operands] + [x.shape for x in results]
    strides = [strides_of(shape[:axes], math.prod(shape[axes:])) for shape in shapes]
    each = jnp.int32(max(threads // max(math.prod(batch), 1), 1))
    operands = each, jnp.ones(batch, bool), *operands
    return ffi.call(loop, cpu.host_processor(), threads, strides, results, {}, operands)


def _elsewhere(*operands: Array, loop: Loop, types: Any, batch: tuple[int, ...]) -> Sequence[Array]:
    results = [jax.ShapeDtypeStruct(batch + x.shape, x.dtype) for x in types]
    return jax.pure_callback(functools.partial(_on_host, loop, types, batch), results, *operands)


def _batched(operands: Any, axes: Any, *, batch: tuple[int, ...], **params: Any) -> Any:
    size, arrays = batch_in_front(operands, axes)
    results = _routine_p.bind(*arrays, batch=(size, *batch), **params)
    return results, [0] * len(results)


@functools.partial(jax.jit, static_argnames=("loop", "types", "batch"))
def _jitted(*operands: Array, **params: Any) -> Any:
    return _routine_p.bind(*operands, **params)


_routine_p = Primitive("jaxrl_tabular_routine")
_routine_p.multiple_results = True
_routine_p.def_impl(jax.disable_jit(False)(_jitted))
_routine_p.def_abstract_eval(
    lambda *_, loop, types, batch: [jax.core.ShapedArray(batch + x.shape, x.dtype) for x in types]
)
mlir.register_lowering(_routine_p, mlir.lower_fun(_elsewhere, multiple_results=True))
mlir.register_lowering(_routine_p, mlir.lower_fun(_on_cpu, multiple_results=True), platform="cpu")
batching.primitive_batchers[_routine_p] = _batched
