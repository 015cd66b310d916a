"""Runs that pause, each at its own step.

The lanes go on in step until any run pauses. That run then leaves its lane to one that is waiting,
or else the lane repeats another run, as a spare one does. So no step is masked, and none costs more
than in a plain loop. The last few runs go in a narrower loop, whose steps take less time.
"""

from collections.abc import Sequence

from jaxrl_tabular.compiler.snippets import item, loop

_FEW_LANES, _TURNS_OF_FEW_LANES = 8, 3  # So many turns take about as long as one at full width.


def widths_for(width: int, runs: int) -> list[int]:
    """The loops that are worth compiling, if so many `runs` take turns."""
    return [width, _FEW_LANES] if runs and width > _TURNS_OF_FEW_LANES * _FEW_LANES else [width]


def without_paused_runs(
    parameters: str, inputs: int, arrays: int, widths: Sequence[int], runs: int, flag: int
) -> str:
    """The IR of `@loop` for up to `runs`, where array number `flag` says whether one has paused.

    It calls `@steps.N`, which has N lanes and ends when any has paused, until all have. A lone run
    also stops after `count` steps, so that a GPU can take it in slices. The arrays after the
    `inputs` are scratch, which belongs to a lane and not to its run.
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
    wide, narrow = widths[0], widths[-1]
    turns = (_turn(inputs, arrays, width, runs) for width in widths)
    return f"""
define internal void @loop({parameters}) #0 {{
entry:
%own = alloca [{arrays * wide} x i32]
%order = alloca [{runs} x i64]
%kept.at = alloca i64
%given = zext i32 %lanes to i64
{item("flags", "ptr", "pointers", str(flag))}
br label %again
again:
store i64 0, ptr %kept.at
{loop("lane", "%given", keep_lane)}
%waiting = load i64, ptr %kept.at
%any = icmp sgt i64 %waiting, 0
br i1 %any, label %choose, label %end
choose:
%are.few = icmp sle i64 %waiting, {_TURNS_OF_FEW_LANES * narrow}
br i1 %are.few, label %turn.{narrow}, label %turn.{wide}
{"".join(turns)}
end: ret void
}}"""


def _turn(inputs: int, arrays: int, width: int, runs: int) -> str:
    """The block that gives `width` lanes to the first runs that wait, and calls their loop."""
    n = f".{width}"
    move_origin = f"""
%is.input{n} = icmp slt i64 %array{n}, {inputs}
%holder{n} = select i1 %is.input{n}, i64 %source{n}, i64 %rank{n}
%row{n} = mul i64 %array{n}, {runs}
%from{n} = add i64 %row{n}, %holder{n}
%own.row{n} = mul i64 %array{n}, {width}
%to{n} = add i64 %own.row{n}, %place{n}
{item(f"origin{n}", "i32", "origins", f"%from{n}")}
%target{n} = getelementptr i32, ptr %own, i64 %to{n}
store i32 %origin{n}, ptr %target{n}
"""
    fill_lane = f"""
%rank{n} = call i64 @llvm.smin.i64(i64 %place{n}, i64 %last{n})
{item(f"source{n}", "i64", "order", f"%rank{n}")}
{loop(f"array{n}", str(arrays), move_origin)}
"""
    return f"""
turn{n}:
%kept{n} = call i64 @llvm.smin.i64(i64 %waiting, i64 {width})
%last{n} = sub i64 %kept{n}, 1
{loop(f"place{n}", str(width), fill_lane)}
%real{n} = trunc i64 %kept{n} to i32
call void @steps{n}(ptr %pointers, ptr %own, i32 %count, i32 %real{n})
br label %{"end" if runs == 1 else "again"}
"""
