"""An MDP made ready for runs, and what can be known of a run before it starts."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrl_tabular import engines
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_by_shapes, is_small, without_debugging
from jaxrl_tabular.core.jax_internals import outside_any_trace
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners import stalling
from jaxrl_tabular.learners.parts.tabular import Control
from jaxrl_tabular.learners.players import Targets, each_player
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.games import require_finite_values
from jaxrl_tabular.metrics.greedy_value import Layout
from jaxrl_tabular.metrics.references import Optimum, Reference, optimum, reference
from jaxrl_tabular.metrics.table import PLANNING, Need, needs_of
from jaxrl_tabular.model.game import Game, faced_by
from jaxrl_tabular.model.mdp import MDP, concrete_if_known
from jaxrl_tabular.model.sampler import Sampler
from jaxrl_tabular.model.targets import Criterion, HorizonPolicy, Target, has_table
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs import interaction, stopping
from jaxrl_tabular.runs.interaction import Agent, RunState, World
from jaxrl_tabular.runs.selection import Selection
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.runs.stopping import Limits, StoppingRule
from jaxrl_tabular.runs.user_code import Code

_MOST_PAIRS_LAID_OUT = 2**22  # Runs on a larger model mostly go one at a time, and read their own.


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def begin(
    world: World,
    task: Task,
    agent: Agent,
    metrics: tuple[str, ...],
    by_episodes: bool,
    until: StoppingRule | None,
) -> RunState:
    first = functools.partial(interaction.begin, metrics=metrics, by_episodes=by_episodes)
    run = rounded_as_written(first, world, task, agent)(world, task, agent)
    return stopping.begun(world, agent, run, until)


def fixed_mdp(mdp: MDP) -> MDP | None:
    """What a learner faces throughout, or None if rivals change that as they learn."""
    if not isinstance(mdp, Game):
        return mdp
    return faced_by(0, mdp, [None], mdp.legal) if mdp.num_players == 1 else None


class Problem(Struct):
    mdp: MDP
    available: Any  # `mdp.available`, which takes a pass over the outcomes; or each player's
    task: Task
    world: World
    optimal: Optimum | None
    layout: Layout | None

    @classmethod
    @without_debugging()
    def of(
        cls,
        mdp: MDP,
        task: Task,
        metrics: Selection,
        criterion: Criterion,
        is_stacked: bool = False,
    ) -> Self:
        """One that `is_stacked` with others lacks what only runs on one model use."""
        needs, fixed = needs_of(metrics.suited_to(mdp).built_in), fixed_mdp(mdp)
        if isinstance(mdp, Game) and needs & (Need.POLICY_VALUE | Need.GAME):
            require_finite_values(task, criterion)

        def solved() -> Optimum | None:
            return optimum(fixed, criterion) if fixed and needs & PLANNING else None

        def laid_out() -> Layout | None:
            if Need.POLICY_VALUE not in needs or criterion.horizon:
                return None
            if fixed is None or not fixed.storage.is_listed:
                return None
            with_words = not is_stacked and mdp.legal.size <= _MOST_PAIRS_LAID_OUT
            return Layout.of(fixed, criterion.average, with_words)

        # Threads overlap a large model's compiling, and are outside the caller's trace.
        parts: Any = solved, lambda: Sampler.of(mdp.unnamed()), laid_out
        in_turn = checks.is_traced(mdp) or (is_small(mdp) and outside_any_trace())
        optimal, sampler, layout = [f() for f in parts] if in_turn else machine.concurrently(*parts)
        known = concrete_if_known(mdp)
        return cls(
            mdp=mdp.unnamed(),
            available=known.legal_by_player if isinstance(known, Game) else known.available,
            task=task,
            world=World.of(sampler, optimal.gaps if Need.REGRET in needs else None),
            optimal=optimal,
            layout=layout,
        )

    def for_stacking(self) -> Self:
        if self.layout is None or self.layout.words is None:
            return self
        return self.replace(layout=self.layout.replace(words=None))

    @functools.cached_property
    def optimal_value(self) -> Any:
        """The best value that a policy can have, for one problem or for each of a stack."""
        if self.optimal is None:
            return math.nan
        values, start = np.asarray(self.optimal.values, float), np.asarray(self.mdp.start, float)
        if values.ndim >= start.ndim:
            first = values[..., 0, :] if values.ndim > start.ndim else values
            values = (np.where(start > 0, first, 0) * start).sum(axis=-1) / start.sum(axis=-1)
        return np.where(self.optimal.converged, values, math.nan)

    @without_debugging()
    def reference(self, target: Target) -> Reference | None:
        if self.optimal is None or (fixed := fixed_mdp(self.mdp)) is None:
            return None
        own = target.players[0] if isinstance(target, Targets) else target
        return reference(fixed, self.optimal, own)


class Prepared(NamedTuple):
    """A problem, and the answer that one target has in it."""

    problem: Problem
    reference: Reference | None

    @property
    def tolerance(self) -> Any:
        """That of a policy's value."""
        return math.nan if self.reference is None else np.asarray(self.reference.tolerance, float)


@dataclass(frozen=True)
class Point:
    """One MDP and one learner, ready to run with any seed."""

    problem: Problem
    reference: Reference | None
    given: Learner
    code: Code
    target: Target
    each_seed: Prepared | None = None  # Stacked. Then the first two fields are only samples.

    @property
    def learner(self) -> Learner:
        """What runs, where `given` is what the user made."""
        return self.code.runnable(self.given)

    @property
    def prepared(self) -> Prepared:
        """Stacked, if each seed has its own."""
        return self.each_seed or Prepared(self.problem, self.reference)

    @property
    def largest_discount(self) -> Any:
        if self.each_seed:
            return self.each_seed.problem.task.discount.max()
        return self.problem.task.discount


@dataclass(frozen=True)
class Output:
    """An array that each run gives."""

    name: str
    axes: tuple[tuple[str, int], ...]
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        return math.prod(length for _, length in self.axes) * self.dtype.itemsize


@dataclass(frozen=True)
class RunPlan:
    """How the runs of one learner class on MDPs of one shape are carried out."""

    engine: engines.Engine
    metrics: tuple[str, ...]
    own_metrics: Program | None
    own_outputs: tuple[Output, ...]
    tables: tuple[Output, ...]  # One, unless a game's players have several kinds
    bytes_per_run: int
    scoring_bytes: int  # For each run, while it is scored
    state_bytes: int  # Of all that a run needs to go on
    may_stall: bool
    by_episodes: bool
    until: StoppingRule | None
    players: int  # 0 on an MDP

    @classmethod
    def of(cls, points: Sequence[Point], settings: Settings, may_stall: bool | None = None) -> Self:
        """`may_stall` is given for runs that go on, whose memory must keep its form."""
        if may_stall is None:
            may_stall = any(stalling.may_stall(x.learner, x.largest_discount) for x in points)
        point = points[0]
        problem, learner, own = point.problem, point.learner, point.code.metrics
        if not problem.mdp.storage.has_outcomes and (
            learner.is_synchronous or learner.exploring_starts
        ):
            raise TypeError(
                f"{type(point.given).__name__} must choose the states that it starts in, "
                "which a simulator does not allow"
            )
        name = type(point.given).__name__
        metrics = settings.metrics.suited_to(problem.mdp).built_in_for(learner, point.target)
        agent = Agent(learner=learner, seed=np.zeros(2, np.uint32))
        task = problem.task.replace(may_stall=may_stall)
        by_episodes = settings.cap is not None
        until = None if settings.until is None else _rule_of(points)
        state, obstacle = _inspected(
            problem.world, task, agent, metrics, settings.engine, by_episodes, until
        )
        size = state + machine.size_in_bytes((agent, point.each_seed and problem.for_stacking()))
        machine.require_memory(4 * size, f"one run of {name} on this MDP")

        def shown(dtype: Any) -> np.dtype:  # A run that is capped has NaN.
            return jax.numpy.promote_types(dtype, float_type()) if by_episodes else dtype

        outputs = tuple(
            Output(
                key, tuple((f"{key}_axis_{i}", n) for i, n in enumerate(x.shape)), shown(x.dtype)
            )
            for key, x in (own.result if own else {}).items()
        )
        engine = engines.choose(settings.engine, obstacle, name)
        scoring = machine.size_in_bytes(problem.mdp.storage) + 16 * task.legal.size
        state += task.num_states * float_type().itemsize  # What scoring keeps
        return cls(
            engine=engine,
            metrics=metrics,
            own_metrics=own,
            own_outputs=outputs,
            tables=_tables_of(point),
            bytes_per_run=size,
            scoring_bytes=scoring,
            state_bytes=state,
            may_stall=may_stall,
            by_episodes=by_episodes,
            until=until,
            players=len(task.players),
        )

    @property
    def uses_log_points(self) -> bool:
        """Whether anything is scored or asked at them."""
        return bool(self.metrics or self.own_metrics or (self.until and self.until.function))

    @property
    def horizon_table_bytes(self) -> int:
        return sum(x.bytes for x in self.tables if x.name == HorizonPolicy.table_name)

    def applied_to(self, problem: Problem) -> Problem:
        """With the task that the runs begin with."""
        return problem.replace(task=problem.task.replace(may_stall=self.may_stall))


def _rule_of(points: Sequence[Point]) -> StoppingRule:
    if function := points[0].code.until:
        return StoppingRule(function=function)
    if all(isinstance(x, Control) for (x,) in each_player(points[0].learner)):
        return (
            StoppingRule()
        )  # These hold -inf for an illegal action. A user's learner has been traced.
    legal = {id(x.problem): x.prepared.problem.task.legal for x in points}.values()
    return StoppingRule(
        has_illegal=any(checks.is_traced(x) or not np.asarray(x).all() for x in legal)
    )


def _tables_of(point: Point) -> tuple[Output, ...]:
    task, target, methods = point.problem.task, point.target, point.code.methods
    dtype = np.result_type(*(x.table.result.dtype for x in methods)) if methods else float_type()
    if not isinstance(target, Targets):
        axes = tuple(target.table_axes(*task.legal.shape).items())
        return (Output(target.table_name, axes, dtype),) if has_table(target) else ()
    sizes: dict[str, dict[str, int]] = {}
    for own, own_task in zip(target.players, task.players, strict=True):
        if not has_table(own):
            continue
        largest = sizes.setdefault(own.table_name, {"player": len(task.players)})
        for axis, size in own.table_axes(*own_task.legal.shape).items():
            largest[axis] = max(size, largest.get(axis, 0))
    return tuple(Output(name, tuple(axes.items()), dtype) for name, axes in sizes.items())


@functools.partial(cached_by_shapes, static=(3, 4, 5, 6))
def _inspected(
    world: World,
    task: Task,
    agent: Agent,
    metrics: tuple[str, ...],
    engine: str,
    by_episodes: bool,
    until: StoppingRule | None,
) -> tuple[int, str | None]:
    """The bytes of one run, and what keeps it from being fused."""
    run = begin.eval_shape(world, task, agent, metrics, by_episodes, until)
    aimed = run
    if until:
        aim = functools.partial(stopping.aimed, limits=Limits(1, 1), rule=until, is_fused=True)
        aimed, _ = jax.eval_shape(aim, world, agent, run, np.int32(1))
    obstacle = engines.obstacle(stopping.step, (world, agent), aimed, engine)
    return machine.size_in_bytes(run), obstacle
