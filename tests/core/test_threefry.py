import jax
import numpy as np
import pytest

from jaxrl_tabular.core.jaxprs import equations, with_substitutes
from jaxrl_tabular.core.threefry import unrolled_bits


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_unrolled_bits_are_those_of_jax(impl):
    def draw(key):
        each = jax.vmap(lambda key: jax.random.bits(key, (5, 13), np.uint32))
        return each(jax.random.split(key, 3)), jax.random.uniform(key, (70,))

    key = jax.random.key(2**31 - 5, impl=impl)
    unrolled = with_substitutes(draw, unrolled_bits, key)

    names = {x.primitive.name for x in equations(jax.make_jaxpr(unrolled)(key))}
    assert ("random_bits" in names) == (impl == "rbg")
    jax.tree.map(np.testing.assert_array_equal, jax.jit(unrolled)(key), jax.jit(draw)(key))
