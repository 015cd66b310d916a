"""Threads, forks, and the limits that the process is under."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from oracles import Model, PlainQ, loop
from processes import needs_posix

import jaxrl_tabular as jt
from jaxrl_tabular.core import cgroups, machine

TESTS = Path(__file__).parents[1]


class Solving(PlainQ):
    """Two solves that can run at once, of which one is a batch. Together they multiply by 1."""

    def update(self, memory, transition, key):
        matrix = (2 + transition.reward) * jnp.eye(30)
        one = jnp.linalg.solve(matrix, jnp.ones(30))[0]
        many = jnp.linalg.inv(jnp.stack([jnp.eye(30) / (2 + transition.reward)] * 40))[7, 0, 0]
        return super().update(memory, transition, key) * (one * many)


def sweep_with_linear_algebra():
    def volume(run):
        return jnp.linalg.slogdet(run.step * jnp.eye(40))[1]

    options = {"seeds": 32, "steps": 100, "metrics": [volume], "tables": True}
    results = jt.sweep(lambda: (loop(0.5, 2.0), Solving()), {}, **options)
    np.testing.assert_allclose(results["q"], 4 * (1 - 0.95**100), rtol=1e-5)
    np.testing.assert_allclose(results["volume"][:, -1], 40 * np.log(100), rtol=1e-5)


@pytest.mark.thorough
def test_linear_algebra_in_a_learner_does_not_deadlock():
    script = "from core import test_machine; test_machine.sweep_with_linear_algebra()"
    environment = os.environ | {"JAXRL_TABULAR_THREADS": str(os.cpu_count())}
    subprocess.run(
        [sys.executable, "-c", script], cwd=TESTS, env=environment, check=True, timeout=120
    )


def test_a_gradient_passes_through_linear_algebra():
    class Inverting(PlainQ):
        def update(self, memory, transition, key):
            root = jnp.linalg.cholesky(self.step_size * jnp.eye(2))
            return memory + jnp.linalg.solve(root @ root.T, jnp.ones(2))[0]

    def q(size):
        learner = Inverting(step_size=size)
        return jt.train(loop(0.5), learner, steps=3, metrics=(), engine="scan").q[0, 0]

    np.testing.assert_allclose(jax.value_and_grad(q)(0.5), [3 / 0.5, -3 / 0.5**2], rtol=1e-5)


FORKING = """
import multiprocessing

def sweep(_=None):
    import jaxrl_tabular as jt
    mdp = jt.from_outcomes([[[(1, 0, 1, False)]]], discount=0.5)
    results = jt.sweep(lambda: (mdp, jt.QLearning()), {}, seeds=1, steps=2, metrics="reward")
    return float(results["reward"][0, -1])

def in_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply(sweep)
        except RuntimeError as error:
            return error

import jax
print(in_child(), jax.numpy.ones(3).sum(), in_child(), sweep(), in_child(), sweep(), sep="\\n")
"""


@pytest.mark.thorough
@needs_posix
def test_a_forked_child_works_unless_jax_had_started_and_then_says_so():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, timeout=120)
    early, _, unimported, parent, late, again = done.stdout.decode().splitlines()
    assert early == parent == again == "2.0"
    assert 'get_context("spawn")' in late and late == unimported


def test_workers_have_the_callers_jax_settings():
    def settings():
        config = jax.config
        return config.jax_disable_jit, config.jax_debug_nans, config.jax_default_matmul_precision

    with jax.disable_jit(), jax.debug_nans(True), jax.default_matmul_precision("highest"):
        assert machine.concurrently(settings) == [(True, True, "highest")]
    assert machine.concurrently(settings) == [(False, False, None)]


class Spoiling(PlainQ):
    def update(self, memory, transition, key):
        return memory.at[transition.state, transition.action].set(jnp.log(-self.step_size))


def test_debug_nans_finds_a_learners_nan_and_none_of_the_librarys(engine):
    mdp = Model.random(0).mdp()
    expected = jt.train(mdp, PlainQ(), steps=50, engine=engine)
    with jax.debug_nans(True):
        np.testing.assert_equal(
            jt.train(mdp, PlainQ(), steps=50, engine=engine).metrics, expected.metrics
        )
        with pytest.raises(FloatingPointError, match="nan"):
            jt.train(mdp, Spoiling(), steps=5, metrics=(), engine=engine)


def test_under_disable_jit_a_learner_sees_numbers_and_makes_the_usual_run():
    class Watched(PlainQ):
        def update(self, memory, transition, key):
            if not isinstance(transition.reward, jax.core.Tracer):
                rewards.append(float(transition.reward))
            return super().update(memory, transition, key)

    mdp, rewards, options = Model.random(0).mdp(), [], {"steps": 3, "metrics": ["reward"]}
    usual = jt.train(mdp, Watched(), **options)
    with jax.disable_jit():
        np.testing.assert_array_equal(jt.train(mdp, Watched(), **options).q, usual.q)
    np.testing.assert_allclose(np.cumsum(rewards), usual.metrics["reward"], rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_a_sweep_under_disable_jit_is_the_usual_one(engine):
    def sweep():
        pair = Model.random(0).mdp(), jt.SarsaLambda()
        return jt.sweep(lambda: pair, {}, seeds=2, steps=3, tables=True, engine=engine)

    with jax.disable_jit():
        found = sweep()
    xarray.testing.assert_allclose(found, sweep(), atol=1e-4)


GB = 10**9
VERSION_2 = {
    "cgroup": "0::/slurm/job/step",
    "mountinfo": "1 0 0:1 / {root}/all rw shared:4 - cgroup2 cgroup2 rw",
    "all/slurm/job/memory.max": 3 * GB,
    "all/slurm/job/memory.current": 2 * GB,
    "all/slurm/job/memory.stat": f"anon {GB}\nactive_file {GB // 4}\ninactive_file {GB // 4}",
    "all/slurm/job/step/memory.max": "max",
    "all/slurm/cpu.max": "50000 100000",
    "all/slurm/job/step/cpu.max": "max 100000",
}
VERSION_1 = {
    "cgroup": "4:memory:/docker/a/job\n2:cpu,cpuacct:/docker/a\n0::/",
    "mountinfo": "1 0 0:1 /docker/a {root}/memory rw - cgroup cgroup rw,memory\n"
    "2 0 0:2 /docker/a {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/job/memory.limit_in_bytes": 2 * GB,
    "memory/job/memory.usage_in_bytes": GB,
    "memory/job/memory.stat": f"total_inactive_file {GB // 2}",
    "cpu/cpu.cfs_quota_us": 100_000,
    "cpu/cpu.cfs_period_us": 100_000,
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_limits_of_control_groups_hold(files, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n".format(root=tmp_path))
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.delenv("JAXRL_TABULAR_THREADS", raising=False)
    monkeypatch.setattr(cgroups, "cpu_quota", cgroups.cpu_quota.__wrapped__)
    assert machine.thread_count() == 1 and cgroups.free_memory() == 1.5 * GB
    with pytest.raises(MemoryError, match=r"needs about 2\.0 GB"):
        machine.require_memory(2 * GB, "this")


def test_a_large_array_is_used_again_only_once_no_view_of_it_is_left():
    def large():
        return machine.aligned_empty((2**23,), np.dtype(np.uint8))

    first = large()
    first[:], address, view = 7, first.ctypes.data, first[5:].reshape(-1)[:3]
    del first
    other = large()
    other[:] = 0
    assert view.tolist() == [7, 7, 7]
    del view
    assert large().ctypes.data == address
