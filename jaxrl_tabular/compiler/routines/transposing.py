"""Copies between the arrays of a batch's calls and one array with lanes, as LLVM IR.

Each function takes the batch's array, the origins of the lanes in it, the array with lanes, and
the length. It goes by square blocks, which shuffles turn over in registers.
"""

import functools
from collections.abc import Sequence

from jaxrl_tabular.compiler.routines import LANES
from jaxrl_tabular.compiler.snippets import item, loop

_LANES = range(LANES)
_READ, _WRITE = 0, 1  # As LLVM numbers them
_BYTES_AHEAD = 384  # The processor does not foresee so many short streams.


def _turned_over(vector: str, rows: Sequence[str]) -> tuple[list[str], Sequence[str]]:
    """The instructions and the new rows. Each round interleaves the two halves of the rows."""
    lines, half = list[str](), LANES // 2
    for turn in range(LANES.bit_length() - 1):
        for row in _LANES:
            places = (half * (row % 2) + i // 2 + LANES * (i % 2) for i in _LANES)
            pair = f"{vector} {rows[row // 2]}, {vector} {rows[half + row // 2]}"
            indices = f"<{LANES} x i32> <{', '.join(f'i32 {i}' for i in places)}>"
            lines.append(f"%turned.{turn}.{row} = shufflevector {pair}, {indices}")
        rows = [f"%turned.{turn}.{row}" for row in _LANES]
    return lines, rows


def _transposer(name: str, size: int, source: str, target: str) -> str:
    """It reads the `source`, which is "own" or "laid", and writes the other."""
    element, access = f"i{8 * size}", _WRITE if target == "own" else _READ
    vector, starts = f"<{LANES} x {element}>", list[str]()
    block, rest = [f"%first = mul i64 %block, {LANES}"], ["%index = add i64 %done, %extra"]
    block.append(f"%square = getelementptr {vector}, ptr %lanes, i64 %first")
    for i in _LANES:
        starts += [
            item(f"origin.{i}", "i32", "origins", str(i)),
            f"%start.{i} = getelementptr {element}, ptr %batch, i32 %origin.{i}",
        ]
        block += [
            f"%own.{i} = getelementptr {element}, ptr %start.{i}, i64 %first",
            f"%laid.{i} = getelementptr {vector}, ptr %square, i64 {i}",
            f"%ahead.{i} = getelementptr i8, ptr %own.{i}, i64 {_BYTES_AHEAD}",
            f"call void @llvm.prefetch(ptr %ahead.{i}, i32 {access}, i32 3, i32 1)",
            f"%row.{i} = load {vector}, ptr %{source}.{i}, align {size}",
        ]
        rest += [
            f"%one.own.{i} = getelementptr {element}, ptr %start.{i}, i64 %index",
            f"%one.laid.{i} = getelementptr {vector}, ptr %lanes, i64 %index, i64 {i}",
            f"%one.{i} = load {element}, ptr %one.{source}.{i}",
            f"store {element} %one.{i}, ptr %one.{target}.{i}",
        ]
    shuffles, rows = _turned_over(vector, [f"%row.{i}" for i in _LANES])
    block += shuffles
    block += [f"store {vector} {rows[i]}, ptr %{target}.{i}, align {size}" for i in _LANES]
    header = f"@{name}(ptr %batch, ptr %origins, ptr %lanes, i64 %length)"
    return "\n".join(
        [
            f"define internal void {header} noinline #1 {{",
            *starts,
            f"%blocks = udiv i64 %length, {LANES}",
            f"%done = mul i64 %blocks, {LANES}",
            "%extras = sub i64 %length, %done",
            loop("block", "%blocks", "\n".join(block)),
            loop("extra", "%extras", "\n".join(rest)),
            "ret void\n}",
        ]
    )


@functools.cache
def transposers() -> dict[str, str]:
    """By name: `into_lanes` and `out_of_lanes`, with the bytes of an element."""
    directions = {"into": ("own", "laid"), "out_of": ("laid", "own")}
    return {
        (name := f"{direction}_lanes{size}"): _transposer(name, size, *arrays)
        for direction, arrays in directions.items()
        for size in (1, 4, 8)
    }
