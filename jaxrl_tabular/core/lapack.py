"""Keeps LAPACK's calls from being batched, which can deadlock XLA on a CPU.

jaxlib splits a batch of matrices into tasks for XLA's thread pool, and waits for them in a thread
of that same pool. Once every thread of the pool waits so, none is left for the tasks. Two such
calls at once are enough on two cores. A single matrix is worked on in the calling thread.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import JaxprEqn, Primitive

_PRIMITIVES = {x for x in vars(lax.linalg).values() if isinstance(x, Primitive)} - {
    lax.linalg.lu_pivots_to_permutation_p  # XLA's own code, and on vectors
}


def one_matrix_at_a_time(equation: JaxprEqn) -> Callable[..., Any] | None:
    """A substitute for an equation of linear algebra, for `jaxprs.rewritten`."""
    if equation.primitive not in _PRIMITIVES:
        return None
    batched = functools.partial(equation.primitive.bind, **equation.params)
    each = sequential_vmap(lambda *operands: batched(*operands))
    for _ in range(max(jnp.ndim(atom.aval) for atom in equation.invars) - 2):  # type: ignore[arg-type]
        each = jax.vmap(each)

    # Reverse mode cannot pass through `sequential_vmap`.
    @jax.custom_jvp
    def sequential(*operands: Array) -> Any:
        return each(*operands)

    sequential.defjvp(lambda primals, tangents: jax.jvp(batched, primals, tangents))
    return sequential
