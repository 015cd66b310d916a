"""The library in several threads at once, and in a process that ends before its work does."""

import ast
import gc
import sys

import jax
import numpy as np
import pytest
from processes import finished, python, started

from jaxrl_tabular.core.files import checked_npz
from jaxrl_tabular.core.parsing import undisturbed

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the handler is for a CPU")

FIRST_CALLS = """
import gc, sys
from concurrent.futures import ThreadPoolExecutor
import jaxrl_tabular as jt

def mdp():
    return jt.from_outcomes([[[(1.0, 0, 1.0, False)]]], discount=0.5)

def learning():
    return mdp(), jt.QLearning(step_size=1)

calls = [
    lambda: jt.solve(mdp()).values[0],
    lambda: jt.evaluate(mdp(), [0]).values[0],
    lambda: jt.finite_horizon(mdp(), horizon=2).values[0, 0],
    lambda: jt.occupancy(mdp(), [0]).sum(),
    lambda: jt.train(*learning(), steps=2, metrics=()).q[0, 0],
    lambda: jt.sweep(learning, {}, seeds=1, steps=3, metrics=(), tables=True)["q"].max(),
]
sys.setswitchinterval(1e-5)
gc.set_threshold(100)
print(*ThreadPoolExecutor(len(calls)).map(lambda call: round(float(call()), 4), calls))
"""


@pytest.mark.thorough
def test_threads_may_make_their_first_calls_at_once(tmp_path):
    for _ in "empty", "filled":
        found = python(FIRST_CALLS, JAXRL_TABULAR_CACHE=tmp_path)
        assert found == ["2.0", "2.0", "1.5", "2.0", "1.5", "1.75"]


def test_an_array_is_read_though_something_else_is_parsed_meanwhile(tmp_path):
    """The collector is where a parse gives way to other threads, so it plays their part."""
    np.savez(tmp_path / "a.npz", numbers=[1, 2, 3])

    def parse_meanwhile(phase, _):
        if sys._getframe(1).f_code is ast.parse.__code__:
            ast.parse("0")

    thresholds = gc.get_threshold()
    with checked_npz(tmp_path / "a.npz") as archive:
        gc.callbacks.append(parse_meanwhile)
        gc.set_threshold(1)
        try:
            found = archive["numbers"]
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(parse_meanwhile)
    assert found.tolist() == [1, 2, 3]


def test_the_collector_is_back_once_the_last_parse_has_ended():
    first, second = undisturbed(), undisturbed()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not gc.isenabled()
    assert gc.isenabled()


UNFINISHED = """
import atexit, sys, time, jax, jax.numpy as jnp, jaxrl_tabular as jt
from oracles import loop
kind, large = sys.argv[1], jnp.ones((600, 600))

def late_kernel(x):
    x = jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), x)
    return jt.solve(loop(0.5).replace(discount=x.mean() / 2)).values[0]

def many_solves(x):
    def add(i, total):
        return total + jt.solve(mdp.replace(discount=0.9 + i * x.mean() / 1e4)).values[0]
    return jax.lax.fori_loop(0, 30, add, 0.0)

if kind == "amid a routine":
    mdp = jt.envs.garnet(0, 30_000, 4, 5)
    result = jax.jit(many_solves)(large)
    time.sleep(0.1)
elif kind == "exported":
    allowed = jax.export.DisabledSafetyCheck.custom_call(jt.register_kernel_handler())
    if len(sys.argv) > 3:
        exported = jax.export.export(jax.jit(late_kernel), disabled_checks=[allowed])(large)
        open(sys.argv[2], "wb").write(exported.serialize())
    result = jax.export.deserialize(bytearray(open(sys.argv[2], "rb").read())).call(large)
elif kind == "from the cache":
    from jaxrl_tabular.core.compiling import cached_jit
    result = cached_jit(late_kernel)(large)
else:
    result = jax.jit(late_kernel)(large)
"""


@on_a_cpu
@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["jitted", "from the cache", "exported", "amid a routine"])
def test_a_script_may_end_before_its_computation(kind, tmp_path):
    script = UNFINISHED + "print(result.is_ready())"
    finished(started(script, kind, tmp_path / "program", "first"), 100)
    assert finished(started(script, kind, tmp_path / "program"), 60) == ["False"]


@on_a_cpu
@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["jitted", "from the cache"])
def test_an_exit_handler_gets_a_result_that_was_still_to_come(kind):
    script = "import atexit; atexit.register(lambda: print(result.item()))" + UNFINISHED
    assert [python(script, kind) for _ in range(2)] == [["2.0"]] * 2


AT_EXIT = """
import atexit, jax, jaxrl_tabular as jt
from oracles import loop

atexit.register(lambda: print(jax.jit(lambda mdp: jt.evaluate(mdp, [0]).values[0])(loop(0.5))))
jt.solve(loop(0.5))
"""


@on_a_cpu
@pytest.mark.thorough
def test_an_exit_handler_may_need_a_new_kernel():
    assert python(AT_EXIT) == ["2.0"]


UNJOINED = """
import threading, jaxrl_tabular as jt
from oracles import loop

def study():
    threading.main_thread().join()
    print(sweep()["q"].item())

def sweep():
    learning = loop(0.5), jt.QLearning(step_size=1)
    return jt.sweep(lambda: learning, {}, seeds=1, steps=2, metrics=(), tables=True)

sweep()
threading.Thread(target=study).start()
"""


@pytest.mark.thorough
def test_a_thread_may_sweep_after_the_main_one_has_ended():
    assert python(UNJOINED) == ["1.5"]
