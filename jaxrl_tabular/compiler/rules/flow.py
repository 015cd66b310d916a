"""`scan`, `while` and `cond`.

The lanes take a `scan` in step, and a `while` whose test is `alike`. They part ways in any other
`while`, and in a branch that is too costly to run for nothing, so those run for one lane at a time,
and only for the lanes that need them. A branch that only looks something up runs in all lanes, or
in none if none takes it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxrl_tabular.compiler import control, hints, places, tables
from jaxrl_tabular.compiler.arrays import (
    FEW,
    TINY,
    Operand,
    Table,
    element_at,
    select_case,
    size,
    unrolled,
)
from jaxrl_tabular.compiler.carry import Carry, filled, words_of
from jaxrl_tabular.compiler.ir import Builder, Value
from jaxrl_tabular.compiler.memory import Buffer, Version
from jaxrl_tabular.compiler.rules import indexing, shapes
from jaxrl_tabular.core.jaxprs import equations, scan_counts

Lower = Callable[[Builder, Any, Sequence[Operand]], list[Operand]]
_READS = {"gather", "dynamic_slice", "slice"}
_WRITES = {"dynamic_update_slice", "scatter"}


def _is_costly(branch: Any) -> bool:
    """Whether it loops, or works on the whole of a large array."""
    for equation in equations(branch):
        name, touched = equation.primitive.name, [*equation.invars, *equation.outvars]
        if name in ("scan", "while"):
            return True
        if name in _READS:
            touched = equation.outvars
        elif name.split("-")[0] in _WRITES:
            touched = equation.invars[1:]
        elif name == "reshape" or any(jaxprs_in_params(equation.params)):
            touched = []
        if any(size(atom.aval) > FEW for atom in touched):
            return True
    return False


def _looks_up(branch: Any) -> bool:
    """Whether it reads from a large array, and gives only small ones."""
    return all(size(aval) <= FEW for aval in branch.out_avals) and any(
        equation.primitive.name in _READS and size(equation.invars[0].aval) > FEW
        for equation in equations(branch)
    )


def parts_ways(jaxpr: Any) -> bool:
    """Whether runs that keep in step would do much work for nothing."""
    return any(
        equation.primitive.name == "while"
        or any(map(_is_costly, equation.params.get("branches", ())))
        for equation in equations(jaxpr)
    )


def _scan(
    lower: Lower,
    b: Builder,
    *operands: Operand,
    jaxpr: Any,
    length: int,
    reverse: bool,
    **params: Any,
) -> list[Operand]:
    fixed, carried = scan_counts(params)
    if not length:
        return list(operands[fixed : fixed + carried])
    consts, xs = tables.settled(b, *operands[:fixed]), operands[fixed + carried :]
    stacks = [
        Table.of(tables.scratch(b, aval.dtype, length * size(aval)), (length, *aval.shape))
        for aval in jaxpr.out_avals[carried:]
    ]
    carry = Carry.of(b, [*operands[fixed : fixed + carried], *stacks])
    loop = control.Counted(b, length)
    inner, values = loop.block, carry.enter(loop.block)
    index = loop.indices
    turn = places.plus(inner, places.times(inner, index, -1), length - 1) if reverse else index

    def corner(x: Operand) -> places.Place:
        return turn, *(0 for _ in x.shape[1:])

    def row(x: Operand) -> Operand:
        box = indexing.read_box(inner, x, corner(x), (1, *x.shape[1:]))
        return shapes.reshape(inner, box, x.shape[1:])

    state = carry.arrays(values)
    results = lower(inner, jaxpr, [*consts, *state[:carried], *map(row, xs)])
    results[carried:] = [
        indexing.write_box(inner, stack, corner(stack), shapes.reshape(inner, y, (1, *y.shape)))
        for stack, y in zip(state[carried:], results[carried:], strict=True)
    ]
    return carry.arrays(loop.close(values, carry.initial, carry.leave(inner, results)))


@contextlib.contextmanager
def _overwriting_nothing(b: Builder) -> Iterator[None]:
    loop, b.loop = b.loop, b.block()
    yield
    b.loop = loop


def _suit_registers(body: Any) -> list[bool]:
    """For each output of a loop's body: whether it is tiny, or is small and computed whole."""
    computed = set[int]()  # By identity, since a literal has no hash
    for equation in body.eqns:
        name = equation.primitive.name.split("-")[0]
        is_in_place = name in {"reshape", *_WRITES} and id(equation.invars[0]) not in computed
        if not is_in_place and name not in ("cond", "scan", "while"):
            computed.update(map(id, equation.outvars))
    return [size(x.aval) <= (FEW if id(x) in computed else TINY) for x in body.outvars]


def _while(
    lower: Lower,
    b: Builder,
    *operands: Operand,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[Operand]:
    consts = tables.settled(b, *operands[: cond_nconsts + body_nconsts])
    in_step, first = hints.gives_alike(cond_jaxpr), operands[len(consts) :]
    if in_step:
        pairs = zip(first, _suit_registers(body_jaxpr.jaxpr), strict=True)
        first = tuple(unrolled(b, x) if suits else x for x, suits in pairs)
    carry = Carry.of(b, first)

    def goes_on(b: Builder, values: Sequence[Value]) -> Value:
        with _overwriting_nothing(b):
            (flag,) = lower(b, cond_jaxpr, [*consts[:cond_nconsts], *carry.arrays(values)])
        return element_at(b, flag, ())

    begins, lanes = goes_on(b, carry.initial), b.block() if in_step else Builder(1, b)
    inner = lanes.block()
    values, initial = carry.enter(inner), [lanes.adopt(value) for value in carry.initial]
    results = lower(inner, body_jaxpr, [*consts[cond_nconsts:], *carry.arrays(values)])
    updated = carry.leave(inner, results)
    again = inner.first(goes_on(inner, updated))
    last = control.repeat(lanes, inner, values, initial, updated, again)
    last = (control.if_any if in_step else control.for_each_lane)(b, begins, lanes, last)
    return carry.arrays(map(b.select, [begins] * len(last), last, carry.initial))


def _cond(
    lower: Lower, b: Builder, which: Operand, *operands: Operand, branches: Any, **_: Any
) -> list[Operand]:
    def in_step(number: int) -> list[Operand]:
        if _looks_up(branch := branches[number]):
            taken = b.compare("eq", element_at(b, which, ()), number)
            return _unless_unused(lower, b, taken, branch, operands)
        with _overwriting_nothing(b):
            return lower(b, branch, operands)

    apart = b.view.parent is not None  # One lane is at work already, so a jump costs nothing.
    if not any(costly := [_is_costly(x) or (apart and bool(x.eqns)) for x in branches]):
        cases = zip(*map(in_step, range(len(branches))), strict=True)
        return [select_case(b, which, x) for x in cases]

    which = unrolled(b, which)
    for x in operands:
        if isinstance(x, Table) and tables.may_overwrite(b, x):
            tables.committed(b, x)
    before, lanes, results, versions = _versions(b), [Builder(1, b) for _ in branches], [], []
    for number, (lane, branch) in enumerate(zip(lanes, branches, strict=True)):
        results.append(lower(lane, branch, operands) if costly[number] else in_step(number))
        versions.append(_versions(b))
        _restore(before)
    homes = _homes(b, results, branches[0].out_avals)

    small = []
    for number, (lane, result) in enumerate(zip(lanes, results, strict=True)):
        _restore(versions[number])
        block = lane if costly[number] else b
        small.append([unrolled(block, x) for i, x in enumerate(result) if i not in homes])
        moves = [(result[i], home) for i, home in homes.items()]
        tables.assign(lane, [(x, home) for x, home in moves if not tables.holds(home, x)])
        versions[number] = _versions(b)
    for number, lane in enumerate(lanes):
        if costly[number] or lane.lines:
            words = words_of(lane, small[number]) if costly[number] else []
            taken = b.compare("eq", which.item(), number)
            found = iter(control.for_each_lane(b, taken, lane, words))
            small[number] = [filled(x, found) for x in small[number]] if words else small[number]

    for buffer, old in before.items():
        if causes := [end[buffer].cause for end in versions if end[buffer] is not old]:
            buffer.version = Version(old, None, causes[0])
    chosen = (select_case(b, which, cases) for cases in zip(*small, strict=True))
    return [
        Table.of(homes[i], x.shape) if i in homes else next(chosen)
        for i, x in enumerate(results[0])
    ]


def _unless_unused(
    lower: Lower, b: Builder, taken: Value, branch: Any, operands: Sequence[Operand]
) -> list[Operand]:
    block = b.block()
    inputs = [
        filled(x, map(block.held, words_of(b, [x]))) if isinstance(x, np.ndarray) else x
        for x in operands
    ]
    with _overwriting_nothing(block):
        results = [unrolled(block, x) for x in lower(block, branch, inputs)]
    found = iter(control.if_any(b, taken, block, words_of(block, results)))
    return [filled(x, found) for x in results]


def _homes(b: Builder, results: list[list[Operand]], avals: Sequence[Any]) -> dict[int, Buffer]:
    """The buffer in which every branch leaves each result that is not to be in registers."""
    homes: dict[int, Buffer] = {}
    for i, (aval, *cases) in enumerate(zip(avals, *results, strict=True)):
        usable = {x.buffer for x in cases if tables.may_overwrite(b, x)} - {*homes.values()}
        if b.view.parent is None:
            usable = {x for x in usable if not x.is_transient}
        if usable:
            homes[i] = min(usable, key=b.program.buffers.index)
        elif size(aval) > FEW:
            homes[i] = tables.scratch(b, aval.dtype, size(aval))
    return homes


def _versions(b: Builder) -> dict[Buffer, Version]:
    return {buffer: buffer.version for buffer in b.program.buffers}


def _restore(versions: dict[Buffer, Version]) -> None:
    for buffer, version in versions.items():
        buffer.version = version


RULES: dict[str, Callable[..., list[Operand]]] = {"scan": _scan, "while": _while, "cond": _cond}
