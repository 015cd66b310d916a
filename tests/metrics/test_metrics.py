import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, control, loop
from recording import record

import jaxrl_tabular as jt
from jaxrl_tabular.metrics.greedy_value import greedy_value
from jaxrl_tabular.metrics.table_errors import table_errors


def assert_errors(at, table, target, counted, atol=1e-4):
    error = np.abs(table[counted] - target[counted])
    np.testing.assert_allclose(at["value_error"], error.max(), atol=atol)
    np.testing.assert_allclose(at["rms_error"], np.sqrt(np.mean(error**2)), atol=atol)


def each_table(mdp, learner, steps=400):
    results = jt.sweep(
        lambda: (mdp, learner),
        {},
        seeds=3,
        steps=steps,
        log_points=[0, 10, steps // 4],
        tables="all",
    )
    return [results.sel(seed=seed, step=step) for seed in range(3) for step in results["step"]]


@pytest.mark.parametrize(
    ("learner", "epsilon", "name"),
    [(jt.QLearning, 0, "optimal Q"), (jt.Sarsa, 0.3, "best epsilon-greedy Q")],
)
def test_control_is_scored_against_its_own_target(learner, epsilon, name):
    for seed, time_limit in enumerate([1, 2, 3, 50]):
        model = Model.random(seed, time_limit=time_limit)
        counted = model.reachable(model.legal)[:, None] & model.legal
        for at in each_table(model.mdp(), control(learner, epsilon=0.3)):
            q = at["q"].values
            assert_errors(at, q, model.q_of(model.optimal_values(epsilon)), counted)
            expected = model.start @ model.values_of(model.greedy_policy(q))
            assert abs(at["policy_value"] - expected) <= 1e-4 * np.abs(model.optimal_values()).max()
            assert at["target"] == at.attrs["target"] == name


def test_prediction_is_scored_where_its_policy_goes():
    for seed in range(4):
        model = Model.random(seed, time_limit=3)
        actions = model.legal.argmax(1)
        policy = np.eye(3)[actions]
        values = model.values_of(policy)
        for at in each_table(model.mdp(), jt.TD(policy=actions)):
            assert_errors(at, at["values"].values, values, model.reachable(policy > 0))
            np.testing.assert_allclose(at["policy_value"], model.start @ values, atol=1e-4)


@pytest.mark.parametrize(("name", "states"), [("Taxi-v4", 400), ("FrozenLake8x8-v1", 53)])
@pytest.mark.parametrize("discount", [pytest.param(0.99, marks=pytest.mark.thorough), 0.999])
def test_half_learned_policies_are_scored_exactly(name, states, discount):
    mdp = jt.from_gymnasium(name, discount=discount)
    model = Model.of(mdp, discount)
    optimal, counted = model.optimal_values(), model.reachable(model.legal)
    assert counted.sum() == states
    for at in each_table(mdp, control(), steps=40_000):
        q = at["q"].values
        assert_errors(at, q, model.q_of(optimal), counted, atol=1e-4 * optimal.max())
        expected = model.start @ model.values_of(model.greedy_policy(q))
        rounding_of_discount = 2**-25 * abs(expected) / (1 - discount)
        assert abs(at["policy_value"] - expected) <= 1e-4 * optimal.max() + rounding_of_discount


def assert_greedy_values(model, tables, expected):
    """Scores given tables, as those with which runs begin."""

    def setup(table):
        return mdp, jt.QLearning(initial=np.where(model.legal, tables[table], -np.inf))

    mdp, grid = model.mdp(), {"table": list(range(len(tables)))}
    results = jt.sweep(setup, grid, seeds=1, steps=1, log_points=[0], metrics="policy_value")
    tolerance = 1e-4 * np.abs(jt.solve(mdp).values).max()
    found = results["policy_value"].sel(seed=0, step=0)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("outcomes", "ending", "discount"), [(1, 0.02, 0.9375), (5, 0, 1 - 2**-10), (5, 0.2, 1)]
)
def test_components_of_every_size_are_solved(outcomes, ending, discount):
    model = Model.random(0, discount, (150, 3, 5), ending, None)
    if outcomes == 1:
        model.probability = np.eye(5)[0] * model.legal[..., None]
    tables = np.random.default_rng(0).integers(5, size=(12, 150, 3))
    expected = [model.start @ model.values_of(model.greedy_policy(q)) for q in tables]
    assert_greedy_values(model, tables, expected)


@pytest.mark.thorough
@pytest.mark.parametrize("staying", [0, 0.97])
def test_a_model_with_too_much_fill_in_is_scored_within_its_tolerance(staying):
    """Its chains mix fast, or if they mostly stay, too slowly for plain backups."""
    P, R = jt.to_dense(jt.envs.garnet(0, 700, 3, 4), layout="SAS")
    P = (1 - staying) * P + staying * np.eye(700)[:, None]
    mdp = jt.from_dense(P, R, layout="SAS", discount=0.99)
    options = {"steps": 20_000, "log_points": 2, "metrics": "policy_value"}
    results = jt.sweep(lambda: (mdp, jt.QLearning()), {}, seeds=11, tables=True, **options)
    for q, found in zip(results["q"].values, results["policy_value"].values, strict=True):
        policy = (best := q == q.max(1, keepdims=True)) / best.sum(1, keepdims=True)
        chain = np.einsum("sa,sat->st", policy, P)
        right = np.linalg.solve(np.eye(700) - 0.99 * chain, (policy * R).sum(1)).mean()
        assert abs(found[-1] - right) <= results["policy_value_tolerance"]
    alone = jt.train(mdp, jt.QLearning(), seed=10, **options)
    np.testing.assert_array_equal(alone.metrics["policy_value"], found)


@pytest.mark.thorough
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_run_has_the_same_score_alone_and_among_others(average, is_shared):
    P, R = jt.to_dense(jt.envs.garnet(0, 40, 3, 6), layout="SAS")
    mdp = jt.from_dense(P, R, layout="SAS", discount=0.9)
    tables = np.random.default_rng(0).integers(3, size=(11, 40, 3)).astype(np.float32)
    policies = (best := tables == tables.max(2, keepdims=True)) / best.sum(2, keepdims=True)
    chains, rewards = np.einsum("rsa,sat->rst", policies, P), (policies * R).sum(2)
    ahead = np.linalg.inv(np.eye(40) - 0.9 * chains)
    if average:  # The chains mix within a few steps.
        ahead = np.linalg.matrix_power(chains / chains.sum(2, keepdims=True), 256)

    def score(q):
        return greedy_value(average, mdp, mdp.legal, is_shared, q, jnp.zeros(40), 1e-4)[0]

    together = jax.vmap(score)(tables)
    expected = np.einsum("s,rst,rt->r", mdp.start, ahead, rewards)
    np.testing.assert_allclose(together, expected, atol=1e-4)
    for count in 1, 2:
        np.testing.assert_array_equal(jax.vmap(score)(tables[-count:]), together[-count:])


def scored_in_own_models(mdps, tables, learner=jt.QLearning):
    """With one run on each model, so that the lanes hold different ones."""
    results = jt.sweep(
        lambda number: (mdps[number], learner(initial=tables[number])),
        {"number": range(len(mdps))},
        seeds=1,
        steps=1,
        log_points=[0],
        metrics="policy_value",
    )
    return results["policy_value"].sel(seed=0, step=0).values


@pytest.mark.parametrize("states", [7, pytest.param(60, marks=pytest.mark.thorough)])
def test_each_lane_scores_its_own_model(states):
    discounts = [0, 0.9, 1 - 2**-10, 1]
    models = [Model.random(i, discounts[i % 4], (states, 3, 3), 0.2) for i in range(21)]
    for model in models:
        model.reward = -np.abs(model.reward)
        model.terminated[np.arange(states), model.legal.argmax(1)] = True
    rng = np.random.default_rng(0)
    tables = [np.where(x.legal, rng.integers(3, size=(states, 3)), -np.inf) for x in models]
    expected = []
    for model, q in zip(models, tables, strict=True):
        solve = model.total_values_of if model.discount == 1 else model.values_of
        expected += [model.start[model.start > 0] @ solve(model.greedy_policy(q))[model.start > 0]]
    found = scored_in_own_models([x.mdp() for x in models], tables)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("states", [12, 900])
def test_gains_are_right_in_models_whose_union_fills_in_or_not(states):
    """Each model is one cycle, through its states in an order of its own, or else a rest."""
    rng, mdps, expected = np.random.default_rng(0), [], []
    for _ in range(40):
        order, pay = rng.permutation(states), rng.random(states)
        onward = order[(np.argsort(order) + 1) % states]
        outcomes = [[[(1, onward[s], pay[s], False)], [(1, s, 0, False)]] for s in range(states)]
        mdps.append(jt.from_outcomes(outcomes, discount=0.5))
        expected.append(pay.mean())
    tables = [np.tile([1.0, 0], (states, 1))] * 40
    found = scored_in_own_models(mdps, tables, jt.DifferentialQLearning)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-250, 1, 1e250])
@pytest.mark.parametrize("centred", [False, True])
def test_errors_and_their_derivatives_hold_at_any_size(size, centred, x64):
    table, exact, change = np.random.default_rng(0).normal(size=(3, 37))
    counted = np.arange(37) % 5 > 0

    def expected(table):
        errors = (table - exact)[counted] - centred * (table - exact)[counted].mean()
        return np.array([np.abs(errors).max(), np.sqrt(np.mean(errors**2))])

    def found(table):
        return table_errors(centred, table, np.where(counted, size * exact, -np.inf), counted)

    errors, slopes = jax.jvp(found, (size * table,), (change,))
    np.testing.assert_allclose(errors, size * expected(table), rtol=1e-12)
    steps = expected(table + 1e-6 * change) - expected(table - 1e-6 * change)
    np.testing.assert_allclose(slopes, steps / 2e-6, rtol=1e-6)


def test_scoring_many_distinct_models_reserves_less_than_twice_their_tables():
    def score(mdp, q):
        return greedy_value(False, mdp, mdp.legal, False, q, q[:, 0], 1e-4)[0]

    one = jt.envs.garnet(0, 1000, 4, 5), np.zeros((1000, 4), np.float32)
    many = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1024, *x.shape), x.dtype), one)
    reserved = jax.jit(jax.vmap(score)).lower(*many).compile().memory_analysis()
    assert reserved.temp_size_in_bytes < 2 * 1024 * one[1].nbytes


def scores_in_distinct_models(mdps, tables):
    def score(mdp, q):
        return greedy_value(False, mdp, mdp.available, True, q, jnp.zeros(len(q)), 1e-4)[0]

    return jax.vmap(score)(jax.tree.map(lambda *x: jnp.stack(x), *mdps), np.float32(tables))


@pytest.mark.parametrize(
    ("states", "discount"), [(9, 0.9), (9, 1), pytest.param(130, 0.9, marks=pytest.mark.thorough)]
)
def test_runs_on_distinct_models_are_scored_exactly(states, discount):
    """With ties, illegal actions, endings and spare lanes; as matrices, and over their union."""
    models = [Model.random(seed, discount, (states, 3, 4), 0.3, None) for seed in range(11)]
    tables = np.random.default_rng(0).integers(2, size=(11, states, 3))
    expected = [
        x.start @ x.values_of(x.greedy_policy(q)) for x, q in zip(models, tables, strict=True)
    ]
    found = scores_in_distinct_models([x.mdp() for x in models], tables)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_in_a_distinct_model_a_loss_among_cancelling_rewards_still_diverges():
    def gamble(loss):
        outcomes = [(0.25, 0, 1e30, False), (0.5, 0, -loss, False), (0.25, 0, -1e30, False)]
        return jt.from_outcomes([[outcomes]], discount=1)

    found = scores_in_distinct_models([gamble(0.0), gamble(1.0)], np.zeros((2, 1, 1)))
    assert found.tolist() == [0, -np.inf]


def test_constant_tables_among_others_get_the_uniform_policys_value():
    model = Model.random(2, time_limit=None)
    tables = np.random.default_rng(0).integers(3, size=(12, *model.legal.shape))
    tables[[1, 4, 11]] = np.array([0, -2, 7])[:, None, None]
    expected = [model.start @ model.values_of(model.greedy_policy(q)) for q in tables]
    assert_greedy_values(model, tables, expected)


def test_a_chain_with_a_bottleneck_is_scored_exactly():
    """Two well-mixed halves, between which moves are rare, defeat plain sweeps."""
    model = Model.random(1, 1 - 2**-10, (600, 2, 5), 0, None)
    half = np.arange(600)[:, None, None] // 300
    crosses = np.random.default_rng(0).random((600, 2, 5)) < 0.003
    model.next_state = model.next_state % 300 + 300 * (half ^ crosses)
    model.reward += half
    expected = model.start @ model.values_of(model.uniform_policy())
    assert_greedy_values(model, np.zeros((1, 600, 2)), [expected])


@pytest.mark.thorough
def test_at_discount_1_a_policy_may_idle_lose_for_ever_or_end():
    def go(state, reward=0, ends=False):
        return [(1, state, reward, ends)]

    gamble = [(0.5, 0, -1, False), (0.5, 2, 0, False)]
    outcomes = [
        [go(0), go(1), go(1, 2), gamble],
        [go(1, -1), go(0, -3), go(0, 4, True), go(2)],
        [go(2), go(2, -1), go(1), go(0, 1, True)],
    ]
    model = Model.of(jt.from_outcomes(outcomes, discount=1, start=0), 1)
    policies = {
        (0, 0, 0): 0,
        (1, 0, 0): -np.inf,
        (2, 1, 0): -np.inf,
        (2, 2, 0): 6,
        (2, 3, 2): 2,
        (3, 0, 0): -1,
        (3, 0, 1): -np.inf,
        (3, 1, 2): -np.inf,
        (3, 0, 3): 0,
    }
    assert_greedy_values(model, np.eye(4)[np.array([*policies])], [*policies.values()])


def test_a_long_cycle_is_scored_exactly():
    states, discount = 1500, 0.999
    ring = [[[(1, (s + 1) % states, float(s == 0), False)]] for s in range(states)]
    mdp = jt.from_outcomes(ring, discount=discount)
    values = greedy_value(
        False, mdp, mdp.available, False, jnp.zeros((states, 1)), jnp.zeros(states), 1e-4
    )[1]
    expected = discount ** (-np.arange(states) % states) / (1 - discount**states)
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_a_far_worse_earlier_policy_costs_no_accuracy():
    bandit = jt.from_outcomes([[[(1, 0, 0.3, True)], [(1, 0, -1e6, True)]]], discount=0)
    value = greedy_value(
        False, bandit, bandit.available, False, jnp.array([[1.0, 0]]), jnp.array([-1e6]), 3e-5
    )[0]
    np.testing.assert_allclose(value, 0.3, atol=3e-5)


def test_running_totals_are_the_sums_over_the_transitions(engine):
    model = Model.random(4)
    names = "regret", "reward", "episodes"
    run, steps = record(
        model.mdp(), control(), steps=1000, metrics=names, log_points=4, engine=engine
    )
    values = model.optimal_values()
    gap = values[:, None] - model.q_of(values)
    terms = [(gap[s.state, s.action], s.reward, s.terminated or s.truncated) for s in steps]
    for name, totals in zip(names, np.cumsum(terms, axis=0)[249::250].T, strict=True):
        np.testing.assert_allclose(run.metrics[name], totals, rtol=1e-5)


def test_totals_do_not_stall_past_two_to_the_24():
    steps = 2**24 + 2**22
    run = jt.train(loop(0.9, time_limit=1), control(), steps=steps, metrics=["reward", "episodes"])
    assert run.metrics["reward"][-1] == run.metrics["episodes"][-1] == steps


@pytest.mark.thorough
def test_a_target_that_cannot_be_trusted_is_refused_or_nan():
    with pytest.raises(jt.ConvergenceError, match="x64"):
        jt.train(loop(0.999999), control(), steps=2)
    run = jax.jit(lambda mdp: jt.train(mdp, control(), steps=2))(loop(0.999999))
    for name in "policy_value", "value_error", "rms_error", "regret":
        assert np.isnan(run.metrics[name]).all()
