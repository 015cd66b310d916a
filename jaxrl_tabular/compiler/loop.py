"""Wraps a lowered jaxpr in the loop that repeats it."""

import math
from typing import Any

from jaxrl_tabular.compiler import memory
from jaxrl_tabular.compiler.arrays import Operand, Table, from_elements, require_small, unrolled
from jaxrl_tabular.compiler.ir import INDEX, Builder, Unsupported, Value
from jaxrl_tabular.compiler.lowering import lower

LARGEST_ARRAY = 2**31 - 1  # Indices are 32 bits wide.


def loop_function(jaxpr: Any, width: int) -> str:
    """The IR of `@loop(pointers, origins, count)`, which repeats `state = jaxpr(fixed, state)`.

    The jaxpr's last inputs, as many as its outputs, are the state. `pointers` has an address for
    each input, and `origins` [inputs, width] says at which element each lane's array begins.
    `count` is at least 1. Lanes may share their state if they share all else.
    """
    avals = [variable.aval for variable in jaxpr.invars]
    if large := [aval for aval in avals if math.prod(aval.shape) > LARGEST_ARRAY]:
        raise Unsupported(f"an array of shape {list(large[0].shape)}, past 2^31 elements")
    state = range(len(avals) - len(jaxpr.outvars), len(avals))

    # State that is only indexed stays in memory. What is computed whole belongs in registers,
    # which shows only once the jaxpr has been lowered.
    in_registers = {i for i in state if not avals[i].shape}
    while True:
        b = Builder(width)
        buffers = [
            memory.argument(b, i, aval.dtype, writable=i in state) for i, aval in enumerate(avals)
        ]
        inputs = [
            _registers(b, i, aval) if i in in_registers else Table(buffers[i], aval.shape)
            for i, aval in enumerate(avals)
        ]
        outputs = dict(zip(state, lower(b, jaxpr, inputs), strict=True))
        tables = {
            i: table
            for i, table in outputs.items()
            if isinstance(table, Table) and table.buffer == buffers[i]
        }
        if (whole := set(state) - set(tables)) <= in_registers:
            break
        in_registers |= whole

    carried, after = [], []
    for i in sorted(in_registers):
        pairs = zip(unrolled(b, inputs[i]).flat, unrolled(b, outputs[i]).flat, strict=True)
        for offset, (old, new) in enumerate(pairs):
            first = memory.load_initial(b, buffers[i], offset)
            carried.append(
                f"{old.name} = phi {old.type} [{first.name}, %entry], [{new.name}, %body]"
            )
            after.append(memory.store(b, buffers[i], b.constant(offset, INDEX), new))
    stores = [
        memory.store(b, table.buffer, index, value)
        for table in tables.values()
        for index, value in table.writes
    ]
    before, body = b.definitions(carried + stores + after)

    return "\n".join(
        [
            *b.globals,
            "define internal void @loop(ptr %pointers, ptr %origins, i32 %count) #0 {",
            "entry:",
            *before,
            "br label %body",
            "body:",
            "%left = phi i32 [%count, %entry], [%still_left, %body]",
            *carried,
            *body,
            *stores,
            "%still_left = sub i32 %left, 1",
            "%again = icmp sgt i32 %still_left, 0",
            "br i1 %again, label %body, label %exit",
            "exit:",
            *after,
            "ret void",
            "}",
            'attributes #0 = { noinline nounwind "denormal-fp-math"="preserve-sign" '
            '"min-legal-vector-width"="512" }',
        ]
    )


def _registers(b: Builder, position: int, aval: Any) -> Operand:
    require_small(aval.shape)
    type = b.vector_type(aval.dtype)
    names = (f"%state{position}.{i}" for i in range(math.prod(aval.shape)))
    return from_elements((Value(aval.dtype, type, name, False) for name in names), aval.shape)
