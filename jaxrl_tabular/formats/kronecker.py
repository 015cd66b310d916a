"""A transition from its factors. Equal ones are checked and stored once."""

import weakref
from numbers import Integral
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.concrete import computed_now
from jaxrl_tabular.core.hashing import fingerprint
from jaxrl_tabular.core.machine import on_device
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.storage import Lists, from_entries
from jaxrl_tabular.model.storage.dense import Dense
from jaxrl_tabular.model.storage.product import Product, chances_only
from jaxrl_tabular.model.validation import is_rounded, not_barely_negative

_MOST_ROWS = 2**29 - 1  # Or columns. A draw packs their numbers into a float.
_DENSE_SHARE = 0.25  # With so many entries above 0, a factor is quicker to apply as it stands.
_in_use: weakref.WeakValueDictionary[Any, Product] = weakref.WeakValueDictionary()


class Kronecker(Struct):
    """The Kronecker product of matrices, as the `transition` of `from_afterstates`.

    It is never formed. Rows and columns are numbered as in `np.kron`, so the last factor's part of
    a state changes fastest.

    Args:
        factors: Each is a dense or sparse matrix whose rows are distributions, or an integer n for
            the identity of that size. A dense one may be traced.
    """

    product: Product

    def __init__(self, *factors: Any) -> None:
        if not factors:
            raise TypeError("Kronecker needs at least one factor")
        names = [f"factor {number} of Kronecker" for number in range(len(factors))]
        vars(self)["product"] = checked_product(dict(zip(names, factors, strict=True)))

    @property
    def shape(self) -> tuple[int, int]:
        return self.product.rows, self.product.columns


def checked_product(factors: dict[str, Any]) -> Product:
    """From the factors in order, by the names that errors give them."""
    factors = {name: _factor(name, x) for name, x in factors.items()}
    if checks.is_traced([*factors.values()]):
        return _product(factors)
    key = float_type(), fingerprint([*map(_numbers, factors.values())])
    if (found := _in_use.get(key)) is None:
        found = _in_use[key] = computed_now(lambda: _product(factors))
    return found


def _factor(name: str, given: Any) -> Any:
    """An `int`, a `Product`, an array, or a matrix of compressed rows."""
    from scipy import sparse

    if isinstance(given, Kronecker):
        return given.product
    if isinstance(given, Integral):
        return checks.whole_number(name, given, least=1, most=_MOST_ROWS)
    if isinstance(given, list | tuple) and any(
        sparse.issparse(x) or np.ndim(np.array(x, object)) == 2 for x in given[:32]
    ):
        raise TypeError(f"{name} is a list of factors; write them as Kronecker(a, b)")
    matrix = given if sparse.issparse(given) else checks.numeric_array(name, given)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(
            f"{name} must be a matrix of shape [afterstates, states], or an integer for an "
            f"identity, but has shape {matrix.shape}"
        )
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {matrix.dtype}")
    if not sparse.issparse(matrix):
        return matrix
    matrix = sparse.csr_array(matrix)
    if matrix.nnz and not 0 <= matrix.indices.min() <= matrix.indices.max() < matrix.shape[1]:
        raise ValueError(f"{name} has an entry outside its {matrix.shape[1]} columns")
    return matrix


def _numbers(factor: Any) -> Any:
    if hasattr(factor, "indptr"):
        return factor.shape, factor.indptr, factor.indices, factor.data
    return factor


def _product(factors: dict[str, Any]) -> Product:
    parts = [_part(name, x, is_alone=len(factors) == 1) for name, x in factors.items()]
    if not any(part.matrices for part in parts):
        parts.append(_part("an identity", np.ones((1, 1)), is_alone=False))
    rounded = np.False_
    for part in parts:
        rounded = rounded | part.rounded
    product = Product(
        factors=tuple(x for part in parts for x in part.factors),
        rounded=rounded,
        shapes=tuple(x for part in parts for x in part.shapes),
    )
    largest = max(product.columns, *(x.outer * x.rows * x.inner for x in product.layers()))
    if largest > _MOST_ROWS:
        raise ValueError(
            f"a transition of shape {product.rows, product.columns} is past the limit of 2^29 rows "
            "or columns"
        )
    return on_device(product)


def _part(name: str, factor: Any, *, is_alone: bool) -> Product:
    if isinstance(factor, Product):
        return factor
    if isinstance(factor, int):
        return Product(factors=(None,), rounded=np.False_, shapes=((factor, factor),))
    if checks.is_traced(factor):
        lists = _dense(not_barely_negative(factor.astype(float_type())))
        return Product(factors=(lists,), rounded=np.True_, shapes=(factor.shape,))
    given = _lists(factor, 1.0 if is_alone else _DENSE_SHARE)
    checked = checks.distributions(given.probability, f"row {{}} of {name}".format, rows=given)
    return Product(
        factors=(given.replace(probability=np.array(checked, order="C")),),
        rounded=np.bool_(is_rounded(given.probability, checked, None)),
        shapes=(tuple(map(int, factor.shape)),),  # type: ignore[arg-type]
    )


def _dense(matrix: Any) -> Dense:
    states = np.arange(matrix.shape[1], dtype=np.int32)[None, None]
    return Dense(next_state=states, probability=matrix[:, None], **chances_only(3))


def _lists(matrix: Any, dense_share: float) -> Lists:
    from scipy import sparse

    if isinstance(matrix, np.ndarray) and np.count_nonzero(matrix) >= dense_share * matrix.size:
        return _dense(matrix)
    rows = sparse.csr_array(matrix, dtype=matrix.dtype if matrix.dtype == np.float32 else float)
    if rows.nnz >= dense_share * rows.shape[0] * rows.shape[1]:
        return _dense(rows.toarray())
    lists = from_entries(
        np.diff(rows.indptr)[:, None],
        next_state=rows.indices.astype(np.int32),
        probability=rows.data,
        reward=np.zeros(rows.nnz, bool),
        terminated=np.zeros(rows.nnz, bool),
    )
    return lists.replace(**chances_only(lists.probability.ndim))
