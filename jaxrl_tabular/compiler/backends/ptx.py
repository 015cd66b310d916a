"""Turns a loop of one lane into an NVIDIA kernel with a run in each thread."""

import math
import re
from collections.abc import Sequence

from jaxrl_tabular.compiler.backends import optimiser

ARCHITECTURE = "sm_70"  # The driver compiles this for any later card.
_ALIGNMENT = 16  # Of XLA's buffers, at least. Knowing it lets LLVM load a row at once.

_ARITHMETIC = re.compile(
    r"(%v\d+) = ((?:fadd|fsub|fmul|fdiv|fcmp \w+|call(?=.*@llvm.(?:sqrt|floor|ceil|m..imum)))"
    r" (<\d+ x double>).*)"
)


def _flushed(name: str, value: str, type: str) -> list[str]:
    return [
        f"{name}.size = call {type} @llvm.fabs({type} {value})",
        f"{name}.tiny = fcmp olt {type} {name}.size, splat (double 0x0010000000000000)",
        f"{name}.zero = call {type} @llvm.copysign({type} zeroinitializer, {type} {value})",
        f"{name} = select {type.replace('double', 'i1')} {name}.tiny, {type} {name}.zero, "
        f"{type} {value}",
    ]


def _flushing(match: re.Match[str]) -> str:
    """The card flushes denormals as a CPU does only in float32, so in float64 the code must."""
    name, instruction, type = match.groups()
    operands = dict.fromkeys(re.findall(r"%(v\d+)", instruction))
    lines = [line for x in operands for line in _flushed(f"{name}.{x}", f"%{x}", type)]
    instruction = re.sub(r"%(v\d+)", rf"{name}.\1", instruction)
    if instruction.startswith("fcmp"):
        return "\n".join([*lines, f"{name} = {instruction}"])
    return "\n".join([*lines, f"{name}.raw = {instruction}", *_flushed(name, f"{name}.raw", type)])


def with_denormals_flushed(loop: str) -> str:
    return _ARITHMETIC.sub(_flushing, loop)


def thread_function(
    loop: str, batch: Sequence[int], strides: Sequence[Sequence[int]], threads: int = 0
) -> str:
    """The IR of `@thread(number, count, active, *arrays)`, which does the active runs that it has.

    `strides` has, for `active` and each array, the bytes from run to run along each batch axis.
    A thread has one run. If there are only so many `threads`, it has every so many runs instead,
    and gives the loop its own number for `count`.
    """
    arrays, runs = _arrays(len(strides) - 1), math.prod(batch)
    return f"""{loop}
{_one_run(batch, strides)}
define internal void @thread(i64 %number, i32 %count, {arrays}) alwaysinline {{
%own = trunc i64 %number to i32
%exists = icmp ult i64 %number, {threads or runs}
br i1 %exists, label %work, label %end
work:
%run = phi i64 [%number, %0], [%next, %work]
call void @run(i64 %run, i32 {"%own" if threads else "%count"}, {arrays})
%next = add nuw i64 %run, {threads or runs}
%more = icmp ult i64 %next, {runs}
br i1 %more, label %work, label %end
end: ret void
}}
attributes #0 = {{ alwaysinline nounwind }}
attributes #1 = {{ "denormal-fp-math-f32"="preserve-sign" }}
"""


def _one_run(batch: Sequence[int], strides: Sequence[Sequence[int]]) -> str:
    count = len(strides) - 1
    lines = [
        f"define internal void @run(i64 %run, i32 %count, {_arrays(count)}) alwaysinline {{",
        f"%pointers = alloca ptr, i32 {count}",
        f"%origins = alloca [{count} x i32]",
        f"store [{count} x i32] zeroinitializer, ptr %origins",
    ]
    for axis, length in enumerate(batch):
        lines.append(f"%whole{axis} = udiv i64 %run, {math.prod(batch[axis + 1 :])}")
        lines.append(f"%index{axis} = urem i64 %whole{axis}, {length}")
    for i, steps in enumerate(strides):
        address = f"%array{i}"
        for axis, stride in enumerate(steps):
            lines.append(
                f"%a{i}.{axis} = getelementptr [{stride} x i8], ptr {address}, i64 %index{axis}"
            )
            address = f"%a{i}.{axis}"
        if i:
            lines.append(f"%slot{i} = getelementptr ptr, ptr %pointers, i32 {i - 1}")
        lines.append(
            f"store ptr {address}, ptr %slot{i}" if i else f"%flag = load i8, ptr {address}"
        )
    lines += [
        "%active = icmp ne i8 %flag, 0",
        "br i1 %active, label %work, label %end",
        "work:",
        "call void @loop(ptr %pointers, ptr %origins, i32 %count, i32 1)",
        "br label %end",
        "end:",
        "ret void",
        "}",
    ]
    return "\n".join(lines)


def _arrays(count: int, attributes: str = "") -> str:
    return ", ".join(f"ptr {attributes}%array{i}" for i in range(count + 1))


def kernel_ptx(
    loop: str, batch: Sequence[int], strides: Sequence[Sequence[int]], threads: int = 0
) -> str:
    """The PTX of `kernel(count, active, *arrays)`, for a grid of one dimension."""
    count = len(strides) - 1
    text = f"""{thread_function(loop, batch, strides, threads)}
define ptx_kernel void @kernel(i32 %count, {_arrays(count, f"align {_ALIGNMENT} ")}) #1 {{
%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
%size = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%first = mul i32 %block, %size
%number = add i32 %first, %thread
%run = zext i32 %number to i64
call void @thread(i64 %run, i32 %count, {_arrays(count)})
ret void
}}
"""
    with optimiser.LOCK:
        module, machine = optimiser.optimised(
            text, "nvptx64-nvidia-cuda", ARCHITECTURE, "", jit=False
        )
        return machine.emit_assembly(module)
