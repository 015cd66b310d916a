"""Awkward random models on each storage, against exact fractions or an independent solver."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import checking
from scipy import sparse
from scipy.sparse.linalg import spsolve

import jaxrl_tabular as jt
from jaxrl_tabular.model.mdp import checked_mdp
from jaxrl_tabular.model.storage import choice

STORAGES = "Padded", "Ragged", "Dense"


class Awkward:
    """Two halves that rare moves may join, and rewards whose sizes differ by up to 1e12.

    The last state is terminal. The probabilities are taken as fractions of their exact sum.
    """

    def __init__(self, seed, discount, states=7, actions=3):
        rng, shape = np.random.default_rng(seed), (states, actions, states)
        rare = 10.0 ** -rng.integers(6, 11, shape)
        apart = (np.arange(states)[:, None, None] % 2 != np.arange(states) % 2) & (seed % 3 == 0)
        weights = rng.random(shape) * (rng.random(shape) < 0.35)
        weights *= np.where(apart | (rng.random(shape) < 0.2), rare, 1)
        weights[np.arange(states), :, np.arange(states)] += (
            rng.random(shape[:2]) * (seed % 2) + 1e-10
        )
        weights[..., -1] = (
            0 if discount is None else weights[..., -1] + (discount == 1) * rare[..., 0] ** 0.5
        )
        if discount is None:
            weights[np.arange(states), :, (np.arange(states) + 1) % states] += rare[..., 0]
        self.P, self.discount = weights / weights.sum(-1, keepdims=True), discount
        self.R = rng.normal(size=shape[:2]) * 10.0 ** (
            rng.integers(-6, 7, (states, 1)) * (seed % 4 > 0)
        )
        self.R[rng.random(shape[:2]) < 0.15] = 0
        self.R[:, 1:][rng.random((states, actions - 1)) < 0.2] = -np.inf
        self.terminal = [] if discount is None else [states - 1]
        self.uniform = np.isfinite(self.R) / np.isfinite(self.R).sum(1, keepdims=True)
        self.uniform[self.terminal] = 1 / actions
        self.R[self.terminal] = 0

    def mdp(self, storage):
        options = {
            "layout": "SAS",
            "discount": self.discount or 1,
            "terminal": self.terminal or None,
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(choice, "_FEW_OUTCOMES", np.inf if storage == "Padded" else 0)
            patch.setattr(choice, "_MOST_PADDING", 0)
            mdp = jt.from_sparse(
                sparse.csr_array(self.P.reshape(-1, len(self.P))), self.R, **options
            )
        if storage == "Dense":  # Nothing ends in a matrix, so the terminal state idles instead.
            P = self.P.copy()
            P[self.terminal] = np.eye(len(P))[-1]
            mdp = checked_mdp(
                storage=choice.from_matrix(P, self.R[..., None]), discount=options["discount"]
            )
        assert type(mdp.storage).__name__ == storage
        return mdp

    def exact(self):
        """P without the endings, and R with 0 for -inf, as arrays of fractions."""
        P, R = (
            np.vectorize(Fraction, [object])(x) for x in (self.P, np.nan_to_num(self.R, neginf=0))
        )
        P /= P.sum(-1, keepdims=True)
        P[..., self.terminal] = P[self.terminal] = 0
        return P * Fraction(str(self.discount or 1)), R

    def weights(self, policy):
        policy = np.asarray(policy)
        if policy.ndim == 1:
            return np.eye(self.R.shape[1], dtype=int)[policy].astype(object)
        weights = np.vectorize(Fraction, [object])(policy)
        return weights / weights.sum(1, keepdims=True)

    def matrix(self, policy):
        return np.eye(len(self.P), dtype=int) - (
            self.weights(policy)[..., None] * self.exact()[0]
        ).sum(1)

    def values(self, policy, size=lambda x: x):
        return solved(self.matrix(policy), (self.weights(policy) * size(self.exact()[1])).sum(1))

    def scales(self, policy):
        paid = np.abs(self.R[(self.weights(policy) > 0) & (self.R != 0)])
        return np.maximum(
            self.values(policy, abs).astype(float), paid.min(initial=np.inf) if paid.size else 1e-20
        )

    def optimum(self, policy):
        P, R = self.exact()
        while True:
            values = self.values(policy)
            q = np.where(np.isfinite(self.R), R + P @ values, -np.inf)
            if (q.max(1) == values).all():
                return values
            policy = q.argmax(1)

    def stationary(self, policy):
        matrix = self.matrix(policy).T.copy()
        matrix[0] = 1
        return solved(matrix, np.eye(len(matrix), dtype=int)[0])


def solved(matrix, b):
    rows = np.vectorize(Fraction, [object])(np.column_stack([matrix, b]).astype(object))
    for i in range(len(rows)):
        pivot = i + np.argmax(rows[i:, i] != 0)
        rows[[i, pivot]] = rows[[pivot, i]]
        rows[i] /= rows[i, i]
        for j in set(range(len(rows))) - {i}:
            rows[j] -= rows[j, i] * rows[i]
    return rows[:, -1]


def fractions(array):
    return np.vectorize(Fraction, [object])(np.asarray(array, float))


def assert_keeps_the_promise(model, found, policy, exact):
    values, bounds, scales = (
        fractions(found.values),
        fractions(found.state_bounds),
        model.scales(policy),
    )
    assert (abs(values - exact) <= bounds).all() and (model.values(policy) >= values - bounds).all()
    assert (abs(values - exact).astype(float) <= 1e-5 * scales).all()
    assert ((exact - model.values(policy)).astype(float) <= 1e-5 * scales).all()
    assert (found.state_bounds <= (1e-5 if model.discount < 1 else 1e-3) * scales).all()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("discount", [0.5, 0.99, 1])
def test_every_state_is_accurate(storage, discount, precision):
    solvers = jt.solve, jt.policy_iteration, jt.modified_policy_iteration
    for seed, solver in zip(range(24), itertools.cycle(solvers)):
        model = Awkward(seed + 100 * STORAGES.index(storage), discount)
        found = solver(mdp := model.mdp(storage))
        assert_keeps_the_promise(model, found, found.policy, model.optimum(found.policy))
        evaluated = jt.evaluate(mdp, model.uniform)
        assert_keeps_the_promise(model, evaluated, model.uniform, model.values(model.uniform))

        visits = solved(model.matrix(model.uniform).T, fractions(mdp.start)).astype(float)
        expected = visits[:, None] * model.uniform
        np.testing.assert_allclose(jt.occupancy(mdp, model.uniform)[:-1], expected[:-1], rtol=1e-5)


@pytest.mark.parametrize("storage", STORAGES)
def test_every_step_of_a_horizon_is_accurate(storage):
    for seed in range(12):
        model = Awkward(seed, [0.9, 1][seed % 2])
        (P, R), found = model.exact(), jt.finite_horizon(model.mdp(storage), 6)
        values = scales = np.zeros(7, int)
        for step in reversed(range(6)):
            values = np.where(np.isfinite(model.R), R + P @ values, -np.inf).max(1)
            scales = (abs(R) + P @ scales)[np.arange(7), found.policy[step]]
            errors = abs(fractions(found.values[step]) - values)
            assert (errors <= 1e-5 * scales).all() and errors.max() <= float(found.error_bound)


@pytest.mark.parametrize("storage", STORAGES)
def test_gains_and_shares_of_nearly_separate_chains(storage):
    for seed in range(16):
        model = Awkward(seed, None, actions=2)
        mdp, R = model.mdp(storage), model.exact()[1]
        shares = model.stationary(model.uniform).astype(float)
        np.testing.assert_allclose(
            jt.stationary_distribution(mdp, model.uniform), shares, rtol=1e-5, atol=1e-37
        )

        found, (P, _) = jt.average_reward(mdp), model.exact()
        policy = np.asarray(found.policy)
        earned = model.stationary(policy) @ R[np.arange(7), policy]
        while True:
            matrix = model.matrix(policy)
            matrix[:, 0] = 1
            gain, *bias = solved(matrix, R[np.arange(7), policy])
            q = np.where(np.isfinite(model.R), R + P @ np.array([0, *bias]), -np.inf)
            if (q.max(1) == q[np.arange(7), policy]).all():
                break
            policy = q.argmax(1)
        bound = Fraction(float(found.error_bound))
        assert gain - bound <= Fraction(float(found.gain)) <= earned + bound
        assert abs(fractions(found.bias) - [0, *bias]).max() <= float(found.bias_error_bound)


@pytest.mark.parametrize("storage", STORAGES)
def test_first_and_second_derivatives_are_accurate_in_every_state(storage):
    """By the discount g: V' = M P V and V'' = 2 M P V', where M is the inverse of I - g P."""

    def values(discount, mdp, policy):
        return jt.evaluate(mdp.replace(discount=discount), policy).values

    first = jax.jit(jax.jacrev(values))
    second = jax.jit(jax.jacfwd(jax.jacrev(values)))
    for seed in range(2 if storage == "Ragged" else 8):  # Each ragged one has a shape of its own.
        model = Awkward(seed + 1, 0.875)
        matrix, arguments = model.matrix(model.uniform), (0.875, model.mdp(storage), model.uniform)
        P = (np.eye(7, dtype=int) - matrix) * Fraction(8, 7)
        exact, sizes = model.values(model.uniform), model.values(model.uniform, abs)
        for order, derivative in (1, first), (2, second):
            exact, sizes = (order * solved(matrix, P @ x) for x in (exact, sizes))
            assert (abs(fractions(derivative(*arguments)) - exact) <= 1e-5 * sizes).all()


@pytest.mark.parametrize("ending", [0, 0.1])
def test_the_stationary_distribution_has_a_derivative(ending, x64):
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(6), (6, 2))
    P[:2, :, 2:] = P[2:4, :, :2] = P[2:4, :, 4:] = 0 if ending == 0 else 0.1  # Two closed classes
    P[..., 5] = ending
    mdp = jt.from_dense(
        P / P.sum(-1, keepdims=True), np.zeros(6), layout="SAS", discount=0.5, terminal=[5], start=4
    )
    logits = rng.normal(size=(6, 2))

    def shares(x):
        return jt.stationary_distribution(mdp, jax.nn.softmax(x * logits))

    differences = (shares(1 + 1e-6) - shares(1 - 1e-6)) / 2e-6
    assert np.abs(differences).max() > 1e-3
    np.testing.assert_allclose(jax.jacrev(shares)(1.0), differences, atol=1e-8)


def large_chain(kind, rng, states):
    """Next states [S, 2, 3] that call for each of the solver's methods."""
    own, shape = np.arange(states)[:, None, None], (states, 2, 3)
    side = round(states**0.5)
    steps = {
        "random": rng.integers(states, size=shape) - own,
        "band": rng.integers(-6, 7, shape),
        "grid": rng.choice([-1, 1, -side, side], shape),
        "cycle": np.ones(shape, int),
        "hub": np.where(rng.random(shape) < 0.2, -own, rng.integers(-1, 3, shape)),
        "halves": (rng.integers(states // 2, size=shape) * 2 + (rng.random(shape) < 2 / states)),
    }[kind]
    return (own + steps) % states


def assert_solves_a_large_chain(kind, discount, states, seed=0):
    rng = np.random.default_rng(seed)
    lists, chances = large_chain(kind, rng, states), rng.dirichlet(np.ones(3), (states, 2))
    ends, R = (rng.random(lists.shape) < 0.01) & (discount == 1), -rng.random((states, 2))
    ends[:: states // 2] |= discount == 1
    mdp = checked_mdp(
        next_state=lists, probability=chances, reward=R, terminated=ends, discount=discount, start=1
    )
    rows = np.arange(2 * states).repeat(3)
    P = sparse.csr_array(
        ((discount * chances * ~ends).ravel(), (rows, lists.ravel())), (2 * states, states)
    )
    found = jt.solve(mdp)
    policy = best = np.asarray(found.policy)
    for turn in itertools.count():
        pairs = 2 * np.arange(states) + best
        matrix = (sparse.eye_array(states) - P[pairs]).tocsc()
        exact = spsolve(matrix, R.ravel()[pairs])
        if turn == 0:
            earned, visits = exact, spsolve(matrix.T.tocsc(), np.float64(mdp.start))
        q = R + (P @ exact).reshape(-1, 2)
        if not (better := q.max(1) > exact * (1 - 1e-11)).any():
            break
        best = np.where(better, q.argmax(1), best)
    slack = found.state_bounds - 1e-9 * exact
    assert (np.abs(found.values - exact) <= slack).all() and (earned >= found.values - slack).all()
    assert (found.state_bounds <= -(1e-5 if discount < 0.999 else 1e-3) * exact).all()
    found = jt.occupancy(mdp, policy).sum(1)
    np.testing.assert_allclose(found, visits, rtol=1e-5, atol=1e-12 * visits.max())


@pytest.mark.thorough
@pytest.mark.parametrize("discount", [0.5, 0.99, 1])
@pytest.mark.parametrize("storage", ["Padded", "Dense"])
def test_xla_is_as_accurate_in_every_state(storage, discount):
    for seed in range(12):
        model = Awkward(seed, discount)
        found = jt.solve(mdp := model.mdp(storage), engine="xla")
        assert_keeps_the_promise(model, found, found.policy, model.optimum(found.policy))
        evaluated = jt.evaluate(mdp, model.uniform, engine="xla")
        assert_keeps_the_promise(model, evaluated, model.uniform, model.values(model.uniform))


KINDS = "random", "band", "grid", "cycle", "hub", "halves"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("discount", [0.9, 1 - 2**-14, 1])
def test_large_chains_of_every_shape(kind, discount):
    assert_solves_a_large_chain(kind, discount, 2500)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_no_routine_leaves_its_arrays_or_reads_what_it_has_not_set(kind):
    with checking():
        for discount in 0.9, 1:
            assert_solves_a_large_chain(kind, discount, 300)
        model = Awkward(KINDS.index(kind), 0.9)
        for storage in STORAGES:
            mdp = model.mdp(storage)
            assert jt.soft_value_iteration(mdp).converged and jt.finite_horizon(mdp, 2).converged
            assert jt.evaluate(mdp, model.uniform).converged
            assert jt.average_reward(Awkward(KINDS.index(kind), None).mdp(storage)).converged


def test_threads_change_no_bit(monkeypatch):
    mdp, found = jt.envs.garnet(0, 30_000, 3, 4), []
    for threads in "1", "3":
        monkeypatch.setenv("JAXRL_TABULAR_THREADS", threads)
        found.append([jt.solve(mdp), jt.occupancy(mdp, jnp.zeros(30_000, int))])
    jax.tree.map(np.testing.assert_array_equal, *found)
