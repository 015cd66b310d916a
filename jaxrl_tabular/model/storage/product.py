"""The chances that follow an afterstate: a Kronecker product of matrices, which is never formed.

A row's number has a digit for each factor, in C order, and so has a column's.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import bitcast_to_int, float_type, namespace
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.storage.lists import Lists
from jaxrl_tabular.model.storage.padded import Padded
from jaxrl_tabular.model.storage.protocol import Draws


class Layer(NamedTuple):
    """A matrix takes values of shape [outer, columns, inner] to means of [outer, rows, inner]."""

    matrix: Lists
    outer: int
    rows: int
    columns: int
    inner: int


def chances_only(axes: int) -> dict[str, Any]:
    """The other columns of a matrix's lists, which have so many axes. Nothing pays or ends."""
    return {
        "reward": np.zeros((1,) * axes, float_type()),
        "terminated": np.zeros((1,) * axes, bool),
    }


class Product(Struct):
    factors: tuple[Any, ...]  # `Lists` of shape [rows, 1, K], or None for an identity; not all None
    rounded: Any  # Whether storing may have changed a probability
    shapes: tuple[tuple[int, int], ...] = static()

    @property
    def rows(self) -> int:
        return math.prod(rows for rows, _ in self.shapes)

    @property
    def columns(self) -> int:
        return math.prod(columns for _, columns in self.shapes)

    @property
    def matrices(self) -> list[Lists]:
        return [factor for factor in self.factors if factor is not None]

    @property
    def longest(self) -> int:
        return math.prod(matrix.shape[2] for matrix in self.matrices)

    def layers(self) -> Iterator[Layer]:
        """In the order in which they take the states' values to the afterstates'."""
        outer, inner = 1, self.columns
        for factor, (rows, columns) in zip(self.factors, self.shapes, strict=True):
            inner //= columns
            if factor is not None:
                yield Layer(factor, outer, rows, columns, inner)
            outer *= rows

    def with_matrices(self, change: Callable[[Lists], Lists]) -> Self:
        return self.replace(factors=tuple(x if x is None else change(x) for x in self.factors))

    def ahead(self, values: Array) -> Array:
        """[M] means of [S] values."""
        for layer in self.layers():
            values = _means(layer, values)
        return values

    def reaches(self, marked: Any) -> Any:
        """[M]: whether a marked state can follow, even by a chance that underflows."""
        for layer in self.layers():
            if namespace(self, marked) is np:
                lines = marked.reshape(layer.outer, layer.columns, layer.inner).swapaxes(0, 1)
                chances = as_sparse(layer.matrix, layer.columns) @ lines.reshape(layer.columns, -1)
                chances = chances.reshape(layer.rows, layer.outer, layer.inner).swapaxes(0, 1)
            else:
                chances = _means(layer, marked.astype(layer.matrix.probability.dtype))
            marked = chances.reshape(-1) > 0
        return marked

    def totals(self) -> Array:
        """[M]: the sum of each row."""
        return self.ahead(jnp.ones(self.columns, self.matrices[0].probability.dtype))

    def only_successors(self) -> Array:
        """[M]: the state that is certain to follow, or -1."""
        xp, found = namespace(self), np.zeros(1, np.int32)
        for factor, (rows, columns) in zip(self.factors, self.shapes, strict=True):
            own = np.arange(rows, dtype=np.int32)
            if factor is not None:
                possible = factor.probability > 0
                count = factor.total(possible.astype(np.int32))[:, 0]
                own = xp.where(count == 1, factor.total(possible * factor.next_state)[:, 0], -1)
            is_certain = (found >= 0)[:, None] & (own >= 0)[None]
            found = xp.where(is_certain, found[:, None] * columns + own[None], -1).reshape(-1)
        return xp.asarray(found)

    def lists_of(self, rows: Any) -> tuple[Any, Any]:
        """The states and the probabilities in these rows, each with a last axis of `longest`."""
        next_state: Any = np.zeros((1,) * rows.ndim + (1,), np.int32)
        probability: Any = np.ones(next_state.shape, self.matrices[0].probability.dtype)
        below = self.rows
        for factor, (count, columns) in zip(self.factors, self.shapes, strict=True):
            below //= count
            digit = rows // below % count
            if factor is None:
                next_state = next_state * columns + digit[..., None]
                continue
            xp = namespace(factor, rows)
            reached, chance = (
                xp.asarray(factor.padded(x))[digit, 0, None] for x in ("next_state", "probability")
            )
            next_state = (next_state[..., None] * columns + reached).reshape(*rows.shape, -1)
            probability = (probability[..., None] * chance).reshape(*rows.shape, -1)
        return next_state, probability

    def is_valid(self) -> Array:
        valid = [
            x.matrix.is_valid(jnp.ones((x.rows, 1), bool), jnp.zeros(x.columns, bool))
            for x in self.layers()
        ]
        return jnp.stack(valid).all()

    def drawn(self) -> "ProductDraws":
        def of_factor(factor: Lists | None, shape: tuple[int, int]) -> Draws | None:
            if factor is None:
                return None
            return factor.drawn(np.ones((shape[0], 1), bool), np.zeros(1), shape[1])

        return ProductDraws(
            factors=tuple(map(of_factor, self.factors, self.shapes)), shapes=self.shapes
        )


def _means(layer: Layer, values: Array) -> Array:
    def of_line(line: Array) -> Array:
        return layer.matrix.ahead(line)[:, 0]

    if layer.outer * layer.inner == 1:
        return of_line(values)
    lines = values.reshape(layer.outer, layer.columns, layer.inner)
    return jax.vmap(jax.vmap(of_line, 1, 1))(lines).reshape(-1)


def as_sparse(matrix: Lists, columns: int) -> Any:
    """In SciPy's compressed rows."""
    from scipy import sparse

    entries = matrix.entries(np.ones((matrix.shape[0], 1), bool))
    places = entries.state, entries.next_state
    return sparse.csr_array((entries.probability, places), shape=(matrix.shape[0], columns))


def padded_matrix(next_state: Any, probability: Any) -> Padded:
    """From [rows, K] columns."""
    return Padded(
        next_state=next_state[:, None], probability=probability[:, None], **chances_only(3)
    )


def as_padded(matrix: Lists) -> Padded:
    return padded_matrix(matrix.padded("next_state")[:, 0], matrix.padded("probability")[:, 0])


class ProductDraws(Struct):
    factors: tuple[Any, ...]  # The `Draws` of each, or None
    shapes: tuple[tuple[int, int], ...] = static()

    def state(self, key: Array, row: Array) -> Array:
        """For uint32 rows. Each matrix takes a word of its own."""
        state, below, matrices = jnp.zeros_like(row), math.prod(x for x, _ in self.shapes), 0
        for factor, (rows, columns) in zip(self.factors, self.shapes, strict=True):
            below //= rows
            digit, row = row // np.uint32(below), row % np.uint32(below)
            if factor is not None:
                own = jax.random.fold_in(key, matrices) if matrices else key
                outcome = factor.draw(own, digit, jnp.zeros_like(digit))
                digit = (bitcast_to_int(outcome[..., 0]) >> 1).astype(jnp.uint32)
                matrices += 1
            state = state * np.uint32(columns) + digit
        return state.astype(jnp.int32)
