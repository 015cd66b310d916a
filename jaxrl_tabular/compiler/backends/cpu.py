"""Turns a loop's IR into machine code for this CPU."""

import enum
import functools
import os
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from jaxrl_tabular import __version__
from jaxrl_tabular.compiler.backends import optimiser
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.loop import PARAMETERS
from jaxrl_tabular.core import disk_cache
from jaxrl_tabular.core.hashing import digest

_VARIABLE = "JAXRL_TABULAR_CPU"
_ATTRIBUTES = 'nounwind "denormal-fp-math"="preserve-sign" "min-legal-vector-width"="512"'

# XLA flushes denormals to zero, so the kernel does too, and then restores the thread's mode.
_FLOAT_MODES = {
    "x86_64": """
        define internal i64 @flush_denormals() {
        %mode = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %mode)
        %usual = load i32, ptr %mode
        %wide = zext i32 %usual to i64
        %flushing = or i64 %wide, u0x8040
        call void @set_float_mode(i64 %flushing)
        ret i64 %wide
        }
        define internal void @set_float_mode(i64 %wide) {
        %mode = alloca i32
        %narrow = trunc i64 %wide to i32
        store i32 %narrow, ptr %mode
        call void @llvm.x86.sse.ldmxcsr(ptr %mode)
        ret void
        }
    """,
    "aarch64": """
        define internal i64 @flush_denormals() {
        %usual = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %usual, u0x1000000
        call void @set_float_mode(i64 %flushing)
        ret i64 %usual
        }
        define internal void @set_float_mode(i64 %mode) {
        call void @llvm.aarch64.set.fpcr(i64 %mode)
        ret void
        }
    """,
}


@dataclass(frozen=True)
class Processor:
    """What to generate code for."""

    name: str  # As the environment may ask for it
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
    name, all_features = llvm.get_host_cpu_name(), features.flatten()
    processors = {
        "native": Processor("native", triple, name, all_features, width, has_scatter),
        "scalar": Processor("scalar", triple, "generic", "", 1),
    }
    if features.get("avx2"):
        processors["avx2"] = Processor("avx2", triple, "generic", "+avx2", 32)
    if setting not in processors:
        raise ValueError(
            f"{_VARIABLE} must be one of {', '.join(processors)} here, not {setting!r}"
        )
    if processors[setting].architecture not in _FLOAT_MODES:
        raise Unsupported(f"code for {triple}")
    return processors[setting]


class Build(enum.Enum):
    """What a loop is, and how it is compiled. Only a routine can give up, and so be quick."""

    STEPS = enum.auto()
    QUICK_ROUTINE = enum.auto()
    OPTIMISED_ROUTINE = enum.auto()


def kernel_module(
    loop: str, processor: Processor, build: Build = Build.STEPS
) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """With `@kernel`, which calls `@loop` and says whether that finished."""
    if build is Build.STEPS:
        call, finished = f"call void @loop({PARAMETERS})", "true"
    else:
        call, finished = f"%finished = call i1 @loop({PARAMETERS})", "%finished"
    is_quick = build is Build.QUICK_ROUTINE
    text = f"""{loop}
{_FLOAT_MODES[processor.architecture]}
@is_quick = internal constant i1 {str(is_quick).lower()}
define zeroext i1 @kernel({PARAMETERS}) {{
%usual = call i64 @flush_denormals()
{call}
call void @set_float_mode(i64 %usual)
ret i1 {finished}
}}
attributes #0 = {{ noinline {_ATTRIBUTES} }}
attributes #1 = {{ {_ATTRIBUTES} }}
"""
    target = processor.triple, processor.cpu, processor.features
    if is_quick:
        return optimiser.unoptimised(text, *target)
    return optimiser.optimised(text, *target, jit=True)


def kernel_key(name: str, setting: str, build: Build) -> str:
    """That of the cache's entry. `name` is the digest of the loop."""
    return _key([name, build.name, _FLOAT_MODES, _ATTRIBUTES, astuple(_processor(setting))])


def kernel_code(
    name: str, loop: Callable[[], str], setting: str, build: Build
) -> optimiser.MachineCode:
    """`@kernel`, for the processor that `setting` names."""
    key = kernel_key(name, setting, build)
    return _cached(key, lambda: kernel_module(loop(), _processor(setting), build))


def plain_code(text: str) -> optimiser.MachineCode:
    """A module that needs no vectors."""
    triple = llvm.get_process_triple()
    key = _key([text, triple])
    return _cached(key, lambda: optimiser.optimised(text, triple, "", "", jit=True))


def _key(description: Any) -> str:
    return digest([description, __version__, llvmlite.__version__, llvm.llvm_version_info])


def _cached(key: str, prepare: Callable[[], Any]) -> optimiser.MachineCode:
    if (content := disk_cache.read(key)) is None:
        with optimiser.LOCK:
            module, machine = prepare()
            content = machine.emit_object(module)
        disk_cache.write(key, content)
    return optimiser.MachineCode(content)
