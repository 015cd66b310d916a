"""Calls a kernel on a CPU through XLA's foreign function interface, with no Python in between.

The call carries the kernel's IR, so a program that is cached or exported lacks only the handler.
"""

import base64
import ctypes
import functools
import logging
import math
import threading
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular.compiler.backends import cpu, optimiser
from jaxrl_tabular.compiler.launch import handler
from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.compiler.routines import runtime
from jaxrl_tabular.core import compiling, machine
from jaxrl_tabular.core.hashing import digest

CUSTOM_CALL = "jaxrl_tabular_kernel_v1"  # The version is that of the operands and the attributes.
_log = logging.getLogger("jaxrl_tabular")
_registering, _loading = threading.Lock(), threading.Lock()
_kernels: dict[str, tuple[Any, Any]] = {}  # The handler may hold any of them, so none is dropped.


def register_kernel_handler() -> str:
    """Let this process run exported programs that hold the library's kernels.

    Returns:
        The name of their custom call, for `jax.export.DisabledSafetyCheck.custom_call`.
    """
    with _registering:
        _registered_handler()
    return CUSTOM_CALL


compiling.before_loading.append(register_kernel_handler)


@functools.cache
def _registered_handler() -> optimiser.MachineCode:
    code = cpu.plain_code(handler.MODULE)
    ctypes.c_void_p.from_address(code.address("loader")).value = ctypes.cast(
        _loader, ctypes.c_void_p
    ).value
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(code.address("handler"))
    jax.ffi.register_ffi_target(CUSTOM_CALL, jax.ffi.pycapsule(function), platform="cpu")
    return code


def _key(name: str) -> int:
    return int(name[:15], 16)


def _loaded(text: str) -> int:
    """The address of the handler's record of this kernel."""
    name, setting, packed = text.split(" ")
    with _loading:
        if name not in _kernels:
            runtime.arena()
            code = cpu.kernel_code(
                name, lambda: zlib.decompress(base64.b64decode(packed)).decode(), setting
            )
            _kernels[name] = code, (ctypes.c_int64 * 2)(_key(name), code.address("kernel"))
    return ctypes.addressof(_kernels[name][1])


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
def _loader(characters: int, length: int) -> int | None:
    try:
        return _loaded(ctypes.string_at(characters, length).decode())
    except BaseException:  # Nothing can be raised through XLA, so the handler reports a failure.
        _log.exception("A kernel could not be compiled")
        return None


@functools.lru_cache(maxsize=64)
def _attribute(loop: Loop, setting: str) -> str:
    packed = base64.b64encode(zlib.compress(loop.text.encode(), 1)).decode()
    return f"{digest([setting, loop.text])} {setting} {packed}"


def address_of(loop: Loop, setting: str) -> int:
    """That of `@kernel`, for a call that XLA has no part in."""
    return ctypes.c_int64.from_address(_loaded(_attribute(loop, setting)) + 8).value


def call(
    loop: Loop,
    processor: cpu.Processor,
    threads: int,
    strides: Sequence[Sequence[int]],
    results: Sequence[Any],
    aliases: dict[int, int],
    operands: Sequence[Array],
) -> Sequence[Array]:
    """`strides` are in elements, for each of the loop's arrays along each batch axis."""
    register_kernel_handler()
    text, batch = _attribute(loop, processor.name), operands[1].shape
    machine.in_background(lambda: _loaded(text))  # While XLA compiles the rest
    arrays = len(strides)
    layout = [_key(text), threads, loop.width, arrays, arrays - len(results), math.prod(batch)]
    layout += [len(batch), *reversed(batch)]
    for dtype, steps in zip(loop.dtypes, strides, strict=True):
        layout += [dtype.itemsize, *reversed(steps)]
    launch = jax.ffi.ffi_call(CUSTOM_CALL, results, input_output_aliases=aliases)
    return launch(*operands, kernel=text, layout=np.array(layout, np.int64))
