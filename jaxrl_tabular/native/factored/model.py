"""One step's model as the routines read it. Nothing is copied for each pair."""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    filled,
    flags,
    in_parallel,
    ints,
    scratch,
    spend,
    unordered,
)
from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.native.chains.rows import ROUNDOFF, TINY, Outline, Rounding
from jaxrl_tabular.native.factored.table import FactoredTable
from jaxrl_tabular.native.factored.transition import (
    Transition,
    is_same_transition,
    read_transition,
    unread_transition,
)

_PROBABILITY, _REWARD, _DISCOUNT, _ROUNDED = range(4)  # The entries of `rounded`, and their number
_REWARD_ROUNDINGS = 4  # The sum that makes Q, and those that compare it with a value


class Model(Outline):
    """States that have the same afterstates are a *group*, which looks their values up once.

    Its dead ends are those that `survey` last found, and `least` covers all surveyed steps.
    """

    step: int  # The one that has been read, or -1
    afterstate: Ints
    reward: Floats  # -inf if the action is not available
    transition: Transition
    groups: int  # Or 0 until they are needed
    group: Ints  # Of each state
    leader: Ints  # The first state of each group

    def after(self, pair: int) -> int:
        """In range, even if the pair is not available."""
        return min(max(self.afterstate[pair], 0), self.transition.afterstates - 1)

    def pass_work(self) -> int:
        return self.states * (self.actions // 2 + 16)

    def first_available(self, state: int) -> int:
        """An action that a policy may name where nothing is better than another."""
        for action in range(self.actions):
            if self.reward[state * self.actions + action] > -math.inf:
                return action
        return 0


def unread_model(table: FactoredTable) -> Model:
    tiny = max(table.tiny, TINY)
    return Model(
        states=table.states,
        actions=table.actions,
        step=-1,
        afterstate=table.afterstate.at(0),
        reward=table.reward.at(0),
        transition=unread_transition(table),
        groups=0,
        group=ints(table.states),
        leader=ints(table.states),
        discount=0.0,
        rounding=Rounding(
            stored=table.roundoff, probability=0.0, reward=0.0, discount=0.0, absolute=tiny
        ),
        tiny=tiny,
        largest=table.largest,
        least=0.0,
        dead_end=flags(table.states),
        has_dead_end=False,
        valid=True,
    )


def enter(model: Model, table: FactoredTable, time: int) -> bool:
    """Read what this step does not share with the last. Gives whether it is another model."""
    step, last = time if table.steps > 1 else 0, model.step
    if step == last:
        return False
    if last < 0 or not is_same_transition(table, step, last):
        model.valid = read_transition(model.transition, table, step) and model.valid
    if last < 0 or table.afterstate.start(step) != table.afterstate.start(last):
        model.afterstate, model.groups = table.afterstate.at(step), 0
    model.step, model.reward, model.discount = step, table.reward.at(step), table.discounts[step]
    model.valid = model.valid and 0 <= model.discount < math.inf
    rounding, rounded, once = (
        model.rounding,
        table.rounded[_ROUNDED * step :],
        SLACK * table.roundoff,
    )
    rounding.probability = table.matrices * once * rounded[_PROBABILITY]
    rounding.reward = once * rounded[_REWARD] + _REWARD_ROUNDINGS * ROUNDOFF
    rounding.discount = 0.0 if model.discount == 1 else rounded[_DISCOUNT]
    return True


def read_endless(table: FactoredTable) -> Model:
    """With no horizon, where the discount must not exceed 1."""
    model = unread_model(table)
    enter(model, table, 0)
    survey(model)
    model.valid = model.valid and model.discount <= 1
    return model


def survey(model: Model) -> None:
    """Check this step's rewards, and find its dead ends."""
    model.has_dead_end = False
    inverse = in_parallel(_survey_states, model.states, model.pass_work(), model)
    if inverse > 0 and not 0 < model.least < 1 / inverse:
        model.least = 1 / inverse


def _survey_states(model: Model, start: int, end: int) -> float:
    """Gives one over their `least`."""
    least, actions, largest = math.inf, model.actions, model.largest
    for state in range(start, end):
        reward, top = model.reward[state * actions :], -math.inf
        for action in unordered(0, actions):
            size = abs(reward[action])
            top = max(top, reward[action])
            least = min(least, size if size > 0 else largest)  # With inf, LLVM makes no vectors.
        model.dead_end[state] = top == -math.inf
        if top == -math.inf:
            model.has_dead_end = True
        if not top < math.inf:
            model.valid = False
    return 1 / least if least < largest else 0.0


def find_groups(model: Model) -> None:
    """Each state is compared with the last one whose first action has the same afterstate."""
    actions, count = model.actions, 0
    with scratch():
        last = filled(ints(model.transition.afterstates), model.transition.afterstates, -1)
        for state in range(model.states):
            first = model.after(state * actions)
            model.group[state], last[first] = last[first], state
    in_parallel(_drop_unlike, model.states, model.pass_work(), model)
    for state in range(model.states):
        if model.group[state] < 0:
            model.group[state], model.leader[count] = count, state
            count += 1
        else:
            model.group[state] = model.group[model.group[state]]
    model.groups = count
    spend(4 * model.states)


def _drop_unlike(model: Model, start: int, end: int) -> float:
    for state in range(start, end):
        if model.group[state] >= 0:
            own, differences = model.afterstate[state * model.actions :], 0
            other = model.afterstate[model.group[state] * model.actions :]
            for action in unordered(0, model.actions):
                differences += 0 if own[action] == other[action] else 1
            if differences > 0:
                model.group[state] = -1
    return 0.0
