"""Wraps a routine in `@main`, which unpacks its arguments from a list of addresses.

The form of an argument is a tuple. It begins with "record", "number", "array", "scalar" or
"wanted", and goes on with the class and the fields' forms, or else the type.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.compiler.routines.emitter import BOOL, INT, ArrayType, Emitter, Value, constant
from jaxrl_tabular.compiler.routines.translation import Module
from jaxrl_tabular.core.compiling import cached_on_disk

OUT_OF_MEMORY = -1


@cached_on_disk
def main_of(function: Any, forms: tuple[Any, ...]) -> Loop:
    """`@main` and all that it calls, which lack only a runtime.

    `%pointers` lists the integers, the given arrays, those to fill, and the status.
    """
    leaves = [leaf for form in forms for leaf in _leaves(form)]
    given, wanted = (
        [leaf[1] for leaf in leaves if leaf[0] in kinds]
        for kinds in (("array", "scalar"), ("wanted",))
    )
    dtypes = tuple(map(np.dtype, [np.int32, *given, *wanted, np.int32]))
    module, code = Module(), Emitter()
    arrays = [code.load(code.word("%pointers", i, ArrayType.of(x))) for i, x in enumerate(dtypes)]
    numbers, inputs, outputs = (
        iter(range(len(leaves))),
        iter(arrays[1:]),
        iter(arrays[1 + len(given) :]),
    )

    def unpacked(form: tuple[Any, ...]) -> Value:
        if form[0] == "record":
            return code.record(form[1], {name: unpacked(field) for name, field in form[2:]})
        if form[0] == "number":
            number = code.load(code.element(arrays[0], constant(next(numbers))))
            return code.emit(BOOL, f"icmp ne {number}, 0") if form[1] is bool else number
        array = next(outputs if form[0] == "wanted" else inputs)
        return code.load(code.element(array, constant(0))) if form[0] == "scalar" else array

    status = code.element(arrays[-1], constant(0))
    code.store(status, constant(OUT_OF_MEMORY))
    code.store(status, code.converted(module.call(code, function, [*map(unpacked, forms)]), INT))
    text = "\n".join([*module.definitions, code.definition("main", ["ptr %pointers"], "void")])
    return Loop(text, width=1, dtypes=dtypes, scratch=())


def _leaves(form: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if form[0] == "record":
        for _, field in form[2:]:
            yield from _leaves(field)
    else:
        yield form
