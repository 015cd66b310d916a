"""Completes the state of a run that was made by an earlier release, or in another MDP."""

from collections.abc import Mapping
from typing import Any

from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.core.structs import form_of


def in_form_of(first: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `state` of runs that would now begin as `first`, or None if it has another form."""
    state = _with_overflow(_with_compensation(state, first), first)
    return state if form_of(state) == form_of(first) else None


def _with_compensation(state: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates the state of a release up to 0.2.0, whose plain step sizes kept nothing `lost`."""
    added = {x for x in first.keys() - state.keys() if x.endswith((".lost", ".least_plain_step"))}
    state = {**state, **{name: first[name] for name in added}}
    for name in (x for x in first.keys() & state.keys() if added and x.endswith(".extra.rows")):
        rows = state[name]
        if first[name].shape[-1] == rows.shape[-1] + 1:  # Monte Carlo notes it last.
            state[name] = namespace(rows).pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, 1)])
    return state


def _with_overflow(state: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """An episode buffer has no overflow up to release 0.3.0, nor where its episodes all fit."""
    added = {x for x in first.keys() - state.keys() if ".overflow." in x}
    of_this_mdp = {x for x in first if x.endswith(".overflow.is_endless")}
    return {**state, **{name: first[name] for name in added | of_this_mdp}}
