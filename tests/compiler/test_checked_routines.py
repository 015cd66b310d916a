"""In the checked mode a routine stops at its first fault, and says where that is."""

import inspect
import re

import jax
import numpy as np
import pytest
from checking import checking

from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.compiler.routines import (
    LANES,
    Record,
    column,
    filled,
    flags,
    flat,
    floats,
    in_parallel,
    ints,
    lanes,
    like,
    scratch,
)
from jaxrl_tabular.core.compiling import cached_jit

GIVEN, WANTED = np.arange(6, dtype=np.float32).reshape(2, 3), jax.ShapeDtypeStruct((4,), np.float32)
LARGE = 2**30


class Holder(Record):
    before: int
    items: object


def given(i, x, out):
    return x[i] > 0  # Here


def wanted(i, x, out):
    out[i] = 1.0  # Here
    return 0


def updated(i, x, out):
    filled(ints(3), 3, 0)[i] += 1  # Here
    return 0


def marked(i, x, out):
    flags(3)[i] = True  # Here
    return 0


def viewed(i, x, out):
    return x[1:][2:][i] > 0  # Here


def view_start(i, x, out):
    return x[i:][0] > 0  # Here


def in_a_record(i, x, out):
    return Holder(before=1, items=x[4:]).items[i] > 0  # Here


def of_records(i, x, out):
    holders = filled(like(Holder(before=1, items=x), 2), 2, Holder(before=1, items=x))
    return holders[i].before  # Here


def of_arrays(i, x, out):
    return filled(like(x, 2), 2, x[1:])[1][i] > 0  # Here


def in_lanes(i, x, out):
    lanes(2)[i] = 1.0  # Here
    return 0


def flattened(i, x, out):
    flat(lanes(3)[1:])[i] = 1.0  # Here
    return 0


def gathered(i, x, out):
    rows = filled(ints(LANES), LANES, 0)
    rows[LANES - 1] = i
    flat(filled(lanes(1), 1, column(lanes(1)[0], x, rows, 2)))  # Here
    return 0


def _write(out, shift, start, end):
    for i in range(start, end):
        out[i + shift] = 1.0  # Here
    return 0.0


def shared(i, x, out):
    in_parallel(_write, 3, 10_000_000, out, i)
    return 0


LENGTHS = {
    **{given: 6, wanted: 4, updated: 3, marked: 3, viewed: 3, view_start: 6, in_a_record: 2},
    **{of_records: 2, of_arrays: 5, in_lanes: 2, flattened: 2 * LANES, gathered: 3, shared: 2},
}


def place_in(function):
    lines, first = inspect.getsourcelines(function)
    (number,) = (i for i, line in enumerate(lines, first) if "# Here" in line)
    return re.escape(f"{__file__}:{number}: ")


@pytest.mark.parametrize(("function", "length"), LENGTHS.items())
def test_the_first_index_beyond_either_end_raises(function, length):
    with checking():
        for inside in 0, length - 1:
            run(function, inside, GIVEN, WANTED)
        for outside in -1, length, 2**30:
            with pytest.raises(
                IndexError, match=place_in({shared: _write}.get(function, function))
            ):
                run(function, outside, GIVEN, WANTED)


def overfilled(i, x, out):
    filled(out, i, 0.0)
    return 0


def test_the_message_has_the_numbers_and_the_callers():
    line = overfilled.__code__.co_firstlineno + 1
    message = f"(?s)index 4 is outside an array of length 4\n  called from .*routines.py:{line}\\b"
    with checking(), pytest.raises(IndexError, match=message):
        run(overfilled, 9, GIVEN, WANTED)


def assert_fails(function, argument):
    # Which of the two JAX raises depends on whether it has run the executable before.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="is outside an array"):
        function(argument)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f))])
def test_a_fault_under_a_transformation_cannot_be_missed(transform):
    """The function was traced before without checks, drops the status, and its error is caught."""
    function = transform(lambda i: run(wanted, i.max(), GIVEN, WANTED)[1][0])
    function(np.int32([0, 3, 1]))
    with pytest.raises(AssertionError, match=place_in(wanted)), checking():
        assert (function(np.int32([0, 3, 1])) == 1).any()
        assert_fails(function, np.int32([0, 4, 1]))


def test_a_fault_in_a_call_that_is_still_pending_is_not_missed():
    slow_zero, zeros = jax.jit(lambda x: (x @ x).sum().astype(int)), jax.numpy.zeros((1500, 1500))
    function, results = jax.jit(lambda i, zero: run(wanted, i + zero, GIVEN, WANTED)[0]), []
    with pytest.raises((AssertionError, ValueError), match="index 4"), checking():
        function(0, slow_zero(zeros)).block_until_ready()
        results.append(function(4, slow_zero(zeros)))


def test_each_member_of_a_batch_has_only_its_own_array():
    with pytest.raises(AssertionError, match="index 3 is outside an array of length 3"), checking():
        assert_fails(jax.vmap(lambda x: run(given, 3, x, WANTED)[0]), GIVEN)


def _first_output(i):
    return run(wanted, i, GIVEN, WANTED)[1][0][0]


def test_a_stored_executable_serves_only_its_own_mode():
    function = cached_jit(_first_output)
    assert function(np.int32(0)) == 1
    with pytest.raises(AssertionError, match="index 4"), checking():
        assert_fails(function, np.int32(4))


def allocated(i, x, out):
    floats(i)  # Here
    return 0


def narrowed(i, x, out):
    ints(1)[0] = 2 * i  # Here
    return 0


def overflowed(i, x, out):
    return i * i * i > 0  # Here


def divided(i, x, out):
    return -8 * LARGE * LARGE // i > 0  # Here


def truncated(i, x, out):
    return int(1 / i)  # Here


def rounded(i, x, out):
    return i * i + 1 > 0.5  # Here


def overwritten(i, x, out):
    (x[1:] if i > 0 else out)[0] = 1.0  # Here
    return 0


def _negative(i, start, end):
    return i


def below_zero(i, x, out):
    return in_parallel(_negative, 1, 1, i) > 0  # Here


def maybe_set(i, x, out):
    if i > 0:
        found = 1
    return found  # Here


def unset_record(i, x, out):
    holders = filled(like(Holder(before=1, items=x), 2), 1, Holder(before=1, items=x))
    return holders[i].before  # Here


def freed(i, x, out):
    kept = filled(like(x, 1), 1, x)
    with scratch():
        if i > 0:
            kept = filled(like(x, 1), 1, x)
    return kept[0][0] > 0  # Here


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (allocated, 0, -1, IndexError),
        (narrowed, 2**30 - 1, 2**30, OverflowError),
        (narrowed, -(2**30), -(2**30) - 1, OverflowError),
        (overflowed, 2**21 - 1, 2**21, OverflowError),
        (divided, 1, 0, ZeroDivisionError),
        (divided, 2, -1, OverflowError),
        (truncated, 1, 0, OverflowError),
        (rounded, 2**26, 2**27, OverflowError),
        (overwritten, 0, 1, ValueError),
        (below_zero, 0, -1, ValueError),
        (maybe_set, 1, 0, UnboundLocalError),
        (unset_record, 0, 1, IndexError),
        (freed, 0, 1, IndexError),
    ],
)
def test_other_faults(function, good, bad, error):
    with checking():
        run(function, good, GIVEN, WANTED)
        with pytest.raises(error, match=place_in(function)):
            run(function, bad, GIVEN, WANTED)


def unset(count, x, out):
    with scratch():
        gone = filled(floats(count), count, 1.0)
    out[0] = gone[count - 1]
    out[1], out[2] = floats(count)[count - 1], flat(lanes(1))[LANES - 1]
    return ints(count)[count - 1]


@pytest.mark.parametrize("count", [3, 100_000])
def test_memory_that_is_freed_or_fresh_is_poisoned(count):
    with checking():
        status, (out,) = run(unset, count, GIVEN, WANTED)
    assert status < -(2**30) and np.isnan(out).all()
