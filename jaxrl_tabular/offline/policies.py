"""The policy, the behaviour and the Q of an off-policy estimate, as tables of one form."""

from typing import Any, Self

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.policies import action_probabilities, checked_policy
from jaxrl_tabular.runs.rollout import Rollout


class Tables(Struct):
    """Each is [steps, S, A], or [1, S, A] if it serves every step."""

    policy: Any
    behaviour: Any
    q: Any

    @classmethod
    def of(cls, rollout: Any, policy: Any, behaviour: Any, q: Any) -> Self:
        given = {"policy": policy, "behaviour": behaviour} | ({} if q is None else {"q": q})
        given = {name: checks.numeric_array(name, x) for name, x in given.items()}
        if isinstance(rollout, Rollout):
            actions = rollout.transitions.next_legal.shape[-1]
        elif given["behaviour"].ndim > 1:
            actions = given["behaviour"].shape[-1]
        else:
            raise ValueError("with columns, give behaviour as [S, A] probabilities")
        tables = {name: _chances(name, given[name], actions) for name in ("policy", "behaviour")}
        if q is not None:
            q = given["q"].astype(float_type())
            tables["q"] = q[None] if q.ndim == 2 else q
        steps, states = max(len(x) for x in tables.values() if x.ndim), tables["policy"].shape[1]
        for name, table in tables.items():
            if table.shape not in ((1, states, actions), (steps, states, actions)):
                raise ValueError(
                    f"{name} has shape {given[name].shape}, but there are {states} states and "
                    f"{actions} actions" + (f", for {steps} steps" if steps > 1 else "")
                )
        return cls(**{"q": None} | tables)

    @property
    def shape(self) -> tuple[int, int]:
        return self.policy.shape[1:]

    @property
    def horizon(self) -> int | None:
        steps = max(len(x) for x in (self.policy, self.behaviour, self.q) if x is not None)
        return steps if steps > 1 else None

    def ratios(self) -> Any:
        return self.policy / namespace(self.behaviour).where(self.behaviour > 0, self.behaviour, 1)

    def faults(self) -> dict[str, Any]:
        """What may be wrong with a logged state and action, and at which entries it is."""
        policy, behaviour = self.policy, self.behaviour
        return {
            "the behaviour never takes action {1} in state {0}": behaviour == 0,
            "the behaviour in state {0} is no distribution": ~_is_distribution(behaviour),
            "the policy in state {0} is no distribution": ~_is_distribution(policy),
            "the behaviour does not cover the policy: in state {0}, the policy takes an action "
            "that the behaviour never does": ((policy > 0) & (behaviour == 0)).any(
                2, keepdims=True
            ),
        }

    def estimates(self) -> tuple[Any, Any]:
        """Q, and V as [steps, S, 1]. If they vary in time, V has a row of zeros for the end."""
        xp = namespace(self.policy, self.q)
        q = xp.where(xp.isfinite(self.q) | (self.policy > 0), self.q, 0)
        values = (self.policy * q).sum(axis=2, keepdims=True)
        values = xp.where(_is_distribution(self.policy) & xp.isfinite(values), values, np.nan)
        return q, xp.pad(values, [(0, 1), (0, 0), (0, 0)]) if len(values) > 1 else values


def _is_distribution(table: Any) -> Any:
    is_whole = sums_to_one(table.sum(axis=2, keepdims=True), table.shape[2])
    return is_whole & (table >= 0).all(axis=2, keepdims=True)


def _may_be_one_hot(policy: Any, actions: int) -> bool:
    if policy.shape[1] != actions:
        return False
    return checks.is_traced(policy) or bool((policy.sum(axis=1) <= 1).all())


def _chances(name: str, policy: Any, actions: int) -> Any:
    if policy.ndim not in (1, 2, 3) or not policy.size:
        raise ValueError(
            f"{name} must be [S] actions or [S, A] probabilities, or either with an axis of steps "
            f"in front, but has shape {policy.shape}"
        )
    are_actions = policy.ndim == 1 or (
        policy.ndim == 2 and policy.dtype.kind in "iu" and not _may_be_one_hot(policy, actions)
    )
    steps = policy if policy.ndim == (2 if are_actions else 3) else policy[None]
    if checks.is_traced(steps):
        if are_actions:
            steps = steps[..., None] == np.arange(actions)[None, None]
        return steps.astype(float_type())
    legal = np.ones((steps.shape[1], actions), bool)
    try:
        rows = [checked_policy(x, legal=legal) for x in steps]
    except ValueError as error:
        raise ValueError(str(error).replace("policy", name, 1)) from None
    return action_probabilities(np.stack(rows), actions)
