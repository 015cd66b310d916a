"""Kernels as XLA calls them."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import python

import jaxrl_tabular as jt
from jaxrl_tabular.compiler.backends import cpu, optimiser
from jaxrl_tabular.compiler.launch import gpu, kernel, routine
from jaxrl_tabular.compiler.launch.kernel import CpuShare

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the handler is for a CPU")


def step(fixed, table):
    first, second = fixed
    return table.at[first[1] % 40].add(second)


def added(first, second, table, count=3, threads=None):
    backend, share = cpu.host_processor(), CpuShare(threads=threads)
    return kernel.repeat(step, (first, second), table, count, backend, share=share)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (70, 9), (0, 2)])
def test_each_run_of_a_nested_batch_gets_its_own_arrays(shape, threads):
    firsts = np.arange(2 * shape[0], dtype=np.int32).reshape(-1, 2)
    seconds, table = np.arange(shape[1], dtype=np.float32), np.ones(40, np.float32)

    def run(first, second):
        return added(first, second, table, threads=threads)

    found = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(firsts, seconds)
    np.testing.assert_array_equal(
        found, 1 + 3 * np.eye(40)[firsts[:, 1] % 40, None] * seconds[:, None]
    )


def test_no_steps_change_nothing():
    assert added(np.int32([0, 1]), np.float32(1), np.zeros(40, np.float32), count=0).sum() == 0


def test_calls_from_many_threads_share_the_pool_and_all_finish():
    @jax.jit
    def often(tables):
        each = jax.vmap(lambda table: added(jnp.int32([0, 1]), jnp.float32(1), table, threads=4))
        return jax.lax.fori_loop(0, 2000, lambda _, tables: each(tables), tables)[:, 1]

    results = []
    threads = [
        threading.Thread(
            target=lambda: results.append(np.asarray(often(np.zeros((200, 40))))), daemon=True
        )
        for _ in range(6)
    ]
    for action in threading.Thread.start, lambda thread: thread.join(60):
        [*map(action, threads)]
    np.testing.assert_array_equal(results, np.full((6, 200), 6000))


def test_a_kernel_that_cannot_be_compiled_is_an_error(monkeypatch, caplog):
    def failing(*_):
        raise RuntimeError("no back end")

    monkeypatch.setattr(cpu, "kernel_code", failing)
    with pytest.raises(Exception, match="could not compile a kernel"):
        kernel.repeat(lambda _, x: x + 0.731, (), np.float32(0), 1, cpu.host_processor()).item()
    assert "no back end" in caplog.text


def scaled_sum(terms, factor, total):
    total[0] = factor * (terms[0] + terms[1])
    return 1


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1), (70, 9), (0, 2)])
def test_a_gpus_host_runs_a_batch_of_routines_with_no_cpu_device(shape, threads, monkeypatch):
    """As with JAX_PLATFORMS=cuda. JAX must not be asked for a device, or for any computation."""
    terms = np.arange(2 * shape[0], dtype=np.float32).reshape(-1, 2)
    factors, total = np.arange(shape[1], dtype=np.float32), jax.ShapeDtypeStruct((1,), np.float32)
    run = jax.vmap(jax.vmap(lambda *x: routine.run(scaled_sum, *x, total), (None, 0)), (0, None))
    jaxpr = jax.make_jaxpr(run)(terms, factors)
    (call,) = (x.params for x in jaxpr.eqns if x.primitive is routine._routine_p)
    operands = np.zeros((1, 1, 1), np.int32), terms[:, None], factors[None]

    monkeypatch.setenv("JAXRL_TABULAR_THREADS", str(threads))
    monkeypatch.delattr(jax, "default_device")
    with jax.no_tracing(True), jax.no_execution(True):
        totals, status = routine._on_host(call["call"], shape, *operands)
    np.testing.assert_array_equal(totals[..., 0], np.outer(terms.sum(axis=1), factors))
    np.testing.assert_array_equal(status, np.ones(shape))


def test_a_trial_of_a_gpu_is_outside_the_users_mesh_and_transfer_guard():
    def trial():
        return repr(jnp.sin(np.zeros(2, np.float32)).sharding)

    usual = trial()
    mesh = jax.make_mesh((1,), ("runs",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        assert gpu.outcome_of(trial) == usual


def test_an_llvmlite_that_is_too_old_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(optimiser.llvm, "llvm_version_info", (20, 1, 8))
    with pytest.raises(RuntimeError, match=r"llvmlite 0\.48 or later.*upgrade numba"):
        cpu.plain_code("define void @nothing() { ret void }")


LOAD = """
import pathlib, sys, jax, jaxrl_tabular as jt
jt.register_kernel_handler()
exported = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
print(*map(float, exported.call(2.0)))
"""


@pytest.mark.thorough
def test_an_export_runs_in_another_process_with_nothing_cached(tmp_path):
    def values(reward):
        mdp = jt.from_outcomes([[[(1, 0, 1, False)]]], discount=0.5)
        mdp = mdp.replace(reward=reward * mdp.reward)
        run = jt.train(mdp, jt.QLearning(step_size=1), steps=2, metrics=(), engine="fused")
        return jt.solve(mdp).values[0], run.q[0, 0]

    allowed = jax.export.DisabledSafetyCheck.custom_call(jt.register_kernel_handler())
    exported = jax.export.export(jax.jit(values), disabled_checks=[allowed])(1.0)
    (tmp_path / "program").write_bytes(exported.serialize())
    found = python(LOAD, tmp_path / "program", JAXRL_TABULAR_CACHE="off")
    np.testing.assert_allclose(np.float32(found), [4, 3], rtol=1e-5)


COUNT_HITS = """
import jax, jaxrl_tabular as jt
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
mdp = jt.from_outcomes([[[(1, 0, 1, False)]]], discount=0.5)
run = jax.jit(lambda mdp: jt.train(mdp, jt.QLearning(step_size=1), steps=2, metrics=()).q)
hits.clear()
print(run(mdp).item(), sum(hits))
"""


@pytest.mark.thorough
def test_jaxs_persistent_cache_keeps_programs_with_kernels(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [python(COUNT_HITS, **settings) for _ in range(2)] == [
        ["1.5", "0"],
        ["1.5", "1"],
    ]
