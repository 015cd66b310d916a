import dataclasses
import gc
import os

import jax
import matplotlib.pyplot as plt
import pytest

from jaxrl_tabular.compiler import cpu

jax.config.update("jax_numpy_rank_promotion", "raise")

# The suite's time is nearly all compiling. test_engines also runs XLA's default settings.
FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
FLAGS += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
plt.switch_backend("agg")
gc.set_threshold(200_000)
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def narrow_kernels(monkeypatch):
    """They compile sooner. The tests that start a process compare them with the full width."""
    full = cpu.host_target
    monkeypatch.setattr(
        cpu, "host_target", lambda: dataclasses.replace(full(), width=min(full().width, 16))
    )


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture
def optimised():
    """For tests that depend on how XLA rounds, or on its speed."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.thorough)])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[pytest.param("scan", marks=pytest.mark.thorough), "fused"])
def engine(request):
    return request.param
