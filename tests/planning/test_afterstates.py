"""Models from afterstates, with enough states that the routines take products with the factors."""

import functools
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import checking
from scipy import sparse, special
from scipy.sparse import csgraph

import jaxrl_tabular as jt
from jaxrl_tabular.model.storage import factored

ACTIONS, STORED = 11, Path(__file__).parents[1] / "stored"


def stochastic(rng, rows, columns, share=1.0):
    weights = rng.random((rows, columns)) * (rng.random((rows, columns)) < share)
    weights[np.arange(rows), np.arange(rows) % columns] += 0.1
    weights[np.arange(rows), (np.arange(rows) + 1) % columns] += 0.1
    return weights / weights.sum(axis=1, keepdims=True)


FORMS = {  # Each has 90 columns.
    "identity first": lambda rng: (5, stochastic(rng, 18, 18)),
    "identity last": lambda rng: (stochastic(rng, 18, 18, 0.7), 5),
    "three matrices": lambda rng: (
        stochastic(rng, 4, 3),
        sparse.coo_array(stochastic(rng, 9, 15, 0.03)),
        stochastic(rng, 3, 2),
    ),
    "sparse": lambda rng: (sparse.csr_array(stochastic(rng, 70, 90, 0.03)),),
    "dense": lambda rng: (stochastic(rng, 7, 90),),
}


def formed(factors):
    def matrix(x):
        return np.eye(x) if isinstance(x, int) else x.toarray() if sparse.issparse(x) else x

    return functools.reduce(np.kron, map(matrix, factors))


class Instance:
    """With its [S, A, S] probabilities, for textbook methods in NumPy."""

    def __init__(self, form, seed=0, discount=0.95, actions=ACTIONS):
        rng = np.random.default_rng(seed)
        self.factors, self.discount = FORMS[form](rng), discount
        matrix = formed(self.factors)
        self.afterstate = rng.integers(len(matrix), size=(40, actions))[np.arange(90) % 40]
        self.reward = rng.normal(size=(90, actions)) - 2
        self.reward[:, 1:][rng.random((90, actions - 1)) < 0.2] = -np.inf
        self.P = matrix[self.afterstate]
        self.mixed = special.softmax(self.reward, axis=1)

    def mdp(self, **options):
        transition = jt.Kronecker(*self.factors)
        options = {"discount": self.discount} | options
        return jt.from_afterstates(self.afterstate, self.reward, transition, **options)

    def q(self, values):
        is_risky = self.P @ (values == -np.inf) > 0
        ahead = self.P @ np.where(values == -np.inf, 0, values)
        return np.where(is_risky, -np.inf, self.reward + self.discount * ahead)

    def fixed_point(self, combine):
        values = np.zeros(90)
        for _ in range(800):
            values = combine(self.q(values))
        return values

    def chain(self, weights):
        return np.einsum("sa,sat->st", weights, self.P)

    def visits(self, weights):
        return np.linalg.solve(np.eye(90) - self.discount * self.chain(weights).T, np.ones(90) / 90)


def best(q):
    return q.max(axis=1)


def soft(q):
    return 0.5 * special.logsumexp(q / 0.5, axis=1)


def assert_bounded(found, right, share=1e-5):
    finite = right > -np.inf
    np.testing.assert_array_equal(np.asarray(found.values) > -np.inf, finite)
    bounds = np.asarray(found.state_bounds)[finite]
    assert (
        found.converged and (abs(np.asarray(found.values)[finite] - right[finite]) <= bounds).all()
    )
    assert (bounds <= share * abs(right[finite])).all()


@pytest.fixture
def large(monkeypatch):
    """Every model is treated as a huge one is, and none may be listed."""
    monkeypatch.setattr(factored, "MOST_LISTED", 0)
    monkeypatch.setattr(factored, "_listed", lambda _: pytest.fail("the outcomes were listed"))


def assert_plans_and_visits(form, engine):
    model = Instance(form)
    mdp, optimal = model.mdp(), model.fixed_point(best)
    found = jt.solve(mdp, engine=engine)
    assert_bounded(found, optimal)
    np.testing.assert_allclose(found.q, model.q(optimal), rtol=1e-5)
    assert_bounded(
        jt.soft_value_iteration(mdp, temperature=0.5, engine=engine), model.fixed_point(soft), 1e-4
    )
    earned = model.fixed_point(lambda q: (model.mixed * np.where(q > -np.inf, q, 0)).sum(axis=1))
    assert_bounded(jt.evaluate(mdp, model.mixed, engine=engine), earned)
    np.testing.assert_allclose(
        jt.occupancy(mdp, model.mixed, engine=engine),
        model.visits(model.mixed)[:, None] * model.mixed,
        rtol=1e-5,
    )
    for policy in model.mixed, np.eye(ACTIONS)[found.policy]:
        shares = np.linalg.matrix_power(model.chain(policy), 2**14).mean(axis=0)
        np.testing.assert_allclose(
            jt.stationary_distribution(mdp, policy, engine=engine), shares, rtol=1e-5, atol=1e-30
        )


@pytest.mark.parametrize("form", FORMS)
def test_factors_give_the_answers_of_their_product(form, large):
    assert_plans_and_visits(form, "native")


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
def test_no_routine_leaves_its_factors(form, large):
    with checking():
        assert_plans_and_visits(form, "native")


@pytest.mark.thorough
def test_xla_takes_products_with_the_factors_too(large):
    assert_plans_and_visits("three matrices", "xla")


@pytest.mark.parametrize(
    ("planner", "method"),
    [
        (jt.value_iteration, "value iteration"),
        (functools.partial(jt.value_iteration, in_place=True), "value iteration"),
        (functools.partial(jt.modified_policy_iteration, sweeps=3), "modified policy iteration"),
        (functools.partial(jt.policy_iteration, initial_policy=[0] * 90), "policy iteration"),
    ],
)
def test_each_method_stays_factored(planner, method, large):
    model = Instance("identity first")
    found = planner(model.mdp())
    assert_bounded(found, model.fixed_point(best))
    assert found.method == method


def test_a_ruinous_state_spoils_no_other_bound_and_dead_ends_spread(large):
    model = Instance("identity first", seed=3)
    model.reward[:18] *= 1e20  # The afterstates of one block of 18 stay among its states.
    model.reward[18] = -np.inf
    model.afterstate[36:54] = 18 + model.afterstate[36:54] % 18
    model.afterstate[54:, 0] = 54 + model.afterstate[54:, 0] % 36
    model.P = formed(model.factors)[model.afterstate]
    mdp, optimal = model.mdp(), model.fixed_point(best)
    assert (optimal[36:54] == -np.inf).all() and abs(optimal[54:]).max() < 100
    assert_bounded(jt.solve(mdp), optimal)
    np.testing.assert_array_equal(mdp.start > 0, optimal > -np.inf)


def test_rare_states_and_separate_classes_keep_their_digits(large):
    """Two types, each with a birth and death chain whose shares fall by 4 from state to state."""
    walk = np.diag(np.full(59, 0.125), 1) + np.diag(np.full(59, 0.5), -1)
    walk += np.diag(1 - walk.sum(axis=1))
    start = np.zeros(180)
    start[[59, 70]] = 0.25, 0.75
    mdp = jt.from_afterstates(
        np.arange(180)[:, None], np.zeros((180, 1)), jt.Kronecker(3, walk), discount=1, start=start
    )
    shares = np.outer([0.25, 0.75, 0], 0.75 * 0.25 ** np.arange(60)).ravel()
    np.testing.assert_allclose(jt.stationary_distribution(mdp, [0] * 180), shares, rtol=1e-6)


def test_a_chain_too_slow_for_products_is_eliminated(large):
    """A cycle of 3,000 states with one reward, so that a value is a geometric series."""
    states, discount = np.arange(3000), 1 - 2.0**-12
    cycle = sparse.csr_array((np.ones(3000), (states, (states + 1) % 3000)))
    mdp = jt.from_afterstates(
        states[:, None], 1.0 * (states == 0)[:, None], cycle, discount=discount
    )
    assert_bounded(jt.solve(mdp), discount ** (-states % 3000) / (1 - discount**3000))
    np.testing.assert_allclose(jt.stationary_distribution(mdp, 0 * states), 1 / 3000, rtol=1e-6)


@pytest.mark.thorough
def test_what_needs_a_graph_gets_one_in_layers(large):
    model = Instance("identity first", discount=1.0)
    found = jt.average_reward(model.mdp())
    np.testing.assert_allclose(best(model.q(found.bias)) - found.bias, found.gain, atol=1e-5)

    model.afterstate[:18], model.reward[:18] = 0, 0  # These idle for ever.
    model.reward[18:] = -abs(model.reward[18:])
    model.P = formed(model.factors)[model.afterstate]
    assert csgraph.connected_components(model.P.sum(axis=1), connection="weak")[0] == 1
    optimal = model.fixed_point(best)
    for solve in jt.solve, jax.jit(jt.solve):
        found = solve(model.mdp())
        assert found.converged and (abs(found.values - optimal) <= found.state_bounds).all()


def test_a_traced_planner_holds_no_constant_for_each_pair(large):
    """XLA takes minutes to fold those of a large model."""
    program = jax.make_jaxpr(jt.solve)(Instance("identity first").mdp())
    assert max(np.size(x) for x in program.consts) < 90 * ACTIONS


@pytest.mark.thorough
def test_optimising_the_routines_prints_nothing(tmp_path):
    """LLVM warns of each `unordered` loop that it cannot put in vectors."""
    script = """
import jax
import jaxrl_tabular as jt
mdp = jt.from_afterstates([[0], [1]], [[1], [2]], jt.Kronecker(2), discount=0.5)
jt.stationary_distribution(mdp, jt.solve(mdp).policy), jt.finite_horizon(mdp, 2)
jax.config.update("jax_enable_x64", True)
jt.solve(jt.from_dense([[[1.0]]], [[1.0]], layout="SAS", discount=0.5))
"""
    settings = {"JAXRL_TABULAR_CACHE": str(tmp_path), "JAXRL_TABULAR_TIER": "optimised"}
    environment = os.environ | settings | {"JAXRL_TABULAR_CHECKED": "0"}
    ran = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert ran.returncode == 0 and b"vectorized" not in ran.stderr, ran.stderr


LISTS = {
    "one transition": [("identity first", 0, ACTIONS)] * 3,
    "one form": [("three matrices", seed, ACTIONS) for seed in (0, 1, 0)],
    "uneven lists": [("sparse", 0, ACTIONS), ("sparse", 1, 4), ("sparse", 2, ACTIONS)],
    "other shapes": [("dense", 0, 2), ("identity last", 0, 5), ("three matrices", 0, 3)],
}


def assert_steps_are_right(name, engine):
    models = [Instance(form, seed, 1.1 - seed / 4, actions) for form, seed, actions in LISTS[name]]
    mdps, values = [model.mdp() for model in models], [np.zeros(90)]
    for model in reversed(models):
        values.insert(0, best(model.q(values[0])))
    found = jt.finite_horizon(mdps, engine=engine)
    assert abs(found.values - np.array(values)).max() <= found.error_bound < 1e-5

    visits, now = jt.occupancy(mdps, found.policy, engine=engine), np.ones(90) / 90
    for model, policy, own in zip(models, np.asarray(found.policy), visits, strict=True):
        np.testing.assert_allclose(own.sum(axis=1), now, rtol=1e-5)
        now = model.discount * now @ model.P[np.arange(90), policy]
    return mdps, found


@pytest.mark.parametrize("name", LISTS)
def test_a_list_stays_factored(name, large):
    assert_steps_are_right(name, "native")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["one form", "other shapes"])
def test_a_list_stays_factored_on_xla_and_in_a_roll_out(name, large):
    mdps, found = assert_steps_are_right(name, "xla")
    returns = jt.rollout(mdps, found.policy, episodes=20_000).returns[:, 0]
    assert abs(returns.mean() - found.values[0].mean()) < 4 * returns.std() / 20_000**0.5


def mixed_life(discount=1.05):
    """Its ordinary ages pay by outcome, end some episodes, and have other numbers of actions."""
    rng = np.random.default_rng(0)

    def ordinary(actions, ending):
        shape = 90, actions, 3
        return jt.MDP(
            next_state=rng.integers(90, size=shape),
            probability=rng.dirichlet(np.ones(3), shape[:2]),
            reward=rng.normal(size=shape),
            terminated=rng.random(shape) < ending,
            discount=0.9,
        )

    ages = [Instance("identity first", seed).mdp(discount=discount) for seed in range(3)]
    return [ordinary(12, 0.2), *ages[:2], ordinary(2, 0.1), ages[2], ordinary(1, 1)]


def test_ordinary_steps_leave_the_others_of_a_list_factored(request):
    ages, values, qs = mixed_life(), [np.zeros(90)], []
    lists = [jax.tree.map(np.asarray, x.listed()) for x in ages]
    for x in reversed(lists):
        ahead = float(x.discount) * np.where(x.terminated, 0, values[0][x.next_state])
        q = np.where(x.probability > 0, x.reward + ahead, 0)
        q = (x.probability * q).sum(axis=2) / x.probability.sum(axis=2, dtype=float)
        qs.insert(0, np.pad(q, [(0, 0), (0, 12 - x.num_actions)], constant_values=-np.inf))
        values.insert(0, best(q))

    request.getfixturevalue("large")
    found = jt.finite_horizon(ages)
    assert abs(found.values - np.array(values)).max() <= found.error_bound < 2e-5
    np.testing.assert_allclose(found.q, qs, atol=2e-5)
    np.testing.assert_array_equal(found.policy, np.argmax(qs, axis=2))
    with pytest.raises(jt.ConvergenceError, match="above the tolerance"):
        jt.finite_horizon(ages, tolerance=0.9 * float(found.error_bound))

    visits = np.asarray(jt.occupancy(ages, found.policy))
    np.testing.assert_allclose(visits, jt.occupancy(lists, found.policy), rtol=1e-5)
    wrong = np.asarray(found.policy).copy()
    wrong[3, 7] = 2
    with pytest.raises(ValueError, match="at step 3"):
        jt.occupancy(ages, wrong)


@pytest.mark.thorough
def test_a_list_with_ordinary_steps_is_rolled_out_and_differentiated(large):
    def start_value(discount):
        return jt.finite_horizon(mixed_life(discount)).values[0].mean()

    found = jt.finite_horizon(ages := mixed_life())
    returns = jt.rollout(ages, found.policy, episodes=20_000).returns[:, 0]
    assert abs(returns.mean() - found.values[0].mean()) < 4 * returns.std() / 20_000**0.5
    slope = (start_value(1.055) - start_value(1.045)) / 0.01
    np.testing.assert_allclose(jax.jit(jax.grad(start_value))(1.05), slope, rtol=5e-3)


@pytest.mark.parametrize("transition", [np.asarray, sparse.csr_array, jt.Kronecker])
def test_equal_arrays_are_stored_once_and_a_changed_one_is_seen(transition):
    model, matrix = Instance("dense"), formed(Instance("dense").factors)

    def built():
        return jt.from_afterstates(model.afterstate, model.reward, transition(matrix), discount=0.9)

    first, second = built().storage, built().storage
    assert all(x is y for x, y in zip(*map(jax.tree.leaves, (first, second)), strict=True))
    matrix[3], model.reward[77, 0] = matrix[4], 5
    np.testing.assert_allclose(built().probability, matrix[model.afterstate], rtol=1e-6)
    assert built().reward[77, 0, 0] == 5 != first.reward[77, 0]

    del first, second
    gc.collect()
    assert not [x for x in jax.live_arrays() if x.shape == (7, 1, 90)]


def test_a_product_that_would_take_terabytes_is_never_formed():
    """Both parts move by the same doubly stochastic matrix, and rewards add up over the parts."""
    matrix = np.eye(600) / 2 + 1 / 1200
    paid = np.linspace(1, 2, 600)
    reward = (paid[:, None] + paid[None]).reshape(-1, 1)
    afterstate = np.arange(600**2)[:, None]
    mdp = jt.from_afterstates(afterstate, reward, jt.Kronecker(matrix, matrix), discount=0.5)
    own = paid + 0.5 * matrix @ paid
    found = jt.finite_horizon(mdp, 2).values[0]
    np.testing.assert_allclose(found, (own[:, None] + own[None]).ravel(), rtol=1e-6)
    with pytest.raises(MemoryError, match="listing the 129,600,000,000 outcomes"):
        mdp.listed()


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["native", "xla"])
def test_a_factor_can_be_mapped_over_and_differentiated(engine, large):
    model = Instance("identity first")
    logits = np.log([model.factors[1], Instance("identity first", 1).factors[1]])

    def ours(logits):
        transition = jt.Kronecker(5, jax.nn.softmax(logits))
        mdp = jt.from_afterstates(model.afterstate, model.reward, transition, discount=0.95)
        shares = jt.stationary_distribution(mdp, model.mixed, engine=engine)
        return jt.evaluate(mdp, model.mixed, engine=engine).values[0] + 100 * shares[7]

    def plainly(logits):
        P = jnp.kron(jnp.eye(5), jax.nn.softmax(logits))[model.afterstate]
        chain = jnp.einsum("sa,sat->st", model.mixed, P)
        paid = (model.mixed * np.where(model.mixed > 0, model.reward, 0)).sum(axis=1)
        shares = jnp.linalg.solve(jnp.eye(90) - chain.T + 1, jnp.ones(90))
        return jnp.linalg.solve(jnp.eye(90) - 0.95 * chain, paid)[0] + 100 * shares[7]

    with jax.enable_x64(True):
        found, right = (jax.jit(jax.vmap(jax.grad(f)))(logits) for f in (ours, plainly))
    np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-7)


def test_each_factor_is_drawn_on_its_own(large):
    model = Instance("three matrices")
    drawn = jt.rollout(model.mdp(start=5), [0] * 90, episodes=40_000, steps=1).transitions
    counts, expected = np.bincount(drawn.next_state[:, 0], minlength=90), 40_000 * model.P[5, 0]
    assert (abs(counts - expected) <= 5 * expected**0.5).all()
    np.testing.assert_allclose(drawn.reward, model.reward[5, 0], rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["identity last", "three matrices"])
def test_a_sweep_scores_its_runs_and_can_be_made_again(form):
    model = Instance(form)
    results = jt.sweep(lambda: (model.mdp(), jt.QLearning()), {}, seeds=2, steps=2000, tables=True)
    greedy = np.asarray(jt.greedy_policy(results.q.values[0].reshape(90, -1), share_ties=True))
    earned = model.fixed_point(lambda q: (greedy * np.where(greedy > 0, q, 0)).sum(axis=1))
    np.testing.assert_allclose(results.policy_value[0, -1], earned.mean(), rtol=1e-3)
    np.testing.assert_array_equal(jt.sweep(**jt.sweep_arguments(results)).q, results.q)


@pytest.mark.parametrize("form", FORMS)
def test_lists_files_and_changes_keep_the_model(form, tmp_path):
    model = Instance(form)
    jt.save_mdp(mdp := model.mdp(start=3, time_limit=9), tmp_path / "model.npz")
    loaded = jt.load_mdp(tmp_path / "model.npz")
    assert jax.tree.structure(loaded) == jax.tree.structure(mdp)
    jax.tree.map(np.testing.assert_array_equal, loaded, mdp)

    P = np.zeros_like(model.P)
    np.add.at(P, (*np.indices((90, ACTIONS, 1), sparse=True)[:2], mdp.next_state), mdp.probability)
    np.testing.assert_allclose(P, model.P, rtol=1e-6)
    np.testing.assert_array_equal(mdp.legal, model.reward > -np.inf)

    changed = mdp.replace(reward=np.ones((90, ACTIONS)), start=None, action_names="abcdefghijk")
    assert isinstance(changed.storage, factored.Factored) and changed.time_limit == 9
    np.testing.assert_allclose(jt.solve(changed).q, np.where(mdp.legal, 20, -np.inf), rtol=1e-5)
    only_first = mdp.replace(legal=np.tile(np.arange(ACTIONS) == 0, (90, 1)))
    assert_bounded(jt.solve(only_first), model.fixed_point(lambda q: q[:, 0]))


def saver(transition=None):
    """Of the stored samples. The action is the next level of two, and the weather has three."""
    weather = np.array([[0.5, 0.5, 0], [0.25, 0.5, 0.25], [0.125, 0.125, 0.75]])
    afterstate = 3 * np.arange(2)[None] + np.arange(6)[:, None] % 3
    reward = np.arange(6.0)[:, None] - np.array([[0, 1.5]])
    transition = transition(2, weather) if transition else np.kron(np.eye(2), weather)
    return jt.from_afterstates(afterstate, reward, transition, discount=0.875)


def test_a_model_file_of_format_3_opens():
    loaded = jt.load_mdp(STORED / "model_3.npz")
    jax.tree.map(np.testing.assert_array_equal, loaded, saver(jt.Kronecker))


@pytest.mark.parametrize("sample", ["solve_1_afterstates", "solve_2"])
def test_a_stored_solve_resumes(sample, tmp_path):
    shutil.copy(STORED / sample / "values.npz", tmp_path)
    assert jt.solve(saver(), checkpoint=tmp_path).iterations <= 1 < jt.solve(saver()).iterations
    with pytest.raises(FileExistsError, match="another model"):
        jt.solve(saver().replace(discount=0.5), checkpoint=tmp_path)


@pytest.mark.thorough
def test_a_sweep_that_was_stored_with_lists_goes_on_with_factors(tmp_path):
    def sweep(seeds, **options):
        options |= {"steps": 50, "metrics": (), "tables": True}
        return jt.sweep(lambda: (saver(), jt.QLearning()), {}, seeds=seeds, **options)

    shutil.copytree(STORED / "checkpoint_1_afterstates", tmp_path / "sweep")
    resumed = sweep(2, checkpoint=tmp_path / "sweep")
    assert "0.3.0" in resumed.attrs["versions"]
    np.testing.assert_array_equal(resumed.q, sweep(2).q)


@pytest.mark.parametrize(
    ("factors", "error", "message"),
    [
        ((), TypeError, "at least one factor"),
        ((0, np.eye(2)), ValueError, "factor 0 of Kronecker must be at least 1"),
        ((True, np.eye(2)), TypeError, "factor 0 of Kronecker must be a whole number"),
        ((2, [0.5, 0.5]), ValueError, r"factor 1 of Kronecker must be a matrix.*shape \(2,\)"),
        ((2, "ab"), TypeError, "factor 1 of Kronecker must hold real numbers"),
        ((2, [[1, 0], [0.5, 0.4]]), ValueError, "row 1 of factor 1 of Kronecker sum to 0.9"),
        (([[1.5, -0.5]],), ValueError, "row 0 of factor 0 of Kronecker must be finite and not neg"),
        ((2**20, 2**20), ValueError, r"past the limit of 2\^29"),
    ],
)
def test_a_bad_factor_is_named(factors, error, message):
    with pytest.raises(error, match=message):
        jt.Kronecker(*factors)


@pytest.mark.parametrize(
    ("afterstate", "reward", "error", "message"),
    [
        ([[0, 2**32]] * 4, [[0, 0]] * 4, ValueError, "action 1 has afterstate 4294967296"),
        ([[0, 1]] * 4, [[0, np.nan]] * 4, ValueError, "state 0, action 1 has reward nan"),
        ([[0, 1]] * 4, [[1e39, 0]] * 4, ValueError, r"reward 1e\+39, which is not a finite"),
        ([[0, 0.5]] * 4, [[0, 0]] * 4, TypeError, "afterstate must be of integers"),
        ([[0, 1]] * 3, [[0, 0]] * 3, ValueError, "since transition has 4 columns"),
    ],
)
def test_a_bad_pair_is_named(afterstate, reward, error, message):
    with pytest.raises(error, match=message):
        jt.from_afterstates(afterstate, reward, jt.Kronecker(2, 2), discount=0.9)


def test_an_afterstate_out_of_range_counts_only_if_its_action_is_available():
    def solved(reward):
        return jt.solve(jt.from_afterstates([[0, 7]], reward, [[1]], discount=0.5))

    assert solved(np.array([[1, -np.inf]])).values == 2
    both = jax.vmap(solved)(np.array([[[1, -np.inf]], [[1, 0]]]))
    np.testing.assert_array_equal(both.converged, [True, False])


def test_a_state_with_no_action_at_the_next_step_is_found_on_the_factors(large):
    def ages(keeps):
        before = jt.from_afterstates([[0], [keeps]], np.ones((2, 1)), jt.Kronecker(2), discount=1)
        last = jt.from_outcomes([[[(1, 0, 2, True)]], []], discount=1, start=0)
        return [before, last]

    np.testing.assert_array_equal(jt.finite_horizon(ages(0)).values[0], [3, 3])
    with pytest.raises(ValueError, match="state 1 has no legal action at step 1"):
        jt.finite_horizon(ages(1))


def test_common_slips_are_named():
    shocks, table = jt.Kronecker(3, np.eye(2)), np.zeros((6, 4), int)
    with pytest.raises(ValueError, match=r"afterstate.*\(6, 4\)"):
        jt.from_afterstates(table.T, table, shocks, discount=0.9)
    with pytest.raises(TypeError, match=r"write them as Kronecker\(a, b\)"):
        jt.from_afterstates(table, table, (3, np.eye(2)), discount=0.9)
    ages = [jt.from_afterstates(table, table, shocks, discount=0.9)] * 2
    with pytest.raises(ValueError, match=r"a policy for each step.*\(2, 6\)"):
        jt.occupancy(ages, np.zeros((3, 6), int))
