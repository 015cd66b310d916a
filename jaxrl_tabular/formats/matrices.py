"""Models from transition matrices, dense or sparse, and back to dense ones."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.formats.terminals import Terminals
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
    terminal_values: Any = None,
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
        terminal: States, or an [S] mask. Their own rows of P and R are not used.
        terminal_values: What they are worth: one number, one for each of `terminal`, [S], or
            `{state: value}`. By default 0.
        **fields: `start`, `time_limit`, `state_names` and `action_names`, as for `MDP`.
    """
    fields |= {"legal": legal, "discount": discount}
    ending = {"terminal": terminal, "terminal_values": terminal_values}
    if _has_sparse(P):
        return from_sparse(P, R, layout=layout, **ending, **fields)
    P = checks.numeric_array("P", _unwrapped(P))
    by_state = _by_state(P, layout)
    if by_state is None or by_state.shape[0] != by_state.shape[2] or not P.size:
        raise ValueError(f"P must have shape [{', '.join(layout)}] for that layout, not {P.shape}")
    states, actions, _ = by_state.shape
    if _has_sparse(R):
        R = _stacked("R", R).toarray()
        R = R.reshape(P.shape) if R.shape == (states * actions, states) else R
    R = checks.numeric_array("R", _unwrapped(R))
    reward = (
        _by_state(R, layout)
        if R.shape == P.shape
        else _pair_rewards(R, (states, actions), P.shape)[..., None]
    )
    ends = Terminals.checked(states, **ending)
    if R.shape != P.shape:  # QuantEcon's mark, under which the row of P may be all zero
        fields["legal"] = _legal(legal, (states, actions)) & (reward[..., 0] != -np.inf)
    lengths = np.full((1, 1), states) if checks.is_traced(P) else np.count_nonzero(by_state, axis=2)
    width = max(lengths.max(), 1)
    if 2 * width >= states and not ends.mask.any():
        return checked_mdp(storage=from_matrix(by_state, reward), **fields)
    ends.require_rewards_kept(
        np.arange(states)[:, None, None], reward, by_state if R.shape == P.shape else None
    )
    if 2 * width < states and not pads_cheaply(lengths):
        entries = np.nonzero(by_state)
        reward = reward[entries if R.shape == P.shape else (*entries[:2], 0)]
        columns = [*entries[:2], by_state[entries], entries[2], reward]
        return _from_listed((states, actions), columns, ends, fields)

    xp = namespace(P, R, ends.values)
    next_state = np.broadcast_to(np.arange(states, dtype=np.int32), by_state.shape)
    probability, reward = by_state, xp.broadcast_to(reward, by_state.shape)
    if 2 * width < states:
        next_state = np.argsort(by_state == 0, axis=2, kind="stable")[..., :width]
        probability = np.take_along_axis(by_state, next_state, 2)
        reward = xp.take_along_axis(reward, next_state, 2)
    own = ends.mask[:, None, None]
    if ends.mask.any():
        probability = namespace(P).where(
            own, np.arange(next_state.shape[2])[None, None] == 0, probability
        )
        reward = xp.where(own, ends.values[:, None, None], reward)
        next_state = np.where(own, np.arange(states)[:, None, None], next_state)
        fields["legal"] = ends.with_actions(_legal(fields["legal"], (states, actions)))
    terminated = own | ends.on_entry[next_state]
    return MDP(
        next_state=next_state,
        probability=probability,
        reward=reward,
        terminated=terminated,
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
    terminal_values: Any = None,
    **fields: Any,
) -> MDP:
    """Like `from_dense`, from SciPy sparse matrices, which are never made dense.

    For "ASS", P is a list of A matrices [S, S], or those stacked as [A * S, S]. For "SAS", it is
    [S * A, S], or a list of S matrices [A, S]. A three-dimensional array serves too. R is [S],
    [S, A], or in any of the forms of P. Each may be sparse or dense.
    """
    _require_layout(layout)
    P, R = _unwrapped(P), _unwrapped(R)
    matrix = _stacked("P", P)
    rows, states = matrix.shape
    if not states or rows % states:
        raise ValueError(f"P must have S columns and S * A rows in all, not shape {matrix.shape}")
    shape = states, rows // states
    if _blocks(P) not in (None, shape[layout == "ASS"]):
        raise ValueError(f'P has {_blocks(P)} matrices, which does not suit the layout "{layout}"')

    row = np.repeat(np.arange(rows, dtype=np.min_scalar_type(-rows - 1)), np.diff(matrix.indptr))
    state, action = np.divmod(row, shape[1]) if layout == "SAS" else np.divmod(row, states)[::-1]
    legal, ends = _legal(legal, shape), Terminals.checked(states, terminal, terminal_values)
    rewards = _stacked("R", R) if _has_sparse(R) else checks.numeric_array("R", R)
    if rewards.ndim == 3 and len(rewards) == shape[layout == "ASS"] and rewards.shape[2] == states:
        rewards = rewards.reshape(-1, states)
    if rewards.shape == matrix.shape:
        reward = rewards[row, matrix.indices]
        ends.require_rewards_kept(state, reward, matrix.data)
    else:
        rewards = rewards.toarray() if _has_sparse(R) and rewards.shape == shape else rewards
        by_pair = _pair_rewards(rewards, shape, "like P")
        ends.require_rewards_kept(np.arange(states)[:, None], by_pair)
        reward, legal = by_pair[state, action], legal & (by_pair != -np.inf)
    del row

    columns = [state, action, matrix.data, matrix.indices, reward]
    return _from_listed(shape, columns, ends, fields | {"legal": legal, "discount": discount})


def from_pairs(
    P: Any,
    R: Any,
    *,
    states: Any,
    actions: Any,
    discount: Any,
    terminal: Any = None,
    terminal_values: Any = None,
    **fields: Any,
) -> MDP:
    """Like `from_dense`, from QuantEcon's state-action pairs. One that is not listed is illegal.

    Args:
        P: [L, S], dense or sparse. Row i is for `states[i]` and `actions[i]`, in any order.
        R: [L]
        states: [L] integers
        actions: [L] integers
    """
    matrix = _stacked("P", P)
    count, size = matrix.shape
    R = checks.shaped(f"R, since P has {count} rows,", R, (count,))
    state, action = (
        _indices("states", states, count, size),
        _indices("actions", actions, count, 2**31),
    )
    shape, lengths = (size, int(action.max()) + 1), np.diff(matrix.indptr)
    require_memory(96 * size * shape[1], f"a model of {size:,} states and {shape[1]:,} actions")
    listed = np.bincount(pair := state * shape[1] + action, minlength=size * shape[1])
    if listed.max() > 1:
        raise ValueError(
            "state {}, action {} is listed twice".format(*divmod(listed.argmax(), shape[1]))
        )
    legal, ends = listed.astype(bool), Terminals.checked(size, terminal, terminal_values)
    if not checks.is_traced(R):
        legal[pair[-np.inf == R]] = False
    ends.require_rewards_kept(state, R)
    fields |= {"legal": legal.reshape(shape), "discount": discount}
    if ends.mask.any():
        row = np.repeat(np.arange(count), lengths)
        columns = [state[row], action[row], matrix.data, matrix.indices, R[row]]
        return _from_listed(shape, columns, ends, fields)
    row_of = np.zeros(len(listed), int)
    listed[pair], row_of[pair] = lengths, np.arange(count)
    if (pair[1:] < pair[:-1]).any():
        matrix = matrix[row_of[listed > 0]]
    lists = {
        "next_state": matrix.indices,
        "probability": matrix.data,
        "lengths": listed.reshape(shape),
    }
    return MDP(**lists, reward=R[row_of].reshape(shape), **fields)


def _indices(name: str, given: Any, count: int, limit: int) -> np.ndarray:
    indices = checks.shaped(f"{name}, since P has {count} rows,", given, (count,))
    whole = (
        indices.astype(np.int64, copy=False) if np.isfinite(indices).all() else np.full(count, -1)
    )
    if not count or (wrong := (whole != indices) | (whole < 0) | (whole >= limit)).any():
        found = (
            f"{name}[{wrong.argmax()}] is {indices[wrong.argmax()]}" if count else "there are none"
        )
        raise ValueError(f"{name} must be whole numbers from 0 to {limit - 1}, but {found}")
    return whole


def _from_listed(shape: tuple[int, int], columns: list[Any], ends: Terminals, fields: Any) -> MDP:
    """From each entry's state, action, probability, next state and reward."""
    if ends.mask.any():
        kept, (own, action) = (
            ~ends.mask[columns[0]],
            np.nonzero(np.broadcast_to(ends.mask[:, None], shape)),
        )
        added = own, action, np.ones(len(own)), own, ends.values[own]
        columns = [
            namespace(old, new).concatenate([old[kept], new])
            for old, new in zip(columns, added, strict=True)
        ]
        fields = fields | {"legal": ends.with_actions(_legal(fields["legal"], shape))}
    terminated = ends.on_entry[columns[3]] | (ends.mask[columns[0]] if ends.mask.any() else False)
    return from_transitions(shape, *[*columns, terminated], **fields)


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


def _unwrapped(matrices: Any) -> Any:
    return list(matrices) if getattr(matrices, "dtype", None) == np.dtype(object) else matrices


def _has_sparse(matrices: Any) -> bool:
    listed = _unwrapped(matrices)
    return any(
        hasattr(x, "tocsr") for x in (listed if isinstance(listed, list | tuple) else [listed])
    )


def _blocks(matrices: Any) -> int | None:
    """How many matrices it has, or None if it is one."""
    if isinstance(matrices, list | tuple):
        return len(matrices) if matrices and len(np.shape(matrices[0])) == 2 else None
    return matrices.shape[0] if len(np.shape(matrices)) == 3 else None


def _stacked(name: str, matrices: Any) -> Any:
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

    if not (isinstance(matrices := _unwrapped(matrices), list | tuple) and _blocks(matrices)):
        return as_sparse(matrices)
    if len(shapes := {*map(np.shape, matrices)}) > 1:
        raise ValueError(f"the matrices of {name} must have one shape, not {sorted(shapes)}")
    return sparse.csr_array(sparse.vstack([*map(as_sparse, matrices)], format="csr"))
