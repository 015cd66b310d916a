"""Quick and optimised code give the same bits, and a routine is optimised once that pays."""

import contextlib
import itertools
import math
import time

import jax
import numpy as np
import pytest
from checking import checking
from processes import python

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch import ffi, routine, tiers
from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.compiler.routines import floats, scratch, spend, unordered
from jaxrl_tabular.core import disk_cache

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the handler is for a CPU")
_salts = itertools.count()


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """Those that are made from now on. Routines are new to the process and to the cache."""
    made, kernel_module, for_cpu = [], cpu.kernel_module, routine._for_cpu
    salt = f"\n; {next(_salts)}"

    def salted(loop):
        return routine.replace(for_cpu(loop), text=for_cpu(loop).text + salt)

    def noted(loop, processor, build):
        made.append(build.name)
        return kernel_module(loop, processor, build)

    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path))
    monkeypatch.delenv(tiers.VARIABLE, raising=False)
    monkeypatch.setattr(cpu, "kernel_module", noted)
    monkeypatch.setattr(routine, "_for_cpu", salted)
    routine._code.cache_clear()
    yield made
    routine._code.cache_clear()


def reductions(count, x, out):
    total, product, positive, carried, largest = 1.0, 1.0, 0, 0.0, -math.inf
    for i in unordered(1, count):
        total += x[i]
        largest = max(largest, x[i])
        if x[i] < 0:
            continue
        positive += 1
        product *= 1 + x[i] / 1024
    for i in unordered(1, count):
        carried = carried + x[i]
    out[0], out[1], out[2], out[3] = total, product, largest, carried
    return positive


def in_blocks(operation, first, terms):
    for width in 16, 4:
        if whole := len(terms) // width * width:
            partials = operation.accumulate(terms[:whole].reshape(-1, width))[-1]
            while len(partials) > 1:
                partials = operation(*np.split(partials, 2))
            first, terms = operation(first, partials[0]), terms[whole:]
    return operation.accumulate([first, *terms])[-1]


@pytest.mark.parametrize("processor", ["native", "scalar"])
@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize("tier", ["quick", "optimised"])
def test_an_unordered_loop_has_one_order(tier, is_checked, processor, monkeypatch, builds):
    monkeypatch.setenv(tiers.VARIABLE, tier)
    monkeypatch.setenv("JAXRL_TABULAR_CPU", processor)
    x = np.random.default_rng(0).normal(size=1000) * np.logspace(-3, 1, 1000)
    for count in *range(40), 1000:
        with checking() if is_checked else contextlib.nullcontext():
            positive, (found,) = run(reductions, count, x, to_fill((4,), np.dtype(float)))
        terms = x[1:count]
        assert positive == (terms > 0).sum()
        assert found.tolist() == [
            in_blocks(np.add, 1.0, terms),
            in_blocks(np.multiply, 1.0, np.where(terms < 0, 1, 1 + terms / 1024)),
            terms.max(initial=-np.inf),
            np.cumsum([0, *terms])[-1],
        ]
    assert builds == [f"{tier.upper()}_ROUTINE"]


def running_sums(count, x, out):
    total, stopped = 0.0, 0.0
    for i in unordered(0, count):
        total += x[i]
        out[i] = total
    for i in unordered(0, count):
        if x[i] > 20:
            break
        stopped += x[i]
    return int(stopped)


def test_an_unordered_loop_may_read_its_sum_or_stop_early():
    x = np.arange(50.0)
    stopped, (found,) = run(running_sums, 50, x, to_fill((50,), x.dtype))
    assert (stopped, found.tolist()) == (210, x.cumsum().tolist())


def extremes(x, out):
    low = high = x[0]
    for i in unordered(0, 64):
        low, high = min(low, x[i]), max(high, x[i])
    out[0], out[1], out[2], out[3] = low, high, min(x[0], x[1]), max(x[1], x[0])
    return 0


@pytest.mark.parametrize("tier", ["quick", "optimised"])
def test_the_sign_of_an_extreme_zero_is_fixed(tier, monkeypatch):
    monkeypatch.setenv(tiers.VARIABLE, tier)
    _, (found,) = run(extremes, np.tile([0.0, -0.0], 32), to_fill((4,), np.dtype(float)))
    assert np.signbit(found).tolist() == [True, False, False, True]


def costly(turns, x, out):
    out[0] = 0.0
    for _ in range(turns):
        with scratch():
            room = floats(100_000)
            room[0] = x
            out[0] += room[0]
            spend(100_000)
    return turns


def product(turns, x):
    return run(costly, turns, x, to_fill((1,), np.dtype(np.float32)))[1][0][0]


BOTH = ["QUICK_ROUTINE", "OPTIMISED_ROUTINE"]


def test_little_work_is_not_optimised_and_much_work_is_in_the_same_call(builds):
    assert (product(2, np.float32(3)), builds) == (6, ["QUICK_ROUTINE"])
    assert (product(10_000, np.float32(3)), builds) == (30_000, BOTH)


def test_many_calls_that_spend_nothing_are_optimised(builds):
    assert {product(0, np.float32(3)) for _ in range(5000)} == {0}
    assert builds == BOTH


@pytest.mark.parametrize("repeated", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_a_routine_is_optimised_within_one_jitted_call(repeated, builds):
    x = np.arange(500, dtype=np.float32)
    np.testing.assert_array_equal(jax.jit(repeated(lambda x: product(3, x)))(x), 3 * x)
    assert builds == BOTH


def test_quick_code_finishes_the_work_if_it_cannot_be_optimised(monkeypatch, caplog):
    def failing(_):
        raise RuntimeError("no optimiser")

    monkeypatch.setattr(tiers.Code, "optimise", failing)
    assert jax.jit(lambda x: product(1000, x))(np.float32(2)) == 2000
    assert "no optimiser" in caplog.text


def test_a_routine_is_optimised_within_a_batch_that_xla_has_no_part_in(builds):
    x = np.arange(500, dtype=np.float32)
    (call,) = (
        x for x in jax.make_jaxpr(jax.vmap(lambda x: product(3, x)))(x).eqns if "call" in x.params
    )
    integers = np.array([[0, 3]], np.int32)
    parameters = (call.params[name] for name in ("call", "batch"))
    np.testing.assert_array_equal(routine._on_host(*parameters, integers, x)[0][:, 0], 3 * x)
    assert builds == BOTH


def test_ctrl_c_is_not_lost_while_xla_has_a_routine_optimised(monkeypatch, builds, interruptible):
    optimise, interrupts = tiers.Code.optimise, [KeyboardInterrupt]

    def interrupted_once(code):
        if interrupts:
            raise interrupts.pop()
        optimise(code)

    monkeypatch.setattr(tiers.Code, "optimise", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        jax.jit(lambda x: product(1000, x))(np.float32(2)).block_until_ready()
        for _ in range(1000):
            time.sleep(0.01)
    assert builds == BOTH


def test_an_unknown_tier_is_refused(monkeypatch):
    monkeypatch.setenv(tiers.VARIABLE, "fast")
    with pytest.raises(ValueError, match="JAXRL_TABULAR_TIER must be auto, quick or optimised"):
        product(1, np.float32(1))


SOME_WORK = """
import sys, jax, numpy as np
from jaxrl_tabular.compiler.launch import ffi
from jaxrl_tabular.core.compiling import cached_jit
sys.path.append(sys.argv[1])
from test_tiers import product

result = cached_jit(product, static=(0,))(int(sys.argv[2]), np.float32(1))
print(result, *(code.is_quick for code in ffi._codes.values()))
"""


@pytest.mark.thorough
def test_the_work_of_processes_adds_up(request):
    """All but the first take their executable from the cache."""
    product(0, np.float32(1))
    turns = [*ffi._codes.values()][-1].entry.allowance[0] * 9 // 10 // 100_000
    found = [python(SOME_WORK, request.path.parent, turns) for _ in range(6)]
    assert found == [[f"{turns}.0", "True"]] * 5 + [[f"{turns}.0", "False"]]


@pytest.mark.thorough
def test_a_later_process_loads_optimised_code_for_little_work(request):
    assert python(SOME_WORK, request.path.parent, 10_000) == ["10000.0", "False"]
    assert python(SOME_WORK, request.path.parent, 1) == ["1.0", "False"]


AMID_OPTIMISING = """
import sys, threading, time, jax, numpy as np
from jaxrl_tabular.compiler.launch import tiers
sys.path.append(sys.argv[1])
from test_tiers import product

optimise, has_begun = tiers.Code.optimise, threading.Event()
tiers.Code.optimise = lambda code: (has_begun.set(), time.sleep(0.3), optimise(code))
large = jax.numpy.ones((300, 300))  # So that XLA does not run it on this thread
result = jax.jit(lambda x: jax.vmap(lambda y: product(1000, y))((x @ x)[0]))(large)
has_begun.wait()
print(result.is_ready())
"""


@pytest.mark.thorough
def test_a_script_may_end_while_xla_has_a_routine_optimised(request):
    assert python(AMID_OPTIMISING, request.path.parent) == ["False"]


EVERYTHING = """
import hashlib, jax, numpy as np, jaxrl_tabular as jt
jax.config.update("jax_enable_x64", True)

def show(result):
    content = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(result))
    print(hashlib.sha256(content).hexdigest())

rng = np.random.default_rng(0)
chances = rng.dirichlet(np.ones(103), (103, 3))
models = [
    jt.from_dense(chances, rng.normal(size=(103, 3)), discount=0.99, layout="SAS"),
    jt.envs.garnet(0, 700, 4, 5, discount=0.999),
    jt.from_gymnasium("FrozenLake8x8-v1", discount=0.99),
    jt.from_gymnasium("CliffWalking-v1", discount=1.0),
]
for mdp in models:
    show(best := jt.solve(mdp))
    show(jt.evaluate(mdp, best.policy))
    show(jt.occupancy(mdp, best.policy))
    show(jt.value_iteration(mdp))
    show(jt.finite_horizon(mdp, horizon=9, temperature=0.3))
    results = jt.sweep(lambda: (mdp, jt.QLearning()), {}, seeds=19, steps=3000, tables=True)
    show([x.values for x in results.data_vars.values()])
for mdp in models[:2]:
    show(jt.soft_value_iteration(mdp, temperature=0.1))
    show(jt.average_reward(mdp))
"""


@pytest.mark.thorough
def test_planners_and_sweeps_give_the_same_bits_in_both_tiers():
    quick, optimised = (python(EVERYTHING, JAXRL_TABULAR_TIER=x) for x in ("quick", "optimised"))
    assert len(set(quick)) > 20
    assert quick == optimised
