"""Where a step is said to change a table, against where it really does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_tabular.engines.changes.spread import spread
from jaxrl_tabular.engines.changes.writes import with_changes

MEMORY = np.random.default_rng(0).random((2, 100, 3), np.float32)


def bump(memory, state, side=0):
    return memory.at[side, state, 1].add(1)


def bump_several(memory, count):
    return lax.fori_loop(0, count, lambda i, x: bump(x, i + 10), memory)


def flat(memory, n):
    return lax.dynamic_update_slice(memory.ravel(), jnp.ones(1), [7 * n]).reshape(memory.shape)


def branch(memory, n):
    return lax.cond(n > 5, bump, lambda x, n: bump(x, n + 20, 1), memory, n)


def now_and_then(memory, n):
    return lax.cond(n > 5, lambda x: x[::-1] + 1, lambda x: x, bump(memory, n))


def loops_in_loops(memory, n):
    return lax.fori_loop(0, 2, lambda i, x: bump_several(x, n % 4 + i), memory)


# With the most rows that may be named, for the numbers 3 and 70
WRITES = {
    "an entry": (bump, 1, 1),
    "from the end": (lambda x, n: bump(x, -n), 1, 1),
    "out of range": (lambda x, n: x.at[0, 2 * n, 1].add(1, mode="clip"), 1, 1),
    "a flat index": (flat, 1, 1),
    "a row": (lambda x, n: x.at[1, n].set(0), 1, 1),
    "several": (lambda x, n: bump(x, n + jnp.arange(4)), 4, 4),
    "a column": (lambda x, n: bump(x, slice(None)), 100, 100),
    "either of two": (lambda x, n: jnp.where(n > 5, bump(x, n), bump(x, n + 1)), 2, 2),
    "a branch": (branch, 2, 2),
    "all now and then": (now_and_then, 1, 100),
    "a fixed loop": (lambda x, n: bump_several(x, 6), 6, 6),
    "a loop of any length": (bump_several, 3, 100),
    "loops in loops": (loops_in_loops, 5, 4),
    "all": (lambda x, n: 0.5 * x, 100, 100),
    "none": (lambda x, n: x, 0, 0),
}
# With whether each row of the table follows from one state's entries
TABLES = {
    "a mean": (lambda x: x.mean(axis=0), True),
    "slices": (lambda x: jnp.maximum(x[0, 2:], x[1, 2:] - 9), True),
    "a softmax": (lambda x: jax.nn.softmax(x.transpose(1, 0, 2).reshape(100, 6)), True),
    "joined": (lambda x: jnp.concatenate([x[0], x[1]], axis=1), True),
    "centred": (lambda x: x[0] - x.mean(), False),
    "reversed": (lambda x: x[0, ::-1], False),
}


def named_entries(changes, shape):
    named = np.full(shape, changes.is_total or bool(changes.flag))
    for places in changes.places:
        for i in range(places.length if places.count is None else places.count):
            named[tuple(slice(None) if x is None else int(x[i]) for x in places.coordinates)] = True
    return named


def followed(write, table):
    @jax.jit
    def function(memory, n):
        (after,), changes, _ = with_changes(jax.make_jaxpr(write)(memory, n), [memory, n], {0: 0})
        return after, spread(jax.make_jaxpr(table)(memory), [changes[0]])[0]

    return function


def count_of_rows_named(function, write, table, n):
    after, changes = function(MEMORY, n)
    np.testing.assert_array_equal(after, jax.jit(write)(MEMORY, n))
    differs = np.asarray(table(after) != table(jnp.asarray(MEMORY)))
    named = named_entries(jax.device_get(changes), differs.shape)
    assert not (differs & ~named).any()
    return named.any(axis=1).sum()


@pytest.mark.parametrize("name", WRITES)
def test_every_write_is_named_and_little_else(name):
    (write, *most), table = WRITES[name], TABLES["a mean"][0]
    function = followed(write, table)

    for n, rows in zip((3, 70), most, strict=True):
        assert count_of_rows_named(function, write, table, n) <= rows


@pytest.mark.parametrize("name", TABLES)
def test_a_change_spreads_to_the_rows_that_follow_from_it(name):
    table, is_by_rows = TABLES[name]

    assert count_of_rows_named(followed(flat, table), flat, table, 3) == (1 if is_by_rows else 100)
