import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_tabular.core.numerics import Counter, RunningSum, pairwise_sum


@pytest.mark.parametrize("start", [2**24, 2**31 - 1, 2**32 - 1, 2**40])
def test_a_counter_passes_the_limits_of_32_bits(start):
    high, low = np.uint32(divmod(start, 2**32))
    assert Counter(low=jnp.array(low), high=jnp.array(high)).add(1).to_numpy() == start + 1


def test_a_running_sum_keeps_terms_that_float32_would_drop():
    def add_ones(total):
        return lax.fori_loop(0, 1000, lambda _, total: total.add(jnp.float32(1)), total)

    assert jax.jit(add_ones)(RunningSum.zero().add(jnp.float32(2**24))).total == 2**24 + 1000


def test_a_running_sum_that_is_infinite_stays_so():
    assert RunningSum.zero().add(jnp.inf).add(1.0).total == np.inf


@pytest.mark.parametrize("count", [0, 1, 2, 7, 9, 37])
def test_a_pairwise_sum_counts_each_term_once(count):
    assert jax.jit(pairwise_sum)(jnp.arange(1.0, count + 1)) == count * (count + 1) / 2
    assert pairwise_sum([jnp.float32(n + 1) for n in range(count)]) == count * (count + 1) / 2
    assert pairwise_sum(jnp.ones((count, 3))).tolist() == [count] * 3
