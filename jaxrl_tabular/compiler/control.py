"""Loops: in step across the lanes, or for one lane at a time."""

from collections.abc import Sequence

from jaxrl_tabular.compiler.ir import BOOL, INDEX, Builder, Value, scalar_type, stored_dtype
from jaxrl_tabular.compiler.rules.scalars import convert

_SHORT_BODY, _FEW_TURNS = 80, 16


def repeat(
    b: Builder,
    block: Builder,
    carried: Sequence[Value],
    initial: Sequence[Value],
    updated: Sequence[Value],
    again: Value,
    hint: str = "",
) -> list[Value]:
    """Run `block`, which declared `carried`, until the scalar `again` fails. Gives `updated`."""
    before, top, bottom, after = (b.label(stem) for stem in ("before", "top", "bottom", "after"))
    last = [b.declare(value.dtype, value.type) for value in carried]
    b.lines += [f"br label %{before}", f"{before}:", f"br label %{top}", f"{top}:"]
    b.lines += [
        f"{value.name} = phi {value.type} [{first.name}, %{before}], [{new.name}, %{bottom}]"
        for value, first, new in zip(carried, initial, updated, strict=True)
    ]
    b.lines += [block, f"br label %{bottom}", f"{bottom}:"]
    b.lines += [f"br {again}, label %{top}, label %{after}{hint}", f"{after}:"]
    b.lines += [
        f"{value.name} = phi {value.type} [{new.name}, %{bottom}]"
        for value, new in zip(last, updated, strict=True)
    ]
    return last


class Counted:
    """A block that every lane runs with `index` going from 0 to below `end`, which is above 0."""

    def __init__(self, b: Builder, end: int | str, stride: int = 1) -> None:
        self._outer, self._end, self._stride = b, end, stride
        self.block = b.block()
        self.block.turns = end if isinstance(end, int) else 1
        self.index = self.block.declare(INDEX, "i32")

    @property
    def indices(self) -> Value:
        return in_every_lane(self.block, self.index.name)

    def close(
        self,
        carried: Sequence[Value] = (),
        initial: Sequence[Value] = (),
        updated: Sequence[Value] = (),
        until: Value | None = None,
    ) -> list[Value]:
        """It also ends once any lane of `until` holds."""
        following = self.block.emit(INDEX, f"add {self.index}, {self._stride}", type="i32")
        again = self.block.emit(BOOL, f"icmp ult {following}, {self._end}", type="i1")
        if until is not None:
            stops = _bits(self.block, until)[1]
            again = self.block.emit(BOOL, f"select {stops}, i1 false, {again}", type="i1")
        return repeat(
            self._outer,
            self.block,
            [self.index, *carried],
            [Value(INDEX, "i32", "0"), *initial],
            [following, *updated],
            again,
            self._hint(),
        )[1:]

    def _hint(self) -> str:
        """A short pass is unrolled, so that its masks become constants."""
        is_pass = self._stride > 1 and isinstance(self._end, int)
        if not is_pass or len(self.block.lines) > _SHORT_BODY:
            return ""
        node, turns = self.block.label("!"), -(-int(self._end) // self._stride)
        copies = f'!{{!"llvm.loop.unroll.count", i32 {turns if turns <= _FEW_TURNS else 4}}}'
        self.block.program.globals.append(f"{node} = distinct !{{{node}, {copies}}}")
        return f", !llvm.loop {node}"


def in_every_lane(b: Builder, index: str) -> Value:
    return b.spread(b.emit(INDEX, f"bitcast i32 {index} to <1 x i32>", type="<1 x i32>"))


def if_any(b: Builder, mask: Value, block: Builder, results: Sequence[Value]) -> list[Value]:
    """Run `block` in all lanes, unless `mask` has none. The results are then 0."""
    before, start, bottom, end = (b.label(stem) for stem in ("before", "start", "bottom", "end"))
    some = _bits(b, mask)[1]
    b.lines += [f"br label %{before}", f"{before}:", f"br {some}, label %{start}, label %{end}"]
    b.lines += [f"{start}:", block, f"br label %{bottom}", f"{bottom}:"]
    b.lines += [f"br label %{end}", f"{end}:"]
    values = [b.declare(result.dtype) for result in results]
    b.lines += [
        f"{x.name} = phi {x.type} [zeroinitializer, %{before}], [{result.name}, %{bottom}]"
        for x, result in zip(values, results, strict=True)
    ]
    return values


def for_each_lane(
    b: Builder, mask: Value, view: Builder, results: Sequence[Value] = ()
) -> list[Value]:
    """Run `view` for each lane of `mask`. In the other lanes the results are undefined.

    Lanes past the kernel's `%lanes` share the last one's memory. They must not repeat its work,
    and must get its results.
    """
    slots = [b.slot(value.dtype) for value in results]
    for slot, value in zip(slots, results, strict=True):
        value = view.first(convert(view, value, stored_dtype(value.dtype)))
        place = f"getelementptr {value.type}, {slot}, i32 {view.lane}"
        view.lines.append(f"store {value}, {view.emit(INDEX, place, type='ptr')}")

    start, end = b.label("start"), b.label("end")
    view.turns = int(mask.constant is not None)  # Few steps take a costly branch.
    if b.width == 1:
        b.lines += [f"br {b.first(mask)}, label %{start}, label %{end}", f"{start}:", view]
    else:
        real = b.compare("lt", b.lane_numbers(), in_every_lane(b, "%lanes"))
        _for_each_bit(b, b.binary("and", mask, real), view, start, end)
    b.lines += [f"br label %{end}", f"{end}:"]

    values = []
    for slot in slots:
        dtype = stored_dtype(slot.dtype)
        value = b.emit(dtype, f"load {b.vector_type(dtype)}, {slot}, align 64", reads=slot)
        if b.width > 1:
            last = b.emit(INDEX, "sub i32 %lanes, 1", type="i32")
            value = b.select(real, value, b.spread(b.element(slot, last.name)))
        values.append(convert(b, b.emit(dtype, f"freeze {value}"), slot.dtype))
    return values


def _bits(b: Builder, mask: Value) -> tuple[Value, Value]:
    """The mask as one integer, and whether any bit of it is set."""
    bits = b.emit(INDEX, f"bitcast {mask} to i{b.width}", type=f"i{b.width}")
    return bits, b.emit(BOOL, f"icmp ne {bits}, 0", type="i1")


def _for_each_bit(b: Builder, mask: Value, view: Builder, start: str, end: str) -> None:
    word, (bits, some) = f"i{b.width}", _bits(b, mask)
    b.lines += [f"br {some}, label %{start}, label %{end}", f"{start}:"]

    block = b.block()
    left = block.declare(INDEX, word)
    lowest = block.emit(INDEX, f"call {word} @llvm.cttz({left}, i1 1)", type=word)
    resize = "zext" if b.width < 32 else "trunc" if b.width > 32 else "bitcast"
    block.lines += [f"{view.lane} = {resize} {lowest} to {scalar_type(INDEX)}", view]
    fewer = block.emit(INDEX, f"sub {left}, 1", type=word)
    rest = block.emit(INDEX, f"and {left}, {fewer.name}", type=word)
    repeat(b, block, [left], [bits], [rest], block.emit(BOOL, f"icmp ne {rest}, 0", type="i1"))
