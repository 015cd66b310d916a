"""Calls a kernel on a CPU through XLA's foreign function interface, with no Python in between.

The call carries the kernel's IR, so a program that is cached or exported lacks only the handler.
A kernel is loaded when its call is lowered or is read from the cache. That of an exported program
is loaded on first use, by Python on one of XLA's threads.
"""

import atexit
import base64
import ctypes
import functools
import logging
import math
import re
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular.compiler.backends import cpu, optimiser
from jaxrl_tabular.compiler.launch import handler
from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.compiler.routines import runtime
from jaxrl_tabular.core import executables, machine
from jaxrl_tabular.core.hashing import digest

CUSTOM_CALL = "jaxrl_tabular_kernel_v1"  # The version is that of the operands and the attributes.
_log = logging.getLogger("jaxrl_tabular")
_registering, _loading = threading.Lock(), threading.Lock()
_loader_is_closed = threading.Event()
_KERNEL_ATTRIBUTE = re.compile(r'\bkernel = "([^"]*)"')
_SECONDS_BETWEEN_LOOKS = 0.01


class _Kernel(ctypes.Structure):
    """The handler's `%Kernel`."""

    _fields_ = ("key", ctypes.c_int64), ("function", ctypes.c_void_p), ("next", ctypes.c_void_p)


_kernels: dict[str, _Kernel] = {}


def register_kernel_handler() -> str:
    """Let this process run exported programs that hold the library's kernels.

    Returns:
        The name of their custom call, for `jax.export.DisabledSafetyCheck.custom_call`.
    """
    handler_code()
    return CUSTOM_CALL


def handler_code() -> optimiser.MachineCode:
    with _registering:
        return _registered_handler()


@functools.cache
def _registered_handler() -> optimiser.MachineCode:
    code = cpu.plain_code(handler.MODULE)
    _keep_for_ever(code, runtime.arena())
    ctypes.c_void_p.from_address(code.address("loader")).value = ctypes.cast(
        _loader, ctypes.c_void_p
    ).value
    atexit.register(_close_loader, ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("close_loader")))
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(code.address("handler"))
    jax.ffi.register_ffi_target(CUSTOM_CALL, jax.ffi.pycapsule(function), platform="cpu")
    return code


def _keep_for_ever(*things: Any) -> None:
    """XLA's threads may still be at work while Python, as it exits, empties its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(things))


def _close_loader(close: Callable[[], int]) -> None:
    """Python exits by waiting for XLA's threads, so none of them may be waiting for Python."""
    _loader_is_closed.set()
    while close() > 0:
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _key(name: str) -> int:
    return int(name[:15], 16)


def _loaded(text: str) -> _Kernel:
    """From now on, the handler finds this kernel without Python."""
    name, setting, packed = text.split(" ")
    publish = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Kernel))
    with _loading:
        if name not in _kernels:
            address = handler_code().address("publish")
            code = cpu.kernel_code(
                name, lambda: zlib.decompress(base64.b64decode(packed)).decode(), setting
            )
            kernel = _Kernel(_key(name), code.address("kernel"))
            _keep_for_ever(code, kernel)
            publish(address)(kernel)
            _kernels[name] = kernel
    return _kernels[name]


def _prepare(line: str) -> None:
    (text,) = _KERNEL_ATTRIBUTE.findall(line)
    _loaded(text)


executables.preparers[CUSTOM_CALL] = _prepare


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
def _loader(characters: int, length: int) -> int | None:
    try:
        return ctypes.addressof(_loaded(ctypes.string_at(characters, length).decode()))
    except BaseException:  # Nothing can be raised through XLA, so the handler reports a failure.
        _log.exception("A kernel could not be compiled")
        return None


@functools.lru_cache(maxsize=64)
def _attribute(loop: Loop, setting: str) -> str:
    packed = base64.b64encode(zlib.compress(loop.text.encode(), 1)).decode()
    return f"{digest([setting, loop.text])} {setting} {packed}"


def address_of(loop: Loop, setting: str) -> int:
    """That of `@kernel`, for a call that XLA has no part in."""
    return _loaded(_attribute(loop, setting)).function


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
    if _loader_is_closed.is_set():  # In a user's exit handler
        _loaded(text)
    else:
        machine.in_background(lambda: _loaded(text))  # While XLA compiles the rest
    layout = layout_of(loop, _key(text), threads, batch, strides, len(strides) - len(results))
    launch = jax.ffi.ffi_call(CUSTOM_CALL, results, input_output_aliases=aliases)
    return launch(*operands, kernel=text, layout=layout)


def layout_of(
    loop: Loop,
    key: int,
    threads: int,
    batch: Sequence[int],
    strides: Sequence[Sequence[int]],
    fixed: int,
) -> np.ndarray:
    """The handler's `%Layout`, and what follows it."""
    layout = [key, threads, loop.width, len(strides), fixed, math.prod(batch)]
    layout += [len(batch), *reversed(batch)]
    for dtype, steps in zip(loop.dtypes, strides, strict=True):
        layout += [dtype.itemsize, *reversed(steps)]
    return np.array(layout, np.int64)
