"""`run`: calls a compiled routine, straight from Python or as a JAX primitive.

A plain call compiles nothing for its shapes. A traced one is a single custom call on a CPU, whose
threads share the members of a batch. A GPU gives each member of a large batch to a thread, if the
caller knows how much memory that takes. All else goes to the host.
"""

import ctypes
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch import ffi, gpu
from jaxrl_tabular.compiler.launch.kernel import batch_in_front, strides_of
from jaxrl_tabular.compiler.loop import PARAMETERS, Loop
from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Record,
    copied,
    flat,
    gpu_runtime,
    lanes,
    runtime,
    team,
)
from jaxrl_tabular.compiler.routines.emitter import (
    BOOL,
    INT,
    ArrayType,
    Emitter,
    Value,
    constant,
    metadata,
)
from jaxrl_tabular.compiler.routines.translation import Module
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_on_disk

OUT_OF_MEMORY = -1
FEWEST_ON_A_GPU = 128  # Members. One thread of a GPU is far slower than one of the host.
_SHARE_OF_A_GPU = 64  # The rooms of all threads take at most one in so many of its bytes.
_WORTH_ALIGNING = 2**15  # Bytes
_Function = ctypes.PYFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32
)


def run(function: Callable[..., int], *arguments: Any, room: int = 0) -> tuple[Any, list[Any]]:
    """The whole number that the routine returns, and the arrays that it has filled.

    An argument is an `int`, a `bool`, an array, a `ShapeDtypeStruct` for an array to fill, or a
    `Record` of these. The routine sees arrays flat, and a given one with no axes as a number. A
    plain call gives NumPy's arrays. No derivative passes through.

    With `room`, the bytes that one call should need, a batch may run on a GPU.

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
        *results, status = _routine_p.bind(*operands, loop=loop, types=types, batch=(), room=room)
        return status, results
    *results, status = _on_host(loop, types, (), *operands)
    if status == OUT_OF_MEMORY:
        raise MemoryError("planning needs more memory than is free")
    return int(status), results


@cached_on_disk
def _loop(function: Any, forms: tuple[Any, ...]) -> Loop:
    """`@main` and all that it calls, which lack only a runtime.

    `%pointers` lists the integers, the given arrays, those to fill, and the status.
    """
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
    text = "\n".join([*module.definitions, code.definition("main", ["ptr %pointers"], "void")])
    return Loop(text, width=1, dtypes=dtypes, scratch=())


def _leaves(form: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if form[0] == "record":
        for _, field in form[2:]:
            yield from _leaves(field)
    else:
        yield form


@functools.cache
def _for_cpu(loop: Loop) -> Loop:
    parts = runtime.MODULE, team.MODULE, metadata(has_vectors=True), runtime.entry(PARAMETERS)
    return replace(loop, text="\n".join([*parts, loop.text]))


@functools.cache
def _machine_code(loop: Loop, processor: str) -> Any:
    return _Function(ffi.address_of(_for_cpu(loop), processor))


def _on_host(loop: Loop, types: Any, batch: tuple[int, ...], *operands: Any) -> list[np.ndarray]:
    """Each operand has the axes of `batch` in front, with length 1 where its members share it."""
    function, threads = _machine_code(loop, cpu.host_processor().name), machine.thread_count()
    results = [_aligned(batch + x.shape, x.dtype) for x in types]
    arrays = [*(np.asarray(x, order="C") for x in operands), *results]
    pointers = np.array([x.ctypes.data for x in arrays], np.intp)
    if batch:
        steps = np.multiply(_strides(arrays, batch), [[x.itemsize] for x in arrays])
        pointers = pointers + np.indices(batch).reshape(len(batch), -1).T @ steps.T
    first = pointers.ctypes.data
    for member in range(first, first + pointers.nbytes, len(arrays) * pointers.itemsize):
        function(member, None, threads, 0)
    return results


def _strides(arrays: Sequence[Any], batch: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [strides_of(x.shape[: len(batch)], math.prod(x.shape[len(batch) :])) for x in arrays]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX takes a large array that begins on a cache line without copying it."""
    if (size := math.prod(shape) * dtype.itemsize) < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    room = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)


def _results(types: Any, batch: tuple[int, ...]) -> list[Any]:
    return [jax.ShapeDtypeStruct(batch + x.shape, x.dtype) for x in types]


def _on_cpu(*operands: Array, loop: Loop, types: Any, batch: tuple[int, ...], room: int) -> Any:
    results, threads = _results(types, batch), machine.thread_count()
    strides = _strides([*operands, *results], batch)
    each = jnp.int32(max(threads // max(math.prod(batch), 1), 1))
    operands = each, jnp.ones(batch, bool), *operands
    return ffi.call(_for_cpu(loop), cpu.host_processor(), threads, strides, results, {}, operands)


def _elsewhere(*operands: Array, loop: Loop, types: Any, batch: tuple[int, ...], room: int) -> Any:
    def on_host() -> list[Array]:
        host = functools.partial(_on_host, loop, types, batch)
        return jax.pure_callback(host, _results(types, batch), *operands)

    # LLVM ends the process if it is asked for the PTX of these.
    lacks_code = "@llvm.exp" in loop.text or "@llvm.log" in loop.text
    if not room or lacks_code or math.prod(batch) < FEWEST_ON_A_GPU or not has_working_gpu():
        return on_host()
    spare = machine.device_memory(machine.local_devices()[0]) // _SHARE_OF_A_GPU
    if (threads := min(math.prod(batch), spare // room)) < FEWEST_ON_A_GPU:
        return on_host()
    found = _on_gpu(operands, loop, types, batch, threads, room)
    return lax.cond((found[-1] == OUT_OF_MEMORY).any(), on_host, lambda: found)


def _on_gpu(
    operands: Any, loop: Loop, types: Any, batch: tuple[int, ...], threads: int, room: int
) -> list[Array]:
    results, dtypes = _results(types, batch), (*loop.dtypes, np.dtype(np.uint8))
    strides = [*_strides([*operands, *results], batch), (0,) * len(batch)]
    results.append(jax.ShapeDtypeStruct((threads, room), np.uint8))
    entry = gpu_runtime.entry(PARAMETERS, len(dtypes), room)
    text = "\n".join([gpu_runtime.MODULE, metadata(has_vectors=False), entry, loop.text])
    operands = jnp.int32(1), jnp.ones(batch, bool), *operands
    whole = replace(loop, text=text, dtypes=dtypes)
    return list(gpu.call(whole, strides, results, {}, operands, threads)[:-1])


def has_working_gpu() -> bool:
    return gpu.is_present() and _gpu_works()


@functools.cache
def _gpu_works() -> bool:
    if fault := gpu.outcome_of(trial_fault):
        logging.getLogger("jaxrl_tabular").warning("Scoring on the host, since %s", fault)
    return not fault


def trial_fault() -> str | None:
    """Why a small routine does not give NumPy's numbers in a GPU's threads, or None if it does."""
    terms = np.arange(70 * LANES, dtype=np.float32).reshape(70, LANES)
    loop = _loop(_trial_routine, (("array", terms.dtype), ("wanted", terms.dtype)))
    types = jax.ShapeDtypeStruct((LANES,), np.float32), jax.ShapeDtypeStruct((), np.int32)
    launch = jax.jit(lambda *operands: _on_gpu(operands, loop, types, (70,), 33, 2**10))
    found, status = jax.device_get(launch(np.zeros((1, 1), np.int32), terms))
    right = (status == 1).all() and np.array_equal(found, terms * terms)
    return None if right else "a trial kernel gave wrong numbers"


def _trial_routine(terms: Floats, squares: Floats) -> int:
    vector = lanes(1)
    copied(flat(vector), LANES, terms)
    vector[0] *= vector[0]
    copied(squares, LANES, flat(vector))
    return 1


def _batched(operands: Any, axes: Any, *, batch: tuple[int, ...], **params: Any) -> Any:
    size, arrays = batch_in_front(operands, axes)
    results = _routine_p.bind(*arrays, batch=(size, *batch), **params)
    return results, [0] * len(results)


@functools.partial(jax.jit, static_argnames=("loop", "types", "batch", "room"))
def _jitted(*operands: Array, **params: Any) -> Any:
    return _routine_p.bind(*operands, **params)


_routine_p = Primitive("jaxrl_tabular_routine")
_routine_p.multiple_results = True
_routine_p.def_impl(jax.disable_jit(False)(_jitted))
_routine_p.def_abstract_eval(
    lambda *_, types, batch, **__: [jax.core.ShapedArray(batch + x.shape, x.dtype) for x in types]
)
mlir.register_lowering(_routine_p, mlir.lower_fun(_elsewhere, multiple_results=True))
mlir.register_lowering(_routine_p, mlir.lower_fun(_on_cpu, multiple_results=True), platform="cpu")
batching.primitive_batchers[_routine_p] = _batched
