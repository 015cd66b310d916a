"""Routines: loops over arrays of any length, in a small part of Python that compiles as it stands.

A jaxpr fixes every shape. A routine fixes only types, so one compilation serves all models, and it
can allocate what its data turn out to need. It may use:

- `int`, `float` and `bool`. A variable, a field, a conditional expression and a function's result
  keep the type that they first had, to which a bool or an int is widened.
- Flat arrays, which do not know their length. `array[start:]` is a view.
- `Record`s and their methods, tuples, constants of the module, and other such functions.
- `if`, `while`, `for` over `range` or `unordered`, `+ - * /`, `//` and `%` on ints, comparisons,
  `and`, `or`, `not`, `min`, `max`, `abs`, `math.exp`, `math.log`, `math.sqrt`,
  `dataclasses.replace`, and the functions below.

All else is refused, with its file and line. What is compiled does what it does in Python, except:

- Floats follow IEEE 754, as NumPy's do, so `1 / 0` is infinite. Denormals are flushed to 0.
  `min` and `max` pass a NaN on, and may give either of two zeros.
- Nothing stops an index that is negative or too large, an int beyond 64 bits (or 32, in an array),
  `// 0`, or the use of what is not set or was freed. Tests find those in the mode of `checked`.

A number may have *lanes*: `LANES` of its kind, side by side. Each lane then takes its own way
through `if` and loops, and a variable, field or result that comes to differ among them has lanes
from the start. What cannot differ is refused: which array or record is meant, where a view or a
range starts, and an element of an array without lanes.

In a *batch*, `run` gives each lane a call of its own, and all `floats` and `flags` have lanes. A
lane does what the call would do alone, except that `unordered` is in order.

The bodies below say what the compiled functions do. The translator is tested against them.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar, dataclass_transform

import numpy as np

LANES = 8
_HOOKS = {"__new__", "__init__", "__post_init__", "__getattribute__", "__setattr__"}
_Result = TypeVar("_Result")
_Element = TypeVar("_Element", bound=np.generic, covariant=True)


class _Array(Protocol[_Element]):
    """Within a routine, or else one of JAX or NumPy that is given to it."""

    @property
    def dtype(self) -> np.dtype[_Element]: ...
    @property
    def size(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...


Floats: TypeAlias = _Array[np.floating]
Ints: TypeAlias = _Array[np.integer]
Flags: TypeAlias = _Array[np.bool_]
Lanes: TypeAlias = Any  # A vector or an array of them, or else floats: one source serves all.


@dataclass_transform(kw_only_default=True)
class Record:
    """Named fields, passed by reference."""

    # Arrays of an argument of `run`. A batch in which one of them may differ gets no lanes.
    alike_in_lanes: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if hooks := _HOOKS & vars(cls).keys():
            raise TypeError(f"compiled code would not call {cls.__name__}.{min(hooks)}")
        dataclasses.dataclass(kw_only=True, eq=False)(cls)


class ForDerivative(Record):
    """Room in an argument of `run` that is there only if the call is being differentiated."""

    is_there: bool  # As given, whether it is wanted at all
    room: Any


def floats(count: int) -> Floats:
    """Room for float64s, which hold anything at first."""
    return np.full(count, np.nan)


def ints(count: int) -> Ints:
    """Likewise for int32s."""
    return np.full(count, -(2**31), np.int64)


def flags(count: int) -> Flags:
    return np.ones(count, bool)


def own_ints(count: int) -> Ints:
    """In a batch each lane has its own, whereas all share `ints`."""
    return ints(count)


def like(example: Any, count: int) -> Any:
    """Likewise for floats, ints, lanes or records with the types of `example`."""
    if isinstance(example, int | np.integer):
        return ints(count)
    return floats(count) if isinstance(example, float) else [None] * count


def lanes(count: int) -> Lanes:
    """Room for floats with lanes, which only compiled code has."""
    raise NotImplementedError("a routine that uses lanes must be compiled")


def flat(array: Lanes) -> Floats:
    """The same memory, in which lane j of vector i is number `i * LANES + j`."""
    return array


def floats_in(words: Ints) -> Floats:
    """An argument's int32s as half as many float64s, which can so pass through a float32 program.

    The words must be used in no other way.
    """
    raise NotImplementedError("a routine that keeps floats in words must be compiled")


def column(example: Any, array: Floats, rows: Ints, length: int) -> Any:
    """A float or lanes, like `example`, whose lane j is `array[rows[j] * length]`."""
    return array[rows[0] * length]


def anywhere(condition: bool) -> bool:
    """Whether it holds in any lane that is running."""
    return bool(condition)


def in_batch() -> bool:
    """A constant, so only one way of an `if` on it is compiled."""
    return False


def usual(condition: bool) -> bool:
    """In a batch it is the constant True: a lane where it fails leaves, and is run again alone."""
    return bool(condition)


def unusual(condition: bool) -> bool:
    """Likewise, but False."""
    return bool(condition)


def together(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """A call outside the batch, for every lane, running or not. It sets only what it allocates."""
    return function(*arguments)


def filled(array: Any, count: int, value: Any) -> Any:
    for i in range(count):
        array[i] = value
    return array


def copied(array: Any, count: int, source: Any) -> Any:
    for i in range(count):
        array[i] = source[i]
    return array


def scratch() -> contextlib.AbstractContextManager[None]:
    """What is allocated inside is freed on leaving. All else is freed when the routine ends."""
    return contextlib.nullcontext()


def unordered(start: int, end: int) -> range:
    """A range for a loop in vectors, whose sums and products of floats may be in any order.

    The order is that of `reductions`, for a variable that the loop only accumulates.
    """
    return range(start, end)


def in_parallel(function: Callable[..., float], count: int, work: int, *arguments: Any) -> float:
    """The largest `function(*arguments, start, end)` over ranges that cover 0 to `count`.

    Threads share the ranges if the `work` is worth it. The function gives no number below 0, and
    neither allocates nor calls `spend`.
    """
    spend(work)
    return function(*arguments, 0, count)


_work = [0]


def spend(work: int) -> None:
    """Count operations of about a nanosecond. Every so many, Ctrl-C can stop the routine."""
    _work[0] += work


def spent() -> int:
    """A clock that counts what `spend` was told, and so is the same on every machine."""
    return _work[0]
