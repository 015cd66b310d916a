"""Completes the state of a run that was made by an earlier release, or in another MDP."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def with_compensation(state: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates the state of a release up to 0.2.0, whose plain step sizes kept nothing `lost`."""
    added = {x for x in first.keys() - state.keys() if x.endswith((".lost", ".least_plain_step"))}
    state = {**state, **{name: first[name] for name in added}}
    for name in (x for x in first.keys() & state.keys() if added and x.endswith(".extra.rows")):
        if first[name].shape[-1] == state[name].shape[-1] + 1:  # Monte Carlo notes it last.
            state[name] = np.pad(state[name], [(0, 0), (0, 0), (0, 1)])
    return state


def with_overflow(state: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """An episode buffer has no overflow up to release 0.3.0, nor where its episodes all fit."""
    added = {x for x in first.keys() - state.keys() if ".overflow." in x}
    of_this_mdp = {x for x in first if x.endswith(".overflow.is_endless")}
    return {**state, **{name: first[name] for name in added | of_this_mdp}}
