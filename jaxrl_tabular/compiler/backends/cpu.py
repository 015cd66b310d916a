"""Turns a loop's IR into machine code for this CPU."""

import ctypes
import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from jaxrl_tabular.compiler.backends import optimiser
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.loop import PARAMETERS

_VARIABLE = "JAXRL_TABULAR_CPU"

# XLA flushes denormals to zero, so the kernel does too, and then restores the thread's mode.
_ENTRY_POINTS = {
    "x86_64": f"""
        %mode = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %mode)
        %usual = load i32, ptr %mode
        %flushing = or i32 %usual, u0x8040
        store i32 %flushing, ptr %mode
        call void @llvm.x86.sse.ldmxcsr(ptr %mode)
        call void @loop({PARAMETERS})
        store i32 %usual, ptr %mode
        call void @llvm.x86.sse.ldmxcsr(ptr %mode)
    """,
    "aarch64": f"""
        %usual = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %usual, u0x1000000
        call void @llvm.aarch64.set.fpcr(i64 %flushing)
        call void @loop({PARAMETERS})
        call void @llvm.aarch64.set.fpcr(i64 %usual)
    """,
}


@dataclass(frozen=True)
class Processor:
    """What to generate code for."""

    triple: str
    cpu: str
    features: str
    width: int  # The most lanes
    has_scatter: bool = False

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")


def host_processor() -> Processor:
    """This CPU, or the lesser one that the environment asks for."""
    return _processor(os.environ.get(_VARIABLE) or "native")


@functools.cache
def _processor(setting: str) -> Processor:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    has_scatter = bool(features.get("avx512f"))
    # Four registers' worth, so that one works while another waits for loads
    width = 64 if has_scatter else 32 if features.get("avx2") else 16
    processors = {
        "native": Processor(
            triple, llvm.get_host_cpu_name(), features.flatten(), width, has_scatter
        ),
        "scalar": Processor(triple, "generic", "", 1),
    }
    if features.get("avx2"):
        processors["avx2"] = Processor(triple, "generic", "+avx2", 32)
    if setting not in processors:
        raise ValueError(
            f"{_VARIABLE} must be one of {', '.join(processors)} here, not {setting!r}"
        )
    if processors[setting].architecture not in _ENTRY_POINTS:
        raise Unsupported(f"code for {triple}")
    return processors[setting]


def optimised_module(loop: str, processor: Processor) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    text = (
        f"{loop}\ndefine void @kernel({PARAMETERS}) "
        f"{{{_ENTRY_POINTS[processor.architecture]}ret void\n}}\n"
        'attributes #0 = { noinline nounwind "denormal-fp-math"="preserve-sign" '
        '"min-legal-vector-width"="512" }'
    )
    return optimiser.optimised(text, processor.triple, processor.cpu, processor.features, jit=True)


class MachineCode:
    """A compiled loop. `call(pointers, origins, count, lanes)` releases the GIL."""

    def __init__(self, loop: str, processor: Processor) -> None:
        with optimiser.LOCK:
            self._engine = llvm.create_mcjit_compiler(*optimised_module(loop, processor))
            self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int32] * 2)
        self.call = signature(self._engine.get_function_address("kernel"))
