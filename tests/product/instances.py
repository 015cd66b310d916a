"""Awkward small models as plain numbers, which may be traced, and each way to store them."""

import contextlib
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pytest
from exact import Exact, decimals

import jaxrl_tabular as jt
from jaxrl_tabular.formats import dynamics
from jaxrl_tabular.model.storage import choice, factored
from jaxrl_tabular.planning import on_factors

STATES, ACTIONS, HORIZON = 6, 3, 3
STORAGES = {  # With the class that holds the outcomes
    "padded": "Padded",
    "ragged": "Ragged",
    "dense": "Dense",
    "stored function": "Padded",
    "function": "Computed",
    "afterstates": "Factored",
    "afterstates in layers": "Factored",  # With two matrices, and too large to list
}
DISCOUNTS = {"patient": 0.99, "undiscounted": 1.0, "myopic": 0.0, "growing": 1.011}
KINDS = "ordinary", "infeasible", "penalised", "huge", "unrewarded", *DISCOUNTS, "multichain"
FAULTS = (
    "negative probability",
    "row short of 1",
    "next state past the last",
    "next state below 0",
    "NaN reward",
    "infinite reward",
    "negative discount",
    "NaN discount",
)
# The lists differ in length, and are the same in every model, since a trace must know them.
LENGTHS = np.array([[2, 4, 3], [4, 2, 2], [3, 3, 4], [2, 3, 2], [4, 2, 3], [2, 2, 3]])
LISTED = np.arange(4) < LENGTHS[..., None]
AFTERSTATE = np.arange(STATES * ACTIONS).reshape(STATES, ACTIONS)[::-1]


def has_lists(storage):
    """The others have a column for each state, and no episode of theirs ends."""
    return storage != "dense" and "afterstates" not in storage


def numbers_of(storage, kind, seed, *, ends=True):
    """State 0 is a dead end in an infeasible model, and action 0 of states 2 on is always safe.

    `slope` is the direction in which a derivative is taken.
    """
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    shape = STATES, ACTIONS, 4 if has_lists(storage) else STATES
    if has_lists(storage):
        next_state, possible = rng.integers(STATES, size=shape), LISTED.copy()
        next_state[..., 0] = STATES - 1
        next_state[2:, 0] = np.maximum(next_state[2:, 0], 2)
        next_state[1, :, 1] = next_state[3, 1, 1] = 0
    else:
        next_state, possible = np.broadcast_to(np.arange(STATES), shape), rng.random(shape) < 0.6
        possible[..., -1] = possible[1, :, 0] = possible[3, 1, 0] = possible[0, 0] = True
        possible[2:, 0, :2], possible[2:, 0, 2] = False, True
    if kind == "infeasible" and has_lists(storage):  # Every policy is safe in two of the states.
        next_state[[2, 5]] = np.where(next_state[[2, 5]] < 4, 2, 5)
    elif kind == "infeasible":
        possible[[2, 5]] = np.isin(np.arange(STATES), [2, 5])
    if kind == "multichain":  # No way leads out of 2 and 5, or out of 4. State 3 may stay.
        stays = np.zeros(shape[:2], bool)
        stays[4] = stays[3, 0] = True
        if has_lists(storage):
            next_state[[2, 5]] = np.where(next_state[[2, 5]] < 4, 2, 5)
            next_state[stays], next_state[0, :, 1] = np.nonzero(stays)[0][:, None], 4
        else:
            possible[[2, 5]] = np.isin(np.arange(STATES), [2, 5])
            possible[stays], possible[0, :, 4] = np.eye(STATES)[np.nonzero(stays)[0]], True
    rare = (rng.random(shape) < 0.15) & (next_state < STATES - 1)
    weights = (0.2 + rng.random(shape)) * possible * np.where(rare, 1e-7, 1)
    terminated = (rng.random(shape) < 0.2) & (next_state > 1) & has_lists(storage) & ends

    by_outcome = has_lists(storage) or (storage == "dense" and seed % 2 == 1)
    reward = rng.normal(size=shape if by_outcome else (STATES, ACTIONS, 1))
    slope = {"reward": rng.normal(size=reward.shape), "discount": -0.05}
    if kind == "penalised":
        reward[2:, 1], reward[0] = -1e30, reward[0] * 1e12 - 1e13
    if kind == "huge":
        reward, slope["reward"] = reward * 1e20, slope["reward"] * 1e20
    if kind == "unrewarded":
        reward = np.zeros_like(reward)
    if kind == "undiscounted":  # Every loop loses, but for a last state that idles or ends.
        reward = -abs(reward)
        reward[-1] = slope["reward"][-1] = 0
        weights[-1] = np.eye(shape[2])[0 if has_lists(storage) else -1]
        terminated[-1] = has_lists(storage) and ends
    if kind in ("infeasible", "myopic"):
        reward[0] = -np.inf
    reward[2, 2] = reward[4, 1] = -np.inf

    probability, tilt = weights / weights.sum(-1, keepdims=True), rng.normal(size=shape)
    slope["probability"] = probability * (tilt - (probability * tilt).sum(-1, keepdims=True))
    slope["discount"] = 0.0 if kind in ("undiscounted", "myopic") else slope["discount"]
    return {
        "next_state": np.array(next_state, np.int32),
        "probability": probability,
        "reward": reward,
        "terminated": terminated,
        "start": np.array([0, 0, 0.25, 0.5, 0, 0.25]),
        "discount": np.float64(DISCOUNTS.get(kind, 0.9)),
        "slope": {name: np.asarray(x) for name, x in slope.items()},
    }


def with_fault(numbers, fault, storage):
    """Or None, if the storage cannot hold that fault."""
    names = "next_state", "probability", "reward", "start"
    changed = numbers | {name: numbers[name].copy() for name in names}
    likeliest = 3, 0, numbers["probability"][3, 0].argmax()
    if fault.startswith("next state"):
        if not has_lists(storage):
            return None
        changed["next_state"][likeliest] = STATES if "past" in fault else -1
        changed["terminated"] = np.zeros_like(numbers["terminated"])
    elif fault == "negative probability":
        changed["probability"][3, 0] = 0
        changed["probability"][3, 0, :2] = 1.25, -0.25
    elif fault == "row short of 1":
        changed["probability"][3, 0] *= 0.99
    elif fault.endswith("reward"):
        changed["reward"][3, 0] = np.nan if "NaN" in fault else np.inf
    elif fault.endswith("discount"):
        changed["discount"] = np.float64(np.nan if "NaN" in fault else -0.5)
    else:
        changed["start"][2] = {"start short of 1": 0, "NaN start": np.nan}[fault]
    return changed


def moved(numbers, distance):
    return numbers | {name: numbers[name] + distance * x for name, x in numbers["slope"].items()}


def exact_model(numbers, distance=Decimal(0)):
    fields = {name: x for name, x in numbers.items() if name != "slope"}
    for name, slope in numbers["slope"].items():
        fields[name] = decimals(numbers[name]) + distance * decimals(slope)
    fields["reward"] = np.broadcast_to(fields["reward"], fields["probability"].shape)
    return Exact.of(**fields)


class Outcomes(jt.Struct):
    columns: tuple

    def __call__(self, *place):
        return tuple(jnp.asarray(column)[place] for column in self.columns)


@contextlib.contextmanager
def storing(storage):
    """Small models get the storage that large ones would."""
    with pytest.MonkeyPatch.context() as patch:
        if storage == "ragged":
            patch.setattr(choice, "_FEW_OUTCOMES", 0)
            patch.setattr(choice, "_MOST_PADDING", 0)
        if STORAGES[storage] == "Computed":
            patch.setattr(dynamics, "MOST_LISTED", 0)
        yield


@contextlib.contextmanager
def planning(storage):
    """Small models are planned in as large ones would be."""
    with pytest.MonkeyPatch.context() as patch:
        if storage == "afterstates in layers":
            patch.setattr(factored, "MOST_LISTED", 0)
            patch.setattr(on_factors, "_lists_serve", lambda mdp: False)
        yield


def model(numbers, storage):
    names = "probability", "next_state", "reward", "terminated"
    columns, fields = {x: numbers[x] for x in names}, {x: numbers[x] for x in ("discount", "start")}
    P, R = numbers["probability"], numbers["reward"]
    with storing(storage):
        if storage == "padded":
            mdp = jt.MDP(**columns, **fields)
        elif storage == "ragged":
            flat = {name: x[np.nonzero(LISTED)] for name, x in columns.items()}
            mdp = jt.MDP(**flat, lengths=LENGTHS, **fields)
        elif storage == "dense":
            mdp = jt.from_dense(P, R if R.shape == P.shape else R[..., 0], layout="SAS", **fields)
        elif "function" in storage:
            outcomes = Outcomes(columns=tuple(columns.values()))
            mdp = jt.from_dynamics(outcomes, states=STATES, actions=ACTIONS, events=4, **fields)
        else:
            afterstate, transition = AFTERSTATE, P[::-1].reshape(-1, STATES)
            if storage == "afterstates in layers":
                afterstate = 2 * AFTERSTATE + AFTERSTATE % 2
                transition = jt.Kronecker(1, transition, np.ones((2, 1)))
            mdp = jt.from_afterstates(afterstate, R[..., 0], transition, **fields)
    assert type(mdp.storage).__name__ == STORAGES[storage]
    return mdp
