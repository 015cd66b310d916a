"""The best action in each state, by greedy passes with an evaluation of the policy between them.

How much is spent on an evaluation makes this value iteration, modified policy iteration or policy
iteration. Left to itself it spends a few passes' worth, and more as the passes fail to finish; for
that the chain's solver may well be exact.
"""

import math
from dataclasses import replace
from typing import Any

from jaxrl_tabular.chains.chain import Chain, empty_chain, geometry, is_closed
from jaxrl_tabular.chains.graph import Components
from jaxrl_tabular.chains.iteration import Target, relax
from jaxrl_tabular.chains.policies import all_states
from jaxrl_tabular.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.chains.solver import (
    Experience,
    analyse,
    approach,
    no_experience,
    reach,
    solver_of,
)
from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    ints,
    scratch,
    spend,
    spent,
)
from jaxrl_tabular.planning.methods.nodes import STOP, Nodes, available, components_under
from jaxrl_tabular.planning.methods.plan import MAX_ITERATIONS, Plan, no_progress

ADAPTIVE, EXACT = -1, -2  # For `sweeps`
FORCING = 16  # An evaluation aims to shrink the residual so many times.
_PASSES_BEFORE_COMPONENTS, _PASSES_BEFORE_ADAPTING = 32, 10_000
_SPARE_PASSES = 100  # Rounding can make near ties alternate. The proof does not rest on settling.
_CLEAR_GAIN, _GAIN_ROUNDINGS = 2.0**-30, 8
_LARGE_PASS = 2**17


class Greedy(Plan):
    policy: Ints
    nodes: Nodes
    sweeps: int  # Of the policy after each pass
    order: Ints  # Of the states in a pass
    guessed: bool  # Whether the values are a guess to start from; if not, the policy may be.
    original: Rows  # Whose rewards tell whether a loop can gain
    parts: Components  # With a count of 0 until they are needed

    def owner(self, state: int) -> int:
        return self.nodes.root[state]

    def converge(self, rows: Rows) -> None:
        with scratch():
            place, passes = filled(ints(rows.states + 1), rows.states + 1, -1), 0
            settled = rows.discount < 1 and _settle_whole(rows, self, place)
        if settled or self.progress.iterations >= self.progress.limit:
            return
        if self.parts.count == 0:
            self.parts = components_under(rows, self.nodes, available(rows))
        place, first = filled(ints(rows.states + 1), rows.states + 1, -1), self.parts.first
        self.sweeps = EXACT if self.sweeps == EXACT else ADAPTIVE
        for part in range(self.parts.count):
            members, size = self.parts.members[first[part] :], first[part + 1] - first[part]
            if size == 1:
                _settle_alone(rows, self, members[0])
            else:
                with scratch():
                    left = self.progress.limit - self.progress.iterations
                    passes = max(passes, _settle(rows, self, members, size, place, left))
            if self.progress.stuck:
                break
        self.progress.iterations += passes

    def best(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        best, member = stop, self.nodes.first(state)
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                best = max(best, per_pair[pair])
            member = self.nodes.partner[member]
        return best

    def held(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        return stop if self.policy[state] == STOP else per_pair[self.policy[state]]

    def paid(self, rows: Rows, state: int) -> float:
        return self.held(rows, state, rows.size, 0.0)

    def fresh(self, rows: Rows) -> Any:
        return replace(
            self,
            progress=no_progress(rows.states, MAX_ITERATIONS),
            policy=copied(ints(rows.states), rows.states, self.policy),
            sweeps=ADAPTIVE,
            order=all_states(rows.states),
            guessed=True,
        )

    def magnitudes(self, rows: Rows) -> tuple[Rows, Any]:
        pairs = rows.states * rows.actions
        reward, stop = filled(floats(pairs), pairs, -math.inf), floats(rows.states)
        for state in range(rows.states):
            stop[state] = 0.0 if self.policy[state] == STOP else -math.inf
            if self.policy[state] != STOP:
                reward[self.policy[state]] = rows.size[self.policy[state]]
        return replace(rows, reward=reward, stop=stop), self.fresh(rows)


def greedy_plan(rows: Rows, nodes: Nodes, policy: Ints, sweeps: int, limit: int) -> Greedy:
    return Greedy(
        progress=no_progress(rows.states, limit),
        share=0.0,
        noise=0.0,
        policy=policy,
        nodes=nodes,
        sweeps=sweeps,
        order=all_states(rows.states),
        guessed=False,
        original=rows,
        parts=Components(count=0, first=policy, members=policy, label=policy),
    )


class _Part(Record):
    """Some states, numbered from 0, and their policy's equations. All others' values are final."""

    members: Ints
    size: int
    place: Ints  # Of each state among them, or -1
    chain: Chain
    b: Floats
    x: Floats
    work: int  # Of a pass
    in_place: bool
    downward: bool
    myopic: bool  # Whether the values are all alike, so that a pass need only read the rewards
    switched: bool


def _part(rows: Rows, plan: Greedy, members: Ints, size: int, place: Ints) -> _Part:
    begin, edges, work = ints(size), 0, 0
    for i in range(size):
        place[members[i]], begin[i], longest, member = i, edges, 0, plan.nodes.first(members[i])
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                longest = max(longest, rows.end[pair] - rows.begin[pair])
                work += rows.end[pair] - rows.begin[pair] + 4
            member = plan.nodes.partner[member]
        edges += longest
    return _Part(
        members=members,
        size=size,
        place=place,
        chain=replace(empty_chain(size, edges), begin=begin),
        b=floats(size),
        x=floats(size),
        work=min(work, rows.work),
        in_place=False,
        downward=False,
        myopic=False,
        switched=False,
    )


def _set_row(rows: Rows, plan: Greedy, part: _Part, i: int) -> None:
    chain, state = part.chain, part.members[i]
    pair, end = plan.policy[state], chain.begin[i]
    paid, leak, moving = rows.stop[state], 1.0, 0.0
    if pair != STOP:
        successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
        paid, leak, share = rows.reward[pair], 1 - rows.discount, rows.discount / rows.total(pair)
        whole = part.size == rows.states
        for k in range(rows.end[pair] - rows.begin[pair]):
            weight = share * probability[k]
            target = (
                successor[k] if whole and successor[k] < part.size else part.place[successor[k]]
            )
            if target < 0:
                leak, paid = leak + weight, paid + weight * plan.progress.values[successor[k]]
            elif weight > 0 and target != i:
                chain.target[end], chain.weight[end] = target, weight
                end, moving = end + 1, moving + weight
    chain.end[i], chain.leak[i], chain.diagonal[i], part.b[i] = end, leak, leak + moving, paid


def _set_rows(rows: Rows, plan: Greedy, part: _Part, start: int, end: int) -> float:
    for i in range(start, end):
        part.x[i] = plan.progress.values[part.members[i]]
        _set_row(rows, plan, part, i)
    return 0.0


def rounding_of(rows: Rows, pair: int, state: int, values: Floats) -> float:
    """About what the last digits of the values can do to an advantage. Staying does nothing."""
    own = abs(values[state])
    if pair == STOP:
        return _GAIN_ROUNDINGS * ROUNDOFF * own
    size = rows.size[pair] + (1 - rows.discount) * own
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    for k in range(rows.end[pair] - rows.begin[pair]):
        size += probability[k] * (abs(values[successor[k]]) + own) * (successor[k] != state)
    return _GAIN_ROUNDINGS * ROUNDOFF * size


def _improve(rows: Rows, plan: Greedy, part: _Part, start: int, end: int) -> float:
    """A greedy pass. Gives the largest residual, over what its state is allowed."""
    progress, values, worst = plan.progress, plan.progress.values, 0.0
    for turn in range(start, end):
        i = part.size - 1 - turn if part.downward else turn
        state = part.members[i]
        own, current, member = values[state], plan.policy[state], plan.nodes.first(state)
        choice, best = STOP, rows.stop[state] - own
        held = best
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                advantage = rows.reward[pair] - (1 - rows.discount) * own
                if advantage > -math.inf and not part.myopic:
                    advantage += rows.discount * rows.change(pair, values, own)[0]
                held = advantage if pair == current else held
                choice = pair if advantage > best else choice
                best = advantage if advantage > best else best
            member = plan.nodes.partner[member]
        allowed, gain = progress.allowed[state] + progress.relative * abs(own), best - held
        if gain > allowed / 2 and (
            gain > _CLEAR_GAIN * (abs(own) + abs(best))
            or gain
            > rounding_of(rows, choice, state, values) + rounding_of(rows, current, state, values)
        ):
            plan.policy[state], held, part.switched = choice, best, True
            if plan.sweeps != 0:
                _set_row(rows, plan, part, i)
        part.x[i] = own + held
        if part.in_place:
            values[state] = own + held
        if not abs(held) <= worst * allowed:
            worst = max(worst, abs(held) / allowed)
    return worst


def _settle_whole(rows: Rows, plan: Greedy, place: Ints) -> bool:
    progress = plan.progress
    most = _PASSES_BEFORE_COMPONENTS if plan.sweeps == ADAPTIVE else _PASSES_BEFORE_ADAPTING
    most = min(most, progress.limit - progress.iterations)
    passes = _settle(rows, plan, plan.order, rows.states, place, most)
    progress.iterations, plan.guessed = progress.iterations + passes, True
    return passes < most or most == 0


def _lowest_value(rows: Rows) -> float:
    """From below, a pass in place carries good news as far as it can."""
    lowest = 0.0
    for state in range(rows.states):
        best = rows.stop[state]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            best = rows.reward[pair] if rows.reward[pair] > best else best
        lowest = best if best < lowest else lowest
    return lowest / (1 - rows.discount)


def _settle(rows: Rows, plan: Greedy, members: Ints, size: int, place: Ints, most: int) -> int:
    """Gives the number of passes, but for a last one that found nothing left to do."""
    progress, part, started = plan.progress, _part(rows, plan, members, size, place), spent()
    target = Target(absolute=floats(size), relative=progress.relative, slack=1.0)
    earlier, experience, has_policy = ints(size), no_experience(), True
    for i in range(size):
        target.absolute[i], earlier[i] = progress.allowed[members[i]], plan.policy[members[i]]
        has_policy = has_policy and (earlier[i] != STOP or rows.stop[members[i]] > -math.inf)
    evaluates = has_policy and (rows.discount == 1 or plan.sweeps == EXACT)
    part.myopic = not (evaluates or plan.guessed) and plan.sweeps < 0
    if part.myopic:
        filled(progress.values, size, _lowest_value(rows))
    part.in_place = plan.sweeps == 0
    if plan.sweeps != 0:
        in_parallel(
            _set_rows, size, part.work // rows.actions if has_policy else 0, rows, plan, part
        )
    passes, careful, tight, tight_passes = 0, plan.sweeps == EXACT, False, 0
    while True:
        if evaluates:
            budget = max(4.0 * part.work, (spent() - started) / 4)
            exact = careful or (rows.discount == 1 and passes == 0)
            with scratch():
                trap, met = _evaluate(
                    rows, plan, part, target, experience, math.inf if exact else budget
                )
            if trap >= 0:
                # Only an error in the values, or a loop that does not lose, can lure a policy in.
                progress.stuck, careful, target.slack = tight or passes == 0, True, 1.0
                for i in range(size):
                    plan.policy[members[i]] = earlier[i]
                if progress.stuck:
                    break
                progress.culprit, passes = -1, passes + 1
                _set_rows(rows, plan, part, 0, size)
                continue
            tight = met and (target.slack == 1 or not experience.iterated)
            tight_passes += tight
            shared = part.work > _LARGE_PASS and geometry(part.chain)[0]
            part.in_place = plan.sweeps == ADAPTIVE and not shared
            part.downward = part.in_place and not part.downward
            for i in range(size):
                progress.values[members[i]], earlier[i] = part.x[i], plan.policy[members[i]]

        part.switched = False
        if part.in_place:
            worst = _improve(rows, plan, part, 0, size)
            spend(part.work)
        else:
            worst = in_parallel(_improve, size, part.work, rows, plan, part)
        done = not 1 < worst < math.inf or (tight and not part.switched)
        if (done and not part.myopic) or passes >= most or tight_passes > size + _SPARE_PASSES:
            # A last switch has not been checked for loops, and gains no more than is allowed.
            for i in range(size if rows.discount == 1 else 0):
                plan.policy[members[i]] = earlier[i]
            break
        target.slack = max(worst / FORCING, 1.0) if part.switched and not careful else 1.0
        passes, evaluates, part.myopic = passes + 1, plan.sweeps != 0, False
    for i in range(size):
        place[members[i]] = -1
    return passes


def _evaluate(
    rows: Rows, plan: Greedy, part: _Part, target: Target, experience: Experience, budget: float
) -> tuple[int, bool]:
    """A state from which the policy never ends, or -1; and whether the target was met."""
    solver = solver_of(part.chain, experience)
    if rows.discount == 1:
        parts = analyse(solver)
        for number in range(parts.count):
            if is_closed(part.chain, parts, number):
                for i in range(parts.first[number + 1] - 1, parts.first[number] - 1, -1):
                    _note_loop(plan, plan.policy[part.members[parts.members[i]]])
                return part.members[parts.members[parts.first[number]]], False
    if plan.sweeps > 0:
        met = relax(
            part.chain,
            part.b,
            part.x,
            target,
            False,
            float(plan.sweeps) * solver.sweep_work,
            math.inf,
        )
    elif budget < math.inf:
        met = approach(solver, part.b, part.x, target, False, budget)
    else:
        met = reach(solver, part.b, part.x, target, False)
    experience.iterated = not solver.exact
    plan.progress.iterated = plan.progress.iterated or not (solver.exact or budget == math.inf)
    return -1, met


def _note_loop(plan: Greedy, pair: int) -> None:
    if plan.original.reward[pair] + plan.original.size[pair] > 0:
        plan.progress.culprit = pair // plan.original.actions


def _settle_alone(rows: Rows, plan: Greedy, state: int) -> None:
    """A state that is a component by itself has a closed form."""
    values, choice, best, member = (
        plan.progress.values,
        STOP,
        rows.stop[state],
        plan.nodes.first(state),
    )
    while member >= 0:
        for pair in range(member * rows.actions, (member + 1) * rows.actions):
            if rows.reward[pair] > -math.inf:
                successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
                total = ahead = leaving = 0.0
                for k in range(rows.end[pair] - rows.begin[pair]):
                    total += probability[k]
                    if successor[k] != state:
                        ahead += probability[k] * values[successor[k]]
                        leaving += probability[k]
                leak = (1 - rows.discount) * total + rows.discount * leaving
                value = (rows.reward[pair] * total + rows.discount * ahead) / leak
                if leak == 0 and rows.reward[pair] >= 0:
                    plan.progress.stuck = True
                    _note_loop(plan, pair)
                elif value > best:
                    choice, best = pair, value
        member = plan.nodes.partner[member]
    values[state], plan.policy[state] = best, choice
    spend(8 * rows.actions)
