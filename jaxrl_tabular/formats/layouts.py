"""The orders of axes, and the containers, in which transition matrices and their rewards come."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.formats import matlab

_AXES_FROM_SAS = {"SAS": (0, 1, 2), "ASS": (1, 0, 2), "SSA": (0, 2, 1)}  # Each is its own inverse.


def require_layout(layout: str) -> None:
    if not isinstance(layout, str) or layout not in _AXES_FROM_SAS:
        raise ValueError(
            'layout must be "SAS" for P[s, a, s\'], "ASS" for P[a, s, s\'] or "SSA" for '
            f"P[s, s', a], not {layout!r}"
        )


def swapped(array: Any, layout: str) -> Any:
    """From a layout to "SAS", or back."""
    return array.transpose(_AXES_FROM_SAS[layout])


def with_next_state_last(P: Any, R: Any, layout: str) -> tuple[Any, Any, str]:
    """P, R and their layout, which is now "SAS" or "ASS". Neither is a cell array any more."""
    require_layout(layout)
    are_cells = matlab.is_cell(P), matlab.is_cell(R)
    P, R = matlab.listed("P", P), matlab.listed("R", R)
    if are_cells[1] and R and all(map(matlab.is_vector, R)):
        R = _from_vectors(R, layout)
    if layout != "SSA":
        return P, R, layout

    P = _action_first("P", P, is_cell=are_cells[0])
    if len(shape := _shape(P)) == 2 and shape[0] == shape[1]:
        P, shape = [P], (1, *shape)  # MATLAB drops a last axis of length 1.
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ValueError(
            'for the layout "SSA", P must have shape [S, S, A], or be a cell array or list of A '
            f"matrices [S, S], not {_as_given(P)}"
        )
    actions, states, _ = shape
    R = _action_first("R", R, is_cell=are_cells[1])
    if actions == 1 and _shape(R) == (states, states):
        R = [R]
    if _shape(R) not in (shape, (states, actions), (states,), (states, 1), (1, states)):
        raise ValueError(
            f"R must be {(states,)} by state, {(states, actions)} by state and action, or "
            f"{(states, states, actions)} by transition, not {_as_given(R)}"
        )
    return P, R, "ASS"


def _from_vectors(cells: list[Any], layout: str) -> np.ndarray:
    """[S, A] rewards, from a vector for each state in the layout "SAS", or else for each action."""
    rows = checks.numeric_array("R", [np.ravel(matlab.dense(cell)) for cell in cells])
    if layout == "ASS" and cells[0].ndim == 1 and len(rows) == rows.shape[1]:
        raise ValueError(
            f"R holds {len(rows)} vectors of as many numbers, which may be one for each state or "
            "for each action; give one array [S, A]"
        )
    return rows if layout == "SAS" else rows.T


def _action_first(name: str, given: Any, *, is_cell: bool) -> Any:
    """From the layout "SSA". What has fewer than three axes stays as it is."""
    if isinstance(given, list | tuple) and given and len(getattr(given[0], "shape", ())) == 2:
        _require_one_shape(name, given)
        count, (rows, columns) = len(given), given[0].shape
        if is_cell or has_sparse(given):
            return list(given)
        if count == rows == columns > 1:
            raise ValueError(
                f"{name} is a list of {count} matrices of {count} by {count}, which may be one for "
                'each state or for each action; give one array [S, S, A] for the layout "SSA", or '
                'a matrix for each action with the layout "ASS"'
            )
        if rows == columns:
            return list(given)
    array = given if hasattr(given, "tocsr") else checks.numeric_array(name, given)
    return array.transpose((2, 0, 1)) if array.ndim == 3 else array


def _shape(matrices: Any) -> tuple[int, ...]:
    return (len(matrices), *matrices[0].shape) if isinstance(matrices, list) else matrices.shape


def _as_given(matrices: Any) -> str:
    """What `_action_first` made these of."""
    shape = _shape(matrices)
    if isinstance(matrices, list):
        return f"{shape[0]} matrices of shape {shape[1:]}"
    return str((*shape[1:], shape[0]) if len(shape) == 3 else shape)


def _require_one_shape(name: str, matrices: Any) -> None:
    if len(shapes := {*map(np.shape, matrices)}) > 1:
        raise ValueError(f"the matrices of {name} must have one shape, not {sorted(shapes)}")


def has_sparse(matrices: Any) -> bool:
    listed = matrices if isinstance(matrices, list | tuple) else [matrices]
    return any(hasattr(x, "tocsr") for x in listed)


def blocks(matrices: Any) -> int | None:
    """How many matrices it has, or None if it is one."""
    if isinstance(matrices, list | tuple):
        return len(matrices) if matrices and len(np.shape(matrices[0])) == 2 else None
    return matrices.shape[0] if len(np.shape(matrices)) == 3 else None


def stacked(name: str, matrices: Any) -> Any:
    """As one matrix of compressed rows."""
    from scipy import sparse

    def as_sparse(matrix: Any) -> Any:
        if checks.is_traced(matrix):
            raise TypeError(f"{name} is traced, which only from_dense allows")
        matrix = matrix if sparse.issparse(matrix) else checks.numeric_array(name, matrix)
        if matrix.ndim not in (2, 3):
            raise ValueError(
                f"{name} must be a matrix or a list of them, not of shape {matrix.shape}"
            )
        return sparse.csr_array(
            matrix.reshape(-1, matrix.shape[-1]) if matrix.ndim == 3 else matrix
        )

    if not (isinstance(matrices, list | tuple) and blocks(matrices)):
        return as_sparse(matrices)
    _require_one_shape(name, matrices)
    return sparse.csr_array(sparse.vstack([*map(as_sparse, matrices)], format="csr"))
