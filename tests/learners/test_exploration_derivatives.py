"""The derivatives of the exploration rules at ties and at 0, and of the learners that use them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_updates import COLUMNS, MODEL, UNIFORM, table_of

import jaxrl_tabular as jt

ROWS = [[0.0, 0.0], [1.0, 1.0, -np.inf, 0.5], [-np.inf, 3.0], [2.0] * 19 + [1.9]]
FIRST, SECOND = (jax.jacfwd, jax.jacrev), (jax.hessian, lambda f: jax.jacrev(jax.jacrev(f)))


def chances(rule, name, legal):
    """As a function of one vector: the rule's parameter, and then the legal actions' Q."""

    def function(point):
        q = jnp.full(len(legal), -jnp.inf).at[np.flatnonzero(legal)].set(point[1:])
        return rule(**{name: point[0]}).probabilities(q)[np.flatnonzero(legal)]

    return function


def derivatives(function, point):
    return jax.jit(lambda x: [order(function)(x) for order in FIRST + SECOND])(jnp.array(point))


def test_the_log_of_softmax_has_its_slope_at_a_tie():
    slope = jax.grad(lambda q: jnp.log(jt.Softmax(temperature=0.2).probabilities(q)[1]))
    np.testing.assert_allclose(slope(jnp.zeros(2)), [-2.5, 2.5], rtol=1e-6)


@pytest.mark.parametrize(
    "row", [ROWS[0], *(pytest.param(row, marks=pytest.mark.thorough) for row in ROWS[1:])]
)
def test_softmax_has_the_derivatives_of_its_formula(row, x64):
    legal = np.isfinite(row)
    functions = chances(jt.Softmax, "temperature", legal), lambda x: jax.nn.softmax(x[1:] / x[0])
    for temperature in 0.2, 1e-20:
        found, expected = (derivatives(f, [temperature, *np.array(row)[legal]]) for f in functions)
        scales = [temperature] * 2 + [temperature**2] * 2
        for own, exact, scale in zip(found, expected, scales, strict=True):
            if temperature == 0.2 or not any(row):  # Elsewhere the formula's own terms cancel.
                np.testing.assert_allclose(own * scale, exact * scale, atol=1e-12)


@pytest.mark.parametrize(
    ("temperature", "row"),
    [
        *((temperature, [1e6, 0.0, -np.inf]) for temperature in (0, 1e-30, 1e-14, 1e-3)),
        (0, [0.0, 0.0, -1.0]),
        (np.inf, [1.0, 1.0, 0.0]),
    ],
)
def test_softmax_is_flat_where_it_is_greedy_or_uniform(temperature, row):
    legal = np.isfinite(row)
    function = chances(jt.Softmax, "temperature", legal)
    for found in derivatives(function, [temperature, *np.array(row)[legal]]):
        np.testing.assert_array_equal(found, 0)


@pytest.mark.parametrize("row", ROWS[:2])
@pytest.mark.parametrize("epsilon", [0.0, 1.0])
def test_epsilon_greedy_is_linear_in_epsilon_and_flat_in_q(epsilon, row):
    q = np.array(row)[legal := np.isfinite(row)]
    found = derivatives(chances(jt.EpsilonGreedy, "epsilon", legal), [epsilon, *q])
    expected = np.zeros((len(q), 1 + len(q)))
    expected[:, 0] = 1 / len(q) - (q == q.max()) / (q == q.max()).sum()
    np.testing.assert_allclose(found[:2], [expected] * 2, atol=1e-7)
    np.testing.assert_array_equal(found[2:], 0)


@pytest.mark.parametrize("visits", [[0, 0, 0], [0, 2, 0], [2, 2, 0]])
def test_ucb_is_flat_even_with_no_visits_and_no_bonus(visits):
    clock = jt.Clock(steps=None, episodes=None, visits=jnp.uint32([visits]))
    legal = np.array([True, True, False])
    function = chances(lambda bonus: jt.UCB(bonus=bonus).at(clock, 0), "bonus", legal)
    for found in derivatives(function, [0.0, 1.0, 1.0]):
        np.testing.assert_array_equal(found, 0)


@pytest.mark.parametrize("rule", [jt.Softmax(temperature=0.5), jt.EpsilonGreedy()])
def test_a_row_of_whole_numbers_has_the_chances_of_its_floats(rule):
    found, expected = (rule.probabilities(jnp.array([0, 1], kind)) for kind in (int, float))
    np.testing.assert_array_equal(found, expected)


OTHER = MODEL.legal * np.array([1.0, 0.0, 3.0]) + 1e-3 * MODEL.legal * [1, 0, 1]
OTHER = np.where(OTHER.any(axis=1, keepdims=True), OTHER, MODEL.legal)
OTHER /= OTHER.sum(axis=1, keepdims=True)
TILT = np.random.default_rng(0).normal(size=(12, 3))


def soft(temperature):
    return jt.Softmax(temperature=temperature)


def cut_traces(kind):
    """The evaluated policy starts with actions that it never takes."""
    return lambda x: kind(
        policy=OTHER + x[0] * (UNIFORM - OTHER), behaviour=UNIFORM, trace_decay=x[1], initial=TILT
    )


LEARNERS = {
    "expected sarsa": (
        lambda x: jt.ExpectedSarsa(initial=1 + x[0] * TILT, exploration=soft(x[1])),
        [0, 0.3],
    ),
    "a step of 0": (lambda x: jt.ExpectedSarsa(step_size=x[0], exploration=soft(x[1])), [0, 0.3]),
    "an epsilon of 0": (
        lambda x: jt.ExpectedSarsa(step_size=x[0], exploration=jt.EpsilonGreedy(epsilon=x[1])),
        [0.2, 0],
    ),
    "a schedule": (
        lambda x: jt.ExpectedSarsa(exploration=soft(jt.Linear(start=x[0], end=x[1], duration=9.5))),
        [1, 0.3],
    ),
    "monte carlo": (
        lambda x: jt.MonteCarloControl(initial=x[0] * TILT, exploration=soft(x[1]), buffer_size=7),
        [0, 0.3],
    ),
    "actor-critic": (lambda x: jt.ActorCritic(step_size=x[0], critic_step_size=x[1]), [0, 0.1]),
    "adam": (
        lambda x: jt.ActorCritic(step_size=x[0], critic_step_size=x[1], optimizer=optax.adam),
        [0.01, 0.1],
    ),
    "reinforce": (lambda x: jt.Reinforce(step_size=x[0], critic_step_size=x[1]), [0, 0]),
    "tree backup": (cut_traces(jt.TreeBackup), [0, 0.8]),
    "retrace": (cut_traces(jt.Retrace), [0, 0.8]),
    "retrace with no traces": (cut_traces(jt.Retrace), [0.5, 0]),
}


@pytest.mark.parametrize(
    "name",
    [x if x == "expected sarsa" else pytest.param(x, marks=pytest.mark.thorough) for x in LEARNERS],
)
def test_a_learners_derivatives_match_finite_differences(name, x64):
    (make, point), mdp = LEARNERS[name], MODEL.mdp()
    rows = {column: x[:120] for column, x in COLUMNS.items()}

    def score(point):
        table = table_of(jt.replay(make(point), rows, mdp, engine="scan"))
        return (jnp.where(MODEL.legal, table, 0) * TILT).sum()

    def differences(function):
        """From above, since the point may be at an end of its range; exact to second order."""
        here, near, far = (
            np.array([function(point + n * 1e-5 * axis) for axis in np.eye(2)]) for n in range(3)
        )
        return (4 * near - 3 * here - far) / 2e-5

    point, slope = np.array(point, float), jax.jit(jax.jacfwd(score))
    np.testing.assert_allclose(slope(point), differences(jax.jit(score)), rtol=1e-5, atol=1e-7)
    curvature = jax.jacfwd(slope)(point)
    np.testing.assert_allclose(curvature, differences(slope), rtol=1e-4, atol=1e-6)
