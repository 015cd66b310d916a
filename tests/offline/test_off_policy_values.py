import functools

import jax
import numpy as np
import pytest
from oracles import Model

import jaxrl_tabular as jt

METHODS = "ordinary", "weighted", "per_decision", "doubly_robust"
MODEL = Model.random(5, ending=0.3, time_limit=None)
BEHAVIOUR = MODEL.uniform_policy()
POLICY = 0.6 * BEHAVIOUR + 0.4 * MODEL.greedy_policy(MODEL.q_of(MODEL.optimal_values()))
Q = MODEL.q_of(np.arange(7) / 7)  # A poor estimate, with -inf for illegal actions
thorough = pytest.mark.thorough


@functools.cache
def short_episodes():
    return jax.tree.map(np.asarray, jt.rollout(MODEL.mdp(), BEHAVIOUR, episodes=30, steps=4))


def by_hand(method, episodes, policy=POLICY, q=Q):
    """Each of `policy` and `q` may have an axis of 4 steps in front."""
    policy, q = (np.broadcast_to(x, (4, 7, 3)) for x in (policy, np.nan_to_num(q, neginf=0)))
    values, estimates, weights = (policy * q).sum(axis=2), [], []
    for number, length in enumerate(episodes.mask.sum(axis=1)):
        steps = jax.tree.map(lambda x, i=(number, slice(length)): x[i], episodes.transitions)
        time, state, action = np.arange(length), steps.state, steps.action
        ratios, fading = policy[time, state, action] / BEHAVIOUR[state, action], 0.9**time
        weights.append(ratios.prod())
        if method == "doubly_robust":  # The recursion of Jiang and Li (2016)
            is_over = steps.terminated[-1] or policy.strides[0] > 0
            later = 0 if is_over else values[0, steps.next_state[-1]]
            for t in time[::-1]:
                error = steps.reward[t] + 0.9 * later - q[t, state[t], action[t]]
                later = values[t, state[t]] + ratios[t] * error
            estimates.append(later)
        else:
            weight = ratios.cumprod() if method == "per_decision" else ratios.prod()
            estimates.append((weight * fading) @ steps.reward)
    return np.sum(estimates) / (np.sum(weights) if method == "weighted" else len(weights))


def as_columns(episodes):
    return {
        name: np.ravel(x)
        for name, x in (vars(episodes.transitions) | {"mask": episodes.mask}).items()
    }


@pytest.mark.parametrize("method", METHODS)
def test_each_method_matches_numpy(method):
    episodes = short_episodes()
    assert episodes.complete.any() and not episodes.complete.all()
    found = jt.off_policy_value(episodes, POLICY, BEHAVIOUR, method=method, q=Q)
    np.testing.assert_allclose(found, by_hand(method, episodes), 1e-5)


@thorough
@pytest.mark.parametrize("method", METHODS)
def test_columns_traced_or_not_and_policies_that_vary_in_time(method):
    episodes, rng = short_episodes(), np.random.default_rng(0)
    value = functools.partial(jt.off_policy_value, behaviour=BEHAVIOUR, method=method)
    columns = as_columns(episodes)
    del columns["next_legal"]
    for function in value, jax.jit(value):
        found = function(columns, POLICY, q=Q, discount=0.9)
        np.testing.assert_allclose(found, by_hand(method, episodes), 1e-5)
    q = Q[None] + rng.normal(size=(4, 7, 3))
    expected = by_hand(method, episodes, np.eye(3)[q.argmax(axis=2)], q)
    np.testing.assert_allclose(value(episodes, q.argmax(axis=2), q=q), expected, 1e-5)


@thorough
@pytest.mark.parametrize("method", METHODS)
def test_the_gradient_by_the_policy_is_right_where_it_takes_an_action_never(x64, method):
    policy = MODEL.greedy_policy(Q)
    episodes, direction = (
        jax.tree.map(np.asarray, jt.rollout(MODEL.mdp(), BEHAVIOUR, episodes=30, steps=4)),
        BEHAVIOUR - policy,
    )
    value = functools.partial(
        jt.off_policy_value, episodes, behaviour=BEHAVIOUR, method=method, q=Q
    )
    ends = (by_hand(method, episodes, policy + step * direction) for step in (1e-6, -1e-6))
    expected = (next(ends) - next(ends)) / 2e-6
    np.testing.assert_allclose((jax.grad(value)(policy) * direction).sum(), expected, 1e-6)


@thorough
def test_the_estimators_are_unbiased_and_the_weighted_one_is_consistent():
    mdp, exact = MODEL.mdp(), MODEL.start @ MODEL.values_of(POLICY)

    def estimates(seed, episodes):
        data = jt.rollout(mdp, BEHAVIOUR, episodes=episodes, steps=40, seed=seed)
        return [jt.off_policy_value(data, POLICY, BEHAVIOUR, method=x, q=Q) for x in METHODS]

    found = np.array(jax.jit(jax.vmap(lambda seed: estimates(seed, 2)))(np.arange(40_000)))
    errors = abs(found.mean(axis=1) - exact) / (found.std(axis=1) / 200)
    assert (errors[[0, 2, 3]] < 4).all() and errors[1] > 8
    assert abs(estimates(0, 50_000)[1] - exact) < 0.03


@thorough
def test_weights_that_all_underflow_still_weigh_the_returns():
    mdp = jt.from_outcomes([[[(1, 0, 0, False)], [(1, 0, 1, False)]]], discount=1)
    episodes = jt.rollout(mdp, [[0.5, 0.5]], episodes=20, steps=2000)
    returns = np.asarray(episodes.returns[:, 0], float)
    weights = 3 ** (returns - returns.max())  # Each is about 1e-125.
    found = jt.off_policy_value(episodes, [[0.25, 0.75]], [[0.5, 0.5]], method="weighted")
    np.testing.assert_allclose(found, weights @ returns / weights.sum(), 1e-6)
    assert jt.off_policy_value(episodes, [1], [[0.5, 0.5]], method="weighted") == 0


def test_an_action_that_the_behaviour_could_not_have_taken_is_named():
    episodes, never = short_episodes(), MODEL.greedy_policy(Q)
    steps = episodes.transitions
    row = np.argmax(episodes.mask & (never[steps.state, steps.action] == 0))
    state, action = steps.state.flat[row], steps.action.flat[row]
    message = (
        rf"in row {row} \(episode {row // 4}, step {row % 4}\), "
        f"the behaviour never takes action {action} in state {state}"
    )

    def value(policy, episodes=episodes):
        return jt.off_policy_value(episodes, policy, never)

    for function in value, jax.jit(value), jax.grad(value):
        with pytest.raises(ValueError, match=message):
            function(never)
    assert np.isnan(jax.jit(value)(never, episodes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "best"}, "method must be one of ordinary, weighted"),
        ({"method": "doubly_robust"}, "needs q"),
        ({"q": Q.T}, r"q has shape \(3, 7\), but there are 7 states and 3 actions"),
        ({"q": Q * np.nan}, r"in row 0 .*state \d needs a policy, and a finite q"),
        ({"behaviour": BEHAVIOUR / 2}, "the behaviour in state 0 sum to 0.5"),
        ({"policy": 0 * POLICY}, r"in row 0 .*the policy in state \d is no distribution"),
        ({"policy": np.full((7, 3), 1 / 3)}, r"in row \d+ .*does not cover the policy"),
        ({"discount": 0.9}, "give discount with columns"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.off_policy_value(short_episodes(), **{"policy": POLICY, "behaviour": BEHAVIOUR} | change)


def two_step_episodes(**change):
    """Ten that go from state 0 to 1 and back, and pay 1 at each step."""
    rows = {"state": [0, 1], "action": [0, 0], "reward": [1.0, 1.0], "next_state": [1, 0]}
    rows["terminated"] = [False, False]
    return {name: np.tile(x, 10) for name, x in rows.items()} | change


def undiscounted(columns):
    return jt.off_policy_value(columns, [[1.0], [1.0]], [[1.0], [1.0]], discount=1)


NUMBERS = np.arange(20) // 2
SPLIT = [
    ({"state": np.zeros(20, int)}, "in row 0, the step leads to state 1, .* episode or truncated"),
    ({"mask": np.arange(20) != 5}, "in row 4, the step leads to state 1"),
    ({"episode": NUMBERS // 2, "mask": np.arange(20) != 5}, "in row 4, the step leads to"),
    ({"episode": np.arange(20) % 2}, "in row 2, the label of an earlier episode comes again"),
    ({"episode": NUMBERS, "terminated": np.arange(20) == 6}, "in row 7, the label of an earlier"),
    ({"episode": np.where(NUMBERS == 3, np.nan, NUMBERS)}, "in row 6, the episode has no label"),
]


@pytest.mark.parametrize(
    "labels", [-NUMBERS << 32, [f"day {n}" for n in NUMBERS], [(n % 2, n // 2) for n in NUMBERS]]
)
def test_labels_of_any_kind_part_the_episodes(labels):
    assert undiscounted(two_step_episodes()) == 20
    assert undiscounted(two_step_episodes(episode=labels)) == 2


@pytest.mark.parametrize(("change", "message"), SPLIT)
def test_rows_that_are_no_whole_episodes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        undiscounted(two_step_episodes(**change))


@thorough
def test_traced_labels_part_the_episodes_and_split_ones_give_nan():
    value = jax.jit(undiscounted)
    padded = {"episode": np.where(NUMBERS == 3, np.nan, -NUMBERS), "mask": NUMBERS != 3}
    assert value(two_step_episodes(**padded)) == 2
    for change, _ in SPLIT:
        assert np.isnan(value(two_step_episodes(**change)))
