"""Turns a loop of one lane into an NVIDIA kernel with a run in each thread."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxrl_tabular.compiler.backends import optimiser
from jaxrl_tabular.compiler.snippets import item, loop
from jaxrl_tabular.core.compiling import cached_on_disk

ARCHITECTURE = "sm_70"  # The driver compiles this for any later card.
ALIGNMENT = 16  # Of XLA's buffers, at least. Knowing it lets LLVM load a row at once.
WARP = 32
MOST_ARRAYS = 500  # A kernel's parameters may take 4 kB.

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


def with_denormals_flushed(text: str) -> str:
    return _ARITHMETIC.sub(_flushing, text)


class Argument(NamedTuple):
    """What the code knows of an array. Its strides come later, so one kernel serves any batch."""

    unit: int  # The bytes in which its strides are counted
    staged: int = 0  # Its bytes, if a run works on a copy in the multiprocessor's shared memory


def _places_in_slab(arguments: Sequence[Argument]) -> list[int]:
    """In steps of `ALIGNMENT`, and then the end."""
    return [0, *itertools.accumulate(-(-x.staged // ALIGNMENT) for x in arguments)]


def slab_bytes(arguments: Sequence[Argument]) -> int:
    """A thread's share of shared memory. An odd length spreads the threads over the banks."""
    length = _places_in_slab(arguments)[-1]
    return ALIGNMENT * (length and length | 1)


def thread_function(text: str, axes: int, arguments: Sequence[Argument]) -> str:
    """The IR of `@thread(number, threads, slab, count, layout, *arrays)`, around that of `@loop`.

    It does the active runs among `number`, `number + threads` and so on. The first array says
    which are active. `layout` has int64s: the runs, the length of each batch axis, and for each
    array its stride along each axis.
    """
    count, head, staging, unstaging = len(arguments), list[str](), list[str](), list[str]()
    rest = "%run"
    for axis in reversed(range(axes)):
        head += [
            item(f"length{axis}", "i64", "layout", str(1 + axis)),
            f"%rest{axis} = udiv i64 {rest}, %length{axis}",
            f"%index{axis} = urem i64 {rest}, %length{axis}",
        ]
        rest = f"%rest{axis}"
    for i, (x, place) in enumerate(zip(arguments, _places_in_slab(arguments), strict=False)):
        address = f"%array{i}"
        for axis in range(axes):
            name = f"a{i}.{axis}"
            head += [
                item(f"{name}.stride", "i64", "layout", str(1 + (1 + i) * axes + axis)),
                f"%{name}.units = mul i64 %{name}.stride, %index{axis}",
                f"%{name} = getelementptr [{x.unit} x i8], ptr {address}, i64 %{name}.units",
            ]
            address = f"%{name}"
        if x.staged:
            head.append(f"%copy{i} = getelementptr [{ALIGNMENT} x i8], ptr %slab, i64 {place}")
            staging.append(_copy(f"in{i}", f"%copy{i}", address, x))
            unstaging.append(_copy(f"out{i}", address, f"%copy{i}", x))
            address = f"%copy{i}"
        head.append(f"%slot{i} = getelementptr ptr, ptr %pointers, i32 {i}")
        head.append(f"store ptr {address}, ptr %slot{i}")
    addresses, before, after = ("\n".join(lines) for lines in (head, staging, unstaging))
    return f"""{text}
define internal void @thread(i64 %number, i64 %threads, ptr %slab, {_parameters(count)}) #0 {{
entry:
%pointers = alloca ptr, i32 {count}
%origins = alloca [{count} x i32]
store [{count} x i32] zeroinitializer, ptr %origins
%runs = load i64, ptr %layout
br label %test
test:
%run = phi i64 [%number, %entry], [%following, %done]
%exists = icmp ult i64 %run, %runs
br i1 %exists, label %find, label %end
find:
{addresses}
%flag.at = load ptr, ptr %slot0
%flag = load i8, ptr %flag.at
%active = icmp ne i8 %flag, 0
br i1 %active, label %work, label %done
work:
{before}
call void @loop(ptr %slot1, ptr %origins, i32 %count, i32 1)
{after}
br label %done
done:
%following = add nuw i64 %run, %threads
br label %test
end: ret void
}}
attributes #0 = {{ alwaysinline nounwind }}
attributes #1 = {{ "denormal-fp-math-f32"="preserve-sign" }}
"""


def _copy(name: str, destination: str, source: str, x: Argument) -> str:
    type = f"<{x.unit // 4} x i32>" if x.unit >= 4 else f"i{8 * x.unit}"
    body = f"""
%{name}.from = getelementptr {type}, ptr {source}, i64 %{name}
%{name}.to = getelementptr {type}, ptr {destination}, i64 %{name}
%{name}.value = load {type}, ptr %{name}.from
store {type} %{name}.value, ptr %{name}.to
"""
    return loop(name, str(x.staged // x.unit), body)


def _parameters(arrays: int, attributes: str = "") -> str:
    names = ["layout", *(f"array{i}" for i in range(arrays))]
    return ", ".join(["i32 %count", *(f"ptr {attributes}%{name}" for name in names)])


def kernel_ptx(text: str, axes: int, arguments: Sequence[Argument]) -> str:
    """The PTX of `kernel(count, layout, *arrays)`, for a row of blocks of up to one warp."""
    # Told that one warp may have a multiprocessor to itself, the assembler spends registers on
    # overlapping the random draw with the rest of the step.
    return _assembled(f"""{thread_function(text, axes, arguments)}
@shared = external addrspace(3) global [0 x i8], align {ALIGNMENT}

define ptx_kernel void @kernel({_parameters(len(arguments), f"align {ALIGNMENT} ")})
#1 "nvvm.maxntid"="{WARP}" "nvvm.minctasm"="1" {{
%blocks = call i32 @llvm.nvvm.read.ptx.sreg.nctaid.x()
%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
%size = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%first = mul i32 %block, %size
%own = add i32 %first, %thread
%number = zext i32 %own to i64
%all = mul i32 %blocks, %size
%threads = zext i32 %all to i64
%part = getelementptr [{slab_bytes(arguments)} x i8], ptr addrspace(3) @shared, i32 %thread
%slab = addrspacecast ptr addrspace(3) %part to ptr
call void @thread(i64 %number, i64 %threads, ptr %slab, {_parameters(len(arguments))})
ret void
}}
""")


@cached_on_disk
def _assembled(text: str) -> str:
    with optimiser.LOCK:
        module, machine = optimiser.optimised(
            text, "nvptx64-nvidia-cuda", ARCHITECTURE, "", jit=False
        )
        return machine.emit_assembly(module)
