"""Keeps a `custom_jvp` and its rule in agreement on what differs within a batch.

`vmap` settles that by the function alone, if the rule is traced only later. A rule that gives a
batch of tangents for a result that all runs share then breaks the program's shapes.
"""

from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def batched_with(inputs: list[Array], results: Any) -> Any:
    """The results, each with a first axis for every `vmap` that maps any of the inputs."""
    return jax.tree.map(lambda x: _batched_with_p.bind(x, *inputs), results)


def _batch(operands: Any, axes: Any) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    result = batching.bdim_at_front(operands[0], axes[0], size)
    return _batched_with_p.bind(result, *operands[1:]), 0


_batched_with_p = Primitive("jaxrl_tabular_batched_with")
_batched_with_p.def_impl(lambda x, *_: x)
_batched_with_p.def_abstract_eval(lambda x, *_: x)
mlir.register_lowering(_batched_with_p, lambda _, x, *inputs: [x])
batching.primitive_batchers[_batched_with_p] = _batch
ad.primitive_jvps[_batched_with_p] = lambda x, tangents: (_batched_with_p.bind(*x), tangents[0])
