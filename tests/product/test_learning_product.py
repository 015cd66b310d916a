"""The product of the features of a derivative of learning.

Every pair of choices meets in some case. Each case is held to finite differences of plain runs.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import quickly_jitted
from oracles import Model

import jaxrl_tabular as jt

MODEL = Model.random(2, shape=(12, 3, 3))
MDP, RUNS = MODEL.mdp(), 19  # They fill neither one vector nor two.
TILT = np.random.default_rng(0).normal(size=(12, 3))
FACTORS = {
    "source": ("steps", "episodes", "replay"),
    "learner": (jt.QLearning, jt.NStepSarsa),
    "by": ("numbers", "table"),
    "transformation": ("vmap of grad", "grad of vmap", "forward"),
    "engine": ("fused", "scan"),
}


class Case(NamedTuple):
    source: str
    learner: type
    by: str
    transformation: str
    engine: str


def covering():
    cases = [*itertools.starmap(Case, itertools.product(*FACTORS.values()))]
    pairs = {x: set(itertools.combinations(x, 2)) for x in cases}
    left = set().union(*pairs.values())
    while left:
        yield (case := max(cases, key=lambda x: len(pairs[x] & left)))
        left -= pairs[case]


def loss(case, x, seed):
    """`x` moves the step size, and either the discount or the first table and the rewards."""
    mdp, first = MDP.replace(discount=0.8 + x[1]), TILT
    if case.by == "table":
        mdp, first = MDP.replace(reward=MODEL.reward * (1 + x[1])), TILT * (1 + x[1])
    exploration = jt.Softmax(temperature=2)
    learner = case.learner(step_size=0.1 + x[0], initial=first, exploration=exploration)
    if case.source == "replay":
        log = jt.rollout(mdp, MODEL.uniform_policy(), episodes=100, seed=seed)
        return jt.replay(learner, log, mdp, engine=case.engine).log_likelihood.mean()

    def spread(snapshot):
        return jnp.where(MODEL.legal, snapshot.table, 0).std()

    options = {"steps": 1200, "episodes": 200 if case.source == "episodes" else None}
    run = jt.train(
        mdp,
        learner,
        seed=seed,
        metrics=["reward", spread],
        log_points=2,
        engine=case.engine,
        **options,
    )
    return run.metrics["spread"].sum() + run.metrics["reward"][-1] / 1200


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case", [*covering()], ids=lambda x: ", ".join(getattr(y, "__name__", y) for y in x)
)
def test_every_pair_of_choices(case, x64, caplog):
    one, seeds = functools.partial(loss, case), np.arange(RUNS)
    points = np.random.default_rng(1).uniform(0, 0.05, (RUNS, 2))
    each = jax.jit(jax.vmap(one))

    def slopes_and_losses(points):
        if case.transformation == "grad of vmap":
            losses, pull = jax.vjp(lambda x: each(x, seeds), points)
            return pull(jnp.ones(RUNS))[0], losses
        derivative = jax.jacfwd if case.transformation == "forward" else jax.grad
        return jax.vmap(derivative(lambda *x: (one(*x),) * 2, has_aux=True))(points, seeds)

    found = quickly_jitted(slopes_and_losses)
    differences = [found(points + h)[1] - found(points - h)[1] for h in 1e-9 * np.eye(2)[:, None]]
    np.testing.assert_allclose(found(points)[0].T, np.divide(differences, 2e-9), 1e-4, 1e-5)
    assert "scan engine" not in caplog.text
