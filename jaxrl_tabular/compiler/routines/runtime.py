"""What every compiled routine needs, as LLVM IR: memory, threads, and a way to be interrupted."""

import functools
import os

import llvmlite.binding as llvm
import numpy as np

STACK_BYTES = 2**16  # A small model needs no other memory.
# Fresh pages can cost more than the work on them, so the process keeps some for one call at a time.
ARENA, ARENA_BYTES = "jaxrl_tabular_arena", 2**26
_WORK_BETWEEN_SIGNALS = 2**25
_WORK_FOR_A_THREAD = 2**17  # Starting one takes some tens of microseconds.
_RANGES_FOR_A_THREAD = 8  # So that one that starts late holds nobody up
FREE, LIMIT, BLOCKS, THREADS, WORK, NEXT_SIGNALS, PYTHON, FAILED, HOLDS, USED = range(10)
MARKS = (FREE, "ptr"), (BLOCKS, "ptr"), (USED, "i64")  # What `@release` goes back to


def field(number: int) -> str:
    """The instruction for the address of a word of `%context`."""
    return f"getelementptr i64, ptr %context, i64 {number}"


# The arena begins with its lock, and each block from `malloc` with the address of the one before.
_MEMORY = f"""
declare noalias ptr @malloc(i64)
declare void @free(ptr)
@{ARENA} = external global i64

define internal noalias ptr @allocate(ptr %context, i64 %bytes) noinline {{
%padded = add i64 %bytes, 63
%size = and i64 %padded, -64
%free = load ptr, ptr %context
%end = getelementptr i8, ptr %free, i64 %size
%limit.at = {field(LIMIT)}
%limit = load ptr, ptr %limit.at
%fits = icmp ule ptr %end, %limit
br i1 %fits, label %stack, label %spill
stack:
store ptr %end, ptr %context
ret ptr %free
spill:
%holds.at = {field(HOLDS)}
%holds = load i64, ptr %holds.at
%locked = icmp ne i64 %holds, 0
br i1 %locked, label %measure, label %lock
lock:
%taken = atomicrmw xchg ptr @{ARENA}, i64 1 seq_cst
%won = icmp eq i64 %taken, 0
br i1 %won, label %measure, label %heap
measure:
store i64 1, ptr %holds.at
%used.at = {field(USED)}
%used = load i64, ptr %used.at
%start = add i64 %used, 64
%more = add i64 %start, %size
%has.room = icmp ule i64 %more, {ARENA_BYTES}
br i1 %has.room, label %arena, label %heap
arena:
store i64 %more, ptr %used.at
%kept = getelementptr i8, ptr @{ARENA}, i64 %start
ret ptr %kept
heap:
%whole = add i64 %size, 128
%block = call ptr @malloc(i64 %whole)
%refused = icmp eq ptr %block, null
br i1 %refused, label %fail, label %link
link:
%last.at = {field(BLOCKS)}
%last = load ptr, ptr %last.at
store ptr %last, ptr %block
store ptr %block, ptr %last.at
%beyond = getelementptr i8, ptr %block, i64 64
%room = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
ret ptr %room
fail:
%failed.at = {field(FAILED)}
store i64 1, ptr %failed.at
ret ptr null
}}

define internal void @release(ptr %context, ptr %free, ptr %kept, i64 %used) noinline {{
store ptr %free, ptr %context
%used.at = {field(USED)}
store i64 %used, ptr %used.at
%last.at = {field(BLOCKS)}
br label %test
test:
%last = load ptr, ptr %last.at
%done = icmp eq ptr %last, %kept
br i1 %done, label %end, label %unlink
unlink:
%before = load ptr, ptr %last
store ptr %before, ptr %last.at
call void @free(ptr %last)
br label %test
end: ret void
}}
"""

# A call from Python gives up the interpreter's lock, and takes it back to run signal handlers.
_SIGNALS = f"""
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()

define internal void @spend(ptr %context, i64 %work) noinline {{
%total.at = {field(WORK)}
%before = load i64, ptr %total.at
%total = add i64 %before, %work
store i64 %total, ptr %total.at
%due.at = {field(NEXT_SIGNALS)}
%due = load i64, ptr %due.at
%python.at = {field(PYTHON)}
%python = load ptr, ptr %python.at
%late = icmp sgt i64 %total, %due
%called = icmp ne ptr %python, null
%checks = and i1 %late, %called
br i1 %checks, label %check, label %end
check:
%next = add i64 %total, {_WORK_BETWEEN_SIGNALS}
store i64 %next, ptr %due.at
call void @PyEval_RestoreThread(ptr %python)
%raised = call i32 @PyErr_CheckSignals()
call ptr @PyEval_SaveThread()
%failed = sext i32 %raised to i64
%failed.at = {field(FAILED)}
store i64 %failed, ptr %failed.at
br label %end
end: ret void
}}
"""

_ALONE = """
%only = call double %function(ptr %context, ptr %arguments, i64 0, i64 %count)
ret double %only
"""

# Floats that are not negative are ordered as their bits are, with NaN above all.
_THREADS = f"""
%Job = type {{i64, i64, i64, i64, ptr, ptr, ptr}}
; next start, largest result, count, length of a range, function, context, arguments
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)

define internal ptr @take_ranges(ptr %job) noinline {{
%largest = getelementptr i64, ptr %job, i64 1
%count.at = getelementptr i64, ptr %job, i64 2
%length.at = getelementptr i64, ptr %job, i64 3
%function.at = getelementptr i64, ptr %job, i64 4
%context.at = getelementptr i64, ptr %job, i64 5
%arguments.at = getelementptr i64, ptr %job, i64 6
%count = load i64, ptr %count.at
%length = load i64, ptr %length.at
%function = load ptr, ptr %function.at
%context = load ptr, ptr %context.at
%arguments = load ptr, ptr %arguments.at
br label %claim
claim:
%start = atomicrmw add ptr %job, i64 %length seq_cst
%exists = icmp slt i64 %start, %count
br i1 %exists, label %run, label %end
run:
%beyond = add i64 %start, %length
%stop = call i64 @llvm.smin.i64(i64 %beyond, i64 %count)
%result = call double %function(ptr %context, ptr %arguments, i64 %start, i64 %stop)
%size = call double @llvm.fabs.f64(double %result)
%bits = bitcast double %size to i64
atomicrmw umax ptr %largest, i64 %bits seq_cst
br label %claim
end: ret ptr null
}}

define internal double @share(ptr %context, ptr %function, ptr %arguments, i64 %count, i64 %work) {{
%job = alloca %Job
%most.at = {field(THREADS)}
%most = load i64, ptr %most.at
%worth = udiv i64 %work, {_WORK_FOR_A_THREAD}
%threads = call i64 @llvm.smin.i64(i64 %most, i64 %worth)
%several = icmp sgt i64 %threads, 1
br i1 %several, label %divide, label %alone
alone: {_ALONE}
divide:
%handles = alloca ptr, i64 %threads
%ranges = mul i64 %threads, {_RANGES_FOR_A_THREAD}
%shorter = udiv i64 %count, %ranges
%length = add i64 %shorter, 1
%job.2 = insertvalue %Job zeroinitializer, i64 %count, 2
%job.3 = insertvalue %Job %job.2, i64 %length, 3
%job.4 = insertvalue %Job %job.3, ptr %function, 4
%job.5 = insertvalue %Job %job.4, ptr %context, 5
%job.6 = insertvalue %Job %job.5, ptr %arguments, 6
store %Job %job.6, ptr %job
br label %start
start:
%running = phi i64 [1, %divide], [%more, %start]
%handle = getelementptr ptr, ptr %handles, i64 %running
%error = call i32 @pthread_create(ptr %handle, ptr null, ptr @take_ranges, ptr %job)
%started = icmp eq i32 %error, 0
%one = zext i1 %started to i64
%more = add i64 %running, %one
%wanted = icmp slt i64 %more, %threads
%again = and i1 %started, %wanted
br i1 %again, label %start, label %help
help:
call ptr @take_ranges(ptr %job)
br label %wait
wait:
%left = phi i64 [%more, %help], [%fewer, %join]
%fewer = sub i64 %left, 1
%others = icmp sgt i64 %fewer, 0
br i1 %others, label %join, label %end
join:
%other.at = getelementptr ptr, ptr %handles, i64 %fewer
%other = load ptr, ptr %other.at
call i32 @pthread_join(ptr %other, ptr null)
br label %wait
end:
%largest.at = getelementptr i64, ptr %job, i64 1
%largest = load double, ptr %largest.at
ret double %largest
}}
"""
_ONE_THREAD = f"""
define internal double @share(ptr %context, ptr %function, ptr %arguments, i64 %count, i64 %work) {{
{_ALONE}
}}
"""

MODULE = _MEMORY + _SIGNALS + (_THREADS if os.name == "posix" else _ONE_THREAD)


@functools.cache
def arena() -> np.ndarray:
    """Call it before a routine is loaded. Pages that are never used take no memory."""
    memory = np.zeros(ARENA_BYTES + 64, np.uint8)
    llvm.add_symbol(ARENA, memory.ctypes.data + -memory.ctypes.data % 64)
    return memory


def entry(parameters: str) -> str:
    """`@loop`, which calls `@main`. `%count` is the most threads, and Python gives 0 `%lanes`."""
    return f"""
define internal void @loop({parameters}) #0 {{
%stack = alloca i8, i64 {STACK_BYTES}, align 64
%context = alloca [{USED + 1} x i64]
store [{USED + 1} x i64] zeroinitializer, ptr %context
store ptr %stack, ptr %context
%limit = getelementptr i8, ptr %stack, i64 {STACK_BYTES}
%limit.at = {field(LIMIT)}
store ptr %limit, ptr %limit.at
%threads = zext i32 %count to i64
%threads.at = {field(THREADS)}
store i64 %threads, ptr %threads.at
%called = icmp eq i32 %lanes, 0
br i1 %called, label %unlock, label %run
unlock:
%python = call ptr @PyEval_SaveThread()
%python.at = {field(PYTHON)}
store ptr %python, ptr %python.at
%due.at = {field(NEXT_SIGNALS)}
store i64 {_WORK_BETWEEN_SIGNALS}, ptr %due.at
br label %run
run:
%thread = phi ptr [null, %0], [%python, %unlock]
call void @main(ptr %context, ptr %pointers)
call void @release(ptr %context, ptr null, ptr null, i64 0)
%holds.at = {field(HOLDS)}
%holds = load i64, ptr %holds.at
%locked = icmp ne i64 %holds, 0
br i1 %locked, label %give.back, label %leave
give.back:
store atomic i64 0, ptr @{ARENA} release, align 8
br label %leave
leave:
br i1 %called, label %lock, label %end
lock:
call void @PyEval_RestoreThread(ptr %thread)
br label %end
end: ret void
}}
"""
