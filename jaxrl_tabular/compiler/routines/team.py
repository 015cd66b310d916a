"""The threads that share a routine's loops, as LLVM IR.

Between loops the helpers look for work, and nap if none comes. When the routine ends they are told
to go, and nobody waits for that: a helper may be asleep, or not yet have been given a core. So what
they share is on the heap, and the last to leave frees it.
"""

from jaxrl_tabular.compiler.routines import threads
from jaxrl_tabular.compiler.routines.runtime import TEAM, WORK, field

_MOST_THREADS = 64
_WORK_TO_START = 2**19  # For each thread, in all so far. Starting one can take 0.05 ms.
_WORK_TO_SHARE = 2**12
_WORK_TO_DIVIDE = 2**17  # Below it each thread has one range.
# About half a millisecond. A thread that yielded its core instead might lose it for several.
_LOOKS_BEFORE_NAPPING = 2**17
_RANGES_FOR_A_THREAD = 8  # So that one that comes late holds nobody up
_WORDS = {
    "team": ["most", "helpers", "shared"],  # The caller's own
    "shared": [
        *("other.holders", "dismissed", "open", "busy", "taken", "from.end", "largest"),
        *("count", "ranges", "length", "function", "context", "arguments"),
    ],
}


def _addresses(block: str, names: str) -> str:
    """`%name.at` for each of these words of `%team` or of `%shared`."""
    return "\n".join(
        f"%{name}.at = getelementptr i64, ptr %{block}, i64 {_WORDS[block].index(name)}"
        for name in names.split()
    )


# The caller takes ranges from the start and the helpers from the end, so that from loop to loop a
# range tends to stay in one core's cache. Floats that are not negative are ordered as their bits
# are, with NaN above all. A helper counts itself as busy before it looks whether the loop is open,
# so a closed loop's words can be reused.
_TEAM = f"""
declare noalias ptr @calloc(i64, i64)

define internal void @take_ranges(ptr %shared, i1 %is.helper) noinline {{
{_addresses("shared", "open taken from.end largest count ranges length function context arguments")}
%count = load i64, ptr %count.at
%ranges = load i64, ptr %ranges.at
%length = load i64, ptr %length.at
%function = load ptr, ptr %function.at
%context = load ptr, ptr %context.at
%arguments = load ptr, ptr %arguments.at
br label %claim
claim:
%turn = phi i64 [0, %0], [%next.turn, %run]
%taken = atomicrmw add ptr %taken.at, i64 1 seq_cst
%exists = icmp slt i64 %taken, %ranges
br i1 %exists, label %choose, label %end
choose: br i1 %is.helper, label %backward, label %run
backward:
%before = atomicrmw sub ptr %from.end.at, i64 1 seq_cst
br label %run
run:
%range = phi i64 [%turn, %choose], [%before, %backward]
%start = mul i64 %range, %length
%beyond = add i64 %start, %length
%stop = call i64 @llvm.smin.i64(i64 %beyond, i64 %count)
%result = call double %function(ptr %context, ptr %arguments, i64 %start, i64 %stop)
%size = call double @llvm.fabs.f64(double %result)
%bits = bitcast double %size to i64
atomicrmw umax ptr %largest.at, i64 %bits seq_cst
%next.turn = add i64 %turn, 1
br label %claim
end:
store atomic i64 0, ptr %open.at seq_cst, align 8
ret void
}}

define internal void @pause(i64 %looks) noinline {{
%eager = icmp slt i64 %looks, {_LOOKS_BEFORE_NAPPING}
br i1 %eager, label %spin, label %nap
spin:
fence seq_cst
ret void
nap:
call void @nap()
ret void
}}

define internal void @let_go(ptr %shared) noinline {{
{_addresses("shared", "other.holders")}
%others = atomicrmw sub ptr %other.holders.at, i64 1 seq_cst
%is.last = icmp eq i64 %others, 0
br i1 %is.last, label %free, label %end
free:
call void @free(ptr %shared)
br label %end
end: ret void
}}

define internal ptr @help(ptr %shared) noinline {{
{_addresses("shared", "dismissed open busy")}
call i64 @flush_denormals()
br label %look
look:
%looks = phi i64 [0, %0], [0, %leave], [%more, %wait]
%seen = load atomic i64, ptr %open.at seq_cst, align 8
%tempted = icmp ne i64 %seen, 0
br i1 %tempted, label %enter, label %idle
enter:
atomicrmw add ptr %busy.at, i64 1 seq_cst
%open = load atomic i64, ptr %open.at seq_cst, align 8
%admitted = icmp ne i64 %open, 0
br i1 %admitted, label %work, label %leave
work:
call void @take_ranges(ptr %shared, i1 true)
br label %leave
leave:
atomicrmw sub ptr %busy.at, i64 1 seq_cst
br label %look
idle:
%dismissed = load atomic i64, ptr %dismissed.at seq_cst, align 8
%stays = icmp eq i64 %dismissed, 0
br i1 %stays, label %wait, label %end
wait:
call void @pause(i64 %looks)
%more = add i64 %looks, 1
br label %look
end:
call void @let_go(ptr %shared)
ret ptr null
}}

define internal i1 @start_helper(ptr %team) noinline {{
{_addresses("team", "shared")}
%earlier = load ptr, ptr %shared.at
%is.first = icmp eq ptr %earlier, null
br i1 %is.first, label %allocate, label %start
allocate:
%new = call ptr @calloc(i64 {len(_WORDS["shared"])}, i64 8)
%refused = icmp eq ptr %new, null
br i1 %refused, label %fail, label %hold
hold:
store ptr %new, ptr %shared.at
br label %start
start:
%shared = load ptr, ptr %shared.at
{_addresses("shared", "other.holders")}
%started = call i1 @start_thread(ptr %shared)
br i1 %started, label %count, label %fail
count:
atomicrmw add ptr %other.holders.at, i64 1 seq_cst
ret i1 true
fail: ret i1 false
}}

define internal i64 @recruit(ptr %team, i64 %spent) noinline {{
{_addresses("team", "most helpers")}
%worth = udiv i64 %spent, {_WORK_TO_START}
br label %test
test:
%most = load i64, ptr %most.at
%allowed = call i64 @llvm.smin.i64(i64 %most, i64 {_MOST_THREADS})
%helpers = load i64, ptr %helpers.at
%threads = add i64 %helpers, 1
%has.core = icmp slt i64 %threads, %allowed
%has.work = icmp slt i64 %helpers, %worth
%wanted = and i1 %has.core, %has.work
br i1 %wanted, label %start, label %end
start:
%started = call i1 @start_helper(ptr %team)
%counted.at = select i1 %started, ptr %helpers.at, ptr %most.at
store i64 %threads, ptr %counted.at
br label %test
end: ret i64 %threads
}}

define internal double @share(ptr %context, ptr %function, ptr %arguments, i64 %count, i64 %work) {{
%large = icmp sge i64 %work, {_WORK_TO_SHARE}
%divisible = icmp sgt i64 %count, 1
%is.worth.it = and i1 %large, %divisible
br i1 %is.worth.it, label %gather, label %alone
gather:
%team.at = {field(TEAM)}
%team = load ptr, ptr %team.at
%spent.at = {field(WORK)}
%spent = load i64, ptr %spent.at
%threads = call i64 @recruit(ptr %team, i64 %spent)
%several = icmp sgt i64 %threads, 1
br i1 %several, label %divide, label %alone
alone:
%only = call double %function(ptr %context, ptr %arguments, i64 0, i64 %count)
ret double %only
divide:
{_addresses("team", "shared")}
%shared = load ptr, ptr %shared.at
{_addresses("shared", "open busy taken from.end largest")}
{_addresses("shared", "count ranges length function context arguments")}
%long = icmp sge i64 %work, {_WORK_TO_DIVIDE}
%each = select i1 %long, i64 {_RANGES_FOR_A_THREAD}, i64 1
%most.ranges = mul i64 %threads, %each
%last.index = sub i64 %count, 1
%shorter = udiv i64 %last.index, %most.ranges
%length = add i64 %shorter, 1
%last.range = udiv i64 %last.index, %length
%ranges = add i64 %last.range, 1
store i64 0, ptr %taken.at
store i64 %last.range, ptr %from.end.at
store i64 0, ptr %largest.at
store i64 %count, ptr %count.at
store i64 %ranges, ptr %ranges.at
store i64 %length, ptr %length.at
store ptr %function, ptr %function.at
store ptr %context, ptr %context.at
store ptr %arguments, ptr %arguments.at
store atomic i64 1, ptr %open.at seq_cst, align 8
call void @take_ranges(ptr %shared, i1 false)
br label %test
test:
%looks = phi i64 [0, %divide], [%more, %wait]
%busy = load atomic i64, ptr %busy.at seq_cst, align 8
%done = icmp eq i64 %busy, 0
br i1 %done, label %end, label %wait
wait:
call void @pause(i64 %looks)
%more = add i64 %looks, 1
br label %test
end:
%largest = load double, ptr %largest.at
ret double %largest
}}

define internal void @dismiss(ptr %team) noinline {{
{_addresses("team", "shared")}
%shared = load ptr, ptr %shared.at
%is.alone = icmp eq ptr %shared, null
br i1 %is.alone, label %end, label %tell
tell:
{_addresses("shared", "dismissed")}
store atomic i64 1, ptr %dismissed.at seq_cst, align 8
call void @let_go(ptr %shared)
br label %end
end: ret void
}}
"""
MODULE = _TEAM + threads.MODULE
