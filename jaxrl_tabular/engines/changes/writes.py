"""Evaluates a function, and notes where it writes into its arguments, in loops and branches too."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from jaxrl_tabular.compiler.rules.flow import parts_ways
from jaxrl_tabular.core.jaxprs import OWN_DERIVATIVE, called, scan_counts
from jaxrl_tabular.core.numerics import stored
from jaxrl_tabular.engines.changes.places import EVERYWHERE, Changes, Entry, Places, union

_MOST_TURNS = 64  # A `while` that takes more may have written anywhere.
_FEW = 2  # So many places of a branch are named even when it is not taken.


class _Value(NamedTuple):
    array: Any
    source: int | None = None  # The argument whose elements it has, in order, but for the changes
    changes: Changes = Changes()


@dataclass
class Uses:
    """Of the watched arguments, by their numbers."""

    last_rows: dict[int, Array] = field(default_factory=dict)  # The index of a row that was read
    in_loops: set[int] = field(default_factory=set)  # Or in branches that are as costly


class Evaluation(NamedTuple):
    outputs: list[Any]
    changes: dict[int, Changes]  # By the number of the output
    uses: Uses


def with_changes(jaxpr: Any, arguments: Sequence[Any], sources: dict[int, int]) -> Evaluation:
    """`sources` names outputs, and for each the argument that it is to be compared with."""
    watched, uses = set(sources.values()), Uses()
    operands = [_Value(x, i if i in watched else None) for i, x in enumerate(arguments)]
    results = _evaluated(jaxpr, operands, uses)
    changes = {
        number: results[number].changes if results[number].source == source else EVERYWHERE
        for number, source in sources.items()
    }
    return Evaluation(_arrays(results), changes, uses)


def _arrays(values: Sequence[_Value]) -> list[Any]:
    return [value.array for value in values]


def _evaluated(jaxpr: Any, operands: Sequence[_Value], uses: Uses) -> list[_Value]:
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    known = dict(zip(variables, [*map(_Value, consts), *operands], strict=True))

    def read(atom: Any) -> _Value:
        return _Value(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _applied(equation, [*map(read, equation.invars)], uses)
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _applied(equation: JaxprEqn, operands: list[_Value], uses: Uses) -> list[_Value]:
    primitive, params = equation.primitive, equation.params
    is_watched = any(x.source is not None for x in operands)
    if is_watched and primitive.name not in OWN_DERIVATIVE and (inner := called(equation)):
        return _evaluated(inner, operands, uses)
    if is_watched and primitive.name in _FLOW:
        if parts_ways([equation]) or primitive.name == "scan":
            uses.in_loops |= {x.source for x in operands if x.source is not None}
        return _FLOW[primitive.name](operands, params)
    result = primitive.bind(*_arrays(operands), **primitive.get_bind_params(params))
    if primitive.multiple_results:
        return [*map(_Value, result)]
    if not is_watched:
        return [_Value(result)]
    if operands[0].source is not None and (row := _row_read(equation, operands)) is not None:
        uses.last_rows[operands[0].source] = row
    return [_written(equation, operands, result)]


def _row_read(equation: JaxprEqn, operands: list[_Value]) -> Array | None:
    """The index, if the equation reads all that an array has at one place of its first axis."""
    (array, *indices), params = _arrays(operands), equation.params
    if array.ndim < 2 or tuple(params.get("slice_sizes", ())) != (1, *array.shape[1:]):
        return None
    if equation.primitive.name == "gather" and params["dimension_numbers"].start_index_map != (0,):
        return None
    return jnp.reshape(indices[0], ()) if jnp.size(indices[0]) == 1 else None


def _written(equation: JaxprEqn, operands: list[_Value], result: Array) -> _Value:
    name, (first, *others) = equation.primitive.name, operands
    if name == "select_n" and len({x.source for x in others}) == 1:
        return _Value(result, others[0].source, union(x.changes for x in others))
    if first.source is None:
        return _Value(result)
    if name in ("copy", "stop_gradient"):
        changes = first.changes
    elif name == "reshape" and equation.params["dimensions"] is None:
        changes = first.changes.reshaped(first.array.shape, result.shape)
    elif name == "dynamic_update_slice":
        box, *corner = _arrays(others)
        changes = first.changes | _in_boxes(dict(enumerate(corner)), box.shape, result.shape)
    elif name.split("-")[0] == "scatter":
        numbers, (indices, updates) = equation.params["dimension_numbers"], _arrays(others)
        changes = first.changes | _scattered(numbers, indices, updates, result.shape)
    else:
        return _Value(result)
    return _Value(result, first.source, changes)


def _scattered(numbers: Any, indices: Array, updates: Array, shape: tuple[int, ...]) -> Changes:
    if not updates.size:
        return Changes()
    widths = (updates.shape[axis] for axis in numbers.update_window_dims)
    narrow = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    box = tuple(1 if axis in narrow else next(widths) for axis in range(len(shape)))
    axes = enumerate(numbers.scatter_dims_to_operand_dims)
    return _in_boxes({axis: indices[..., i] for i, axis in axes}, box, shape)


def _in_boxes(corners: dict[int, Any], box: tuple[int, ...], shape: tuple[int, ...]) -> Changes:
    """A write that is out of range is dropped, or else moved to the nearest end."""
    if not math.prod(shape):
        return Changes()

    def coordinate(axis: int) -> Array | None:
        if axis not in corners or box[axis] != 1:
            return None
        index = jnp.ravel(corners[axis])
        if jnp.issubdtype(index.dtype, jnp.signedinteger):
            index = jnp.maximum(index, 0)
        last = min(shape[axis] - 1, np.iinfo(index.dtype).max)
        return jnp.minimum(index, last).astype(jnp.uint32)

    coordinates, entry = tuple(map(coordinate, range(len(shape)))), None
    if all(x is not None and len(x) == 1 for x in coordinates):
        entry = Entry(
            corner=tuple(jnp.reshape(corners[i], ()) for i in range(len(shape))), shape=shape
        )
    return Changes(places=(Places(coordinates=coordinates, entry=entry),))


def _turn(body: Any, consts: Any, carry: Any, rest: Any, first: Sequence[_Value]) -> Any:
    """One turn's outputs, and the changes to each array of the carry that is watched."""
    watched = {i: len(consts) + i for i, x in enumerate(first) if x.source is not None}
    outputs, changes, _ = with_changes(body, [*consts, *carry, *rest], watched)
    return outputs, {i: _plain(x) for i, x in changes.items()}


def _plain(changes: Changes) -> Changes:
    """With no more than a loop or a branch needs to hand out."""
    return changes.replace(places=tuple(x.replace(entry=None) for x in changes.places))


def _after(first: Sequence[_Value], last: Sequence[Array], changes: Any) -> list[_Value]:
    return [
        _Value(new, old.source, old.changes | changes.get(i, Changes()))
        for i, (old, new) in enumerate(zip(first, last, strict=True))
    ]


def _scan(operands: list[_Value], params: Any) -> list[_Value]:
    fixed, carried = scan_counts(params)
    consts, first = _arrays(operands[:fixed]), operands[fixed : fixed + carried]

    def turn(carry: Any, rows: Any) -> Any:
        outputs, changes = _turn(params["jaxpr"], consts, carry, rows, first)
        return outputs[:carried], (outputs[carried:], changes)

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    rows = _arrays(operands[fixed + carried :])
    last, (stacks, changes) = lax.scan(turn, _arrays(first), rows, **options)
    merged = {i: _of_all_turns(x) for i, x in changes.items() if params["length"]}
    return [*_after(first, last, merged), *map(_Value, stacks)]


def _of_all_turns(stack: Changes, turns: Array | None = None) -> Changes:
    """From changes with an axis of turns in front, of which only the first `turns` may count."""

    def listed(places: Places) -> Places:
        sizes = [x.shape[1] for x in places.coordinates if x is not None]
        count = turns * sizes[0] if sizes and turns is not None else None
        return Places(coordinates=jax.tree.map(jnp.ravel, places.coordinates), count=count)

    flag = None if stack.flag is None else stack.flag.any()
    return stack.replace(places=tuple(map(listed, stack.places)), flag=flag)


def _while(operands: list[_Value], params: Any) -> list[_Value]:
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    consts, first = _arrays(operands[:fixed]), operands[fixed:]

    def turn(carry: Any) -> Any:
        return _turn(params["body_jaxpr"], consts[tested:], carry, (), first)

    def goes_on(loop: Any) -> Array:
        return jaxpr_as_fun(params["cond_jaxpr"])(*consts[:tested], *loop[0])[0]

    def logged_turn(loop: Any) -> Any:
        (carry, log, turns), last_row = loop, np.uint32(_MOST_TURNS - 1)
        carry, changes = turn(carry)
        log = jax.tree.map(
            lambda rows, x: stored(rows, x, jnp.minimum(turns, last_row)), log, changes
        )
        return carry, log, turns + 1

    forms = jax.eval_shape(turn, _arrays(first))[1]
    empty = jax.tree.map(lambda x: jnp.zeros((_MOST_TURNS, *x.shape), x.dtype), forms)
    last, log, turns = lax.while_loop(goes_on, logged_turn, (_arrays(first), empty, jnp.uint32(0)))
    merged = {}
    for i, changes in log.items():
        if changes.is_everywhere:
            merged[i] = Changes(flag=turns > 0)
        elif changes.places or changes.flag is not None:
            logged = _of_all_turns(changes, jnp.minimum(turns, _MOST_TURNS))
            merged[i] = logged | Changes(flag=turns > _MOST_TURNS)
    return _after(first, last, merged)


def _cond(operands: list[_Value], params: Any) -> list[_Value]:
    """Each branch gives its own changes, and blanks in the place of the others'."""
    (which, *given), branches = operands, params["branches"]
    fresh = [_Value(x.array, None if x.source is None else i) for i, x in enumerate(given)]
    sources: list[list[int | None]] = []

    def branch(jaxpr: Any) -> tuple[list[Array], list[Changes]]:
        results = _evaluated(jaxpr, fresh, Uses())
        sources.append([x.source for x in results])
        return _arrays(results), [_conditional(x.changes) for x in results]

    forms = [jax.eval_shape(functools.partial(branch, x))[1] for x in branches]
    homes = [_home(own) for own in zip(*sources, strict=True)]

    def with_blanks(number: int) -> Callable[[], Any]:
        def run() -> Any:
            every = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), forms)
            arrays, every[number] = branch(branches[number])
            return arrays, every

        return run

    arrays, every = lax.switch(which.array, [*map(with_blanks, range(len(branches)))])
    results = []
    for i, (array, home) in enumerate(zip(arrays, homes, strict=True)):
        if home is None or given[home].array.shape != array.shape:
            results.append(_Value(array))
            continue
        others = [number for number in range(len(branches)) if sources[number][i] != home]
        replacing = (Changes(flag=which.array == number) for number in others)
        writing = (own[i] for number, own in enumerate(every) if number not in others)
        changes = union([given[home].changes, *replacing, *writing])
        results.append(_Value(array, given[home].source, changes))
    return results


def _home(sources: Sequence[int | None]) -> int | None:
    return next((x for x in sources if x is not None), None)


def _conditional(changes: Changes) -> Changes:
    """In a form whose blank names next to nothing."""
    if changes.is_everywhere:
        return Changes(flag=jnp.bool_(True))
    places = (
        x.replace(count=jnp.uint32(x.length)) if x.count is None and x.length > _FEW else x
        for x in _plain(changes).places
    )
    return changes.replace(places=tuple(places))


_FLOW = {"scan": _scan, "while": _while, "cond": _cond}
