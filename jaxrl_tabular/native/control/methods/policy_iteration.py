"""The best action in each state, by greedy passes with an evaluation of the policy between them.

How much is spent on an evaluation makes this value iteration, modified policy iteration or policy
iteration. Left to itself it spends a few passes' worth, and more as the passes fail to finish; for
that the chain's solver may well be exact.
"""

import math
from dataclasses import replace
from typing import Any

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    copied,
    filled,
    floats,
    in_parallel,
    ints,
    scratch,
    spent,
)
from jaxrl_tabular.contract.goal import UNDISCOUNTED_LEAK
from jaxrl_tabular.contract.request import MAX_ITERATIONS, Method
from jaxrl_tabular.native.chains.chain import geometry, is_closed
from jaxrl_tabular.native.chains.graph import Components
from jaxrl_tabular.native.chains.iteration import Tolerance, relax, system_of
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.solver import (
    Experience,
    analyse,
    approach,
    least_leak,
    no_experience,
    reach,
    solver_of,
)
from jaxrl_tabular.native.control.methods.front import follow_front, has_few_goals, no_front
from jaxrl_tabular.native.control.methods.nodes import STOP, Nodes, available, components_under
from jaxrl_tabular.native.control.methods.passes import (
    Choices,
    Part,
    divide,
    forget_other_actions,
    improve,
    part_of,
    set_rows,
    settle_alone,
)
from jaxrl_tabular.native.control.methods.planner import no_progress

# An evaluation aims to shrink the residual so many times, or more if passes cost much.
FORCING = 16
_PASSES_BEFORE_COMPONENTS, _PASSES_BEFORE_ADAPTING = 32, 10_000
_FIRST_BUDGET, _BUDGET_SHARE = 4.0, 0.25  # For an evaluation: in passes, and of all work so far
_SPARE_PASSES = 100  # Rounding can make near ties alternate. The proof does not rest on settling.
_LARGE_PASS = 2**17
_WELL_CONNECTED = 128  # With so much work for each state, a model is seldom in several components.


class Greedy(Choices):
    method: int  # A `Method`: in place, modified or full policy iteration, or adaptive
    sweeps: int  # Of the policy after each pass, in modified policy iteration
    order: Ints  # Of the states in a pass
    guessed: bool  # Whether the values are a guess to start from; if not, the policy may be.
    original: Rows  # Whose rewards tell whether a loop can gain
    parts: Components  # With a count of 0 until they are needed
    experience: Experience  # Of the whole model

    def converge(self, rows: Rows) -> None:
        """If passes over the whole model do not soon finish, its components are solved in order."""
        progress, place = self.progress, filled(ints(rows.states + 1), rows.states + 1, -1)
        if rows.discount == 1 or progress.attempts > 1:
            self.adapt(rows)
        if rows.discount < 1 or rows.work > _WELL_CONNECTED * rows.states:
            is_adaptive = self.method == Method.ADAPTIVE
            patience = _PASSES_BEFORE_COMPONENTS if is_adaptive else _PASSES_BEFORE_ADAPTING
            with scratch():
                passes, has_ended = _settle(rows, self, self.order, rows.states, place, patience)
            progress.iterations, self.guessed = progress.iterations + passes, True
            if has_ended or progress.iterations >= progress.limit or progress.stuck:
                return
        if self.parts.count == 0:
            self.parts = components_under(rows, self.nodes, available(rows))
        self.adapt(rows)
        first, passes = self.parts.first, 0
        for part in range(self.parts.count):
            members, size = self.parts.members[first[part] :], first[part + 1] - first[part]
            if size > 1:
                with scratch():
                    own, _ = _settle(rows, self, members, size, place, progress.limit)
                passes = max(passes, own)
            else:
                loop = settle_alone(rows, self, members[0])
                if loop != STOP:
                    progress.stuck = True
                    _note_loop(self, loop)
            if progress.stuck or progress.values[members[0]] > progress.ceiling:
                break
        progress.iterations += passes

    def adapt(self, rows: Rows) -> None:
        """Policy iteration stays what it is. The other methods would crawl."""
        self.order = all_states(rows.states)
        if self.method != Method.POLICY_ITERATION:
            self.method = Method.ADAPTIVE

    def fresh(self, rows: Rows) -> Any:
        return replace(
            self,
            progress=no_progress(rows.states, MAX_ITERATIONS),
            policy=copied(ints(rows.states), rows.states, self.policy),
            method=Method.ADAPTIVE,
            order=all_states(rows.states),
            guessed=False,
        )

    def magnitudes(self, rows: Rows) -> tuple[Rows, Any]:
        return self.only(rows, rows.size), self.fresh(rows)

    def only(self, rows: Rows, per_pair: Floats) -> Rows:
        """The model with no choice but this policy's, and with these rewards."""
        pairs = rows.states * rows.actions
        reward, stop = filled(floats(pairs), pairs, -math.inf), floats(rows.states)
        for state in range(rows.states):
            stop[state] = 0.0 if self.policy[state] == STOP else -math.inf
            if self.policy[state] != STOP:
                reward[self.policy[state]] = per_pair[self.policy[state]]
        return replace(rows, reward=reward, stop=stop)


def greedy_planner(rows: Rows, nodes: Nodes, policy: Ints, limit: int) -> Greedy:
    """It is adaptive."""
    return Greedy(
        progress=no_progress(rows.states, limit),
        share=0.0,
        noise=0.0,
        policy=policy,
        nodes=nodes,
        method=Method.ADAPTIVE,
        sweeps=0,
        order=all_states(rows.states),
        guessed=False,
        original=rows,
        parts=Components(count=0, first=policy, members=policy, label=policy),
        experience=no_experience(),
    )


def _lowest_reward(rows: Rows) -> float:
    """The least of the states' best rewards, or 0."""
    return -in_parallel(_greatest_loss, rows.states, rows.states * rows.actions, rows)


def _greatest_loss(rows: Rows, start: int, end: int) -> float:
    lowest = 0.0
    for state in range(start, end):
        best = rows.stop[state]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            best = rows.reward[pair] if rows.reward[pair] > best else best
        lowest = best if best < lowest else lowest
    return abs(lowest)


def _settle(
    rows: Rows, planner: Greedy, members: Ints, size: int, place: Ints, patience: int
) -> tuple[int, bool]:
    """Gives the number of passes, but for a last one that found nothing left to do.

    Also whether they came to an end within its `patience`, which a moving front does not use up.
    """
    progress, part = planner.progress, part_of(rows, planner, members, size, place)
    started = spent()
    tolerance = Tolerance(absolute=floats(size), relative=progress.relative, slack=1.0)
    earlier, has_policy = ints(size), True
    experience = planner.experience if size == rows.states else no_experience()
    least_budget = max(_FIRST_BUDGET * part.work, experience.needed)
    if experience.needed == 0:  # Other rewards, or a stricter tolerance, may favour another method.
        experience.fills_in, experience.refused = False, 0.0
    for i in range(size):
        tolerance.absolute[i], earlier[i] = progress.allowed[members[i]], planner.policy[members[i]]
        has_policy = has_policy and (earlier[i] != STOP or rows.stop[members[i]] > -math.inf)
    is_exact = planner.method == Method.POLICY_ITERATION
    solves = is_exact or planner.method == Method.ADAPTIVE
    evaluates = has_policy and solves and (rows.discount == 1 or not planner.guessed)
    part.myopic = solves and not (evaluates or planner.guessed)
    lowest = _lowest_reward(rows) if part.myopic else 0.0
    if part.myopic:  # From below, a pass in place carries good news as far as it can.
        filled(progress.values, size, lowest / (1 - rows.discount))
    part.in_place = planner.method == Method.IN_PLACE
    part.keeps_chain = not part.in_place
    work = part.work // rows.actions if has_policy else 2 * size
    in_parallel(set_rows, size, work, rows, planner, part)

    passes, careful, tight, tight_passes = 0, is_exact, False, 0
    loosest, front, has_ended = math.inf, no_front(), True
    while True:
        if front.moves:
            with scratch():
                follow_front(part, tolerance)
            progress.iterated, patience = True, patience + 1
        elif evaluates:
            # At discount 1 the passes are safe from loops once they start from a policy's values.
            patient = careful or (rows.discount == 1 and passes == 0)
            budget = math.inf if patient else max(least_budget, _BUDGET_SHARE * (spent() - started))
            with scratch():
                trapped, tight = _evaluate(rows, planner, part, tolerance, experience, budget)
            if trapped:
                # Only an error in the values, or a loop that does not lose, can lure a policy in.
                progress.stuck, careful, tolerance.slack = careful or passes == 0, True, 1.0
                for i in range(size):
                    planner.policy[members[i]] = earlier[i]
                if progress.stuck:
                    break
                progress.culprit = -1
                forget_other_actions(rows, part)
                set_rows(rows, planner, part, 0, size)
                continue
            if tight:
                tight_passes += 1
        if evaluates:
            if planner.method == Method.ADAPTIVE:
                _plan_pass(rows, planner, part)
            in_parallel(_adopt, size, size, planner, part, earlier)

        worst = improve(rows, planner, part)
        done = not 1 < worst < math.inf or (tight and not part.switched)
        futile = tight_passes > size + _SPARE_PASSES or part.highest > progress.ceiling
        has_ended = (done and not part.myopic) or futile
        if has_ended or passes >= min(patience, progress.limit - progress.iterations):
            # A last switch has not been checked for loops, and gains no more than is allowed.
            if rows.discount == 1:
                for i in range(size):
                    planner.policy[members[i]] = earlier[i]
            break
        if part.myopic and planner.method == Method.ADAPTIVE and part.work > _LARGE_PASS:
            front.moves = has_few_goals(part, lowest)
        elif front.moves:
            front.note(worst)
            started = spent()
        # A residual that stays large shows a front of switches, which only better values speed up.
        loosest = min(worst / max(FORCING, rows.actions * rows.actions), loosest / 2)
        tolerance.slack = max(loosest, 1.0) if part.switched and not careful else 1.0
        passes, evaluates, part.myopic = passes + 1, part.keeps_chain, False
    for i in range(size):
        place[members[i]] = -1
    return passes, has_ended


def _plan_pass(rows: Rows, planner: Greedy, part: Part) -> None:
    """Where moves go too far for both, threads gain more than working in place does."""
    part.in_place = True
    if part.work > _LARGE_PASS:
        part.in_place = not geometry(part.chain).is_scattered
        if part.in_place and not part.is_divided:
            divide(rows, planner, part)
        part.in_place = part.in_place and part.schedule.stretches > 1
    part.downward = part.in_place and part.gain_down >= part.gain_up


def _adopt(planner: Greedy, part: Part, earlier: Ints, start: int, end: int) -> float:
    """Takes the values of the policy, and keeps that as the one to go back to."""
    for i in range(start, end):
        state = part.members[i]
        planner.progress.values[state], earlier[i] = part.x[i], planner.policy[state]
    return 0.0


def _evaluate(
    rows: Rows,
    planner: Greedy,
    part: Part,
    tolerance: Tolerance,
    experience: Experience,
    budget: float,
) -> tuple[bool, bool]:
    """Whether the policy never ends from some state, and whether its values are now final."""
    solver = solver_of(part.chain, experience)
    if rows.discount == 1 and least_leak(part.chain) < UNDISCOUNTED_LEAK:
        parts = analyse(solver)
        for number in range(parts.count):
            if is_closed(part.chain, parts, number):
                for i in range(parts.first[number + 1] - 1, parts.first[number] - 1, -1):
                    _note_loop(planner, planner.policy[part.members[parts.members[i]]])
                return True, False
    if planner.method == Method.MODIFIED_POLICY_ITERATION:
        system = system_of(part.chain, part.b, tolerance)
        budget = float(planner.sweeps) * system.work
        met = relax(system, part.x, False, budget, math.inf)
    elif budget < math.inf:
        met = approach(solver, part.b, part.x, tolerance, False, budget)
    else:
        met = reach(solver, part.b, part.x, tolerance, False)
    if not solver.exact and budget < math.inf:
        planner.progress.iterated = True
    part.slack = 0.0 if solver.exact else tolerance.slack if met else math.inf
    return False, part.slack <= 1


def _note_loop(planner: Greedy, pair: int) -> None:
    rows = planner.original
    if rows.reward[pair] + rows.rounding.reward * rows.size[pair] > 0:
        planner.progress.culprit = pair // rows.actions
