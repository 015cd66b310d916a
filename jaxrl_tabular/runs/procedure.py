"""How a run learns between log points, and how it is scored at them, in `train` and `sweep`."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular import engines
from jaxrl_tabular.compiler.launch.kernel import CpuShare
from jaxrl_tabular.core.compiling import without_debugging
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.engines.scan import Step
from jaxrl_tabular.learners.players import Players
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.metrics.games import Profile, ScoredGame, scored_policy
from jaxrl_tabular.metrics.scores import ScoredRun, Totals
from jaxrl_tabular.metrics.table import TABLE, Need, needs_of, not_needing
from jaxrl_tabular.runs import stopping
from jaxrl_tabular.runs.interaction import RunState
from jaxrl_tabular.runs.log_points import Scored
from jaxrl_tabular.runs.own_metrics import own_scores
from jaxrl_tabular.runs.problem import Problem, fixed_mdp
from jaxrl_tabular.runs.stopping import Limits, StoppingRule
from jaxrl_tabular.runs.tables import named_tables, own_table, table_of


@dataclass(frozen=True)
class Procedure:
    """Its methods serve one run, and batch under `vmap`."""

    engine: engines.Engine
    share: CpuShare
    longest: int  # A bound on the steps of one call of `learn`
    metrics: tuple[str, ...]
    own_metrics: Program | None
    until: StoppingRule | None
    with_tables: bool = False  # Whether those are recorded too

    def learn(
        self,
        fixed: Any,
        run: RunState,
        count: Array,
        limits: Limits,
        active: Any = np.True_,
        step: Step = stopping.step,
    ) -> RunState:
        """Take `count` steps or make `count` episodes, within the limits.

        `fixed` begins with the world and the agent.
        """
        (world, agent), is_fused = fixed[:2], self.engine.backend is not None
        run, steps = stopping.aimed(world, agent, run, count, limits, self.until, is_fused)
        run = engines.repeat(self.engine, step, self.longest, self.share, fixed, run, steps, active)
        return stopping.at_rest(run)

    def score(
        self, problem: Problem, reference: Any, learner: Any, run: RunState, guess: Array
    ) -> Scored:
        built_in = _scores_of_players if isinstance(learner, Players) else _scores
        with without_debugging():
            scores, next_guess = built_in(self.metrics, problem, reference, learner, run, guess)
        if self.own_metrics:
            scores |= own_scores(self.own_metrics, problem.mdp, learner, run)
        if self.with_tables:
            scores |= named_tables(target_of(learner), table_of(problem.available, learner, run)[0])
        is_capped, stops = stopping.is_capped(run.tally, run.stopping), None
        if run.tally:  # A run has no score for an episode that it did not reach.
            nan = float_type().type("nan")
            scores = jax.tree.map(lambda score: jnp.where(is_capped, nan, score), scores)
        if self.until and self.until.function:
            (stops,) = own_scores(self.until.function, problem.mdp, learner, run).values()
            stops = stops & ~is_capped if run.tally else stops
        if run.stopping and guess is not None:  # From the same guess, its scores keep their bits.
            has_stopped = stopping.stopped(run, stops).stopping.has_stopped
            next_guess = jnp.where(has_stopped, guess, next_guess)
        return Scored(scores, next_guess, stops)


def _scores(
    metrics: tuple[str, ...],
    problem: Problem,
    reference: Any,
    learner: Learner,
    run: RunState,
    guess: Array,
) -> tuple[dict[str, Any], Array]:
    scored = ScoredRun(
        mdp=problem.mdp,
        available=problem.available,
        target=target_of(learner),
        reference=reference,
        layout=problem.layout,
        read_table=functools.partial(own_table, learner, run.memory),
        totals=_totals(run),
        strayed=run.strayed,
        guess=guess,
    )
    scores = {name: TABLE[name].compute(scored) for name in metrics}
    return scores, scored.evaluation.guess if Need.POLICY_VALUE in needs_of(metrics) else guess


def _scores_of_players(
    metrics: tuple[str, ...],
    problem: Problem,
    reference: Any,
    players: Players,
    run: RunState,
    guess: Array,
) -> tuple[dict[str, Any], Array]:
    tables, diverged = table_of(problem.available, players, run)
    game: Any = problem.mdp

    def profile() -> Profile:
        return Profile(
            game=game,
            legal=problem.available,
            policies=[*map(scored_policy, tables, players.policies, game.action_counts)],
            criteria=tuple(target.criterion for target in players.target().players),
        )

    scored = ScoredGame(profile, _totals(run), diverged, guess)
    scores: dict[str, Any] = {}
    if mdp := fixed_mdp(game):  # A lone player has all the scores of its MDP.
        alone = problem.replace(mdp=mdp, available=problem.available[0])
        own = players.learners[0], run.replace(memory=run.memory[0])
        scores, guess = _scores(not_needing(Need.GAME, metrics), alone, reference, *own, guess)
        scores |= {x: y.reshape(1) for x, y in scores.items() if not TABLE[x].is_common}
    return scores | {x: TABLE[x].compute(scored) for x in metrics if x not in scores}, guess


def _totals(run: RunState) -> Totals:
    kept: dict[str, Any] = dict.fromkeys(Totals._fields)
    kept.update(steps=run.steps.to_float(), episodes=run.episodes)
    if run.reward:
        kept.update(reward=run.reward.total)
    if run.regret:
        kept.update(regret=jnp.where(run.strayed, jnp.nan, run.regret.total))
    if tally := run.tally:
        kept.update(episode_return=jnp.where(tally.ended > 0, tally.reward.total, jnp.nan))
        kept.update(episode_length=jnp.where(tally.ended > 0, tally.length, jnp.nan))
    return Totals(**kept)
