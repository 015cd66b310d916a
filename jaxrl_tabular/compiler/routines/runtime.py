"""What every compiled routine needs, as LLVM IR: memory, and ways to be stopped."""

import ctypes
import functools
import sys

import llvmlite.binding as llvm
import numpy as np

STACK_BYTES = 2**16  # A small model needs no other memory.
# Fresh pages can cost more than the work on them, so the process keeps arenas, each for one call at
# a time. The first is large. The others are made when calls run at once.
ARENA, ARENA_BYTES, _SPARE_ARENA_BYTES, _ARENAS = "jaxrl_tabular_arena", 2**26, 2**23, 64
_SLOT_BYTES = 64  # For an arena's lock, address and size, in a cache line of their own
# Beyond the arena, a block has room for so many arrays like the one that it is made for, so what a
# `scratch` frees there is used again. Pages that are never used take no memory.
_ARRAYS_IN_A_BLOCK, _MOST_SPARE_BYTES = 64, 2**30
_HUGE_BLOCK, _MADV_HUGEPAGE = 2**22, 14
_WORK_BETWEEN_SIGNALS = 2**25
FREE, LIMIT, BLOCKS, TEAM, WORK, NEXT_SIGNALS, PYTHON, FAILED, HOLDS, USED, LEFT, REPORT = range(12)
_GAVE_UP = 2  # As `FAILED`, which is 1 if memory ran out and -1 after a signal
CONTEXT = f"[{REPORT + 1} x i64]"
TEAM_WORDS = 8  # The first is the most threads that may work.
MARKS = (FREE, "ptr"), (BLOCKS, "ptr"), (USED, "i64")  # What `@release` goes back to

if sys.platform == "win32":
    # Routines take these from Python's C library. LLVM would find msvcrt's instead, and under Wine
    # that `exp` is wrong below -1024.
    for _name in "exp", "log":
        llvm.add_symbol(_name, ctypes.cast(ctypes.cdll.ucrtbase[_name], ctypes.c_void_p).value)


def field(number: int) -> str:
    """The instruction for the address of a word of `%context`."""
    return f"getelementptr i64, ptr %context, i64 {number}"


# As NumPy does for its arrays. It saves most of the page faults, and misses of the TLB.
_ASK_FOR_HUGE_PAGES = f"""
%page = call ptr @llvm.ptrmask.p0.i64(ptr %block, i64 -4096)
call i32 @madvise(ptr %page, i64 %bytes, i32 {_MADV_HUGEPAGE})
"""

# `HOLDS` is the slot of the call's arena, or null. Each block from `malloc` that belongs to a call
# begins with the address of the one before, and with the `LIMIT` that it replaced.
_MEMORY = f"""
declare noalias ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
@{ARENA} = external global i64

define internal ptr @new_block(i64 %bytes) noinline {{
%block = call ptr @malloc(i64 %bytes)
%exists = icmp ne ptr %block, null
%is.large = icmp uge i64 %bytes, {_HUGE_BLOCK}
%is.huge = and i1 %exists, %is.large
br i1 %is.huge, label %advise, label %end
advise:
{_ASK_FOR_HUGE_PAGES if sys.platform == "linux" else ""}
br label %end
end: ret ptr %block
}}

define internal ptr @claim_arena() noinline {{
br label %try
try:
%offset = phi i64 [0, %0], [%next, %move.on]
%slot = getelementptr i8, ptr @{ARENA}, i64 %offset
%taken = atomicrmw xchg ptr %slot, i64 1 seq_cst
%won = icmp eq i64 %taken, 0
br i1 %won, label %look, label %move.on
move.on:
%next = add i64 %offset, {_SLOT_BYTES}
%has.more = icmp ult i64 %next, {_ARENAS * _SLOT_BYTES}
br i1 %has.more, label %try, label %none
none: ret ptr null
look:
%memory.at = getelementptr i64, ptr %slot, i64 1
%size.at = getelementptr i64, ptr %slot, i64 2
%memory = load ptr, ptr %memory.at
%is.new = icmp eq ptr %memory, null
br i1 %is.new, label %make, label %end
make:
%block = call ptr @malloc(i64 {_SPARE_ARENA_BYTES + 64})
%refused = icmp eq ptr %block, null
br i1 %refused, label %end, label %keep
keep:
%beyond = getelementptr i8, ptr %block, i64 63
%aligned = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
store ptr %aligned, ptr %memory.at
store i64 {_SPARE_ARENA_BYTES}, ptr %size.at
br label %end
end: ret ptr %slot
}}

define internal ptr @in_arena(ptr %context, i64 %offset) {{
%holds.at = {field(HOLDS)}
%slot = load ptr, ptr %holds.at
%has.none = icmp eq ptr %slot, null
br i1 %has.none, label %none, label %find
none: ret ptr null
find:
%memory.at = getelementptr i64, ptr %slot, i64 1
%memory = load ptr, ptr %memory.at
%address = getelementptr i8, ptr %memory, i64 %offset
ret ptr %address
}}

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
%held = load ptr, ptr %holds.at
%locked = icmp ne ptr %held, null
br i1 %locked, label %measure, label %lock
lock:
%claimed = call ptr @claim_arena()
store ptr %claimed, ptr %holds.at
%won = icmp ne ptr %claimed, null
br i1 %won, label %measure, label %heap
measure:
%slot = load ptr, ptr %holds.at
%capacity.at = getelementptr i64, ptr %slot, i64 2
%capacity = load i64, ptr %capacity.at
%used.at = {field(USED)}
%used = load i64, ptr %used.at
%more = add i64 %used, %size
%has.room = icmp ule i64 %more, %capacity
br i1 %has.room, label %arena, label %heap
arena:
store i64 %more, ptr %used.at
%kept = call ptr @in_arena(ptr %context, i64 %used)
ret ptr %kept
heap:
%needed = add i64 %size, 128
%counted = call i64 @llvm.umin.i64(i64 %size, i64 {_MOST_SPARE_BYTES // _ARRAYS_IN_A_BLOCK})
%spare = mul i64 %counted, {_ARRAYS_IN_A_BLOCK}
%ample = add i64 %needed, %spare
%roomy = call ptr @new_block(i64 %ample)
%is.scarce = icmp eq ptr %roomy, null
br i1 %is.scarce, label %modest, label %link
modest:
%exact = call ptr @new_block(i64 %needed)
%refused = icmp eq ptr %exact, null
br i1 %refused, label %fail, label %link
link:
%block = phi ptr [%roomy, %heap], [%exact, %modest]
%whole = phi i64 [%ample, %heap], [%needed, %modest]
%replaced.at = getelementptr ptr, ptr %block, i64 1
store ptr %limit, ptr %replaced.at
%new.limit = getelementptr i8, ptr %block, i64 %whole
store ptr %new.limit, ptr %limit.at
%last.at = {field(BLOCKS)}
%last = load ptr, ptr %last.at
store ptr %last, ptr %block
store ptr %block, ptr %last.at
%beyond = getelementptr i8, ptr %block, i64 80
%room = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
%rest = getelementptr i8, ptr %room, i64 %size
store ptr %rest, ptr %context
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
%replaced.at = getelementptr ptr, ptr %last, i64 1
%replaced = load ptr, ptr %replaced.at
%limit.at = {field(LIMIT)}
store ptr %replaced, ptr %limit.at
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
    slots = _ARENAS * _SLOT_BYTES
    memory = np.zeros(slots + ARENA_BYTES + 64, np.uint8)
    memory = memory[-memory.ctypes.data % 64 :]
    memory[:slots].view(np.uintp)[1:3] = memory.ctypes.data + slots, ARENA_BYTES
    llvm.add_symbol(ARENA, memory.ctypes.data)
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
%slot = load ptr, ptr %holds.at
%locked = icmp ne ptr %slot, null
br i1 %locked, label %give.back, label %leave
give.back:
store atomic i64 0, ptr %slot release, align 8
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
