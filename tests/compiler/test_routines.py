"""A compiled routine does what the same Python does."""

import math
import signal
import threading
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from interpreting import interpreted

from jaxrl_tabular.compiler.launch import routine
from jaxrl_tabular.compiler.routines import (
    Record,
    filled,
    flags,
    floats,
    in_parallel,
    ints,
    like,
    scratch,
    spend,
    spent,
    unordered,
)

LIMIT = 3


class Tally(Record):
    count: int
    total: float

    def add(self, amount):
        self.count += 1
        self.total += amount


def halves(x):
    if x < 0:
        return 0.0, -1
    return x / 2, 1


def control(size, x, scale, out):
    tallies, found = like(Tally(count=0, total=0.0), 2), 0
    tallies[0] = Tally(count=0, total=0.0)
    tallies[1] = replace(tallies[0], total=scale)
    for i in range(size - 1, -1, -1):
        if x[i] > LIMIT or not -LIMIT <= x[i] < math.inf:
            continue
        half, sign = halves(x[i])
        tallies[i % 2].add(half if sign > 0 and i // 3 != 1 else -abs(x[i]))
        if tallies[0].count > size // 4:
            break
    while found < size and x[found] != x[size - 1]:
        found += 1
    out[0], out[1] = tallies[0].total, math.sqrt(math.exp(tallies[1].total)) + math.log(scale)
    out[2] = max(min(x[0], x[1], 0), -1) + (x[2] > 0)
    return found


def memory(size, x, scale, out):
    """It passes the stack and the arena, so it needs all three kinds of memory."""
    kept, total = filled(ints(size), size, 7), 0.0
    for count in range(3):
        with scratch():
            length = 40 + count * count * 2_500_000
            wide, marks = filled(floats(length), length, scale), filled(flags(length), length, True)
            total += wide[length - 1] * marks[length - 1] + wide[length // 2 :][1]
    for i in unordered(0, size):
        total += kept[i] * (x[i] > 0)
    filled(out, 3, total)
    return 0


def _largest(x, out, start, end):
    largest = 0.0
    for i in range(start, end):
        out[i % 3], largest = 1.0, max(largest, abs(x[i]))
    return largest


def threads(size, x, scale, out):
    before = spent()
    out[0] = scale * in_parallel(_largest, size, 10_000_000, x, out)
    return spent() - before


def arguments(x):
    return len(x), x, np.float32(1.5), jax.ShapeDtypeStruct((3,), np.float32)


@pytest.mark.parametrize("function", [control, memory, threads])
def test_plain_traced_and_batched_calls_agree_with_python(function):
    batch = 2 * np.random.default_rng(0).normal(size=(2, 3, 40)).astype(np.float32)
    batch[0, 0, 1] = batch[0, 1, 7] = np.nan if function is not control else np.inf

    def call(x):
        return routine.run(function, *arguments(x))

    statuses, (outputs,) = jax.jit(jax.vmap(jax.vmap(call)))(batch)
    for index in np.ndindex(2, 3):
        status, (output,) = call(batch[index])
        assert status == statuses[index]
        np.testing.assert_array_equal(output, outputs[index])
    expected = interpreted(function, *arguments(batch[index])) if function is not memory else (0, 0)
    assert status == expected[0]
    sums = 9 + 7 * (batch[index] > 0).sum()
    np.testing.assert_allclose(output, sums if function is memory else expected[1][0], rtol=1e-6)
    assert function is not threads or np.isnan(outputs[0, 0, 0])


def test_another_device_hands_a_batch_to_the_host(monkeypatch):
    x, scales = np.linspace(-1, 2, 40, dtype=np.float32), np.float32([[1, 2, 3], [4, 5, 6]])

    def call(scale):
        return routine.run(control, 40, x, scale, jax.ShapeDtypeStruct((3,), np.float32))

    expected = jax.vmap(jax.vmap(call))(scales)

    def bind(*operands, batch, **params):
        return routine._elsewhere(*operands, batch=batch, **params)

    jaxpr = jax.make_jaxpr(jax.vmap(jax.vmap(call)))(scales)
    monkeypatch.setattr(routine._routine_p, "bind", bind)
    found = jax.jit(partial(jax.core.eval_jaxpr, jaxpr.jaxpr, jaxpr.consts))(scales)
    jax.tree.map(np.testing.assert_array_equal, found, jax.tree.leaves(expected))


def greedy_for_memory(shift):
    count = 1
    for _ in range(shift):
        count *= 2
    return 0 + (filled(floats(count), 1, 1.0)[0] > 0)


def test_running_out_of_memory_is_reported():
    assert routine.run(greedy_for_memory, 4)[0] == 1
    with pytest.raises(MemoryError):
        routine.run(greedy_for_memory, 56)
    assert jax.jit(lambda x: routine.run(greedy_for_memory, x)[0])(56) == routine.OUT_OF_MEMORY


def spin(turns):
    for _ in range(turns):
        for _ in range(turns):
            spend(1)
    return 1


def test_ctrl_c_stops_a_plain_call(interruptible):
    assert routine.run(spin, 1)[0] == 1
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    started = time.perf_counter()
    with pytest.raises(KeyboardInterrupt):
        routine.run(spin, 1_000_000)
    assert time.perf_counter() - started < 30  # It would take most of an hour.
