"""The logs of the chances with which rules and learners act."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import textbook as book
from family import FAMILY, MODEL, SOFT, UNIFORM
from oracles import PlainQ

import jaxrl_tabular as jt
from jaxrl_tabular.model.task import Task

ROW = np.float32([1, -np.inf, 3, 3, -2])


def test_a_softmax_stays_finite_where_its_probabilities_underflow():
    @jax.jit
    def logs(temperature, q):
        return jt.Softmax(temperature=temperature).log_probabilities(q)

    for temperature in 1e-3, 0.5, 1e9:
        expected = scipy.special.log_softmax(ROW.astype(float) / temperature)
        np.testing.assert_allclose(logs(temperature, ROW), expected, 1e-6)
    half, quarter, never = np.log(0.5), np.log(0.25), -np.inf
    np.testing.assert_allclose(logs(0.0, ROW), [never, never, half, half, never])
    np.testing.assert_allclose(logs(np.inf, ROW), [quarter, never, quarter, quarter, quarter])
    np.testing.assert_array_equal(np.isfinite(logs(1e-30, 1e30 * ROW)), np.isfinite(ROW))
    assert np.isnan(logs(-1.0, ROW)[0]) and np.isnan(logs(1.0, np.where(ROW == 1, np.nan, ROW))[2])


@pytest.mark.parametrize("q", [[0.0, 0, 0], [1.0, 1, -2], [0.0, 400, 1]])
def test_a_softmax_has_two_right_derivatives_at_ties_and_far_from_them(q):
    def ours(x):
        return jt.Softmax(temperature=x[0]).log_probabilities(jnp.append(x[1:], -jnp.inf))[0]

    def theirs(x):
        return jax.nn.log_softmax(x[1:] / x[0])[0]

    x = np.float32([0.2, *q])
    for found, expected in zip(_derivatives(ours, x), _derivatives(theirs, x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


def _derivatives(function, x):
    return jax.jit(lambda x: (jax.grad(function)(x), jax.hessian(function)(x)))(x)


def test_epsilon_greedy_and_its_derivative_by_epsilon():
    @jax.jit
    def logs(epsilon):
        def of(epsilon):
            return jt.EpsilonGreedy(epsilon=epsilon).log_probabilities(ROW)

        return of(epsilon), jax.jacrev(of)(epsilon)

    for epsilon in 0.0, 2e-38, 0.3, 1.0:
        with np.errstate(divide="ignore"):
            np.testing.assert_allclose(
                logs(epsilon)[0], np.log(book.epsilon_greedy(epsilon)(ROW.astype(float))), 1e-6
            )
    best = -0.25 / (0.3 / 4 + 0.7 / 2)
    np.testing.assert_allclose(logs(0.3)[1], [1 / 0.3, 0, best, best, 1 / 0.3], 1e-6)
    assert logs(0.0)[1][2] == -0.5


class Lapsing(jt.Softmax):
    def probabilities(self, q):
        return 0.5 * super().probabilities(q) + 0.5 / len(q)


class First(jt.Softmax):
    def select(self, q, key):
        return jnp.int32(0)


class Stubborn(jt.QLearning):
    def act(self, memory, observation, key):
        return observation.legal.argmax()


def test_a_subclass_does_not_inherit_chances_that_it_has_changed():
    found = jax.jit(Lapsing().log_probabilities)(np.float32([0, 100]))
    np.testing.assert_allclose(found, np.log([0.25, 0.75]), 1e-6)
    with pytest.raises(TypeError, match="First to define probabilities"):
        First().log_probabilities(ROW)
    for learner in Stubborn(), PlainQ(), jt.PolyakAveraging(inner=Stubborn()):
        with pytest.raises(TypeError, match="does not define log_probabilities"):
            learner.log_probabilities(jt.Wrapper(inner=learner), None)


SKEWED = MODEL.legal * np.float32([1, 2, 5])[None]
SKEWED /= SKEWED.sum(axis=1, keepdims=True)
LEARNERS = {name: learner for name, (learner, _) in FAMILY.items() if name != "synchronous"} | {
    "schedule": jt.QLearning(exploration=jt.Softmax(temperature=jt.Harmonic(over="visits"))),
    "maxmin": jt.MaxminQLearning(exploration=SOFT),
    "dyna-q+": jt.DynaQPlus(exploration=SOFT),
    "actions": jt.TD(policy=MODEL.legal.argmax(axis=1)),
    "retrace": jt.Retrace(policy=UNIFORM, behaviour=SKEWED),
    "linear": jt.TDC(policy=UNIFORM, behaviour=SKEWED, features=np.eye(12)[:, :3]),
    "actor-critic": jt.ActorCritic(step_size=1),
    "reinforce": jt.Reinforce(step_size=1),
    "optimistic": jt.OptimisticQLearning(horizon=5),
    "ucbvi": jt.UCBVI(horizon=5),
    "psrl": jt.PSRL(horizon=5),
    "polyak": jt.PolyakAveraging(inner=jt.QLearning(step_size=0.5, exploration=SOFT)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_acts_as_often_as_it_says(name):
    learner, draws, mdp = LEARNERS[name], 4000, MODEL.mdp()
    task, sampler = Task.of(mdp), jt.Sampler.of(mdp)
    steps = jt.rollout(mdp, UNIFORM, episodes=200, steps=1).transitions

    @jax.jit
    def chances(learner, steps):
        def learn(memory, step):
            return learner.update(memory, step, key), None

        def in_state(state):
            seen = sampler.observe(state, state % 2)
            actions = jax.vmap(lambda x: learner.act(memory, seen, x))(jax.random.split(key, draws))
            return learner.log_probabilities(memory, seen), jnp.bincount(actions, length=3) / draws

        key = jax.random.key(0)
        memory = jax.lax.scan(learn, learner.init(task, key), steps)[0]
        return jax.vmap(in_state)(jnp.arange(12))

    logs, shares = chances(learner, jax.tree.map(lambda x: x[:, 0], steps))
    said = np.exp(logs)
    np.testing.assert_allclose(said.sum(axis=1), 1, 1e-5)
    assert (abs(said - shares) <= 4.5 * np.sqrt(said * abs(1 - said) / draws) + 1e-6).all()
