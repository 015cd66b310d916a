import itertools

import jax
import numpy as np
import pytest
from oracles import Model, control, loop
from scipy.optimize import linprog

import jaxrl_tabular as jt
from jaxrl_tabular import envs


def undiscounted(*states, **options):
    return jt.from_outcomes(states, discount=1, **options)


def awkward_model(seed, discount):
    """Whole rewards, most of them 0, give ties and free loops. Only an ending can pay."""
    rng, model = np.random.default_rng(seed), Model.random(seed, discount, (5, 3, 2), ending=0.15)
    shape = model.reward.shape
    certain = rng.random((*shape[:2], 1)) < 0.5
    model.probability = np.where(certain, [1.0, 0.0], model.probability) * model.legal[..., None]
    costs = -rng.integers(1, 3, shape) * (rng.random((*shape[:2], 1)) < (0.2, 0.9)[seed % 2])
    model.reward = np.where(model.terminated, rng.integers(-2, 3, shape), costs).astype(float)
    return model


def best_by_enumeration(model):
    choices = itertools.product(*map(np.flatnonzero, model.legal))
    return np.max([model.total_values_of(np.eye(3)[list(actions)]) for actions in choices], axis=0)


def assert_within(result, expected):
    """The extra 1e-10 is for the rounding of the float64 oracle."""
    assert result.converged
    np.testing.assert_allclose(
        np.float64(result.values), expected, rtol=0, atol=float(result.error_bound) + 1e-10
    )


@pytest.mark.thorough
def test_random_problems_with_ties_free_loops_and_traps(precision):
    doomed = idle = 0
    for seed in range(150):
        model = awkward_model(seed, 1)
        mdp, optimal = model.mdp(), best_by_enumeration(model)
        solution = jt.solve(mdp)
        assert_within(solution, optimal)
        assert_within(solution, model.total_values_of(np.eye(3)[solution.policy]))
        assert_within(
            jt.evaluate(mdp, model.uniform_policy()), model.total_values_of(model.uniform_policy())
        )
        doomed += np.isinf(optimal).any()
        idle += np.isfinite(optimal).all() and not jt.is_proper(mdp, solution.policy)
    assert doomed >= 5 and idle >= 5


@pytest.mark.thorough
@pytest.mark.parametrize("discount", [0.5, 0.99, 1])
def test_every_solver_agrees_with_a_linear_program(discount):
    solvers = [
        jt.solve,
        jt.policy_iteration,
        jt.modified_policy_iteration,
        lambda mdp: jt.value_iteration(mdp, in_place=True),
    ]
    for seed in range(20):
        model = awkward_model(seed, discount)
        if discount == 1:  # Every action may end, which the linear program needs.
            model = Model.random(seed, 1, (5, 3, 2))
            model.terminated = np.broadcast_to([False, True], (5, 3, 2))
            model.probability = (0.9 * model.probability + [0, 0.1]) * model.legal[..., None]
        pairs = np.argwhere(model.legal)
        onward = np.stack([model.q_of(unit)[model.legal] for unit in np.eye(5)], 1)
        reward = model.q_of(np.zeros(5))[model.legal]
        optimal = linprog(
            np.ones(5),
            onward - reward[:, None] - np.eye(5)[pairs[:, 0]],
            -reward,
            bounds=(None, None),
        ).x
        for solver in solvers:
            solution = solver(model.mdp())
            assert np.abs(solution.values - optimal).max() <= solution.error_bound + 1e-9
            assert_within(solution, model.values_of(np.eye(3)[solution.policy]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("make", "states", "expected"),
    [
        (lambda: envs.frozenlake_4x4(discount=1, is_slippery=False), [0], [1]),
        (lambda: envs.frozenlake_8x8(discount=1), [0], [1]),
        (lambda: envs.gambler(zero_stake=True), [25, 50, 75], [0.16, 0.4, 0.64]),
    ],
)
def test_the_policy_makes_progress_where_standing_still_ties(make, states, expected):
    solution = jt.solve(mdp := make())
    earned = Model.of(mdp, 1).total_values_of(np.eye(mdp.num_actions)[solution.policy])
    np.testing.assert_allclose(earned[states], expected, atol=1e-6)
    assert jt.is_proper(mdp, solution.policy)


@pytest.mark.thorough
def test_a_policy_that_never_finishes_is_worth_minus_infinity():
    mdp, stuck = jt.from_gymnasium("CliffWalkingSlippery-v1", discount=1), np.zeros(48, int)
    assert jt.evaluate(mdp, stuck).values[36] == -np.inf
    assert not jt.is_proper(mdp, stuck)
    np.testing.assert_allclose(
        jt.policy_iteration(mdp, initial_policy=stuck).values[36], -64.70918, rtol=1e-6
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "states",
    [
        [[[(1, 0, 1, False)], [(1, 0, 0, True)]]],
        [[[(1, 0, 1e-7, False)], [(1, 0, 0, True)]]],
        [[[(1, 0, 1, False)]]],
        [[[(0.25, 0, 1e8, False), (0.25, 0, 1, False), (0.5, 0, -5e7, False)]]],
        [[[(1, 1, 1, False)]], [[(1, 0, -1, False)]]],
        [[[(1, 1, 1, False)], [(1, 0, 0, True)]], [[(1, 0, -1, False)]]],
        [[[(1, 1, 3, False)]], [[(1, 0, -1, False)]]],
    ],
)
def test_a_value_that_is_unbounded_or_has_no_limit_names_its_state(states):
    mdp = undiscounted(*states).replace(state_names="xy"[: len(states)])
    with pytest.raises(jt.ConvergenceError, match="state 'x' has no finite value"):
        jt.solve(mdp, tolerance=1e-6)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([[[(1, 0, 0, False)], [(1, 1, 1, False)]], [[(1, 1, -1, True)]]], [0, -1]),
        ([[[(1, 0, 0, False)], [(1, 0, -1, True)]]], [0]),
        ([[[(1, 1, 1, False)], [(1, 0, 0, True)]], [[(1, 0, -2, False)]]], [0, -2]),
        ([[[(1, 1, 1, False)]], [[(1, 0, -2, False)]]], [-np.inf, -np.inf]),
        ([[[(0.5, 0, 1, False), (0.5, 0, -1, False)]]], [0]),
    ],
)
def test_loops_that_pay_nothing_or_lose(states, expected):
    for guess in 0, -5, 5:
        assert_within(
            jt.value_iteration(undiscounted(*states), initial_values=[guess] * len(states)),
            expected,
        )


@pytest.mark.thorough
def test_a_loop_that_loses_less_than_float32_can_see_is_still_left():
    leave = [(0.01, 1, 0, False), (0.99, 0, -99, True)]
    states = [[(1, 1, 0, False)], leave], [[(0.01, 1, -1e-6, False), (0.99, 0, 0, False)], []]
    assert_within(jt.solve(undiscounted(*states)), -99 - np.array([1e-8, 1e-6]) / 0.99)


@pytest.mark.thorough
def test_a_batch_may_mix_discounts_and_failures():
    def solve(discount, reward):
        return jt.solve(loop(0.5).replace(discount=discount, reward=reward.reshape(1, 1, 1)))

    found = jax.jit(jax.vmap(solve))(np.array([0.5, 1, 1, 1]), np.array([1.0, 0, -1, 1]))
    np.testing.assert_array_equal(found.converged, [True, True, True, False])
    np.testing.assert_allclose(found.values[:, 0], [2, 0, -np.inf, np.nan], rtol=1e-5)


@pytest.mark.thorough
def test_a_large_model_with_long_episodes():
    solution = jt.solve(
        jt.from_grid(["." * 40] * 39 + ["." * 39 + "G"], step_reward=-1, rewards={}, discount=1)
    )
    assert_within(solution, np.sum(np.divmod(np.arange(1600), 40), axis=0) - 78)


@pytest.mark.thorough
def test_episodes_too_long_for_iteration_are_solved_by_elimination(x64):
    solution = jt.solve(envs.haddad_monmege(32))
    assert abs(solution.values[32] - 0.7) <= solution.error_bound


@pytest.mark.parametrize(
    "name",
    [
        "CliffWalkingSlippery-v1",
        *(
            pytest.param(x, marks=pytest.mark.thorough)
            for x in ("FrozenLake8x8-v1", "CliffWalking-v1")
        ),
    ],
)
def test_learners_are_scored_exactly_while_their_policies_loop(name):
    mdp = jt.from_gymnasium(name, discount=1)
    model, largest = Model.of(mdp, 1), np.abs(jt.solve(mdp).values).max()
    results = jt.sweep(
        lambda: (mdp, control()),
        {},
        seeds=8,
        steps=100_000,
        log_points=[0, 30, 300, 3000, 20_000],
        tables="all",
    )
    tables, starts = results["q"].values.reshape(-1, *mdp.legal.shape), model.start > 0
    expected = [
        model.start[starts] @ model.total_values_of(model.greedy_policy(q))[starts] for q in tables
    ]
    np.testing.assert_allclose(
        results["policy_value"].values.ravel(), expected, rtol=1e-5, atol=1e-4 * largest
    )
    assert not results["diverged"].any()
    assert name == "FrozenLake8x8-v1" or -np.inf in expected


def test_metrics_that_rest_on_an_unbounded_value_are_refused():
    assert jt.train(loop(1), control(step_size=1), steps=2, metrics=["reward"]).q == 2
    with pytest.raises(jt.ConvergenceError, match=r"no finite value.*metrics="):
        jt.train(loop(1), control(), steps=2)
