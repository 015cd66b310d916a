"""The threads that share a routine's loops, as LLVM IR.

They last until the routine ends. Between loops they look for work, and nap if none comes.
"""

import os
import sys

from jaxrl_tabular.compiler.routines.runtime import MOST_THREADS, TEAM, WORK, field

_WORK_TO_START = 2**20  # For each thread, in all so far. Starting one can take 0.1 ms.
_WORK_TO_SHARE = 2**14
_WORK_TO_DIVIDE = 2**17  # Below it each thread has one range, which then stays in its cache.
_LOOKS_BEFORE_NAPPING, _NAP_MICROSECONDS = 4000, 50
_RANGES_FOR_A_THREAD = 8  # So that one that comes late holds nobody up
_WORDS = "most helpers dismissed open busy next largest count length function context arguments"


def _addresses(names: str) -> str:
    """`%name.at` for each of these words of `%team`. The helpers' handles follow them."""
    words = [*_WORDS.split(), "handles"]
    return "\n".join(
        f"%{name}.at = getelementptr i64, ptr %team, i64 {words.index(name)}"
        for name in names.split()
    )


_SHARE = """
define internal double @share(ptr %context, ptr %function, ptr %arguments, i64 %count, i64 %work)
"""
_ALONE = """
%only = call double %function(ptr %context, ptr %arguments, i64 0, i64 %count)
ret double %only
"""

# On an idle machine, Linux leaves a new thread on its parent's core for many milliseconds.
_TO_ANOTHER_CORE = "call void @move_away(ptr %handle)"
_MOVING = """
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @pthread_setaffinity_np(ptr, i64, ptr)

define internal void @move_away(ptr %handle) {
%cores = alloca i1024
store i1024 0, ptr %cores
call i32 @sched_getaffinity(i32 0, i64 128, ptr %cores)
%own = call i32 @sched_getcpu()
%known = and i32 %own, 1023
%byte = lshr i32 %known, 3
%place = and i32 %known, 7
%bit = shl i32 1, %place
%narrow = trunc i32 %bit to i8
%others = xor i8 %narrow, -1
%byte.at = getelementptr i8, ptr %cores, i32 %byte
atomicrmw and ptr %byte.at, i8 %others monotonic
%thread = load ptr, ptr %handle
call i32 @pthread_setaffinity_np(ptr %thread, i64 128, ptr %cores)
ret void
}
"""

# Floats that are not negative are ordered as their bits are, with NaN above all. A helper counts
# itself as busy before it looks whether the loop is open, so a closed loop's words can be reused.
_THREADS = f"""
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)

define internal void @take_ranges(ptr %team) noinline {{
{_addresses("open next largest count length function context arguments")}
%count = load i64, ptr %count.at
%length = load i64, ptr %length.at
%function = load ptr, ptr %function.at
%context = load ptr, ptr %context.at
%arguments = load ptr, ptr %arguments.at
br label %claim
claim:
%start = atomicrmw add ptr %next.at, i64 %length seq_cst
%exists = icmp slt i64 %start, %count
br i1 %exists, label %run, label %end
run:
%beyond = add i64 %start, %length
%stop = call i64 @llvm.smin.i64(i64 %beyond, i64 %count)
%result = call double %function(ptr %context, ptr %arguments, i64 %start, i64 %stop)
%size = call double @llvm.fabs.f64(double %result)
%bits = bitcast double %size to i64
atomicrmw umax ptr %largest.at, i64 %bits seq_cst
br label %claim
end:
store atomic i64 0, ptr %open.at seq_cst, align 8
ret void
}}

define internal ptr @help(ptr %team) noinline {{
{_addresses("dismissed open busy")}
br label %look
look:
%looks = phi i64 [0, %0], [0, %leave], [%more, %pause], [%looks, %nap]
%seen = load atomic i64, ptr %open.at seq_cst, align 8
%tempted = icmp ne i64 %seen, 0
br i1 %tempted, label %enter, label %idle
enter:
atomicrmw add ptr %busy.at, i64 1 seq_cst
%open = load atomic i64, ptr %open.at seq_cst, align 8
%admitted = icmp ne i64 %open, 0
br i1 %admitted, label %work, label %leave
work:
call void @take_ranges(ptr %team)
br label %leave
leave:
atomicrmw sub ptr %busy.at, i64 1 seq_cst
br label %look
idle:
%dismissed = load atomic i64, ptr %dismissed.at seq_cst, align 8
%stays = icmp eq i64 %dismissed, 0
br i1 %stays, label %wait, label %end
wait:
%eager = icmp slt i64 %looks, {_LOOKS_BEFORE_NAPPING}
br i1 %eager, label %pause, label %nap
pause:
call i32 @sched_yield()
%more = add i64 %looks, 1
br label %look
nap:
call i32 @usleep(i32 {_NAP_MICROSECONDS})
br label %look
end: ret ptr null
}}

define internal i64 @recruit(ptr %team, i64 %spent) noinline {{
{_addresses("most helpers handles")}
%worth = udiv i64 %spent, {_WORK_TO_START}
br label %test
test:
%most = load i64, ptr %most.at
%allowed = call i64 @llvm.smin.i64(i64 %most, i64 {MOST_THREADS})
%helpers = load i64, ptr %helpers.at
%threads = add i64 %helpers, 1
%has.core = icmp slt i64 %threads, %allowed
%has.work = icmp slt i64 %helpers, %worth
%wanted = and i1 %has.core, %has.work
br i1 %wanted, label %start, label %end
start:
%handle = getelementptr ptr, ptr %handles.at, i64 %helpers
%error = call i32 @pthread_create(ptr %handle, ptr null, ptr @help, ptr %team)
%started = icmp eq i32 %error, 0
%counted.at = select i1 %started, ptr %helpers.at, ptr %most.at
store i64 %threads, ptr %counted.at
br i1 %started, label %move, label %end
move:
{_TO_ANOTHER_CORE if sys.platform == "linux" else ""}
br label %test
end: ret i64 %threads
}}

{_SHARE} {{
%large = icmp sge i64 %work, {_WORK_TO_SHARE}
br i1 %large, label %gather, label %alone
gather:
%team.at = {field(TEAM)}
%team = load ptr, ptr %team.at
%spent.at = {field(WORK)}
%spent = load i64, ptr %spent.at
%threads = call i64 @recruit(ptr %team, i64 %spent)
%several = icmp sgt i64 %threads, 1
br i1 %several, label %divide, label %alone
alone: {_ALONE}
divide:
{_addresses("open busy next largest count length function context arguments")}
%long = icmp sge i64 %work, {_WORK_TO_DIVIDE}
%each = select i1 %long, i64 {_RANGES_FOR_A_THREAD}, i64 1
%ranges = mul i64 %threads, %each
%shorter = udiv i64 %count, %ranges
%length = add i64 %shorter, 1
store i64 0, ptr %next.at
store i64 0, ptr %largest.at
store i64 %count, ptr %count.at
store i64 %length, ptr %length.at
store ptr %function, ptr %function.at
store ptr %context, ptr %context.at
store ptr %arguments, ptr %arguments.at
store atomic i64 1, ptr %open.at seq_cst, align 8
call void @take_ranges(ptr %team)
br label %test
test:
%busy = load atomic i64, ptr %busy.at seq_cst, align 8
%done = icmp eq i64 %busy, 0
br i1 %done, label %end, label %wait
wait:
call i32 @sched_yield()
br label %test
end:
%largest = load double, ptr %largest.at
ret double %largest
}}

define internal void @dismiss(ptr %team) noinline {{
{_addresses("helpers dismissed handles")}
store atomic i64 1, ptr %dismissed.at seq_cst, align 8
%helpers = load i64, ptr %helpers.at
br label %test
test:
%joined = phi i64 [0, %0], [%more, %join]
%left = icmp slt i64 %joined, %helpers
br i1 %left, label %join, label %end
join:
%handle.at = getelementptr ptr, ptr %handles.at, i64 %joined
%handle = load ptr, ptr %handle.at
call i32 @pthread_join(ptr %handle, ptr null)
%more = add i64 %joined, 1
br label %test
end: ret void
}}
"""
_ONE_THREAD = f"""
{_SHARE} {{ {_ALONE} }}
define internal void @dismiss(ptr %team) {{ ret void }}
"""

if sys.platform == "linux":
    MODULE = _THREADS + _MOVING
elif os.name == "posix":
    MODULE = _THREADS
else:
    MODULE = _ONE_THREAD
