"""Runs that pause, each at its own step.

The lanes go on in step until any run pauses. That run then leaves its lane, which repeats another
run as a spare lane does. So no step is masked, and none costs more than in a plain loop.
"""

from jaxrl_tabular.compiler.snippets import item, loop


def without_paused_runs(parameters: str, arrays: int, width: int, flag: int) -> str:
    """The IR of `@loop`, where array number `flag` says whether a run has paused.

    It calls `@steps`, which ends when any lane's has, and gives the number of steps that it took.
    """
    keep_lane = f"""
%flag.place = add i64 %lane, {flag * width}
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
%row = mul i64 %array, {width}
%from = add i64 %row, %source
%to = add i64 %row, %place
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
%order = alloca [{width} x i64]
%kept.at = alloca i64
%given = zext i32 %lanes to i64
{item("flags", "ptr", "pointers", str(flag))}
br label %again
again:
%left = phi i32 [%count, %entry], [%rest, %work]
store i64 0, ptr %kept.at
{loop("lane", "%given", keep_lane)}
%kept = load i64, ptr %kept.at
%last = sub i64 %kept, 1
%any = icmp sgt i64 %kept, 0
br i1 %any, label %fill, label %end
fill: {loop("place", str(width), fill_lane)}
br label %work
work:
%real = trunc i64 %kept to i32
%taken = call i32 @steps(ptr %pointers, ptr %own, i32 %left, i32 %real)
%rest = sub i32 %left, %taken
%unfinished = icmp sgt i32 %rest, 0
br i1 %unfinished, label %again, label %end
end: ret void
}}"""
