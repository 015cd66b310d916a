"""Off-policy and linear prediction, and the baselines, against plain NumPy and exact targets."""

import itertools

import jax
import numpy as np
import pytest
from family import MODEL as SMALL
from family import SLOWING, tables
from test_updates import COLUMNS, EPISODES, MODEL, UNIFORM, table_of

import jaxrl_tabular as jt

RNG = np.random.default_rng(0)
STEPS = list(itertools.chain(*EPISODES))
POLICY = (skewed := UNIFORM * RNG.uniform(0.3, 1, UNIFORM.shape)) / skewed.sum(1, keepdims=True)
RATIO = np.divide(POLICY, UNIFORM, out=np.zeros_like(POLICY), where=UNIFORM > 0)
FEATURES = RNG.normal(size=(12, 5)) / 2
OFF = {"policy": POLICY, "behaviour": UNIFORM}
ALPHA = 0.05


def replayed(learner):
    return jt.replay(learner, COLUMNS, MODEL.mdp(), engine="fused")


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def first_q(value=0.0):
    return np.where(MODEL.legal, value, -np.inf)


def n_step(n, ordinary=False):
    values = np.zeros(12)
    for steps in EPISODES:
        seen, last = {}, None
        for t in range(len(steps)):
            if t + n >= len(steps) and last is None:  # The last updates share one estimate.
                last = values[steps[-1].next_state]
            window = steps[t : t + n]
            total = values[window[-1].next_state] if last is None else last
            for x in window[::-1]:
                total = x.reward + x.discount * total
            weight, state = np.prod([RATIO[x.state, x.action] for x in window]), steps[t].state
            if not ordinary:
                values[state] += ALPHA * weight * (total - values[state])
            elif seen.setdefault(state, t) == t:
                values[state] += ALPHA * (weight * total - values[state])
    return values


def linear(features, kind, decay, ratio=1.0, beta=0.0):
    w, h = np.zeros((2, features.shape[1]))
    for steps in EPISODES:
        z, follow_on, earlier = 0, 0, 0
        for x in steps:
            here, ahead, rho = features[x.state], features[x.next_state], RATIO[x.state, x.action]
            delta = x.reward + x.discount * w @ ahead - w @ here
            follow_on = earlier * MODEL.discount * follow_on + 1
            emphasis = decay + (1 - decay) * follow_on if kind == "emphatic" else 1
            z, earlier = rho * (MODEL.discount * decay * z + emphasis * here), rho
            correction = x.discount * (1 - decay) * (h @ z) * ahead
            change = {"gtd2": (h @ here) * here - correction, "tdc": delta * z - correction}
            w = w + ALPHA * change.get(kind, delta * z)
            h = h + ALPHA * ratio * (delta * z - (h @ here) * here - beta * h)
    return w


def cut_traces(shares):
    q = np.zeros((12, 3))
    for steps in EPISODES:
        z = np.zeros((12, 3))
        for x in steps:
            pair = x.state, x.action
            delta = x.reward + x.discount * POLICY[x.next_state] @ q[x.next_state] - q[pair]
            z *= MODEL.discount * 0.9 * shares[pair]
            z[pair] += ALPHA
            q += delta * z
    return first_q(q)


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (jt.TD, {}, lambda: n_step(1)),
        (jt.NStepTD, {"n": 3}, lambda: n_step(3)),
        (jt.MonteCarloPrediction, {}, lambda: n_step(99, ordinary=True)),
        (jt.TDLambda, {"trace_decay": 1}, lambda: linear(np.eye(12), "td", 1)),
        (jt.TreeBackup, {}, lambda: cut_traces(POLICY)),
        (jt.Retrace, {}, lambda: cut_traces(np.minimum(RATIO, 1))),
    ],
)
def test_off_policy_prediction_matches_numpy(make, options, expected, x64):
    assert_close(table_of(replayed(make(**OFF, step_size=ALPHA, **options))), expected())


@pytest.mark.parametrize("decay", [None, 0.6])
@pytest.mark.parametrize(
    ("make", "kind", "options"),
    [
        (jt.LinearTD, "td", {}),
        (jt.EmphaticTD, "emphatic", {}),
        (jt.GTD2, "gtd2", {"step_ratio": 2}),
        (jt.TDC, "tdc", {"step_ratio": 0.5}),
        (jt.TDRC, "tdc", {"step_ratio": 1, "regularisation": 0.7}),
    ],
)
def test_a_linear_learner_matches_numpy(make, kind, options, decay, x64):
    run = replayed(make(**OFF, features=FEATURES, step_size=ALPHA, trace_decay=decay, **options))
    assert_close(run.weights, expected := linear(FEATURES, kind, decay or 0, *options.values()))
    assert_close(run.values, FEATURES @ expected)


def test_averaging_gives_the_mean_of_the_iterates(x64):
    q, iterates = first_q(1.0), []
    for x in STEPS:
        q[x.state, x.action] += 0.2 * (
            x.reward + x.discount * q[x.next_state].max() - q[x.state, x.action]
        )
        iterates.append(q.copy())
    for burn_in in 0, 100, 10**6:
        learner = jt.PolyakAveraging(inner=jt.QLearning(step_size=0.2, initial=1), burn_in=burn_in)
        assert_close(replayed(learner).q, np.mean(iterates[burn_in:] or [q], axis=0))


def test_maxmin_matches_numpy_for_some_throws_of_its_die(x64):
    """Which table each step took is read off the run, a step at a time."""
    learner, task = jt.MaxminQLearning(estimators=3, step_size=0.2), jt.Task.of(MODEL.mdp())
    memory, update, taken = learner.init(task, jax.random.key(0)), jax.jit(learner.update), []
    for number, x in enumerate(STEPS[:200]):
        before = np.asarray(memory.estimates.values)
        step = jt.Transition(
            **jax.tree.map(np.asarray, x._asdict()), next_legal=MODEL.legal[x.next_state]
        )
        memory = update(memory, step, jax.random.key(number))
        (changed,) = np.argwhere(memory.estimates.values != before)
        target, old = x.reward + x.discount * before[x.next_state].min(0).max(), before[*changed]
        assert (changed[0], changed[2]) == (x.state, x.action)
        assert_close(memory.estimates.values[*changed], old + 0.2 * (target - old))
        taken.append(changed[1])
    assert np.bincount(taken).min() > 45


def test_optimistic_q_learning_matches_numpy(x64):
    rewards, horizon = np.array(COLUMNS["reward"]), 20
    q, visits = (
        np.stack([first_q(top := horizon * rewards.max())] * horizon),
        np.zeros((horizon, 12, 3)),
    )
    for x in STEPS:
        visits[place := (x.time, x.state, x.action)] += 1
        ahead = min(q[x.time + 1, x.next_state].max(), top) if x.time + 1 < horizon else 0
        bonus = 0.01 * np.ptp(rewards) * (horizon**3 / visits[place]) ** 0.5
        size = (horizon + 1) / (horizon + visits[place])
        q[place] += size * (x.reward + x.discount * ahead + bonus - q[place])
    assert_close(replayed(jt.OptimisticQLearning(horizon=horizon)).q, q)


def test_speedy_q_learning_matches_numpy(x64):
    state, action = np.nonzero(MODEL.legal)
    reached, reward = RNG.integers(12, size=(9, len(state))), RNG.normal(size=(9, len(state)))
    q = earlier = first_q()
    for k in range(9):
        old, new = (reward[k] + 0.9 * x.max(axis=1)[reached[k]] for x in (earlier, q))
        earlier, q = q, q.copy()
        q[state, action] += (old - q[state, action]) / (k + 1) + k / (k + 1) * (new - old)
    columns = {"state": np.tile(state, 9), "action": np.tile(action, 9), "reward": reward.ravel()}
    columns |= {"next_state": reached.ravel(), "terminated": np.zeros(reward.size, bool)}
    assert_close(jt.replay(jt.SpeedyQLearning(), columns, MODEL.mdp()).q, q)


def test_dyna_q_plus_plans_with_the_age_of_each_pair():
    """Action 0 is tried at every step, and 1 never.

    With so much planning, Q is at its fixed point.
    """
    columns = {
        "state": [0] * 9,
        "action": [0] * 9,
        "reward": [1] * 9,
        "next_state": [0] * 9,
        "terminated": [True] * 9,
    }
    learner = jt.DynaQPlus(step_size=1, planning_steps=200, bonus=2)
    np.testing.assert_allclose(
        jt.replay(learner, columns, shape=(1, 2), discount=0.5).q, [[1, 2 * 3 / 0.5]], rtol=1e-5
    )


def shares_of(model, policy):
    onward = model.chain(policy)[0]
    visits = np.linalg.solve(np.eye(len(onward)) - onward.T, model.start)
    return visits / visits.sum()


@pytest.mark.thorough
def test_the_linear_metrics_and_the_fixed_point_are_exact():
    features = np.c_[FEATURES, np.zeros(12), 2 * FEATURES[:, 0]]
    (onward, reward), weighted = MODEL.chain(POLICY), features.T * shares_of(MODEL, UNIFORM)
    a, b = weighted @ (features - 0.9 * onward @ features), weighted @ reward
    learner = jt.TDC(**OFF, features=features, initial=RNG.normal(size=7))

    def trained(mdp):
        return jt.train(mdp, learner, steps=50, log_points=1)

    for run in trained(MODEL.mdp()), jax.jit(trained)(MODEL.mdp()):
        residual, error = b - a @ run.weights, features @ run.weights - MODEL.values_of(POLICY)
        wanted = (
            residual @ np.linalg.pinv(weighted @ features) @ residual,
            shares_of(MODEL, UNIFORM) @ error**2,
        )
        np.testing.assert_allclose(
            [run.metrics[x][0] ** 2 for x in ("rmspbe", "rmsve")], wanted, rtol=1e-4
        )
    fixed = jt.td_fixed_point(MODEL.mdp(), POLICY, features, behaviour=UNIFORM)
    np.testing.assert_allclose(fixed, np.linalg.pinv(a) @ b, atol=1e-5)
    best = jt.td_fixed_point(MODEL.mdp(), POLICY, features, behaviour=UNIFORM, trace_decay=1)
    np.testing.assert_allclose(
        best, np.linalg.pinv(weighted @ features) @ weighted @ MODEL.values_of(POLICY), atol=1e-5
    )


def test_the_published_problems_have_their_published_answers():
    weights = jt.td_fixed_point(jt.envs.boyan_chain(), [0] * 13, jt.envs.features.boyan_chain())
    np.testing.assert_allclose(weights, [-24, -16, -8, 0], atol=1e-4)
    third, half = 3**-0.5, 2**-0.5
    rows = [[1, 0, 0], [half, half, 0], [third] * 3, [0, half, half], [0, 0, 1]]
    np.testing.assert_allclose(jt.envs.features.random_walk("dependent")[1:-1], rows)
    rooms = jt.envs.four_rooms()
    assert (rooms.start > 0).sum() == 103
    np.testing.assert_allclose(rooms.probability[0, 1], [1 / 9, 2 / 3, 1 / 9, 1 / 9], rtol=1e-6)


SMALL_POLICY = (skewed := SMALL.uniform_policy() * [1, 2, 3]) / skewed.sum(1, keepdims=True)
ON_SMALL = {"policy": SMALL_POLICY, "behaviour": SMALL.uniform_policy(), "step_size": 0.005}
TABULAR = {**ON_SMALL, "features": np.eye(12), "trace_decay": 0.5}
WHOLE_RUNS = {
    "td": (jt.TD(**ON_SMALL), "v"),
    "n-step td": (jt.NStepTD(**ON_SMALL, n=3), "v"),
    "td(lambda)": (jt.TDLambda(**ON_SMALL), "v"),
    "monte carlo": (jt.MonteCarloPrediction(**ON_SMALL), "v"),
    "tree backup": (jt.TreeBackup(**ON_SMALL), "q"),
    "retrace": (jt.Retrace(**ON_SMALL), "q"),
    **{
        x.__name__: (x(**TABULAR), "v")
        for x in (jt.LinearTD, jt.GTD2, jt.TDC, jt.TDRC, jt.EmphaticTD)
    },
    "speedy": (jt.SpeedyQLearning(), "best"),
    "maxmin": (jt.MaxminQLearning(step_size=SLOWING, behaviour=ON_SMALL["behaviour"]), "best"),
    "dyna-q+": (jt.DynaQPlus(step_size=0.005, bonus=0, behaviour=ON_SMALL["behaviour"]), "best"),
    "averaged td": (jt.PolyakAveraging(inner=jt.TD(**ON_SMALL)), "v"),
    "averaged linear": (jt.PolyakAveraging(inner=jt.LinearTD(**TABULAR)), "v"),
    "averaged synchronous": (
        jt.PolyakAveraging(inner=jt.SynchronousQLearning(step_size=SLOWING)),
        "best",
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", WHOLE_RUNS)
def test_it_reaches_its_target_with_the_same_bits_on_both_engines(name, monkeypatch):
    monkeypatch.setenv("JAXRL_TABULAR_THREADS", "1")
    learner, goal = WHOLE_RUNS[name]
    scan, fused = (tables(learner, 300, 40, engine=x) for x in ("scan", "fused"))
    assert scan.tobytes() == fused.tobytes()
    values = SMALL.optimal_values() if goal == "best" else SMALL.values_of(SMALL_POLICY)
    mean = tables(learner, 30_000 if learner.is_synchronous else 1_500_000, 40).mean(axis=0)
    np.testing.assert_allclose(mean, values if goal == "v" else SMALL.q_of(values), atol=0.06)


@pytest.mark.thorough
def test_optimistic_q_learning_finds_the_best_policy_on_both_engines():
    mdp, learner = jt.envs.deep_sea(5), jt.OptimisticQLearning(horizon=5)
    scan, fused = (jt.train(mdp, learner, episodes=3000, engine=x) for x in ("scan", "fused"))
    np.testing.assert_array_equal(scan.q, fused.q)
    np.testing.assert_allclose(fused.metrics["policy_value"][-1], 0.99, rtol=1e-5)


def test_retrace_is_scored_against_q_of_the_policy():
    run = jt.train(SMALL.mdp(), jt.Retrace(**ON_SMALL), steps=2000, log_points=1)
    values, q = SMALL.values_of(SMALL_POLICY), np.asarray(run.q)
    error = np.abs(q[SMALL.legal] - SMALL.q_of(values)[SMALL.legal]).max()
    found = run.metrics["value_error"][0], run.metrics["policy_value"][0]
    np.testing.assert_allclose(found, [error, SMALL.start @ values], rtol=1e-5)
    np.testing.assert_allclose(
        run.values, (SMALL_POLICY * np.where(SMALL.legal, q, 0)).sum(1), atol=1e-6
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: jt.TD(policy=UNIFORM, behaviour=UNIFORM.argmax(1)),
            "does not cover the policy: in state",
        ),
        (lambda: jt.Retrace(policy=UNIFORM, behaviour=UNIFORM.argmax(1)), "does not cover"),
        (
            lambda: jt.TDC(policy=UNIFORM, behaviour=UNIFORM.argmax(1), features=FEATURES),
            "does not cover",
        ),
        (lambda: jt.TDC(**OFF, features=FEATURES.T), r"features must have shape \[12, d\]"),
        (lambda: jt.TDC(**OFF, features=FEATURES * np.nan), r"features\[0, 0\] must be finite"),
        (lambda: jt.TDC(**OFF, features=FEATURES, initial=np.zeros(12)), "one number or 5 weights"),
        (lambda: jt.TDC(**OFF, features=FEATURES, step_size=jt.Harmonic()), 'over="steps"'),
        (
            lambda: jt.td_fixed_point(MODEL.mdp(), UNIFORM, FEATURES, behaviour=UNIFORM.argmax(1)),
            "does not cover",
        ),
        (lambda: jt.PolyakAveraging(inner=jt.Wrapper(inner=jt.TDC(**TABULAR))), "directly around"),
        (lambda: jt.PolyakAveraging(inner=jt.Reinforce()), "estimates no values"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jt.train(MODEL.mdp(), make(), steps=1, metrics=())
