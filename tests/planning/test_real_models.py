"""Models that people bring, on which solvers commonly go wrong, in float32 and with defaults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, special

import jaxrl_tabular as jt


def growth(curvature):
    capital = np.linspace(1e-6, 2, 500)
    consumption = capital[:, None] ** 0.65 - capital[None]
    utility = np.abs(consumption) ** (1 - curvature) / (1 - curvature)
    return np.where(consumption > 0, utility, -np.inf)


@pytest.mark.parametrize(("curvature", "middle"), [(2, -116.027), (3, -344.07), (5, -6242.8)])
@pytest.mark.parametrize("solver", [jt.solve, jt.policy_iteration, jt.value_iteration])
def test_one_ruinous_state_spoils_no_other(solver, curvature, middle):
    reward, states = growth(curvature), np.arange(500)
    exact = np.zeros(500)
    for _ in range(1500):
        exact = (reward + 0.95 * exact[None]).max(1)
    moves = np.broadcast_to(states[None, :, None], (500, 500, 1))
    found = solver(jt.MDP(next_state=moves, probability=moves >= 0, reward=reward, discount=0.95))
    earned, policy = np.zeros(500), np.asarray(found.policy)
    for _ in range(1500):
        earned = reward[states, policy] + 0.95 * earned[policy]

    np.testing.assert_allclose(exact[250], middle, rtol=2e-5)
    assert (np.abs(found.values - exact) <= found.state_bounds).all()
    assert (found.state_bounds <= 1e-5 * np.abs(exact)).all()
    assert found.error_bound == found.state_bounds.max()
    np.testing.assert_allclose(earned, exact, rtol=1e-5)


class BusEngine:
    """Rust (1987), with Newton's method in float64 for its soft values."""

    mileage, discount, fit = np.arange(90), 0.9999, np.array([10.075, 2.293])
    P, features = np.zeros((90, 2, 90)), np.zeros((90, 2, 2))
    for step, chance in enumerate(np.array([1682, 2555, 55]) / 4292):
        np.add.at(P, (mileage, 0, np.minimum(mileage + step, 89)), chance)
        P[:, 1, step] = chance
    features[:, 1, 0], features[:, 0, 1] = -1, -0.001 * mileage

    def log_policy_and_slope(self, costs):
        values = np.zeros(90)
        for _ in range(30):
            q = self.features @ costs + self.discount * self.P @ values
            policy = special.softmax(q, axis=1)
            matrix = np.eye(90) - self.discount * np.einsum("sa,sat->st", policy, self.P)
            values += np.linalg.solve(matrix, special.logsumexp(q, axis=1) - values)
        slope = np.linalg.solve(matrix, np.einsum("sa,sak->sk", policy, self.features))
        advantage = self.features + self.discount * self.P @ slope - slope[:, None]
        return special.log_softmax(q, axis=1), advantage

    def ours(self, costs):
        reward = jnp.asarray(self.features) @ costs
        mdp = jt.from_dense(self.P, reward, layout="SAS", discount=self.discount)
        return jt.soft_value_iteration(mdp)


@pytest.mark.parametrize("costs", [BusEngine.fit, np.array([2.0, 10.0])])
def test_a_likelihood_has_right_derivatives_near_discount_1(costs):
    bus = BusEngine()
    counts = 50 * np.exp(bus.log_policy_and_slope(bus.fit)[0])

    def gradient(costs):
        return np.einsum("sa,sak->k", counts, bus.log_policy_and_slope(costs)[1])

    def likelihood(costs):
        return (counts * bus.ours(costs).log_policy).sum()

    hessian = [(gradient(costs + h) - gradient(costs - h)) / 2e-4 for h in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.hessian(likelihood))(costs), hessian, rtol=1e-4)
    np.testing.assert_allclose(jax.grad(likelihood)(costs), gradient(costs), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(
        bus.ours(costs).log_policy, bus.log_policy_and_slope(costs)[0], atol=1e-5
    )


def test_the_log_of_a_policy_that_underflows_is_finite():
    mdp = jt.from_dense(np.ones((1, 3, 1)), [[0, -500, -np.inf]], layout="SAS", discount=0.9999)
    found = jt.soft_value_iteration(mdp)
    np.testing.assert_array_equal(found.policy, [[1, 0, 0]])
    np.testing.assert_allclose(found.log_policy, [[0, -500, -np.inf]], atol=1e-6)


def birth_and_death(down, up, reward=0.0, **fields):
    """`down` and `up` are [S, A]. A move past either end stays."""
    states = np.arange(len(down))[:, None, None] + np.zeros((*down.shape, 1), int)
    return jt.MDP(
        next_state=np.clip(states + np.array([[[-1, 1, 0]]]), 0, len(down) - 1),
        probability=np.stack([down, up, np.maximum(1 - down - up, 0)], -1),
        reward=reward + 0 * down,
        discount=1,
        **fields,
    )


@pytest.mark.parametrize("size", [40, 50, 100])
@pytest.mark.parametrize("start", [None, 0])
def test_a_stationary_distribution_crosses_a_bottleneck(size, start):
    k = np.arange(size + 1)
    down = k / size * (0.005 + 0.99 * ((k - 1) / (size - 1) < 1 / 3))
    up = (size - k) / size * (0.005 + 0.99 * (k / (size - 1) >= 1 / 3))
    exact = special.softmax(np.r_[0, np.cumsum(np.log(up[:-1] / down[1:]))])
    mdp = birth_and_death(down[:, None], up[:, None], start=start)
    found = jt.stationary_distribution(mdp, 0 * k)
    np.testing.assert_allclose(found, exact, rtol=1e-5, atol=1e-37)
    np.testing.assert_allclose(found[size // 2 :].sum(), 1, rtol=1e-6)


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_a_bottleneck_that_no_float_can_cross_is_refused(engine):
    down = np.where(np.arange(200) < 100, 0.5, 1e-6)[:, None]
    mdp = birth_and_death(down, down[::-1])
    with pytest.raises(jt.ConvergenceError, match="joined too weakly"):
        jt.stationary_distribution(mdp, np.zeros(200, int), engine=engine)
    traced = jax.jit(lambda mdp: jt.stationary_distribution(mdp, np.zeros(200, int), engine=engine))
    assert np.isnan(traced(mdp)).all()


def test_a_rare_route_counts_in_occupancy_and_in_derivatives():
    rows = [[[(1 - 1e-8, 0, 0, True), (1e-8, 1, 0, False)]], [[(1, 1, -1e6, False)]]]
    mdp = jt.from_outcomes(rows, discount=0.99, start=0)

    def start_value(scale):
        return jt.solve(mdp.replace(reward=scale * mdp.reward)).values[0]

    np.testing.assert_allclose(-1e6 * jt.occupancy(mdp, [0, 0])[1, 0], -0.99, rtol=1e-5)
    for derivative in jax.grad, jax.jacfwd:
        np.testing.assert_allclose(derivative(start_value)(1.0), -0.99, rtol=1e-5)


def test_a_long_queue_has_its_gain():
    service = np.array([[0.4, 0.7, 1]]) + np.zeros((5000, 1))
    cost = np.arange(5000)[:, None] + np.array([[0, 4, 12]])
    mdp = birth_and_death(service / 1.6, 0 * service + 0.6 / 1.6, -cost)
    for found in jt.average_reward(mdp), jax.jit(jt.average_reward)(mdp):
        assert found.converged and found.error_bound <= 1e-5 * 7
        assert abs(found.gain + 6.993565) <= found.error_bound + 5e-7


def test_slow_walks_are_solved():
    half = np.full((1100, 1), 0.5)
    walk = birth_and_death(half, half, np.arange(1100)[:, None], start=0)
    np.testing.assert_allclose(jt.stationary_distribution(walk, [0] * 1100), 1 / 1100, rtol=1e-6)
    np.testing.assert_allclose(jt.average_reward(walk).gain, 549.5, rtol=1e-6)
    found = jt.solve(jt.envs.random_walk(1000))
    assert np.abs(found.values[1:-1] - np.arange(1, 1001) / 1001).max() <= found.error_bound <= 1e-6


def test_what_was_stored_exactly_has_no_rounding():
    def loop(discount):
        return jt.from_outcomes([[[(0.25, 0, 1, False), (0.75, 0, 3, False)]]], discount=discount)

    exact = loop(1 - 2**-22)
    for mdp in exact, exact.replace(start=0), exact.replace(time_limit=3):
        assert abs(jax.jit(jt.solve)(mdp).values[0] - 2.5 * 2**22) <= jt.solve(mdp).error_bound <= 1
    with pytest.raises(jt.ConvergenceError):
        jt.solve(loop(1 - 2.4e-7))
    # Numbers that come as float32 were probably meant as something else.
    found = jt.solve(loop(jnp.float32(0.9999)))
    assert abs(found.values[0] - 25_000) <= found.error_bound


def test_an_occupancy_that_rests_on_the_discounts_last_digits_is_refused():
    rows = [
        [[(1 - 1e-6, 0, 0, True), (1e-6, 1, 0, False)]],
        [[(1, 1, 0, False)]],
        [[(1, 2, 0, True)]],
    ]
    mdp = jt.from_outcomes(rows, discount=0.999999, start=0)
    with pytest.raises(jt.ConvergenceError, match="jax_enable_x64"):
        jt.occupancy(mdp, [0, 0, 0])
    assert np.isnan(
        jax.jit(jax.grad(lambda x: jt.occupancy(mdp.replace(discount=x), [0] * 3)[1, 0]))(0.999999)
    )
    np.testing.assert_array_equal(jt.occupancy(mdp.replace(start=2), [0, 0, 0])[:, 0], [0, 0, 1])


PLANNERS = {
    "solve": jt.solve,
    "value_iteration": jt.value_iteration,
    "policy_iteration": jt.policy_iteration,
    "soft_value_iteration": jt.soft_value_iteration,
    "evaluate": lambda mdp: jt.evaluate(mdp, np.zeros(2, int)),
    "finite_horizon": lambda mdp: jt.finite_horizon(mdp, 3),
}


@pytest.mark.parametrize("name", PLANNERS)
def test_traced_numbers_that_make_no_model_do_not_converge(name):
    valid = {"next_state": [0, 1], "probability": [0.5, 0.5], "reward": [1.0, 2.0], "discount": 0.5}
    faults = [
        *({"discount": x} for x in (-0.5, np.inf if name == "finite_horizon" else 1.5, np.nan)),
        *({"probability": x} for x in ([1.2, -0.2], [0.5, 0.4], [np.nan, 1], [0.0, 0.0])),
        *({"next_state": x} for x in ([0, 2], [-1, 0])),
        *({"reward": [x, 0]} for x in (np.nan, np.inf)),
    ]

    def converged(fields):
        lists = {x: jnp.broadcast_to(fields[x], (2, 1, 2)) for x in fields if x != "discount"}
        return PLANNERS[name](jt.MDP(**lists, discount=fields["discount"])).converged

    batch = {x: np.array([(valid | fault)[x] for fault in [{}, *faults]]) for x in valid}
    assert jax.jit(jax.vmap(converged))(batch).tolist() == [True] + [False] * len(faults)


def test_a_traced_probability_that_rounding_makes_negative_counts_as_0():
    def answers(p):
        P = jnp.array([[0.6, p, 1 - jnp.float32(0.6) - p], [0.5, 0, 0.5], [1, 0, 0]])
        mdp = jt.from_dense(P[:, None], np.ones(3), layout="SAS", discount=0.9, start=0)
        return P[0, 2], jt.stationary_distribution(mdp, [0, 0, 0])

    last, shares = jax.jit(answers)(np.float32(0.4))
    assert last < 0
    np.testing.assert_allclose(shares, np.array([5, 2, 1]) / 8, rtol=1e-6)


@pytest.mark.thorough
def test_a_long_horizon_has_an_accurate_derivative_and_a_failure_has_none():
    def total(reward, discount, horizon):
        mdp = jt.from_dense(
            np.array([[[0.7, 0.3]], [[0.7, 0.3]]]),
            jnp.stack([0, reward]),
            layout="SAS",
            discount=discount,
        )
        return jt.finite_horizon(mdp, horizon).values[0, 0]

    for derivative in jax.grad, jax.jacfwd:
        np.testing.assert_allclose(derivative(total)(0.1, 1.0, 100_001), 30_000, rtol=1e-6)
    assert np.isnan(jax.jit(jax.grad(total), static_argnums=2)(0.1, -0.5, 3))


def test_a_class_that_is_all_but_never_entered_still_has_all_the_mass():
    rows = [[[(0.1, s + 1, 0, False), (0.9, s, 0, True)]] for s in range(399)]
    mdp = jt.from_outcomes([*rows, [[(1, 399, 0, False)]]], discount=1, start=0)
    np.testing.assert_array_equal(jt.stationary_distribution(mdp, [0] * 400), np.arange(400) == 399)


@pytest.mark.parametrize("outcomes", [[(0.9, 1), (0.1, -9)], [(0.6, -2), (0.4, 3.0000001)]])
def test_a_loop_whose_sign_rounding_hides_is_not_said_to_lose(outcomes):
    mdp = jt.from_outcomes([[[(p, 0, r, False) for p, r in outcomes]]], discount=1)
    with pytest.raises(jt.ConvergenceError, match="no finite value"):
        jt.evaluate(mdp, [0])


def test_a_model_made_in_float64_has_the_bound_of_its_results():
    with jax.enable_x64(True):
        mdp = jt.from_outcomes([[[(1, 0, 0.1, False)]]], discount=0.5)
    found = jt.solve(mdp)
    assert 0 < abs(float(found.values[0]) - 0.2) <= found.error_bound


def test_at_discount_0_no_state_depends_on_another():
    rows = [[[(0.3, 0, 1, False), (0.7, 1, 1, False)]], [[(1, 1, -1e9, False)]]]
    assert jt.solve(jt.from_outcomes(rows, discount=0)).state_bounds[0] < 1e-6


def renewal(states):
    wear = np.arange(states)
    rows = np.r_[2 * wear[:-1], 2 * wear[:-1], np.full(states, 2 * states - 2), 2 * wear + 1]
    chances = np.r_[np.full(2 * states - 2, 0.5), np.full(states, 1 / states), np.ones(states)]
    P = sparse.csr_array((chances, (rows, np.r_[wear[:-1], wear[1:], wear, 0 * wear])))
    R = np.stack([-10 * wear / states, np.full(states, -20.0)], 1)
    return jt.from_sparse(P, R, layout="SAS", discount=0.95)


def test_one_long_row_takes_only_its_own_memory():
    mdp = renewal(100_000)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 10e6
    # From 0 the machine wears by a half each step, and is not renewed while that still counts.
    first = -10 * 0.5 * 0.95 / 0.05**2 / np.array([100_000, 3000])
    expected = [first[0], -20 + 0.95 * first[0]]
    np.testing.assert_allclose(jt.solve(mdp).values[::99_999], expected, rtol=1e-5)
    np.testing.assert_allclose(jt.solve(renewal(3000)).values[0], first[1], rtol=1e-5)
    np.testing.assert_allclose(jt.action_values(mdp, np.ones(100_000))[-1, 0], -9.0499, rtol=1e-5)
    with pytest.raises(MemoryError, match=r"padded array.*\[states, actions\]"):
        _ = mdp.reward


def test_components_are_solved_in_order_whatever_their_numbers():
    """Each of 20,000 stages is a pair of states that swap, and that move on half the time."""
    name = np.random.default_rng(0).permutation(40_000)
    place = np.argsort(name)
    onward = np.minimum(place // 2 * 2 + 2, 39_999)
    lists = np.stack([name[place ^ 1], name[onward]], -1)[:, None]
    ends = np.stack([place < 0, place >= 39_998], -1)[:, None]
    mdp = jt.MDP(
        next_state=lists,
        probability=0.5 + 0 * lists,
        reward=-1 + 0 * lists,
        terminated=ends,
        discount=1,
    )
    found = jt.solve(mdp)
    np.testing.assert_allclose(found.values, -2 * (20_000 - place // 2), rtol=1e-6)
    assert found.iterations <= 1 and found.method == "policy iteration"


def test_the_method_is_named_and_is_the_same_when_traced():
    garnet, lake = jt.envs.garnet(0, 2000, 2, 5), jt.envs.frozenlake_8x8(discount=1)
    cases = [
        (jt.solve, garnet, "modified policy iteration"),
        (jt.solve, lake, "policy iteration"),
        (jt.value_iteration, garnet, "value iteration"),
        (jt.value_iteration, lake, "policy iteration"),
        (lambda mdp: jt.value_iteration(mdp, in_place=True), garnet, "value iteration"),
        (jt.policy_iteration, garnet, "policy iteration"),
        (jt.soft_value_iteration, garnet, "Newton's method"),
        (lambda mdp: jt.evaluate(mdp, np.zeros(2000, int)), garnet, "iteration"),
        (lambda mdp: jt.evaluate(mdp, np.full((64, 4), 0.25)), lake, "elimination"),
    ]
    for planner, mdp, method in cases:
        plain, traced = planner(mdp), jax.jit(planner)(mdp)
        assert plain.method == traced.method == method
        np.testing.assert_allclose(plain.values, traced.values, rtol=1e-6)


@pytest.mark.parametrize(("side", "holes"), [(8, 0), (30, 0.02), (60, 0.02)])
def test_the_chance_of_reaching_a_goal_is_found_where_a_policy_could_dawdle(side, holes):
    count = side * side
    row, column = np.divmod(np.arange(count), side)
    steps = [(-1, 0), (0, 1), (1, 0), (0, -1)]
    near = [
        np.clip(row + a, 0, side - 1) * side + np.clip(column + b, 0, side - 1) for a, b in steps
    ]
    moves = np.stack(near, 1)[:, None].repeat(4, 1)
    chance = np.broadcast_to(0.9 * np.eye(4) + 0.025, moves.shape)
    goal = moves == count - 1
    ends = goal | (np.random.default_rng(0).random(count) < holes)[moves]
    found = jt.solve(
        jt.MDP(next_state=moves, probability=chance, reward=goal, terminated=ends, discount=1)
    )

    below = np.zeros(count)  # Backups from 0 rise to the optimum.
    for _ in range(1500):
        below = (chance * np.where(ends, goal, below[moves])).sum(2).max(1)
    assert found.error_bound < 1e-5
    assert (below <= found.values + found.state_bounds).all()
    np.testing.assert_allclose(found.values, below, atol=1e-4)


def test_values_that_spread_from_one_goal_reach_the_far_corner():
    """A move on an 80 x 80 grid fails one time in five, so each discounts by the same factor."""
    row, column = np.divmod(np.arange(6400), 80)
    moves = (0, 1), (1, 0), (0, -1), (-1, 0)
    moved = [(row + i).clip(0, 79) * 80 + (column + j).clip(0, 79) for i, j in moves]
    next_state = np.stack(np.broadcast_arrays(np.transpose(moved), np.arange(6400)[:, None]), -1)
    next_state[0] = 0
    mdp = jt.MDP(
        next_state=next_state,
        probability=np.broadcast_to([0.8, 0.2], next_state.shape),
        reward=np.broadcast_to((row + column == 0)[:, None], (6400, 4)) * 1.0,
        discount=0.99,
    )
    found, exact = jt.solve(mdp), 100 * (0.8 * 0.99 / (1 - 0.2 * 0.99)) ** (row + column)
    assert (abs(found.values - exact) <= found.state_bounds).all() and found.error_bound < 1e-3


@pytest.mark.parametrize("order", [np.arange, lambda size: np.arange(size)[::-1]])
def test_rows_with_every_state_are_swept_in_any_order(order):
    rng, states = np.random.default_rng(0), order(300)
    P, reward = rng.dirichlet(np.ones(300), 300), rng.random((300, 1))
    next_state = np.broadcast_to(states, (300, 1, 300))
    mdp = jt.MDP(next_state=next_state, probability=P[:, None, states], reward=reward, discount=0.9)
    found, exact = jt.solve(mdp), np.linalg.solve(np.eye(300) - 0.9 * P, reward[:, 0])
    assert found.method == "modified policy iteration" and found.iterations < 5
    assert (abs(found.values - exact) <= found.state_bounds).all()
