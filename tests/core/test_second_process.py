"""What one process has left in the cache must not change what the next one does."""

import enum
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import needs_posix, python

import jaxrl_tabular as jt
from jaxrl_tabular.compiler.launch import tiers
from jaxrl_tabular.core import disk_cache, machine
from jaxrl_tabular.core.compiling import cached_jit

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it needs a CPU's cache")

COUNTING = """
import sys, jax, jax.numpy as jnp, jaxrl_tabular as jt
from oracles import PlainQ, loop
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: "backend_compile" in event and compiled.append(event)
)
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path))


LINEAR_ALGEBRA = """
def matrix(table):
    return jnp.array([[2.0, 1.0], [1.0, 2.0]]) + 0 * table[0, 0]

class Solving(PlainQ):
    def update(self, memory, transition, key):
        return memory + jnp.linalg.solve(matrix(memory), jnp.full(2, 3.0))[0]

def determinant(run):
    return jnp.exp(jnp.linalg.slogdet(matrix(run.table))[1])

def eigenvalue(run):
    return jnp.linalg.eigvalsh(matrix(run.table))[0]

if sys.argv[1] == "learner":
    found = [jt.train(loop(0.5), Solving(), steps=2, metrics=()).q.item()]
else:
    options = {"seeds": 1, "steps": 2, "log_points": 1, "metrics": [determinant, eigenvalue]}
    results = jt.sweep(lambda: (loop(0.5), jt.QLearning()), {}, **options)
    found = [results[name].item(-1) for name in ("determinant", "eigenvalue")]
print(*(round(x, 3) for x in found), bool(compiled))
"""


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("learner", ["2.0"]), pytest.param("metric", ["3.0", "1.0"], marks=pytest.mark.thorough)],
)
def test_linear_algebra_runs_from_the_cache(kind, expected):
    assert python(COUNTING + LINEAR_ALGEBRA, kind) == [*expected, "True"]
    assert python(COUNTING + LINEAR_ALGEBRA, kind) == [*expected, "False"]


OWN_PRIMITIVE = """
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

increase = Primitive("increase")
increase.def_abstract_eval(lambda x: x)
batching.defvectorized(increase)
mlir.register_lowering(increase, mlir.lower_fun(lambda x: x + float(sys.argv[1]), False))

class Increasing(PlainQ):
    def update(self, memory, transition, key):
        return increase.bind(memory)

print(jt.train(loop(0.5), Increasing(), steps=2, metrics=(), engine="scan").q.item())
"""


@pytest.mark.thorough
def test_an_edit_of_a_users_lowering_rule_takes_effect():
    assert [python(COUNTING + OWN_PRIMITIVE, x) for x in (1, 3)] == [["2.0"], ["6.0"]]


@pytest.mark.thorough
def test_a_solve_is_compiled_for_each_thread_count_and_then_loaded():
    script = COUNTING + "jt.solve(jt.envs.perishable_stock(4)); print(bool(compiled))"
    found = [python(script, JAXRL_TABULAR_THREADS=count) for count in (1, 2, 1, 2)]
    assert found == [["True"], ["True"], ["False"], ["False"]]


def baking_in(setting):
    """A new function, with nothing in memory, whose result shows the setting that it has read."""
    return lambda: cached_jit(lambda x: x + setting())


def test_the_thread_count_belongs_to_a_program_on_disk_and_in_memory(monkeypatch):
    new = baking_in(machine.thread_count)
    old = new()
    for count in 1, 3, 1:
        monkeypatch.setenv("JAXRL_TABULAR_THREADS", str(count))
        assert new()(0) == old(0) == count


def variables_of_the_library():
    sources = (path.read_text() for path in Path(jt.__file__).parent.rglob("*.py"))
    names = {name for text in sources for name in re.findall(r"JAXRL_TABULAR_[A-Z_]+", text)}
    return sorted(names - {disk_cache.VARIABLE, tiers.VARIABLE})  # No program holds these two.


@pytest.mark.parametrize("variable", variables_of_the_library())
def test_every_variable_of_the_library_belongs_to_a_program(variable, monkeypatch):
    new = baking_in(lambda: int(os.environ[variable]))
    old = new()
    for value in 1, 2, 1:
        monkeypatch.setenv(variable, str(value))
        assert new()(0) == old(0) == value


def test_a_trace_from_before_a_variable_changed_is_not_used(monkeypatch):
    new = baking_in(jax.jit(lambda: len(os.environ["JAXRL_TABULAR_CPU"])))
    for value in "native", "avx2":
        monkeypatch.setenv("JAXRL_TABULAR_CPU", value)
        assert new()(0) == len(value)


LATE_FLAGS = """
import os
from jaxrl_tabular.core.compiling import cached_jit
jax.devices()
os.environ.pop("XLA_FLAGS", None)
compiled.clear()
cached_jit(lambda x: x + 1)(1.0)
print(bool(compiled))
"""


@pytest.mark.thorough
def test_xlas_flags_count_as_it_has_read_them():
    flags = "--xla_cpu_enable_fast_math=true", None, None
    found = [python(COUNTING + LATE_FLAGS, XLA_FLAGS=x) for x in flags]
    assert found == [["True"], ["True"], ["False"]]


def test_a_program_from_under_a_mesh_is_not_used_outside_it():
    def sharding():
        return cached_jit(lambda x: x + 1)(np.ones(2, np.float32)).sharding

    usual = jax.numpy.ones(2).sharding
    with jax.set_mesh(jax.make_mesh((1,), ("runs",), (jax.sharding.AxisType.Explicit,))):
        assert sharding() != usual
    assert sharding() == usual


class Factor(enum.Enum):
    TWO = 2
    THREE = 3


def test_a_member_of_an_enum_has_a_name_of_its_own():
    def scaled(factor, x):
        traces.append(factor)
        return factor.value * x

    traces = []
    assert [cached_jit(scaled, static=(0,))(x, 1) for x in [*Factor, *Factor]] == [2, 3, 2, 3]
    assert traces == [*Factor]


HOMELESS = """
import pwd
def unknown(*_):
    raise KeyError("no such user")
pwd.getpwuid = unknown
import os, sys, jaxrl_tabular as jt
from oracles import loop
os.chdir(sys.argv[1])
print(jt.bellman_backup(loop(0.5), [4.0]).item(), os.listdir())
"""


@needs_posix
@pytest.mark.parametrize("cache", [None, pytest.param("~/cache", marks=pytest.mark.thorough)])
def test_a_user_with_no_home_directory_does_without_the_cache(cache, tmp_path):
    environment = {"HOME": None, "XDG_CACHE_HOME": None, disk_cache.VARIABLE: cache}
    assert python(HOMELESS, tmp_path, **environment) == ["3.0", "[]"]
