"""Runs that pause, each at its own step.

The lanes go on in step until any run pauses. That run then leaves its lane to one that is waiting,
or else the lane repeats another run, as a spare one does. So no step is masked, and none costs more
than in a plain loop.
"""

from jaxrl_tabular.compiler.snippets import item, loop


def without_paused_runs(parameters: str, arrays: int, width: int, runs: int, flag: int) -> str:
    """The IR of `@loop` for up to `runs`, where array number `flag` says whether one has paused.

    It calls `@steps`, which has `width` lanes and ends when any has paused, until all have. A lone
    run also stops after `count` steps, so that a GPU can take it in slices.
    """
    keep_lane = f"""
%flag.place = add i64 %lane, {flag * runs}
{item("flag.origin", "i32", "origins", "%flag.place")}
%flag.index = zext i32 %flag.origin to i64
{item("flag", "i8", "flags", "%flag.index")}
%so.far = load i64, ptr %kept.at
%slot = getelementptr i64, ptr %order, i64 %so.far
store i64 %lane, ptr %slot
%goes.on = icmp eq i8 %flag, 0
%one = zext i1 %goes.on to i64
%more = add i64 %so.far, %one
store i64 %more, ptr %kept.at
"""
    move_origin = f"""
%row = mul i64 %array, {runs}
%from = add i64 %row, %source
%own.row = mul i64 %array, {width}
%to = add i64 %own.row, %place
{item("origin", "i32", "origins", "%from")}
%target = getelementptr i32, ptr %own, i64 %to
store i32 %origin, ptr %target
"""
    fill_lane = f"""
%rank = call i64 @llvm.smin.i64(i64 %place, i64 %last)
{item("source", "i64", "order", "%rank")}
{loop("array", str(arrays), move_origin)}
"""
    return f"""
define internal void @loop({parameters}) #0 {{
entry:
%own = alloca [{arrays * width} x i32]
%order = alloca [{runs} x i64]
%kept.at = alloca i64
%given = zext i32 %lanes to i64
{item("flags", "ptr", "pointers", str(flag))}
br label %again
again:
store i64 0, ptr %kept.at
{loop("lane", "%given", keep_lane)}
%waiting = load i64, ptr %kept.at
%kept = call i64 @llvm.smin.i64(i64 %waiting, i64 {width})
%last = sub i64 %kept, 1
%any = icmp sgt i64 %kept, 0
br i1 %any, label %fill, label %end
fill: {loop("place", str(width), fill_lane)}
%real = trunc i64 %kept to i32
call void @steps(ptr %pointers, ptr %own, i32 %count, i32 %real)
br label %{"end" if runs == 1 else "again"}
end: ret void
}}"""
