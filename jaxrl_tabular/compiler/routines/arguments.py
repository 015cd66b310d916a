"""Wraps a routine in `@main`, which unpacks its arguments from a list of addresses."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.compiler.routines.checked import CheckedEmitter, Site
from jaxrl_tabular.compiler.routines.translation import Module
from jaxrl_tabular.compiler.routines.values import BOOL, INT, Place, Value, constant, element_type
from jaxrl_tabular.core.compiling import cached_on_disk

OUT_OF_MEMORY = -1


class Form(NamedTuple):
    """All that a routine's code depends on in one argument."""

    kind: Literal["number", "scalar", "array", "wanted", "record"]
    type: Any  # The class of a number or a record, or else a dtype
    names: tuple[str, ...] = ()  # Of a record's fields
    fields: tuple[Any, ...] = ()  # Their forms


@dataclass(frozen=True, kw_only=True)
class Main(Loop):
    """`@main` and all that it calls, which lack only a runtime.

    `%pointers` lists the integers, the given arrays, those to fill, and the status. The first
    integer is the least work of the call. If it is checked, the integers have each array's length
    in its turn, and a report precedes the status.
    """

    is_checked: bool
    sites: tuple[Site, ...] = field(repr=False, hash=False)


@cached_on_disk
def main_of(function: Any, forms: tuple[Form, ...], is_checked: bool) -> Main:
    leaves = [leaf for form in forms for leaf in _leaves(form)]
    given = [leaf.type for leaf in leaves if leaf.kind in ("array", "scalar")]
    wanted = [leaf.type for leaf in leaves if leaf.kind == "wanted"]
    report = [np.int32] if is_checked else []
    dtypes = tuple(map(np.dtype, [np.int32, *given, *wanted, *report, np.int32]))
    module = Module(is_checked)
    code = module.emitter()
    code.source = f"run({function.__qualname__})"
    places = [
        code.emit("ptr", f"getelementptr ptr, ptr %pointers, i64 {i}") for i in range(len(dtypes))
    ]
    addresses = [code.emit("ptr", f"load ptr, {place}") for place in places]
    inputs, outputs = iter(addresses[1:]), iter(addresses[1 + len(given) :])
    numbers = itertools.count(1)
    if isinstance(code, CheckedEmitter):
        code.report_to(addresses[-2])

    def item(address: Value, dtype: Any, index: int) -> Place:
        array = code.array(element_type(dtype), address, constant(index + 1))
        return code.element(array, constant(index))

    def next_number() -> Value:
        return code.load(item(addresses[0], np.int32, next(numbers)))

    def unpacked(form: Form) -> Value:
        if form.kind == "record":
            fields = map(unpacked, form.fields)
            return code.record(form.type, dict(zip(form.names, fields, strict=True)))
        if form.kind == "number":
            return code.truth(next_number()) if form.type is bool else next_number()
        if form.kind == "scalar":
            return code.load(item(next(inputs), form.type, 0))
        length = next_number() if is_checked else Value(INT, "undef")
        if form.kind == "array":
            return code.read_only(code.array(element_type(form.type), next(inputs), length))
        return code.unset_array(element_type(form.type), next(outputs), length)

    status = item(addresses[-1], np.int32, 0)
    code.store(status, constant(OUT_OF_MEMORY))
    result = module.call(code, function, [*map(unpacked, forms)], {})
    if not (isinstance(result, Value) and result.type in (INT, BOOL)):
        raise TypeError(f"{function.__qualname__} must return a whole number to be run")
    code.store(status, result)
    text = "\n".join([*module.definitions, code.definition("main", ["ptr %pointers"], "void")])
    sites = tuple(module.sites)
    return Main(text, width=1, dtypes=dtypes, scratch=(), is_checked=is_checked, sites=sites)


def _leaves(form: Form) -> Iterator[Form]:
    if form.kind == "record":
        for part in form.fields:
            yield from _leaves(part)
    else:
        yield form
