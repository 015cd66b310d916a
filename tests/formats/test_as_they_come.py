"""Models and files in the forms that people already have."""

import itertools

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxrl_tabular as jt
from jaxrl_tabular.cli.main import main

LINE = np.array([[[0.2, 0.8, 0], [0, 0.2, 0.8], [0, 0, 1]]] * 2)
IMPORTERS = {
    "dense": lambda R, **x: jt.from_dense(LINE, R, layout="ASS", discount=0.9, **x),
    "sparse": lambda R, **x: jt.from_sparse(
        [*map(sparse.csr_array, LINE)], R, layout="ASS", discount=0.9, **x
    ),
    "pairs": lambda R, **x: jt.from_pairs(
        LINE[0], R, states=[0, 1, 2], actions=[0] * 3, discount=0.9, **x
    ),
}


@pytest.mark.parametrize("build", IMPORTERS.values(), ids=IMPORTERS)
def test_a_terminal_states_reward_is_never_dropped_in_silence(build):
    with pytest.raises(ValueError, match=r"terminal state 2 has the reward 1.*terminal_values"):
        build([0, 0, 1], terminal=[2])
    for values in 1, [1], [0, 0, 1], {2: 1}:
        mdp = build([0, 0, 1], terminal=[2], terminal_values=values)
        np.testing.assert_allclose(jt.solve(mdp).values, [0.77097, 0.87805, 1], atol=1e-5)
    np.testing.assert_allclose(jt.solve(mdp.replace(discount=1)).values, 1)
    assert jt.soft_value_iteration(mdp).values[2] == 1
    assert not jt.solve(build([0, 0, 1], terminal=[2], terminal_values=0)).values.any()
    np.testing.assert_allclose(
        jt.solve(build([-1, -1, -1], terminal=[2])).values[1:], [-1 / 0.82, 0]
    )
    slope = jax.grad(
        lambda x: jt.solve(build([0, 0, 0], terminal=[2], terminal_values=x)).values[1]
    )
    np.testing.assert_allclose(slope(0.0), 0.72 / 0.82, rtol=1e-6)


@pytest.mark.parametrize("worth", [0, 3])
@pytest.mark.parametrize("last", [[0, 0], [0.5, 0.5]])
def test_a_policy_may_say_nothing_or_anything_in_a_terminal_state(worth, last):
    mdp = IMPORTERS["dense"]([-1, -1, -1], terminal=[2], terminal_values=worth)
    policy, right = np.array([[0.5, 0.5], [1, 0], last]), [(0.72 * worth - 1) / 0.82, worth]
    np.testing.assert_allclose(jt.evaluate(mdp, policy).values[1:], right, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jt.evaluate)(mdp, policy).values[1:], right, rtol=1e-6)
    run = jt.train(mdp, jt.TD(policy=policy, step_size=0.01), steps=20_000)
    assert run.metrics["value_error"][-1] < 0.15 and not run.diverged
    with pytest.raises(ValueError, match="policy in state 0 sum to 0"):
        jt.train(mdp, jt.TD(policy=policy * np.array([[0], [1], [1]])), steps=1)


def test_sparse_and_dense_mix_freely():
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(4), (3, 4)), rng.normal(size=(3, 4, 4))
    forms = (
        np.asarray,
        lambda x: [*map(sparse.csr_matrix, x)],
        lambda x: sparse.csr_array(x.reshape(-1, 4)),
        lambda x: [sparse.coo_array(x[0]), *x[1:]],
    )
    for build, first, second in itertools.product((jt.from_dense, jt.from_sparse), forms, forms):
        found = jt.to_dense(build(first(P), second(R), layout="ASS", discount=0.9), layout="ASS")
        np.testing.assert_allclose(found[0], P, rtol=1e-6)
        np.testing.assert_allclose(found[1], (P * R).sum(axis=2).T, atol=1e-6)


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, sparse.csr_matrix])
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_pairs_come_in_any_order(form, order):
    P, R, states, actions = (
        np.array(x)[order]
        for x in ([[0.5, 0.5], [0, 1], [0, 1]], [5, 10, -1], [0, 0, 1], [0, 1, 0])
    )
    mdp = jt.from_pairs(form(P), R, states=states, actions=actions, discount=0.95)
    np.testing.assert_allclose(jt.solve(mdp).values, [-8.571429, -20], rtol=1e-6)
    assert mdp.available.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": [0, 0]}, "state 0, action 0 is listed twice"),
        ({"states": [0, 2]}, r"from 0 to 1, but states\[1\] is 2"),
        ({"actions": [0, 0.5]}, r"actions\[1\] is 0.5"),
        ({"states": [0, 0], "actions": [0, 1]}, "state 1 has no legal action"),
        ({"R": [1]}, "since P has 2 rows"),
        ({"P": [[1, 0], [0, 0]]}, "state 1, action 0 sum to 0"),
    ],
)
def test_faulty_pairs_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jt.from_pairs(
            **{"P": np.eye(2), "R": [0, 1], "states": [0, 1], "actions": [0, 0]} | change,
            discount=0.9,
        )


def test_a_discount_for_each_outcome_is_a_chance_of_termination():
    rng = np.random.default_rng(0)
    P, R, discounts = (
        rng.dirichlet(np.ones(5), (5, 1)),
        rng.normal(size=(5, 1)),
        rng.random((5, 1, 5)),
    )
    mdp = jt.MDP(
        next_state=np.tile(np.arange(5), (5, 1, 2)),
        probability=np.concatenate([P * discounts, P * (1 - discounts)], axis=2),
        terminated=np.broadcast_to(np.arange(10) >= 5, (5, 1, 10)),
        reward=R,
        discount=1,
    )
    right = np.linalg.solve(np.eye(5) - (P * discounts)[:, 0], R[:, 0])
    np.testing.assert_allclose(jt.solve(mdp).values, right, rtol=1e-5)


HEADER, ROWS = (
    "state,action,next_state,probability,reward",
    "\n0,0,0,1/3,10\n0,0,1,2/3,-3\n1,0,1,1,0\n",
)
VALUE = (10 / 3 - 2) / (1 - 0.9 / 3)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "m.csv").write_text(text, "utf-8")
        return jt.solve(jt.from_csv(tmp_path / "m.csv", discount=0.9, **options)).values[0]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "idstatefrom,idaction,idstateto,probability,reward" + ROWS,
        "idstatefrom,idaction,idstateto,probability,reward,idoutcome"
        + ROWS.replace("\n", ",1\n")[2:],
        "s,a,sp,p,r" + ROWS,
        HEADER.replace("reward", "Cost ($)") + ROWS.replace("10", "-10").replace("-3", "3"),
        HEADER + ROWS.replace("10", "$10").replace("-3", "-$3"),
        HEADER + ROWS.replace("10", "10 \u20ac").replace("-3", "($3)"),
        HEADER + ROWS.replace("1/3", ".333").replace("2/3", ".666"),
        HEADER + ROWS.replace("1/3", "33.33%").replace("2/3", "66.66%"),
        HEADER + ROWS + "Total,,,2,7\n",
        HEADER + ROWS + ",,,2,7\n",
    ],
)
def test_ordinary_files_give_one_model(text, read):
    np.testing.assert_allclose(read(text), VALUE, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + ",idoutcome\n0,0,0,1,1,0\n0,0,0,1,2,1", "'idoutcome' numbers 2 different models"),
        (
            HEADER + ROWS.replace("0,0,1,", ",,1,"),
            "line 3: the state is empty; if cells were merged",
        ),
        (HEADER + ROWS.replace("1/3", ".33").replace("2/3", ".66"), "sum to 0.99"),
        (HEADER + ROWS.replace("1,1,0", "1,0.999,0"), "sum to 0.999"),
        (HEADER + ",cost" + ROWS, "both a reward and a cost"),
        ("week,action,next_state,probability,reward" + ROWS, 'pass columns={"state": "heading"}'),
    ],
)
def test_what_stays_ambiguous_is_named(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_other_headings_are_named_in_python_and_in_the_command(read, tmp_path, capsys):
    text = "From Week,action,state,probability,Fee" + ROWS
    columns = {"state": "from week", "next_state": "state", "cost": "Fee"}
    np.testing.assert_allclose(read(text, columns=columns), -VALUE, rtol=1e-6)
    with pytest.raises(ValueError, match="no header with the column 'Price'"):
        read(text, columns=columns | {"cost": "Price"})
    options = [f"--column={name}={heading}" for name, heading in columns.items()]
    assert main(["solve", str(tmp_path / "m.csv"), "--discount=0.9", *options]) == 0
    shown = capsys.readouterr()
    assert "counts as a negative reward" in shown.err and "-1.90" in shown.out
