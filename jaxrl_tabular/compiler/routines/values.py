"""The types of a routine's values, and the places that hold them."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl_tabular.compiler.routines import LANES

INT, FLOAT, BOOL = "i64", "double", "i1"
NUMBERS = BOOL, INT, FLOAT  # Each widens to the next.
ELEMENTS = {"float64": "double", "float32": "float", "int32": "i32", "bool": "i8"}
_IN_LANES = {x: f"<{LANES} x {x}>" for x in (*NUMBERS, *ELEMENTS.values())}
_IN_ONE_LANE = {vector: x for x, vector in _IN_LANES.items()}
VECTOR, MASK = _IN_LANES[FLOAT], _IN_LANES[BOOL]
BYTES = {"double": 8, "float": 4, "i32": 4, "i8": 1}
BYTES |= {_IN_LANES[x]: LANES * size for x, size in BYTES.items()}
_NAMES = {INT: "an int", FLOAT: "a float", BOOL: "a bool"}


def has_lanes(type: Any) -> bool:
    return isinstance(type, str) and type in _IN_ONE_LANE  # A record's type is slow to hash.


def kind_of(type: Any) -> Any:
    """The type of one lane."""
    return _IN_ONE_LANE[type] if has_lanes(type) else type


def lanes_of(type: Any) -> str:
    if kind_of(type) not in _IN_LANES:
        raise Refused(f"{described(type)} cannot differ among lanes")
    return _IN_LANES[kind_of(type)]


def shaped_as(type: Any, kind: str) -> str:
    """This kind of number, in lanes if `type` has them."""
    return lanes_of(kind) if has_lanes(type) else kind


class Refused(TypeError):
    """Why some Python cannot be compiled faithfully. The translator adds where it is."""


@dataclass(frozen=True)
class ArrayType:
    element: Any

    def __str__(self) -> str:
        return "ptr"


@dataclass(frozen=True)
class RecordType:
    """The types of its fields are those that it was made with."""

    cls: type
    fields: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        return "ptr"


@dataclass(frozen=True)
class Value:
    type: Any
    name: str
    constant: Any = None  # The number, if it is known while translating

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(frozen=True)
class Place:
    """What can be assigned to: a variable, a field or an element."""

    address: str
    type: Any  # In memory
    tag: str = ""
    parts: tuple["Place", ...] = ()  # Of each lane, if their indices differ


def element_type(dtype: Any) -> str:
    if (name := np.dtype(dtype).name) not in ELEMENTS:
        raise TypeError(f"a routine takes arrays of {', '.join(ELEMENTS)}, not of {name}")
    return ELEMENTS[name]


def constant(number: float) -> Value:
    if isinstance(number, bool):
        return Value(BOOL, str(number).lower(), number)
    if isinstance(number, int):
        if not -(2**63) <= number < 2**63:
            raise Refused(f"{number} does not fit in 64 bits")
        return Value(INT, f"{number:d}", number)
    return Value(FLOAT, "0x" + struct.pack(">d", number).hex(), number)


def in_every_lane(number: float) -> Value:
    one = constant(number)
    return Value(lanes_of(one.type), f"splat ({one})")


def with_constants(thing: Any) -> Any:
    """Python's numbers become values, within tuples too."""
    if isinstance(thing, tuple):
        return tuple(map(with_constants, thing))
    return constant(thing) if isinstance(thing, int | float) else thing


def as_value(thing: Any) -> Value:
    if not isinstance(thing, Value):
        raise Refused(f"expected a number, an array or a record, not {type(thing).__name__}")
    return thing


def element_of(array: Value) -> Any:
    if not isinstance(array.type, ArrayType):
        raise Refused(f"expected an array, not {described(array.type)}")
    return array.type.element


def fields_of(record: Value) -> dict[str, Any]:
    if not isinstance(record.type, RecordType):
        raise Refused(f"expected a record, not {described(record.type)}")
    return dict(record.type.fields)


def described(type: Any) -> str:
    if isinstance(type, ArrayType):
        return f"an array of {type.element}"
    if isinstance(type, RecordType):
        return f"{type.cls.__name__}({', '.join(f'{x}: {described(y)}' for x, y in type.fields)})"
    if isinstance(type, tuple):
        return f"({', '.join(map(described, type))})"
    if has_lanes(type):
        return f"{_NAMES.get(kind_of(type), 'a number')} in each lane"
    return "nothing" if type is None else _NAMES[type]
