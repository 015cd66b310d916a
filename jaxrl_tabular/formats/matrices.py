"""Models from transition matrices, dense or sparse, and back to dense ones."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.formats.transitions import from_transitions
from jaxrl_tabular.model.mdp import MDP, checked_mdp, require_one_mdp
from jaxrl_tabular.model.storage import from_matrix, pads_cheaply


def from_dense(
    P: Any,
    R: Any,
    *,
    layout: str,
    discount: Any,
    legal: Any = None,
    terminal: Any = None,
    **fields: Any,
) -> MDP:
    """Build an MDP from an array of transition probabilities. P and R may be traced.

    Args:
        P: `P[s, a, s']` for the layout "SAS", as in QuantEcon; `P[a, s, s']` for "ASS", as in
            pymdptoolbox. The shape cannot tell them apart when S equals A.
        R: [S] for the state that is left, [S, A] in either layout, or shaped like P.
        layout: "SAS" or "ASS".
        discount: From 0 to 1.
        legal: [S, A]. By default every action is, unless its reward is -inf.
        terminal: States, or an [S] mask. Entering one ends the episode, and its own value is 0.
        **fields: `start`, `time_limit`, `state_names` and `action_names`, as for `MDP`.
    """
    P, R = checks.numeric_array("P", P), checks.numeric_array("R", R)
    by_state = _by_state(P, layout)
    if by_state is None or by_state.shape[0] != by_state.shape[2] or not P.size:
        raise ValueError(f"P must have shape [{', '.join(layout)}] for that layout, not {P.shape}")
    states, actions, _ = by_state.shape
    reward = (
        _by_state(R, layout)
        if R.shape == P.shape
        else _pair_rewards(R, (states, actions), P.shape)[..., None]
    )
    ends = _terminal_mask(terminal, states)
    if R.shape != P.shape:  # QuantEcon's mark, under which the row of P may be all zero
        legal = _legal(legal, (states, actions)) & (reward[..., 0] != -np.inf)
    fields |= {"legal": legal, "discount": discount}
    lengths = np.full((1, 1), states) if checks.is_traced(P) else np.count_nonzero(by_state, axis=2)
    width = max(lengths.max(), 1)
    if 2 * width >= states and not ends.any():
        return checked_mdp(storage=from_matrix(by_state, reward), **fields)
    if 2 * width < states and not pads_cheaply(lengths):
        entries = np.nonzero(by_state)
        reward = reward[entries if R.shape == P.shape else (*entries[:2], 0)]
        return _from_listed(
            (states, actions), [*entries[:2], by_state[entries], entries[2], reward], ends, fields
        )

    xp = namespace(P, R)
    next_state = np.broadcast_to(np.arange(states, dtype=np.int32), by_state.shape)
    probability, reward = by_state, xp.broadcast_to(reward, by_state.shape)
    if 2 * width < states:
        next_state = np.argsort(by_state == 0, axis=2, kind="stable")[..., :width]
        probability = np.take_along_axis(by_state, next_state, 2)
        reward = xp.take_along_axis(reward, next_state, 2)
    if ends.any():
        own, first = ends[:, None, None], np.arange(next_state.shape[2])[None, None] == 0
        probability, reward = namespace(P).where(own, first, probability), xp.where(own, 0, reward)
        next_state = np.where(own, np.arange(states)[:, None, None], next_state)
    return MDP(
        next_state=next_state,
        probability=probability,
        reward=reward,
        terminated=ends[next_state],
        **fields,
    )


def from_sparse(
    P: Any,
    R: Any,
    *,
    layout: str,
    discount: Any,
    legal: Any = None,
    terminal: Any = None,
    **fields: Any,
) -> MDP:
    """Like `from_dense`, from SciPy sparse matrices, which are never made dense.

    For "ASS", P is a list of A matrices [S, S], or those stacked as [A * S, S]. For "SAS", it is
    [S * A, S], or a list of S matrices [A, S]. A three-dimensional sparse array serves too. R is
    [S], [S, A], or sparse like P.
    """
    _require_layout(layout)
    P, R = (list(x) if getattr(x, "dtype", None) == np.dtype(object) else x for x in (P, R))
    matrix = _stacked("P", P)
    rows, states = matrix.shape
    if not states or rows % states:
        raise ValueError(f"P must have S columns and S * A rows in all, not shape {matrix.shape}")
    shape = states, rows // states
    blocks = len(P) if isinstance(P, list | tuple) else P.shape[0] if P.ndim == 3 else None
    if blocks not in (None, shape[layout == "ASS"]):
        raise ValueError(f'P has {blocks} matrices, which does not suit the layout "{layout}"')

    row = np.repeat(np.arange(rows, dtype=np.min_scalar_type(-rows - 1)), np.diff(matrix.indptr))
    state, action = np.divmod(row, shape[1]) if layout == "SAS" else np.divmod(row, states)[::-1]
    legal = _legal(legal, shape)
    if _is_sparse(R):
        if (rewards := _stacked("R", R)).shape != matrix.shape:
            raise ValueError(f"a sparse R must have the shape of P, not {rewards.shape}")
        reward = rewards[row, matrix.indices]
    else:
        by_pair = _pair_rewards(checks.numeric_array("R", R), shape, "sparse like P")
        reward, legal = by_pair[state, action], legal & (by_pair != -np.inf)
    del row

    columns = [state, action, matrix.data, matrix.indices, reward]
    fields |= {"legal": legal, "discount": discount}
    return _from_listed(shape, columns, _terminal_mask(terminal, states), fields)


def _from_listed(shape: tuple[int, int], columns: list[Any], ends: np.ndarray, fields: Any) -> MDP:
    """From each entry's state, action, probability, next state and reward."""
    if ends.any():
        kept, (own, own_action) = (
            ~ends[columns[0]],
            np.nonzero(np.broadcast_to(ends[:, None], shape)),
        )
        added = own, own_action, np.ones(len(own)), own, np.zeros(len(own))
        columns = [
            namespace(old).concatenate([old[kept], new])
            for old, new in zip(columns, added, strict=True)
        ]
    return from_transitions(shape, *[*columns, ends[columns[3]]], **fields)


def to_dense(mdp: MDP, *, layout: str) -> tuple[np.ndarray, np.ndarray]:
    """P in the layout, and the [S, A] mean rewards, in float64, as other solvers take them.

    If any episode can end, it does so in one added last state, which pays nothing for ever. An
    illegal action stays where it is and pays -inf.
    """
    require_one_mdp(mdp)
    _require_layout(layout)
    available = np.asarray(mdp.available)
    state, action, next_state, chance, reward, ends = mdp.storage.listed().entries(available)
    chance = chance.astype(float)
    count = mdp.num_states + bool(ends.any())
    require_memory(16 * count**2 * mdp.num_actions, f"a dense array for {count:,} states")

    P, R = np.zeros((count, mdp.num_actions, count)), np.zeros((count, mdp.num_actions))
    np.add.at(P, (state, action, np.where(ends, count - 1, next_state)), chance)
    np.add.at(R, (state, action), chance * reward)
    idle_state, idle_action = np.nonzero(~P.any(axis=2))
    P[idle_state, idle_action, idle_state] = 1
    total = P.sum(axis=2)  # Other solvers check their rows in float64.
    P, R = P / total[..., None], R / total
    R[: mdp.num_states][~available & available.any(axis=1, keepdims=True)] = -np.inf
    return np.ascontiguousarray(_by_state(P, layout)), R


def _require_layout(layout: str) -> None:
    if layout not in ("SAS", "ASS"):
        raise ValueError(
            f'layout must be "SAS" for P[s, a, s\'] or "ASS" for P[a, s, s\'], not {layout!r}'
        )


def _by_state(array: Any, layout: str) -> Any:
    """Swap the first two axes of an "ASS" array; None if it has not three."""
    _require_layout(layout)
    if array.ndim != 3:
        return None
    return array.swapaxes(0, 1) if layout == "ASS" else array


def _pair_rewards(R: Any, shape: tuple[int, int], by_transition: Any) -> Any:
    if R.shape == shape[:1]:
        return R[:, None].repeat(shape[1], axis=1)
    if R.shape != shape:
        raise ValueError(
            f"R must be {shape[:1]} by state, {shape} by state and action, or {by_transition} "
            f"by transition, not {R.shape}"
        )
    return R


def _legal(legal: Any, shape: tuple[int, int]) -> Any:
    return checks.flags("legal", legal, shape, default=True)


def _terminal_mask(terminal: Any, states: int) -> np.ndarray:
    if terminal is None:
        return np.zeros(states, bool)
    listed = np.atleast_1d(
        checks.numeric_array(
            "terminal", sorted(terminal) if isinstance(terminal, set) else terminal
        )
    )
    if listed.dtype == bool and listed.shape == (states,):
        return listed
    mask = np.isin(np.arange(states), listed)
    if listed.dtype == bool or mask.sum() != listed.size:
        raise ValueError(
            f"terminal must be distinct states from 0 to {states - 1}, or {states} booleans"
        )
    return mask


def _is_sparse(matrices: Any) -> bool:
    from scipy import sparse

    listed = matrices if isinstance(matrices, list | tuple) else [matrices]
    return bool(listed) and all(map(sparse.issparse, listed))


def _stacked(name: str, matrices: Any) -> Any:
    from scipy import sparse

    if not _is_sparse(matrices):
        raise TypeError(f"{name} must be a SciPy sparse matrix or a list of them; use from_dense")
    if not isinstance(matrices, list | tuple):
        return sparse.csr_array(
            matrices.reshape(-1, matrices.shape[-1]) if matrices.ndim == 3 else matrices
        )
    if len(shapes := {matrix.shape for matrix in matrices}) > 1:
        raise ValueError(f"the matrices of {name} must have one shape, not {sorted(shapes)}")
    return sparse.csr_array(sparse.vstack(matrices, format="csr"))
