import os

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")

# The suite's time is nearly all compiling. test_engines also runs XLA's default generator.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture
def unoptimised():
    """Compile faster, in tests that are not about how XLA rounds."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["scan", "fused"])
def engine(request):
    return request.param
