"""Every learner's update against the textbook's, on the same transitions."""

import itertools
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import textbook as book
from oracles import Model
from recording import FIELDS, Step
from scipy import stats

import jaxrl_tabular as jt
from jaxrl_tabular.learners.parts.dirichlet import log_gamma_draws

pytestmark = pytest.mark.usefixtures("x64")

MODEL = Model.random(5, shape=(12, 3, 3), ending=0.3, time_limit=20)
MODEL.terminated &= MODEL.probability < 0.3
UNIFORM = MODEL.uniform_policy()
GREEDY = jt.EpsilonGreedy(epsilon=0.3)
SLOWING = jt.Polynomial(power=0.7)


def sampled(model, count=40):
    """Episodes as lists of steps, and as columns."""
    rng, episodes, policy = np.random.default_rng(0), [], model.uniform_policy()
    for _ in range(count):
        state, steps = rng.choice(12, p=model.start), []
        action = rng.choice(3, p=policy[state])
        while not steps or not (steps[-1].terminated or steps[-1].truncated):
            outcome = state, action, rng.choice(3, p=model.probability[state, action])
            state, ended = model.next_state[outcome], model.terminated[outcome]
            action, time = rng.choice(3, p=policy[state]), len(steps)
            discount = 0 if ended else model.discount
            rest = model.reward[outcome], state, discount, ended, time == 19, time, action
            steps.append(Step(*outcome[:2], *rest))
        episodes.append(steps)
    return episodes, dict(zip(FIELDS, zip(*itertools.chain(*episodes), strict=True), strict=True))


EPISODES, COLUMNS = sampled(MODEL)


def first_table(learner):
    predicts = isinstance(learner.target(), jt.PolicyValues)
    return np.zeros(12) if predicts else np.where(MODEL.legal, 0.0, -np.inf)


def table_of(run):
    return next(x for x in (run.action_probability, run.q, run.values) if x is not None)


def cases():
    fixed, visits = partial(book.constant, 0.2), partial(book.by_visits, 0.7)
    average, on_average = partial(book.by_visits, 1), book.mean_under(book.epsilon_greedy(0.3))
    predict, control = {"policy": UNIFORM, "step_size": 0.2}, {"step_size": 0.2}
    for name, (learner, rule, size, options) in {
        "q-learning by visits": (
            *(jt.QLearning(step_size=SLOWING), book.n_step, visits),
            {"value": book.best},
        ),
        "expected sarsa": (
            *(jt.ExpectedSarsa(**control, exploration=GREEDY), book.n_step, fixed),
            {"value": on_average},
        ),
        "expected sarsa, softmax": (
            jt.ExpectedSarsa(**control, exploration=jt.Softmax(temperature=0.5)),
            *(book.n_step, fixed, {"value": book.mean_under(lambda q: book.softmax(q, 0.5))}),
        ),
        "3-step sarsa": (jt.NStepSarsa(**control, n=3), book.n_step, fixed, {"n": 3}),
        "35-step td": (jt.NStepTD(**predict, n=35), book.n_step, fixed, {"n": 35}),
        "first-visit averages": (
            jt.MonteCarloPrediction(policy=UNIFORM, step_size=jt.Harmonic()),
            *(book.monte_carlo, average, {}),
        ),
        "every visit, small buffer": (
            jt.MonteCarloPrediction(**predict, first_visit=False, buffer_size=7),
            *(book.monte_carlo, fixed, {"first_visit": False}),
        ),
        "monte carlo control": (
            jt.MonteCarloControl(**control, exploration=GREEDY, buffer_size=15),
            *(book.monte_carlo, fixed, {"value": on_average}),
        ),
        "td(0.3)": (
            *(jt.TDLambda(**predict, trace_decay=0.3), book.traces, fixed),
            {"trace_decay": 0.3},
        ),
        "td(1)": (
            *(jt.TDLambda(**predict, trace_decay=1), book.traces, fixed),
            {"trace_decay": 1},
        ),
        "sarsa(0.7), replacing, by visits": (
            jt.SarsaLambda(step_size=SLOWING, trace_decay=0.7, replacing=True),
            *(book.traces, visits, {"trace_decay": 0.7, "replacing": True}),
        ),
        "q(0.9)": (
            *(jt.QLambda(**control), book.traces, fixed),
            {"trace_decay": 0.9, "value": book.best},
        ),
    }.items():
        yield pytest.param(learner, rule, size, options, id=name)


with jax.enable_x64(True):
    CASES = list(cases())


@pytest.mark.parametrize(("learner", "rule", "size", "options"), CASES)
def test_a_learner_matches_numpy(learner, rule, size, options):
    rule(expected := first_table(learner), EPISODES, size(), **options)
    found = table_of(jt.replay(learner, COLUMNS, MODEL.mdp(), engine="fused"))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)


def test_the_episodes_end_in_both_ways():
    assert {(steps[-1].terminated, len(steps) == 20) for steps in EPISODES} >= {(1, 0), (0, 1)}


@pytest.mark.parametrize("discount", [0.0, 1e-3, 1.0])
def test_monte_carlo_and_traces_are_right_in_float32_at_any_discount(discount):
    model = replace(MODEL, discount=discount)
    episodes, columns = sampled(model)
    with jax.enable_x64(False):
        for learner, rule in (
            (jt.MonteCarloPrediction(policy=UNIFORM), book.monte_carlo),
            (jt.TDLambda(policy=UNIFORM), partial(book.traces, trace_decay=0.9)),
        ):
            rule(expected := np.zeros(12), episodes, book.constant(0.1))
            found = jt.replay(learner, columns, model.mdp()).values
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


class Drawing(jt.QLearning):
    """Writes down the words that each update's key gives."""

    def first_extra(self, task, table):
        return jnp.zeros((len(COLUMNS["state"]), 6), jnp.uint32), 0

    def learn(self, memory, transition, key):
        words, row = memory.extra
        drawn = jnp.append(*(jax.random.bits(key, shape, jnp.uint32) for shape in ((), (5,))))
        return memory.replace(extra=(words.at[row].set(drawn), row + 1))


def test_learners_that_draw_numbers_match_numpy_given_the_same_ones():
    def replayed(learner):
        return jt.replay(learner, COLUMNS, MODEL.mdp(), seed=3, engine="fused")

    draws = np.asarray(replayed(Drawing()).memory.extra[0]) / 2**32
    double, dyna = jt.DoubleQLearning(step_size=SLOWING), jt.DynaQ(step_size=0.2, planning_steps=5)
    coins = (2 * draws[:, 0]).astype(int)
    book.double_q(expected := first_table(double), EPISODES, book.by_visits(0.7), coins)
    np.testing.assert_allclose(replayed(double).q, expected, rtol=0, atol=1e-11)
    book.dyna_q(expected := first_table(dyna), EPISODES, book.constant(0.2), draws[:, 1:])
    np.testing.assert_allclose(replayed(dyna).q, expected, rtol=0, atol=1e-11)


def test_dyna_plans_alike_where_a_pair_does_not_fit_in_its_destinations_word():
    small, large = (
        jt.replay(jt.DynaQ(), COLUMNS, shape=(states, 3), discount=0.9) for states in (12, 20_000)
    )
    assert [run.memory.extra.outcomes.shape[2] for run in (small, large)] == [2, 3]
    np.testing.assert_array_equal(large.q[:12], small.q)


def test_differential_q_learning_matches_numpy():
    model = replace(MODEL, terminated=np.zeros_like(MODEL.terminated))
    (episodes, columns), learner = sampled(model), jt.DifferentialQLearning(gain_rate=0.3)
    gain = book.differential_q(expected := first_table(learner), episodes, book.constant(0.1), 0.3)
    run = jt.replay(learner, columns, model.mdp())
    np.testing.assert_allclose(run.q, expected, rtol=0, atol=1e-11)
    np.testing.assert_allclose(learner.gain(run.memory), gain)


def test_synchronous_q_learning_backs_every_pair_up_from_the_same_table():
    rng, rows, expected = np.random.default_rng(0), [], np.where(MODEL.legal, 0.0, -np.inf)
    for sweep in range(1, 21):
        values = expected.max(axis=1)
        for state, action in rng.permutation(np.argwhere(MODEL.legal)):
            k = state, action, rng.choice(3, p=MODEL.probability[state, action])
            rows.append((*k[:2], MODEL.reward[k], MODEL.next_state[k], MODEL.terminated[k]))
            target = MODEL.reward[k] + 0.9 * ~MODEL.terminated[k] * values[MODEL.next_state[k]]
            expected[state, action] += (target - expected[state, action]) / sweep
    names = "state", "action", "reward", "next_state", "terminated"
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    learner = jt.SynchronousQLearning(step_size=jt.Harmonic())
    np.testing.assert_allclose(jt.replay(learner, columns, MODEL.mdp()).q, expected, atol=1e-12)
    with pytest.raises(ValueError, match="round 19 lacks state"):
        jt.replay(learner, {name: x[:-1] for name, x in columns.items()}, MODEL.mdp())


@pytest.mark.parametrize(
    ("make", "change", "length", "fading"),
    [
        (partial(jt.ActorCritic, step_size=0.3), lambda: lambda g: 0.3 * g, 1, 1),
        (partial(jt.ActorCritic, optimizer=optax.adam(0.01)), partial(book.adam, 0.01), 1, 1),
        (
            partial(jt.Reinforce, optimizer=optax.adam, buffer_size=12, discount_gradient=True),
            *(partial(book.adam, 0.1), 20, 0.9),
        ),
    ],
)
def test_policy_gradients_match_numpy(make, change, length, fading):
    learner = make(critic_step_size=0.2)
    expected = first_table(learner)
    book.policy_gradient(expected, book.pieces(EPISODES, length), change(), 0.2, fading)
    run = jt.replay(learner, COLUMNS, MODEL.mdp(), engine="fused")
    np.testing.assert_allclose(run.action_probability, expected, rtol=0, atol=1e-7)


def evidence():
    arrivals, paid = np.zeros((12, 3, 13)), np.zeros((12, 3))
    for step in itertools.chain(*EPISODES):
        arrivals[step.state, step.action, 12 if step.terminated else step.next_state] += 1
        paid[step.state, step.action] += step.reward
    possible = MODEL.reward[MODEL.probability > 0]
    return arrivals, paid, arrivals.sum(axis=2), possible.min(), possible.max()


def test_ucbvi_matches_numpy():
    arrivals, paid, visits, least, most = evidence()
    n, values, expected = np.maximum(visits, 1), np.zeros(12), []
    for _ in range(20):
        ahead = 0.9 * np.append(values, 0)
        bonus = 0.2 * (most - least + np.ptp(ahead)) * np.sqrt(np.log(1 + visits.sum()) / (2 * n))
        q = np.minimum((paid + arrivals @ ahead) / n + bonus, most + ahead.max())
        expected.insert(0, np.where(MODEL.legal, np.where(visits, q, most + ahead.max()), -np.inf))
        values = expected[0].max(axis=1)
    run = jt.replay(jt.UCBVI(horizon=20, bonus=0.2), COLUMNS, MODEL.mdp(), engine="fused")
    np.testing.assert_allclose(run.q, expected, rtol=0, atol=1e-10)


@pytest.mark.thorough
def test_psrl_draws_plans_from_the_posterior_that_numpy_does():
    arrivals, paid, visits, least, most = evidence()
    rng, count, known = np.random.default_rng(0), 4000, visits + 2
    spread = (most - least) / 2 / np.sqrt(known)
    rewards = rng.normal((paid + least + most) / known, spread, (count, 12, 3))
    weights = rng.gamma(arrivals + 2 / 13, size=(count, 12, 3, 13))
    last = np.where(MODEL.legal, rewards, -np.inf).max(axis=2)
    expected = rewards + 0.9 * np.einsum("nsat,nt->nsa", weights[..., :12], last) / weights.sum(3)

    learner = jt.PSRL(horizon=20, prior=2)
    seen = jt.replay(learner, COLUMNS, MODEL.mdp(), engine="scan").memory[0]
    plans = jax.jit(jax.vmap(lambda key: learner.replace(horizon=2).plan(seen, key)[0]))
    found = np.asarray(plans(jax.random.split(jax.random.key(0), count)))[:, MODEL.legal]
    expected = expected[:, MODEL.legal]
    assert (
        np.abs(found.mean(0) - expected.mean(0)) < 4 * expected.std(0) * (2 / count) ** 0.5
    ).all()
    np.testing.assert_allclose(found.std(0), expected.std(0), rtol=0.08)


def test_gamma_variates_are_right_in_float32_for_tiny_and_huge_shapes():
    shapes = np.float32([0.01, 0.5, 3, 300, 1e7])
    with jax.enable_x64(False):
        logs = jax.jit(log_gamma_draws)(jax.random.key(0), np.tile(shapes, (20_000, 1)))
    for shape, column in zip(np.float64(shapes), np.float64(logs).T, strict=True):
        assert stats.kstest(column, stats.loggamma(shape).cdf).pvalue > 1e-3
