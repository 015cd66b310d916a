"""What every compiled routine needs, as LLVM IR: memory, and ways to be stopped."""

import functools

import llvmlite.binding as llvm
import numpy as np

STACK_BYTES = 2**16  # A small model needs no other memory.
# Fresh pages can cost more than the work on them, so the process keeps some for one call at a time.
ARENA, ARENA_BYTES = "jaxrl_tabular_arena", 2**26
_WORK_BETWEEN_SIGNALS = 2**25
FREE, LIMIT, BLOCKS, TEAM, WORK, NEXT_SIGNALS, PYTHON, FAILED, HOLDS, USED, LEFT, REPORT = range(12)
_GAVE_UP = 2  # As `FAILED`, which is 1 if memory ran out and -1 after a signal
CONTEXT = f"[{REPORT + 1} x i64]"
MOST_THREADS = 64
TEAM_WORDS = 16 + MOST_THREADS  # The first is the most threads that may work.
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
%may.go.on = call i1 @is_allowed(ptr %context, i64 %total)
br i1 %may.go.on, label %go.on, label %end
go.on:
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

# Quick code gives up once a call needs more work than is left of `@allowance`. The backend defines
# `@is_quick`, and the optimiser removes all of this where that is false.
_ALLOWANCE = f"""
@allowance = global i64 0

define internal i1 @is_allowed(ptr %context, i64 %work) alwaysinline {{
%is.quick = load i1, ptr @is_quick
br i1 %is.quick, label %compare, label %allow
compare:
%left = load atomic i64, ptr @allowance monotonic, align 8
%suffices = icmp sle i64 %work, %left
br i1 %suffices, label %allow, label %give.up
give.up:
%failed.at = {field(FAILED)}
store i64 {_GAVE_UP}, ptr %failed.at
ret i1 false
allow: ret i1 true
}}

define internal void @charge(ptr %context, i64 %least) alwaysinline {{
%is.quick = load i1, ptr @is_quick
br i1 %is.quick, label %subtract, label %end
subtract:
%spent.at = {field(WORK)}
%spent = load i64, ptr %spent.at
%work = call i64 @llvm.smax.i64(i64 %spent, i64 %least)
atomicrmw sub ptr @allowance, i64 %work monotonic
br label %end
end: ret void
}}
"""

MODULE = _MEMORY + _SIGNALS + _ALLOWANCE


@functools.cache
def arena() -> np.ndarray:
    """Call it before a routine is loaded. Pages that are never used take no memory."""
    memory = np.zeros(ARENA_BYTES + 64, np.uint8)
    llvm.add_symbol(ARENA, memory.ctypes.data + -memory.ctypes.data % 64)
    return memory


def entry(parameters: str) -> str:
    """`@loop`, which calls `@main`. `%count` is the most threads, and Python gives 0 `%lanes`.

    It gives false if quick code gave up. No argument has then changed but those to fill.
    """
    return f"""
define internal i1 @loop({parameters}) #0 {{
%stack = alloca i8, i64 {STACK_BYTES}, align 64
%context = alloca {CONTEXT}
store {CONTEXT} zeroinitializer, ptr %context
store ptr %stack, ptr %context
%limit = getelementptr i8, ptr %stack, i64 {STACK_BYTES}
%limit.at = {field(LIMIT)}
store ptr %limit, ptr %limit.at
%team = alloca [{TEAM_WORDS} x i64], align 64
store [{TEAM_WORDS} x i64] zeroinitializer, ptr %team
%threads = zext i32 %count to i64
store i64 %threads, ptr %team
%team.at = {field(TEAM)}
store ptr %team, ptr %team.at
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
%integers = load ptr, ptr %pointers
%first.integer = load i32, ptr %integers
%is.wanted = icmp sge i32 %first.integer, 0
br i1 %is.wanted, label %ask, label %finish
ask:
%least.work = zext i32 %first.integer to i64
%may.begin = call i1 @is_allowed(ptr %context, i64 %least.work)
br i1 %may.begin, label %begin, label %finish
begin:
call void @main(ptr %context, ptr %pointers, ptr %origins)
call void @charge(ptr %context, i64 %least.work)
br label %finish
finish:
call void @dismiss(ptr %team)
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
end:
%failed.at = {field(FAILED)}
%failed = load i64, ptr %failed.at
%finished = icmp ne i64 %failed, {_GAVE_UP}
ret i1 %finished
}}
"""
