"""A horizon as stretches of steps, each with one model or one stack.

A stack has one storage for all its steps. So a list is cut wherever models from afterstates meet
others, rather than have them all list their outcomes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.model.mdp import MDP, concrete_if_known, require_one_mdp
from jaxrl_tabular.model.steps import is_factored, require_actions, stack_of
from jaxrl_tabular.model.storage import factored
from jaxrl_tabular.model.validity import spoiled_unless


class Stretch(NamedTuple):
    model: MDP  # Or a stack
    first: int
    length: int

    @property
    def steps(self) -> slice:
        return slice(self.first, self.first + self.length)


def checked_model(mdp: MDP | Sequence[MDP], horizon: Any) -> tuple[list[Stretch], MDP, int]:
    """The stretches, the first step's MDP, and the horizon."""
    if not isinstance(mdp, list | tuple):
        require_one_mdp(mdp)
        one: Any = mdp
        if horizon is None and one.time_limit is None:
            raise ValueError("give a horizon, since the MDP has no time limit")
        if horizon is None and checks.is_traced(one.time_limit):
            raise TypeError("give a horizon, since the time limit of a traced MDP is not known")
        horizon = one.time_limit if horizon is None else horizon
        horizon = checks.whole_number("horizon", horizon, least=1, most=2**31 - 1)
        return [Stretch(one, 0, horizon)], one, horizon
    if not mdp or horizon not in (None, len(mdp)):
        raise ValueError(
            f"a list needs one MDP for each step, but has {len(mdp)} for horizon {horizon}"
        )
    return stretches_of(mdp), mdp[0], len(mdp)


def stretches_of(mdps: Sequence[MDP]) -> list[Stretch]:
    for step, each in enumerate(mdps):
        require_one_mdp(each)
        if each.num_states != mdps[0].num_states:
            raise ValueError(
                f"every step needs the same states, but step {step} has {each.num_states}, "
                f"and step 0 has {mdps[0].num_states}"
            )
    actions, stretches = max(x.num_actions for x in mdps), []
    for first, end in itertools.pairwise([0, *_cuts(mdps), len(mdps)]):
        own = list(mdps[first:end])
        if end < len(mdps) and not is_factored(mdps[end]):
            own[-1] = _leading_on(own[-1], mdps[end], end)
        stretches.append(Stretch(stack_of(own, actions, first), first, end - first))
    return stretches


def _cuts(mdps: Sequence[MDP]) -> list[int]:
    """There are none if listing takes little."""
    kinds = [*map(is_factored, mdps)]
    cuts = [step for step in range(1, len(mdps)) if kinds[step] != kinds[step - 1]]
    outcomes = (math.prod(x.storage.shape) for x in filter(is_factored, mdps))
    return cuts if cuts and sum(outcomes) > factored.MOST_LISTED else []


def _leading_on(before: MDP, mdp: MDP, step: int) -> MDP:
    """`before`, which must not go on in a state where the next step has no action."""
    if not checks.is_traced(before, mdp.legal):
        require_actions(concrete_if_known(before), mdp, step)
        return before
    if not checks.is_traced(mdp.legal) and np.asarray(mdp.legal).any(axis=1).all():
        return before
    valid = before.storage.is_valid(before.available, ~mdp.legal.any(axis=1))
    return spoiled_unless(valid, before.unnamed())
