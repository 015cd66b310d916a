"""Models from transition matrices, dense or sparse, and back to dense ones."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.formats import layouts, matlab, row_sums
from jaxrl_tabular.formats.terminals import Terminals
from jaxrl_tabular.formats.transitions import from_transitions
from jaxrl_tabular.model.mdp import MDP, checked_mdp, require_one_mdp
from jaxrl_tabular.model.storage import from_matrix, pads_cheaply


@row_sums.naming_remedies()
def from_dense(
    P: Any,
    R: Any,
    *,
    layout: str,
    discount: Any,
    legal: Any = None,
    terminal: Any = None,
    terminal_values: Any = None,
    normalise: bool = False,
    **fields: Any,
) -> MDP:
    """Build an MDP from an array of transition probabilities. P and R may be traced.

    Each argument may be as `scipy.io.loadmat` gives it. States count from 0 all the same.

    Args:
        P: `P[s, a, s']` for the layout "SAS", as in QuantEcon; `P[a, s, s']` for "ASS", as in
            pymdptoolbox; `P[s, s', a]` for "SSA", as in MATLAB and R, or their cell array of A
            matrices. The shape cannot tell them apart when S equals A.
        R: [S] for the state that is left, [S, A] in any layout, or shaped like P.
        layout: "SAS", "ASS" or "SSA".
        discount: As for `MDP`.
        legal: [S, A]. By default all are. A reward of -inf rules an action out too, and a state
            with no other action is worth -inf.
        terminal: States, or an [S] mask. Their own rows of P and R are not used.
        terminal_values: What they are worth: one number, one for each of `terminal`, [S], or
            `{state: value}`. By default 0.
        normalise: Whether to divide each row of P by its sum.
        **fields: `start`, `time_limit`, `state_names` and `action_names`, as for `MDP`.
    """
    fields |= {"legal": legal, "discount": discount}
    ending = {"terminal": terminal, "terminal_values": terminal_values}
    P, R, layout = layouts.with_next_state_last(P, R, layout)
    if layouts.has_sparse(P):
        return from_sparse(P, R, layout=layout, normalise=normalise, **ending, **fields)
    P = checks.numeric_array("P", P)
    by_state = layouts.swapped(P, layout) if P.ndim == 3 else None
    if by_state is None or by_state.shape[0] != by_state.shape[2] or not P.size:
        raise ValueError(f"P must have shape [{', '.join(layout)}] for that layout, not {P.shape}")
    if checks.flag("normalise", normalise):
        by_state = row_sums.normalised(by_state)
    states, actions, _ = by_state.shape
    fields = matlab.plain_fields(fields, states) | {"legal": _legal(legal, (states, actions))}
    if layouts.has_sparse(R):
        R = layouts.stacked("R", R).toarray()
        R = R.reshape(P.shape) if R.shape == (states * actions, states) else R
    R = checks.numeric_array("R", R)
    reward = (
        layouts.swapped(R, layout)
        if R.shape == P.shape
        else _pair_rewards(R, (states, actions), P.shape)[..., None]
    )
    ends = Terminals.checked(states, **ending)
    if R.shape != P.shape:
        fields["legal"] = _without_ruled_out(fields["legal"], reward[..., 0], ends)
        by_state = _staying_in_dead_ends(by_state, fields["legal"] & (reward[..., 0] == -np.inf))
    lengths = np.full((1, 1), states) if checks.is_traced(P) else np.count_nonzero(by_state, axis=2)
    width = max(lengths.max(), 1)
    if 2 * width >= states and not ends.mask.any():
        return checked_mdp(storage=from_matrix(by_state, reward), **fields)
    ends.require_rewards_kept(
        np.arange(states)[:, None, None], reward, by_state if R.shape == P.shape else None
    )
    if 2 * width < states and not pads_cheaply(lengths):
        entries = np.nonzero(by_state)
        paid = reward[entries if R.shape == P.shape else (*entries[:2], 0)]
        columns = [*entries[:2], by_state[entries], entries[2], paid]
        columns = _with_empty_rows(columns, lengths == 0, fields["legal"], reward.max(axis=2))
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
        fields["legal"] = ends.with_actions(fields["legal"])
    terminated = own | ends.on_entry[next_state]
    return MDP(
        next_state=next_state,
        probability=probability,
        reward=reward,
        terminated=terminated,
        **fields,
    )


@row_sums.naming_remedies()
def from_sparse(
    P: Any,
    R: Any,
    *,
    layout: str,
    discount: Any,
    legal: Any = None,
    terminal: Any = None,
    terminal_values: Any = None,
    normalise: bool = False,
    **fields: Any,
) -> MDP:
    """Like `from_dense`, from SciPy sparse matrices, which are never made dense.

    For "ASS", P is a list of A matrices [S, S], or those stacked as [A * S, S]. For "SAS", it is
    [S * A, S], or a list of S matrices [A, S]. For "SSA", it is a cell array or list of A
    matrices [S, S]. A three-dimensional array serves too. R is [S], [S, A], or in any of the forms
    of P. Each may be sparse or dense.
    """
    P, R, layout = layouts.with_next_state_last(P, R, layout)
    matrix = _rows(P, normalise)
    rows, states = matrix.shape
    if not states or rows % states:
        raise ValueError(f"P must have S columns and S * A rows in all, not shape {matrix.shape}")
    shape = states, rows // states
    if layouts.blocks(P) not in (None, shape[layout == "ASS"]):
        raise ValueError(
            f'P has {layouts.blocks(P)} matrices, which does not suit the layout "{layout}"'
        )

    row = np.repeat(np.arange(rows, dtype=np.min_scalar_type(-rows - 1)), np.diff(matrix.indptr))
    state, action = np.divmod(row, shape[1]) if layout == "SAS" else np.divmod(row, states)[::-1]
    legal, ends = _legal(legal, shape), Terminals.checked(states, terminal, terminal_values)
    rewards = layouts.stacked("R", R) if layouts.has_sparse(R) else checks.numeric_array("R", R)
    if rewards.ndim == 3 and len(rewards) == shape[layout == "ASS"] and rewards.shape[2] == states:
        rewards = rewards.reshape(-1, states)

    def of_pairs(of_rows: Any) -> Any:
        return of_rows.reshape(shape) if layout == "SAS" else of_rows.reshape(shape[::-1]).T

    entries = [state, action, matrix.data, matrix.indices]
    empty = of_pairs(np.diff(matrix.indptr) == 0)
    if rewards.shape == matrix.shape:
        columns = [*entries, rewards[row, matrix.indices]]
        ends.require_rewards_kept(state, columns[-1], matrix.data)
        if empty.any():
            best = of_pairs(matlab.dense(rewards.max(axis=1)))
            columns = _with_empty_rows(columns, empty, legal, best)
    else:
        by_pair = _pair_rewards(rewards, shape, "like P")
        ends.require_rewards_kept(np.arange(states)[:, None], by_pair)
        legal = _without_ruled_out(legal, by_pair, ends)
        columns = _with_empty_rows([*entries, by_pair[state, action]], empty, legal, by_pair)
    del row

    fields = matlab.plain_fields(fields | {"legal": legal, "discount": discount}, states)
    return _from_listed(shape, columns, ends, fields)


@row_sums.naming_remedies()
def from_pairs(
    P: Any,
    R: Any,
    *,
    states: Any,
    actions: Any,
    discount: Any,
    terminal: Any = None,
    terminal_values: Any = None,
    normalise: bool = False,
    **fields: Any,
) -> MDP:
    """Like `from_dense`, from QuantEcon's state-action pairs. One that is not listed is illegal.

    Args:
        P: [L, S], dense or sparse. Row i is for `states[i]` and `actions[i]`, in any order.
        R: [L]
        states: [L] integers
        actions: [L] integers
    """
    matrix = _rows(matlab.listed("P", P), normalise)
    count, size = matrix.shape
    R = checks.shaped(f"R, since P has {count} rows,", matlab.vector(R), (count,))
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
    legal, ends = listed.reshape(shape) > 0, Terminals.checked(size, terminal, terminal_values)
    row_of = np.zeros(len(listed), int)
    listed[pair], row_of[pair] = lengths, np.arange(count)
    by_pair = R[row_of].reshape(shape)
    if not checks.is_traced(by_pair == -np.inf):  # Under `grad` alone, this is known.
        legal = np.asarray(_without_ruled_out(legal, by_pair, ends))
    ends.require_rewards_kept(state, R)
    fields = matlab.plain_fields(fields | {"legal": legal, "discount": discount}, size)
    empty = listed.reshape(shape) == 0
    if ends.mask.any() or (empty & legal).any():
        row = np.repeat(np.arange(count), lengths)
        columns = [state[row], action[row], matrix.data, matrix.indices, R[row]]
        columns = _with_empty_rows(columns, empty, legal, by_pair)
        return _from_listed(shape, columns, ends, fields)
    if (pair[1:] < pair[:-1]).any():
        matrix = matrix[row_of[listed > 0]]
    lists = {
        "next_state": matrix.indices,
        "probability": matrix.data,
        "lengths": listed.reshape(shape),
    }
    return MDP(**lists, reward=by_pair, **fields)


def _rows(P: Any, normalise: bool) -> Any:
    matrix = layouts.stacked("P", P)
    return row_sums.normalised_sparse(matrix) if checks.flag("normalise", normalise) else matrix


def _indices(name: str, given: Any, count: int, limit: int) -> np.ndarray:
    indices = checks.shaped(f"{name}, since P has {count} rows,", matlab.vector(given), (count,))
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
        added = [own, action, np.ones(len(own)), own, ends.values[own]]
        columns = _joined([column[kept] for column in columns], added)
        fields = fields | {"legal": ends.with_actions(fields["legal"])}
    terminated = ends.on_entry[columns[3]] | (ends.mask[columns[0]] if ends.mask.any() else False)
    return from_transitions(shape, *[*columns, terminated], **fields)


def to_dense(mdp: MDP, *, layout: str) -> tuple[np.ndarray, np.ndarray]:
    """P in the layout, and the [S, A] mean rewards, in float64, as other solvers take them.

    If any episode can end, it does so in one added last state, which pays nothing for ever. An
    illegal action stays where it is and pays -inf.
    """
    require_one_mdp(mdp)
    layouts.require_layout(layout)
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
    R[: mdp.num_states][~available & np.asarray(mdp.legal).any(axis=1, keepdims=True)] = -np.inf
    return np.ascontiguousarray(layouts.swapped(P, layout)), R


def _pair_rewards(R: Any, shape: tuple[int, int], by_transition: Any) -> Any:
    if R.shape == shape:
        return matlab.dense(R)
    if R.shape not in (shape[:1], (shape[0], 1), (1, shape[0])):
        raise ValueError(
            f"R must be {shape[:1]} by state, {shape} by state and action, or {by_transition} "
            f"by transition, not {R.shape}"
        )
    return matlab.dense(R).reshape(-1, 1).repeat(shape[1], axis=1)


def _legal(legal: Any, shape: tuple[int, int]) -> Any:
    legal = matlab.dense(legal)
    if shape[1] == 1 and getattr(legal, "shape", ()) == shape[:1]:
        legal = legal[:, None]
    return checks.flags("legal", legal, shape, default=True)


def _without_ruled_out(legal: Any, reward: Any, ends: Terminals) -> Any:
    """A pair's reward of -inf is QuantEcon's mark of an illegal action, whose row may be all zero.

    A state that has no other actions keeps them, since it is infeasible and not terminal.
    """
    allowed = legal & (reward != -np.inf)
    is_dead_end = ~allowed.any(axis=1) & ~ends.mask
    return allowed | (legal & is_dead_end[:, None])


def _staying_in_dead_ends(P: Any, ruled_out: Any) -> Any:
    """Their rows may be anything, but under `grad` validation cannot see their rewards."""
    if checks.is_traced(P, ruled_out) or not ruled_out.any():
        return P
    P, (state, action) = P.copy(), np.nonzero(np.asarray(ruled_out))
    P[state, action] = 0
    P[state, action, state] = 1
    return P


def _with_empty_rows(columns: list[Any], empty: np.ndarray, legal: Any, reward: Any) -> list[Any]:
    """A legal pair whose row is all zero needs an outcome, to carry a `reward` of -inf."""
    state, action = np.nonzero(empty if checks.is_traced(legal) else empty & np.asarray(legal))
    if not len(state):
        return columns
    paid = reward[state, action]
    chance = (paid == -np.inf).astype(np.float32)
    if checks.is_traced(chance) and not checks.is_traced(legal):
        return columns  # Then validation can still read the other rows, and it names this one.
    return _joined(columns, [state, action, chance, state, paid])


def _joined(first: list[Any], second: list[Any]) -> list[Any]:
    return [namespace(x, y).concatenate([x, y]) for x, y in zip(first, second, strict=True)]
