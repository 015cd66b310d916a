"""`train` refuses a derivative by what acts through the sampling, and gives the others."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from family import MODEL, UNIFORM
from oracles import PlainQ, control, loop

import jaxrl_tabular as jt
from jaxrl_tabular.runs import derivatives
from jaxrl_tabular.runs.settings import checked_learner

MDP = MODEL.mdp()
REMEDIES = r".*finite differences.*replay.*stop_gradient"


def total(mdp, learner):
    return jt.train(mdp, learner, steps=20, metrics=(), log_points=1).values.sum()


def by_epsilon(epsilon, size=0.2):
    return total(MDP, control(jt.ExpectedSarsa, size, epsilon))


TRANSFORMS = {
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (1.0,)),
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.full(2, x)),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.full(2, x)).sum()),
    "grad of map": lambda f: jax.grad(lambda x: jax.lax.map(f, jnp.full(2, x)).sum()),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "mixed": lambda f: jax.grad(lambda x: jax.grad(f, 1)(x, 0.2)),
    "mixed, of jit": lambda f: jax.grad(jax.jit(lambda x: jax.grad(jax.jit(f), 1)(x, 0.2))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_way_to_differentiate_by_epsilon_is_refused(name):
    with pytest.raises(
        NotImplementedError, match=r"ExpectedSarsa\.exploration\.epsilon" + REMEDIES
    ):
        TRANSFORMS[name](by_epsilon)(0.3)


class Sticky(jt.Exploration):
    chance: float

    def select(self, q, key):
        return jnp.where(
            jax.random.bernoulli(key, self.chance), (q > -jnp.inf).argmax(), q.argmax()
        )


class Annealing(jt.Learner):
    """Expected SARSA that keeps its epsilon in its memory."""

    step_size: float = 0.1
    first: float = 1.0
    decay: float = 0.99
    dropout: float = 0.1
    threshold: float = 0.01

    def init(self, task, key):
        return task.q_table(), self.first

    def act(self, memory, observation, key):
        return jt.EpsilonGreedy(epsilon=memory[1]).select(memory[0][observation.state], key)

    def update(self, memory, step, key):
        (q, epsilon), pair = memory, (step.state, step.action)
        chances = jt.EpsilonGreedy(epsilon=epsilon).probabilities(q[step.next_state])
        target = jt.Return.expected(chances, q[step.next_state]).after(step.reward, step.discount)
        error = target.value - q[pair]
        skips = jax.random.bernoulli(key, self.dropout) | (jnp.abs(error) < self.threshold)
        change = jnp.where(skips, 0, self.step_size * error / (1 - self.dropout))
        return q.at[pair].add(change), epsilon * self.decay

    def table(self, memory):
        return memory[0]


class Curious(PlainQ):
    bonus: float = 0.1
    exploration_fields = ("bonus",)

    def update(self, memory, step, key):
        return super().update(memory, step.replace(reward=step.reward + self.bonus), key)


class KeepsItsPolicy(PlainQ):
    def init(self, task, key):
        return task.q_table(), task.legal.argmax(axis=1)

    def act(self, memory, observation, key):
        return memory[1][observation.state]

    def update(self, memory, step, key):
        q = super().update(memory[0], step, key)
        return q, q.argmax(axis=1)

    def table(self, memory):
        return memory[0]


class Same(jt.Wrapper):
    pass


CONTROL = jt.Sarsa, jt.DoubleQLearning, jt.MaxminQLearning, jt.NStepSarsa, jt.DifferentialQLearning
FALLING = jt.Softmax(temperature=jt.Linear(duration=10))
EPSILON = {".exploration.epsilon"}


@pytest.mark.parametrize(
    ("learner", "expected"),
    [
        *((kind(), EPSILON) for kind in CONTROL),
        (jt.DoubleQLearning(step_size=jt.Polynomial(power=0.6)), EPSILON),
        (jt.MonteCarloControl(first_visit=False, buffer_size=2), EPSILON),
        (jt.QLearning(exploration=jt.UCB()), {".exploration.bonus"}),
        (
            jt.SarsaLambda(exploration=FALLING, step_size=jt.Harmonic()),
            {f".exploration.temperature.{x}" for x in ("start", "end", "duration")},
        ),
        (jt.QLearning(behaviour=UNIFORM), {".behaviour"}),
        (jt.TDLambda(policy=UNIFORM), {".policy"}),
        (jt.Retrace(policy=UNIFORM, behaviour=UNIFORM), {".behaviour"}),
        (jt.MonteCarloPrediction(policy=UNIFORM, behaviour=UNIFORM, buffer_size=2), {".behaviour"}),
        (jt.TDRC(policy=UNIFORM, features=np.eye(12), trace_decay=0.5), {".policy"}),
        (jt.DynaQPlus(), {".bonus", *EPSILON}),
        (jt.SpeedyQLearning(), set()),
        (jt.Reinforce(buffer_size=2), set()),
        (jt.ActorCritic(), set()),
        (jt.UCBVI(horizon=3), {".bonus"}),
        (jt.PSRL(horizon=3), {".prior"}),
        (Same(inner=jt.OptimisticQLearning(horizon=3)), {".inner.bonus"}),
        (jt.PolyakAveraging(inner=jt.QLambda()), {".inner.exploration.epsilon"}),
        (jt.PolyakAveraging(inner=jt.DynaQ()), {".inner.exploration.epsilon"}),
        (PlainQ(exploration=Sticky(chance=0.1)), {".exploration.chance"}),
        (Annealing(), {".first", ".decay", ".dropout", ".threshold"}),
        (KeepsItsPolicy(), set()),
        (Curious(), {".bonus", *EPSILON}),
    ],
    ids=lambda x: type(x).__name__,
)
def test_the_fields_that_act_through_the_sampling_are_found(learner, expected):
    task = jt.Task.of(MDP.replace(terminated=None))
    shapes = derivatives.shapes_of((checked_learner(task, learner), task))
    found = derivatives.sampled_in_learner(*shapes)
    leaves = jax.tree.leaves(shapes[0])
    names = {name for number, name in found.items() if leaves[number].dtype.kind == "f"}
    assert names == {type(learner).__name__ + path for path in expected}


def coin(chance, reward):
    outcomes = {"next_state": np.zeros((1, 1, 2), int), "reward": jnp.full((1, 1), reward)}
    return jt.MDP(**outcomes, probability=jnp.array([[[chance, 1 - chance]]]), discount=0.5)


def dense(chance, reward):
    matrix = jnp.array([[[chance, 1 - chance], [0.5, 0.5]]])
    return jt.from_dense(matrix, jnp.full((2, 1), reward), discount=0.5, layout="ASS")


def started(chance, reward):
    return dense(0.5, reward).replace(start=jnp.array([chance, 1 - chance]))


def computed(chance, reward):
    def outcome(state, action, event):
        return jnp.where(event == 0, chance, 1 - chance), event, reward, False

    return jt.from_dynamics(outcome, states=2, actions=1, events=2, discount=0.5, start=0)


def unlisted(chance, reward):
    with mock.patch("jaxrl_tabular.formats.dynamics.MOST_LISTED", 0):
        return computed(chance, reward)


def afterstates(chance, reward):
    tables = np.zeros((2, 1), int), jnp.full((2, 1), reward)
    return jt.from_afterstates(*tables, jnp.array([[chance, 1 - chance]]), discount=0.5)


def simulated(step):
    return jt.from_simulator(
        lambda key: 0, step, lambda x: x, num_states=2, num_actions=1, discount=0.5
    )


def moving(chance, reward):
    return simulated(
        lambda x, a, key: (jax.random.bernoulli(key, chance).astype(int), reward, False)
    )


def paying(chance, reward):
    return simulated(lambda x, a, key: (x, reward * jax.random.bernoulli(key, chance), False))


MODELS = [coin, started, moving]
MODELS += [
    pytest.param(x, marks=pytest.mark.thorough)
    for x in (dense, computed, unlisted, afterstates, paying)
]


@pytest.mark.parametrize("model", MODELS)
def test_a_models_chances_are_refused_and_its_rewards_are_not(model):
    @jax.jit
    def learned(chance, reward):
        return total(model(chance, reward), jt.QLearning())

    with pytest.raises(NotImplementedError, match="(probability|start distribution)" + REMEDIES):
        jax.grad(learned)(0.4, 2.0)
    # From a table of zeros, the values are proportional to the reward.
    value, slope = jax.jvp(lambda reward: learned(0.4, reward), (2.0,), (1.0,))
    assert value > 0
    np.testing.assert_allclose(slope, value / 2, rtol=1e-5)


@pytest.mark.thorough
def test_the_other_parameters_may_be_traced_and_held_fixed():
    """Three steps toward 1 reach 1 - (1 - alpha)^3."""

    def q(size, epsilon):
        return jt.train(loop(0.0), control(jt.Sarsa, size, epsilon), steps=3, metrics=()).q.sum()

    def held(point):
        return q(point[0], jax.lax.stop_gradient(point[1]))

    mapped = jax.grad(lambda size: jax.vmap(jax.jit(q), (None, 0))(size, jnp.ones(2) / 2).mean())
    slopes = (
        mapped(0.1),
        jax.grad(held)(jnp.array([0.1, 0.5]))[0],
        jax.jvp(q, (0.1, 0.5), (1.0, 0.0))[1],
    )
    np.testing.assert_allclose(slopes, 3 * 0.9**2, rtol=1e-5)


def test_a_rollout_has_a_derivative_by_its_rewards_alone():
    def first_return(chance, reward, policy):
        return jt.rollout(coin(chance, reward), policy, steps=2).returns[0, 0]

    point = 0.4, 2.0, jnp.ones((1, 1))
    assert jax.grad(first_return, 1)(*point) == 1.5
    for number, name in (0, "a transition probability"), (2, "the policy"):
        with pytest.raises(NotImplementedError, match=f"rollout has no derivative.*{name}"):
            jax.grad(first_return, number)(*point)
