"""Planning against a set of distributions, checked by SciPy's programs and by closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxrl_tabular as jt
from jaxrl_tabular.model.storage import choice

thorough = pytest.mark.thorough
SHAPE, DISCOUNT = (5, 2, 3), 0.875


def least_in_l1(radius, p, z, anywhere=False):
    """q = p + up - down"""
    ones, reach = np.ones(len(p)), np.where((p > 0) | anywhere, 1.0, 0)
    limits = np.column_stack([np.zeros(2 * len(p)), np.append(reach, p)])
    rows = [np.append(ones, ones)], [radius], [np.append(ones, -ones)], [0]
    return p @ z + optimize.linprog(np.append(z, -z), *rows, limits).fun


def least_between(low, high, z):
    return optimize.linprog(z, A_eq=[np.ones(len(z))], b_eq=[1], bounds=np.c_[low, high]).fun


def least_in_kl(radius, p, z):
    """The dual has one variable (Iyengar, 2005; Nilim and El Ghaoui, 2005)."""
    p, z = p[p > 0], z[p > 0]

    def dual(log_rate):
        return (np.log(p @ np.exp(-np.exp(log_rate) * (z - z.min()))) + radius) / np.exp(log_rate)

    best = optimize.minimize_scalar(dual, bounds=(-12, 30), options={"xatol": 1e-9})
    return z.min() - min(best.fun, 0)


def set_and_program(name, p, **options):
    """A set whose size differs among pairs, and its least mean as `program(pair, returns)`."""
    size = np.linspace(0.05, 1, p[..., 0].size).reshape(p.shape[:2])
    low, high = (1 - size[..., None]) * p, np.where(p > 0, p + size[..., None] / 4, 0)
    return {
        "L1": (jt.L1Ball(radius=size, **options), lambda i, z: least_in_l1(size[i], p[i], z)),
        "KL": (jt.KLBall(radius=size, **options), lambda i, z: least_in_kl(size[i], p[i], z)),
        "CVaR": (
            jt.CVaR(level=size, **options),
            lambda i, z: least_between(0 * z, p[i] / size[i], z),
        ),
        "intervals": (
            jt.Intervals(low=low, high=high, **options),
            lambda i, z: least_between(low[i], high[i], z),
        ),
    }[name]


def random_rows(rng, shape):
    weights = rng.random(shape) ** 3 * (rng.random(shape) < 0.8)
    weights[..., 1] += 0.01
    return weights / weights.sum(-1, keepdims=True)


def columns_of(seed, shape=SHAPE):
    rng = np.random.default_rng(seed)
    return {
        "next_state": rng.integers(shape[0], size=shape),
        "probability": random_rows(rng, shape),
        "reward": rng.normal(size=shape),
        "terminated": rng.random(shape) < 0.15,
    }


def backed_up(columns, program, values, sign=1):
    onward = np.where(columns["terminated"], 0, np.asarray(values, float)[columns["next_state"]])
    returns = columns["reward"] + DISCOUNT * onward
    q = [sign * program(pair, sign * returns[pair]) for pair in np.ndindex(returns.shape[:2])]
    return np.reshape(q, returns.shape[:2])


def assert_is_fixed(solution, q, slack=1e-9):
    """A backup is a contraction, so values within their bound move by at most twice that."""
    assert solution.converged and solution.error_bound < 1e-4
    allowed = 2 * float(solution.error_bound) + slack
    np.testing.assert_allclose(solution.values, q.max(axis=1), rtol=0, atol=allowed)
    np.testing.assert_allclose(solution.q, q, rtol=2e-7, atol=allowed)


def gamble(reward=1.0, chance=0.75):
    """One state, which pays `reward` with this chance and goes on either way."""
    probability = jnp.array([chance, 1 - chance]).reshape(1, 1, 2)
    rewards = jnp.array([reward, 0.0]).reshape(1, 1, 2)
    return jt.MDP(
        next_state=np.zeros((1, 1, 2), int), probability=probability, reward=rewards, discount=0.5
    )


class Contamination(jt.Ambiguity):
    share: float

    def worst(self, probability, returns, state, action):
        is_worst = jnp.arange(len(returns)) == returns.argmin()
        return (1 - self.share) * probability + self.share * is_worst


@pytest.mark.parametrize("width", [4, pytest.param(70, marks=thorough)])
@pytest.mark.parametrize("name", ["L1", "KL", "CVaR", "intervals"])
def test_a_set_solves_its_program_on_rows_with_ties_and_padding(name, width):
    rng = np.random.default_rng(width)
    p, z = random_rows(rng, (12, 1, width)), rng.normal(size=(12, width)).round(1)
    ambiguity, program = set_and_program(name, p)
    q = jax.jit(jax.vmap(ambiguity.worst, (0, 0, 0, None)))(p[:, 0], z, np.arange(12), 0)
    least = [program((state, 0), z[state]) for state in range(12)]
    assert (q >= 0).all() and (q[p[:, 0] == 0] == 0).all()
    np.testing.assert_allclose(q.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose((q * z).sum(axis=1), least, atol=1e-4 if name == "KL" else 2e-6)


@pytest.mark.parametrize(
    ("name", "optimistic"),
    [
        ("L1", False),
        pytest.param("KL", True, marks=thorough),
        pytest.param("intervals", False, marks=thorough),
    ],
)
def test_a_solution_is_the_fixed_point_of_the_programs(name, optimistic):
    for seed in range(2):
        columns = columns_of(seed)
        ambiguity, program = set_and_program(name, columns["probability"], optimistic=optimistic)
        found = jt.solve(jt.MDP(**columns, discount=DISCOUNT), ambiguity=ambiguity)
        assert_is_fixed(found, backed_up(columns, program, found.values, -1 if optimistic else 1))


def test_an_outcome_that_nature_removes_leaves_no_trace():
    """XLA may merge the product that makes a probability with the difference that removes it."""

    def best_share(weights):
        return jt.L1Ball(radius=1.5).worst(weights * (1 / weights.sum()), jnp.arange(5.0), 0, 0)[4]

    assert not jax.jit(jax.vmap(best_share))(np.random.default_rng(0).random((64, 5)) + 1).any()


def test_radius_0_is_the_nominal_model():
    mdp = jt.MDP(**columns_of(0), discount=DISCOUNT)
    found, nominal = jt.solve(mdp, ambiguity=jt.L1Ball(radius=np.zeros(SHAPE[:2]))), jt.solve(mdp)
    assert (abs(found.values - nominal.values) <= found.state_bounds + nominal.state_bounds).all()
    np.testing.assert_array_equal(found.policy, nominal.policy)


def test_the_players_do_not_go_round_in_circles():
    """If both changed their choices at every round, they would never settle in this model.

    Nature takes the worse of two outcomes. The arrays are padded to share a compilation.
    """
    next_state = np.array([[[0, 1], [2, 1]], [[2, 1], [1, 1]], [[1, 0], [0, 0]]])
    reward = np.array([[[4, -4], [-2, -2]], [[4, -1], [-2, -4]], [[-3, 1], [-2, 2]]])
    room, discount = ((0, 2), (0, 0), (0, 1)), 1 - 2**-7
    padded = {
        "next_state": np.pad(next_state, room, "edge"),
        "reward": np.pad(reward, room, "edge"),
    }
    mdp = jt.MDP(**padded, probability=np.full(SHAPE, 1 / 3), discount=discount)
    found, values = jt.solve(mdp, ambiguity=jt.L1Ball(radius=np.full(SHAPE[:2], 2))), np.zeros(3)
    for _ in range(4000):
        values = (reward + discount * values[next_state]).min(axis=2).max(axis=1)
    assert (abs(found.values[:3] - values) <= found.state_bounds[:3]).all()


@thorough
def test_mass_may_go_to_any_state_from_lists_of_any_length(monkeypatch):
    monkeypatch.setattr(choice, "_FEW_OUTCOMES", 0)
    monkeypatch.setattr(choice, "_MOST_PADDING", 0)
    columns = columns_of(3, (5, 2, 6))
    columns["reward"] = np.repeat(columns["reward"][..., :1], 6, axis=2)
    listed = columns["probability"] > 0
    flat = {name: x[listed] for name, x in columns.items()}
    mdp = jt.MDP(**flat, lengths=listed.sum(axis=2), discount=DISCOUNT)

    def solved(radius):
        found = jt.solve(mdp, ambiguity=jt.L1Ball(radius=radius, anywhere=True))
        return found.values.sum(), found

    both = jax.jit(jax.value_and_grad(solved, has_aux=True))
    (total, found), slope = both(0.3)
    # Each state becomes one more outcome, of probability 0.
    room = (0, 0), (0, 0), (0, 5)
    wide = {
        name: np.pad(x, room, "edge" if name == "reward" else "constant")
        for name, x in columns.items()
    }
    wide["next_state"][..., 6:] = np.arange(5)
    wide["terminated"][..., :6] &= listed

    def program(pair, returns):
        return least_in_l1(0.3, wide["probability"][pair], returns, anywhere=True)

    assert_is_fixed(found, backed_up(wide, program, found.values))
    np.testing.assert_allclose(slope, (both(0.301)[0][0] - total) / 0.001, rtol=5e-3)


@thorough
def test_a_large_grid_matches_value_iteration_in_numpy():
    """Its values differ so much in size that each state needs a bound of its own."""
    drawing = ["." * 48] * 47 + ["." * 47 + "G"]
    mdp = jt.from_grid(drawing, step_reward=-1, rewards={}, slip=0.25, discount=1 - 2**-6)
    found = jt.solve(mdp, ambiguity=jt.CVaR(level=0.875))
    p, reward, to, ends = map(
        np.asarray, (mdp.probability, mdp.reward, mdp.next_state, mdp.terminated)
    )
    values = np.asarray(found.values, float)
    for _ in range(300):
        returns = reward + (1 - 2**-6) * np.where(ends, 0, values[to])
        order = returns.argsort(axis=2)
        below = np.minimum(np.take_along_axis(p.astype(float), order, 2).cumsum(axis=2) / 0.875, 1)
        q = (np.diff(below, axis=2, prepend=0) * np.take_along_axis(returns, order, 2)).sum(axis=2)
        values = np.where(mdp.legal.any(axis=1), q.max(axis=1), 0)
    assert (abs(found.values - values) <= found.state_bounds).all()
    assert (found.state_bounds <= 1e-5 * np.maximum(abs(values), 1)).all()


@thorough
def test_afterstates_share_natures_choice():
    rng = np.random.default_rng(0)
    afterstate, reward = rng.integers(3, size=(5, 2)), rng.normal(size=(5, 2))
    transition = random_rows(rng, (3, 5))
    mdp = jt.from_afterstates(afterstate, reward, transition, discount=DISCOUNT)
    found = jt.finite_horizon(mdp, 3, ambiguity=jt.L1Ball(radius=0.4))
    for step in range(3):
        later = np.asarray(found.values[step + 1], float)
        means = np.array([least_in_l1(0.4, row, later) for row in transition])
        np.testing.assert_allclose(found.q[step], reward + DISCOUNT * means[afterstate], atol=1e-6)


@thorough
def test_a_users_set_is_traced_anew_and_its_faults_are_named():
    mdp = gamble()
    found = jt.value_iteration(mdp, ambiguity=Contamination(share=0.2), iterates=2)
    np.testing.assert_allclose(found.values, [0.8 * 0.75 / 0.5], atol=float(found.error_bound))
    np.testing.assert_allclose(found.iterates.ravel(), [0.6, 0.9], rtol=1e-6)
    with pytest.raises(ValueError, match=r"state 0, action 0: Contamination.worst gave no distrib"):
        jt.value_iteration(mdp, ambiguity=Contamination(share=1.5))


@thorough
def test_derivatives_in_a_kl_ball_have_their_closed_form(x64):
    """Nature's chance q of the reward has KL(q, p) = radius, and the value is 2 q reward."""
    p, q, reward = 0.75, 0.5, 3.0
    radius = q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p))
    by_q, by_p = np.log(q * (1 - p) / p / (1 - q)), (p - q) / p / (1 - p)

    def value(numbers):
        mdp, ambiguity = gamble(numbers[0], numbers[1]), jt.KLBall(radius=numbers[2])
        return jt.solve(mdp, ambiguity=ambiguity).values[0]

    numbers, direction = np.array([reward, p, radius]), np.array([0.0, 0, 1])
    slopes, curvature = jax.jit(lambda x: jax.jvp(jax.grad(value), (x,), (direction,)))(numbers)
    np.testing.assert_allclose(slopes, [2 * q, -2 * reward * by_p / by_q, 2 * reward / by_q], 1e-6)
    np.testing.assert_allclose(curvature[2], -2 * reward / (q * (1 - q)) / by_q**3, 1e-6)


@thorough
def test_under_vmap_a_bad_radius_or_discount_gives_nan():
    def solved(radius, discount):
        return jt.solve(gamble().replace(discount=discount), ambiguity=jt.L1Ball(radius=radius))

    found = jax.vmap(solved)(jnp.array([0, 0.5, 9, -0.1, np.nan, 0]), jnp.array([0.5] * 5 + [1]))
    np.testing.assert_array_equal(found.converged, [True] * 3 + [False] * 3)
    np.testing.assert_allclose(found.values[:, 0], [1.5, 1, 0, np.nan, np.nan, np.nan], atol=1e-6)


@thorough
def test_intervals_that_hold_no_distribution_name_their_pair():
    def solved(low, high, chance=0.75):
        ambiguity = jt.Intervals(low=np.reshape(low, (1, 1, 2)), high=np.reshape(high, (1, 1, 2)))
        return jt.finite_horizon(gamble(chance=chance), 2, ambiguity=ambiguity)

    with pytest.raises(ValueError, match=r"state 0, action 0: .* empty, since low sums to 1.1"):
        solved([0.6, 0.5], [1, 1])
    with pytest.raises(ValueError, match=r"empty, since high sums to 0.9"):
        solved([0, 0], [0.4, 0.5])
    with pytest.raises(ValueError, match="low is above 0 for outcome 1, whose probability is 0"):
        solved([0, 0.1], [1, 1], chance=1.0)


@thorough
def test_anywhere_needs_rewards_that_do_not_depend_on_the_outcome():
    with pytest.raises(
        ValueError, match="must not depend on the outcome, but this pair pays 0 or 1"
    ):
        jt.finite_horizon(gamble(), 2, ambiguity=jt.L1Ball(radius=0.1, anywhere=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.L1Ball(radius=-0.1), "radius must be at least 0, not -0.1"),
        (lambda: jt.KLBall(radius=[[0, np.nan]]), r"radius at \[0, 1\] must be at least 0"),
        (lambda: jt.KLBall(radius=[0.1, 0.2]), "one number or .states, actions., but has shape"),
        (lambda: jt.CVaR(level=0), "level must be above 0 and at most 1"),
        (lambda: jt.Intervals(low=[[[0.1, 0.6]]], high=0.5), r"interval at \[0, 0, 1\] is empty"),
        (lambda: jt.CVaR(level=1, optimistic="yes"), "optimistic must be True or False"),
        (lambda: jt.solve(gamble(), ambiguity=0.1), "ambiguity must be an L1Ball"),
        (lambda: jt.solve(gamble(), ambiguity=jt.CVaR(level=[[1, 1]])), r"have shape \(1, 1\)"),
        (lambda: jt.solve(gamble(), ambiguity=jt.CVaR(level=1), engine="native"), "no engine"),
        (lambda: jt.solve(gamble().replace(discount=1), ambiguity=jt.CVaR(level=1)), "below 1"),
        (lambda: jt.value_iteration(gamble(), ambiguity=jt.CVaR(level=1), order=[0]), "in_place"),
    ],
)
def test_bad_input_gets_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.thorough
def test_nature_leaves_a_terminal_state_its_value():
    """It can only make the chance of ending 0.05."""
    chances, ball = np.array([[[0.9, 0.1]], [[0, 1]]]), jt.L1Ball(radius=0.1, anywhere=True)
    for value in 0, 5:
        options = {"terminal": [1], "terminal_values": value, "discount": 0.9}
        mdp = jt.from_dense(chances, [[-1], [0]], layout="SAS", **options)
        right = [(0.9 * 0.05 * value - 1) / (1 - 0.9 * 0.95), value]
        np.testing.assert_allclose(jt.solve(mdp, ambiguity=ball).values, right, 1e-5, 1e-6)


@pytest.mark.thorough
def test_a_users_set_is_not_blamed_for_an_illegal_action():
    class Nominal(jt.Ambiguity):
        def worst(self, probability, returns, state, action):
            return probability

    mdp = jt.from_outcomes([[[(1, 1, 0, False)]] * 2, [[(1, 0, 1, False)]]], discount=0.9)
    with pytest.raises(ValueError, match="at step 0, in state 1, policy takes action 1"):
        jt.finite_horizon(mdp, 3, policy=np.ones((3, 2), int), ambiguity=Nominal())
