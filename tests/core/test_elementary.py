import jax
import numpy as np
import pytest
from scipy import special

from jaxrl_tabular.core import elementary
from jaxrl_tabular.core.rounding import rounded_as_written

EDGES = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    ("name", "exact", "roundings"),
    [
        ("exp", np.exp, 2),
        ("log", np.log, 2),
        ("expm1", np.expm1, 6),
        ("log1p", np.log1p, 4),
        ("tanh", np.tanh, 6),
        ("logistic", special.expit, 4),
    ],
)
def test_a_function_is_within_a_few_roundings_everywhere(name, exact, roundings, precision):
    rng, info = np.random.default_rng(0), np.finfo(precision)
    sizes = np.exp(rng.uniform(np.log(info.tiny), np.log(info.max) - 0.01, 20_000))
    span = rng.uniform(-1.02, 1.02, 20_000) * np.log(info.max)
    x = np.r_[sizes, -sizes, span, rng.normal(size=20_000), EDGES].astype(precision)
    with np.errstate(all="ignore"):
        expected = exact(np.float64(x)).astype(precision)
    found = jax.jit(rounded_as_written(getattr(elementary, name), x))(x)
    np.testing.assert_allclose(found, expected, roundings * info.eps, 2 * info.tiny)


def test_the_derivatives_of_exp_and_log():
    slopes = jax.jit(jax.grad(lambda x: elementary.exp(x[0]) + elementary.log(x[1])))
    np.testing.assert_allclose(slopes(np.float32([2, 4])), [np.exp(2), 0.25], 1e-6)
