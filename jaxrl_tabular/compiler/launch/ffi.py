"""Calls a kernel on a CPU through XLA's foreign function interface, with no Python in between.

The call carries the kernel's IR, so a program that is cached or exported lacks only the handler.
A kernel is loaded when its call is lowered or is read from the cache. That of an exported program
is loaded on first use, by Python on one of XLA's threads. A routine is optimised there too, when
its quick code gives up.
"""

import _thread
import atexit
import ctypes
import functools
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular.compiler.backends import cpu, optimiser
from jaxrl_tabular.compiler.launch import handler, tiers
from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.compiler.routines import runtime
from jaxrl_tabular.core import executables, machine

CUSTOM_CALL = "jaxrl_tabular_kernel_v2"  # The version is that of the operands and the attributes.
_log = logging.getLogger("jaxrl_tabular")
_registering, _loading = threading.Lock(), threading.Lock()
_loader_is_closed = threading.Event()
_KERNEL_ATTRIBUTE = re.compile(r'\bkernel = "([^"]*)"')
_SECONDS_BETWEEN_LOOKS = 0.01
_SECONDS_TO_LEAVE = 0.05
_codes: dict[str, tiers.Code] = {}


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


def _loaded(source: str) -> tiers.Code:
    """From now on, the handler finds this kernel without Python."""
    publish = ctypes.CFUNCTYPE(None, ctypes.POINTER(tiers.Entry))
    with _loading:
        if source not in _codes:
            address, code = handler_code().address("publish"), tiers.Code(source)
            _keep_for_ever(code)
            publish(address)(code.entry)
            _codes[source] = code
    return _codes[source]


def _prepare(line: str) -> None:
    (text,) = _KERNEL_ATTRIBUTE.findall(line)
    _loaded(text)


executables.preparers[CUSTOM_CALL] = _prepare


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool)
def _loader(characters: int, length: int, must_optimise: bool) -> int | None:
    try:
        code = _loaded(ctypes.string_at(characters, length).decode())
        if must_optimise:
            _optimise_within_xla(code)
        return ctypes.addressof(code.entry)
    except BaseException:  # Nothing can be raised through XLA, so the handler reports a failure.
        _log.exception("A kernel could not be compiled")
        return None


def _optimise_within_xla(code: tiers.Code) -> None:
    """XLA runs small programs on the caller's thread. Ctrl-C must then wait until it is left."""
    try:
        code.optimise()
    except KeyboardInterrupt:
        code.optimise()
        threading.Timer(_SECONDS_TO_LEAVE, _thread.interrupt_main).start()


_attribute = functools.lru_cache(maxsize=64)(tiers.source_of)


def code_of(loop: Loop, setting: str) -> tiers.Code:
    """For a call that XLA has no part in."""
    return _loaded(_attribute(loop, setting))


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
    if _loader_is_closed.is_set():  # In a user's exit handler, so it could not be optimised later
        _loaded(text).optimise()
    else:
        machine.in_background(lambda: _loaded(text))  # While XLA compiles the rest
    layout = layout_of(
        loop, tiers.key_of(text), threads, batch, strides, len(strides) - len(results)
    )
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
