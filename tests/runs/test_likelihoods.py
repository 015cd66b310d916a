"""`replay` as a model of logged choices: likelihoods, records, masks and traced data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from family import FAMILY, MODEL, SOFT, UNIFORM
from oracles import PlainQ

import jaxrl_tabular as jt

TASK = {"shape": (5, 3), "discount": 0.9}
thorough = pytest.mark.thorough


def random_log(seed, rows=40):
    rng = np.random.default_rng(seed)
    states = rng.integers(5, size=rows + 1)
    return {
        "state": states[:-1],
        "action": rng.integers(3, size=rows),
        "reward": rng.normal(size=rows),
        "next_state": states[1:],
        "terminated": rng.random(rows) < 0.2,
        "mask": rng.random(rows) < 0.8,
    }


def with_rubbish(log):
    """In the masked rows."""
    rubbish = {"state": -7, "action": 99, "reward": np.nan, "next_state": 5, "terminated": 3}
    return log | {name: np.where(log["mask"], log[name], x) for name, x in rubbish.items()}


def stacked(logs):
    return {name: np.stack([log[name] for log in logs]) for name in logs[0]}


def by_hand(parameters, log):
    """Q-learning under a softmax: each row's log-likelihood and TD error, and the last table."""
    (size, temperature), q = parameters[:2], parameters[2:].reshape(5, 3).astype(float)
    rows = []
    for state, action, reward, reached, ends, counts in zip(*log.values(), strict=True):
        error = reward + 0.9 * (not ends) * q[reached].max() - q[state, action] if counts else 0
        rows.append((scipy.special.log_softmax(q[state] / temperature)[action] * counts, error))
        q[state, action] += size * error
    return *np.transpose(rows), q


def replayed(parameters, log, **options):
    size, temperature, initial = parameters[0], parameters[1], parameters[2:].reshape(5, 3)
    learner = jt.QLearning(
        step_size=size, initial=initial, exploration=jt.Softmax(temperature=temperature)
    )

    def error(memory, step):
        q = learner.table(memory)
        return step.reward + step.discount * q[step.next_state].max() - q[step.state, step.action]

    run = jt.replay(learner, log, **TASK, record=error, **options)
    return run.log_likelihood, run.recorded, run.q


PARAMETERS = np.append([0.3, 0.7], np.random.default_rng(0).normal(size=15))


def test_likelihoods_and_records_match_numpy(engine):
    log = random_log(0)
    found = replayed(PARAMETERS, with_rubbish(log), engine=engine)
    np.testing.assert_allclose(
        np.hstack(found[:2]), np.hstack(by_hand(PARAMETERS, log)[:2]), atol=1e-5
    )


def test_subjects_are_mapped_over_and_an_invalid_one_alone_gives_nan(engine):
    logs = [random_log(seed) for seed in range(9)]
    logs[1]["mask"][:] = False
    data = stacked([with_rubbish(log) for log in logs])
    data["action"], data["mask"] = data["action"].astype(float), data["mask"].astype(int)
    faults = ("state", 5), ("action", 0.5), ("reward", np.inf), ("next_state", 5), ("mask", 2)
    for subject, (name, fault) in enumerate([*faults, ("terminated", 2)], 3):
        data[name][subject, logs[subject]["mask"].argmax()] = fault
    found = jax.jit(jax.vmap(lambda log: replayed(PARAMETERS, log, engine=engine)))(data)
    for subject in range(3):
        for ours, expected in zip(found, by_hand(PARAMETERS, logs[subject]), strict=True):
            np.testing.assert_allclose(ours[subject], expected, atol=1e-5)
    assert all(np.isnan(x[3:]).all() for x in found)


def test_gradients_match_finite_differences_and_are_nan_for_invalid_data(x64, engine):
    log, step = random_log(1), 1e-6

    def total(parameters, reward, log):
        return replayed(parameters, log | {"reward": reward}, engine=engine)[0].sum()

    def expected(x):
        return by_hand(x[:17], log | {"reward": x[17:]})[0].sum()

    x, data = np.append(PARAMETERS, log["reward"]), with_rubbish(log)
    differences = [(expected(x + dx) - expected(x - dx)) / (2 * step) for dx in step * np.eye(57)]
    gradient = jax.jit(jax.grad(total, (0, 1)))
    found = gradient(PARAMETERS, data["reward"], data)
    np.testing.assert_allclose(np.hstack(found), differences, atol=1e-6)
    assert np.isnan(
        gradient(PARAMETERS, data["reward"], data | {"state": data["state"] + 1})[0][:2]
    ).all()


def test_an_error_names_the_row_as_it_was_given():
    log = random_log(0)
    row = np.flatnonzero(log["mask"])[-1]
    log["action"][row] = 3
    with pytest.raises(ValueError, match=f"in row {row}, action is 3"):
        jt.replay(jt.QLearning(), log, **TASK)
    with pytest.raises(ValueError, match=f"in row {row}, action is 3"):
        jax.jit(lambda x: jt.replay(jt.QLearning(), log | {"reward": x}, **TASK))(log["reward"])
    with pytest.raises(ValueError, match=r"use jax\.vmap"):
        jt.replay(jt.QLearning(), stacked([log, log]), **TASK)


class Sticky(PlainQ):
    """A user's learner, which prefers the action that it took last."""

    stickiness: float = 1.0

    def init(self, task, key):
        return task.q_table(), jnp.zeros(task.num_actions)

    def log_probabilities(self, memory, observation):
        return jax.nn.log_softmax(memory[0][observation.state] + self.stickiness * memory[1])

    def act(self, memory, observation, key):
        return jax.random.categorical(key, self.log_probabilities(memory, observation))

    def update(self, memory, transition, key):
        last = jax.nn.one_hot(transition.action, len(memory[1]))
        return super().update(memory[0], transition, key), last

    def table(self, memory):
        return memory[0]


@thorough
def test_a_users_learner_has_a_likelihood_if_it_defines_one():
    log = random_log(2) | {"reward": np.zeros(40)}
    actions = log["action"][log["mask"]]

    def total(stickiness):
        return jt.replay(Sticky(stickiness=stickiness), log, **TASK).log_likelihood.sum()

    repeats, weight = (actions[1:] == actions[:-1]).sum(), np.exp(0.5)
    value = 0.5 * repeats - (len(actions) - 1) * np.log(weight + 2) - np.log(3)
    slope = repeats - (len(actions) - 1) * weight / (weight + 2)
    np.testing.assert_allclose(jax.value_and_grad(total)(0.5), (value, slope), 1e-5)
    assert jt.replay(PlainQ(), log, **TASK).log_likelihood is None


def assert_tracing_changes_nothing(learner, experience, mdp):
    def results(experience, mdp):
        run = jt.replay(learner, experience, mdp, record=lambda _, step: step)
        return learner.table(run.memory), run.log_likelihood, run.recorded, run.diverged

    plain, traced = results(experience, mdp), jax.jit(results)(experience, mdp)
    assert not plain[-1]
    for ours, expected in zip(*map(jax.tree.leaves, (traced, plain)), strict=True):
        np.testing.assert_allclose(ours[: len(expected)] if ours.ndim else ours, expected, 1e-6)


@thorough
@pytest.mark.parametrize(
    "learner",
    [
        *(FAMILY[x][0] for x in ("double", "dyna", "n-step sarsa", "monte carlo control")),
        jt.SarsaLambda(exploration=SOFT),
        jt.OptimisticQLearning(horizon=5),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_a_traced_rollout_with_gaps_is_replayed_as_a_concrete_one_is(learner):
    episodes = jt.rollout(MODEL.mdp(), UNIFORM, episodes=12)
    mask = episodes.mask & (np.random.default_rng(0).random((12, 5)) < 0.85)
    assert_tracing_changes_nothing(learner, episodes.replace(mask=mask), MODEL.mdp())


@thorough
def test_a_traced_log_gives_sarsa_the_action_of_the_next_row_that_counts():
    log = {name: np.repeat(column, 2) for name, column in random_log(3).items()}
    log["mask"], log["terminated"][-2] = np.arange(80) % 2 == 0, True
    mdp = jt.from_dense(np.full((5, 3, 5), 0.2), np.zeros((5, 3)), layout="SAS", discount=0.9)
    assert_tracing_changes_nothing(jt.Sarsa(), with_rubbish(log), mdp)


@thorough
@pytest.mark.parametrize("cut", [False, True])
def test_a_traced_log_tells_whether_episodes_end(cut):
    log = random_log(4) | {"terminated": np.zeros(40, bool), "mask": np.ones(40, bool)}
    log["truncated"] = (np.arange(40) == 30) & cut
    mdp = jt.from_dense(np.full((5, 3, 5), 0.2), np.zeros((5, 3)), layout="SAS", discount=0.9)
    assert_tracing_changes_nothing(jt.MonteCarloControl(buffer_size=8), log, mdp)


@thorough
def test_a_synchronous_learner_takes_traced_rounds():
    state, action = (np.tile(x, 3) for x in np.nonzero(MODEL.legal))
    rng, pairs = np.random.default_rng(0), MODEL.legal.sum()
    log = {"state": state, "action": action, "reward": rng.normal(size=len(state))}
    log |= {"next_state": rng.integers(12, size=len(state)), "terminated": state == 3}
    log["mask"] = np.arange(3 * pairs) // pairs != 1
    learner = jt.SynchronousQLearning(step_size=0.5)
    table = jax.jit(lambda log, mdp: jt.replay(learner, log, mdp).q)
    np.testing.assert_array_equal(table(log, MODEL.mdp()), jt.replay(learner, log, MODEL.mdp()).q)
    assert np.isnan(table(log | {"mask": np.arange(3 * pairs) > 0}, MODEL.mdp())).all()
