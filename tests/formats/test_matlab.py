"""Models in MATLAB's layout and files, and rows that need normalising."""

import io
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
from scipy import sparse, stats

import jaxrl_tabular as jt

READERS = [jt.from_dense, jt.from_sparse]


def model(states, actions):
    """P[s, s', a] and R[s, s', a]"""
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(states), (states, actions)).swapaxes(1, 2)
    return P, rng.normal(size=P.shape)


def optimal_values(P, R, discount=0.9):
    values = np.zeros(len(P))
    for _ in range(400):
        values = (P * (R + discount * values[None, :, None])).sum(axis=1).max(axis=1)
    return values


def assert_worth(mdp, values):
    np.testing.assert_allclose(jt.solve(mdp).values, values, rtol=2e-5, atol=2e-5)


def cell(items, shape=(1, -1)):
    return np.fromiter(items, object).reshape(shape)


def through_a_file(squeeze, **variables):
    scipy.io.savemat(file := io.BytesIO(), variables)
    loaded = scipy.io.loadmat(io.BytesIO(file.getvalue()), squeeze_me=squeeze, spmatrix=True)
    return {name: loaded[name] for name in variables}


FORMS = (
    np.asarray,
    lambda x: cell(np.moveaxis(x, 2, 0)),
    lambda x: cell(map(sparse.csc_array, np.moveaxis(x, 2, 0)), (-1, 1)),
)


@pytest.mark.parametrize("squeeze", [False, True])
@pytest.mark.parametrize("shape", [(4, 2), (3, 3), (3, 1)])
@pytest.mark.parametrize("read", READERS)
def test_a_mat_file_is_read_as_it_comes(read, shape, squeeze):
    P, R = model(*shape)
    by_pair, by_state = R[:, 0], R[:, :1, 0]
    rewards = [
        *((form(R), R) for form in FORMS),
        *((x, by_pair[:, None]) for x in (by_pair, sparse.csc_array(by_pair))),
        *((x, by_state[:, None]) for x in (by_state, by_state.T, sparse.csc_array(by_state))),
        (cell(by_pair.T[..., None]), by_pair[:, None]),
    ]
    for form, (given, meant) in itertools.product(FORMS, rewards):
        loaded = through_a_file(squeeze, P=form(P), R=given, discount=0.9)
        assert_worth(read(**loaded, layout="SSA"), optimal_values(P, meant))


@pytest.mark.parametrize("read", READERS)
def test_cells_and_lists_have_a_matrix_for_each_action(read):
    P, R = model(4, 2)
    for form, layout in [
        *((form, "ASS") for form in FORMS[1:]),
        (lambda x: list(np.moveaxis(x, 2, 0)), "SSA"),
        (lambda x: [sparse.csr_array(block) for block in np.moveaxis(x, 2, 0)], "SSA"),
        (np.ndarray.tolist, "SSA"),
        (list, "SSA"),
        (sparse.coo_array, "SSA"),
    ]:
        assert_worth(
            mdp := read(form(P), form(R), layout=layout, discount=0.9), optimal_values(P, R)
        )
    np.testing.assert_allclose(jt.to_dense(mdp, layout="SSA")[0], P, rtol=1e-6)


@pytest.mark.parametrize("squeeze", [False, True])
@pytest.mark.parametrize("terminal", [np.array([False, False, True]), np.uint8([2]), [2.0]])
@pytest.mark.parametrize("start", [np.uint8([0, 1, 0]), [[0.0], [1], [0]], 1.0])
def test_small_integers_and_vectors_from_a_file(squeeze, terminal, start):
    step = np.uint8([[0, 1, 0], [0, 0, 1], [0, 0, 1]])
    shared = {
        "R": np.uint8([[200], [250], [0]]),
        "discount": np.uint8(1),
        "terminal": terminal,
        "terminal_values": np.uint8(100),
        "start": start,
        "time_limit": 9.0,
        "state_names": cell(["a", "bc", "end"]),
    }
    numbers = {"states": np.uint8([[0], [1], [2]]), "actions": np.zeros(3)}
    mdps = [jt.from_pairs(**through_a_file(squeeze, P=sparse.csc_array(step), **numbers, **shared))]
    for read, P in itertools.product(
        READERS, (step[..., None], cell([sparse.csc_array(step > 0)]))
    ):
        loaded = through_a_file(squeeze, P=P, legal=np.ones((3, 1), bool), **shared)
        mdps.append(read(**loaded, layout="SSA"))
    for mdp in mdps:
        assert_worth(mdp, [550, 350, 100])
        assert mdp.start.tolist() == [0, 1, 0] and mdp.time_limit == 9
        assert mdp.state_names == ("a", "bc", "end")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": [np.eye(2)] * 2}, "may be one for each state or for each action"),
        ({"R": [np.eye(2)] * 2}, "may be one for each state or for each action"),
        (
            {"R": cell([np.zeros(2)] * 2, -1), "layout": "ASS"},
            "may be one for each state or for each action",
        ),
        ({"terminal": np.uint8([[0, 1]])}, "may be a mask or a list of states"),
        ({"P": cell([np.eye(2)] * 4, (2, 2))}, "one row or one column"),
        ({"P": cell([np.eye(2), np.eye(3)])}, "must have one shape"),
        ({"P": np.ones((3, 2, 2))}, r"must have shape \[S, S, A\].*not \(3, 2, 2\)"),
        ({"P": sparse.csr_array(np.ones((4, 2)))}, r"list of A matrices \[S, S\], not \(4, 2\)"),
        ({"R": np.ones((4, 2))}, r"\(2, 2, 2\) by transition, not \(4, 2\)"),
        ({"R": cell([np.eye(2)] * 3)}, r"not 3 matrices of shape \(2, 2\)"),
        ({"discount": np.array([[0.5, 0.9]])}, "discount must be one number"),
        ({"normalise": "no"}, "normalise must be True or False"),
    ],
)
@pytest.mark.parametrize("read", READERS)
def test_what_is_unclear_is_refused(read, change, message):
    usual = {"P": np.full((2, 2, 2), 0.5), "R": np.zeros(2), "layout": "SSA", "discount": 0.9}
    with pytest.raises((TypeError, ValueError), match=message):
        read(**usual | change)


def as_pairs(P, R, layout, **options):
    states, actions = np.indices(R.shape).reshape(2, -1)
    rows = P.swapaxes(1, 2).reshape(-1, len(P))
    return jt.from_pairs(rows, R.ravel(), states=states, actions=actions, **options)


@pytest.mark.parametrize("read", [*READERS, as_pairs])
def test_a_truncated_law_is_normalised_on_request(read):
    means, R = np.array([[1, 2]]) + np.arange(8)[:, None] / 8, model(8, 2)[1][:, 0]
    P = stats.poisson.pmf(np.arange(8)[None, :, None], means[:, None])
    given, options = P.copy(), {"layout": "SSA", "discount": 0.9}
    with pytest.raises(ValueError, match=r"sum to 0\.99\d+, not 1; .* normalise=True divides"):
        read(given, R, **options)
    right = optimal_values(P / P.sum(axis=1, keepdims=True), R[:, None])
    assert_worth(read(given, R, normalise=True, **options), right)
    np.testing.assert_array_equal(given, P)

    counts = np.uint8([[[200], [200]], [[0], [7]]])
    assert_worth(read(counts, np.array([[1], [0]]), normalise=True, **options), [1 / 0.55, 0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 0], "sum to 0, not 1; normalise=True cannot mend that"),
        ([-1, -1], "must be finite and not negative"),
        ([-1, 3], "must be finite and not negative"),
        ([np.nan, 1], "must be finite and not negative"),
        ([np.inf, 1], "must be finite and not negative"),
    ],
)
@pytest.mark.parametrize("read", [*READERS, as_pairs])
def test_a_row_that_cannot_be_normalised_is_refused_if_it_is_used(read, row, message):
    P, options = np.ones((2, 2, 2)), {"layout": "SSA", "discount": 0.9, "normalise": True}
    P[1, :, 0] = row
    with pytest.raises(ValueError, match=f"state 1, action 0 {message}"):
        read(P, np.ones((2, 2)), **options)
    assert_worth(read(P, np.array([[1, 1], [-np.inf, 1]]), **options), 10)
    assert_worth(read(P, np.ones((2, 2)), terminal=[1], **options), [1 / 0.55, 0])


def test_normalising_leaves_a_users_sparse_matrix_alone():
    P = sparse.csr_array([[1.0, 3], [0, 2]])
    jt.from_sparse(P, [0, 1], layout="SAS", discount=0.9, normalise=True)
    assert P.data.tolist() == [1, 3, 2]


def test_the_layout_and_normalising_are_traced():
    P, R = model(3, 3)
    weights, direction = P * np.arange(1, 4)[:, None, None], R[::-1] * P

    def value(weights, R, discount):
        mdp = jt.from_dense(weights, R, layout="SSA", discount=discount, normalise=True)
        return jt.solve(mdp).values[0]

    def right(weights):
        return optimal_values(weights / weights.sum(axis=1, keepdims=True), R)[0]

    discount, batch = jnp.full((1, 1), 0.9), np.stack([weights, weights**2])
    found = jax.jit(jax.vmap(value, (0, None, None)))(batch, R, discount)
    np.testing.assert_allclose(found, [right(x) for x in batch], rtol=1e-4)
    slope = (right(weights + 1e-6 * direction) - right(weights - 1e-6 * direction)) / 2e-6
    found = (jax.grad(value)(weights, R, discount) * direction).sum()
    np.testing.assert_allclose(found, slope, rtol=1e-3)

    def of_sparse(R):
        mdp = jt.from_sparse(FORMS[2](weights), R, layout="SSA", discount=0.9, normalise=True)
        return jt.solve(mdp).values

    for given, meant in (R, R), (R[:, :1, 0], R[:, :1, :1]):
        np.testing.assert_allclose(jax.jit(of_sparse)(given), optimal_values(P, meant), rtol=1e-4)
