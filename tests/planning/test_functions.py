"""Models from JAX functions: listed if they are small, and otherwise solved without their lists."""

import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from oracles import Model
from processes import needs_posix
from scipy import sparse, special

import jaxrl_tabular as jt
from jaxrl_tabular.formats import dynamics
from jaxrl_tabular.model.storage import factored
from jaxrl_tabular.planning import engines

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def unlisted(monkeypatch):
    """Every model is treated as a huge one is."""
    monkeypatch.setattr(dynamics, "MOST_LISTED", 0)
    monkeypatch.setattr(engines, "_MOST_FOR_A_GRAPH", 0)
    monkeypatch.setattr(factored, "MOST_LISTED", 0)


class Tables(jt.Struct):
    probability: jax.Array
    next_state: jax.Array
    reward: jax.Array
    terminated: jax.Array

    def __call__(self, *place):
        return tuple(column[place] for column in vars(self).values())


def tables_of(model):
    reward = np.where(model.legal[..., None], model.reward, -np.inf)
    columns = {"probability": model.probability, "next_state": model.next_state, "reward": reward}
    return Tables(**columns, terminated=model.terminated)


def by_function(model, outcome=None, **options):
    states, actions, events = model.probability.shape
    options = {"discount": model.discount, "start": model.start} | options
    return jt.from_dynamics(
        outcome or tables_of(model), states=states, actions=actions, events=events, **options
    )


def with_afterstates(seed, discount=0.9, form=np.asarray):
    """The model, and its lists."""
    rng, model = np.random.default_rng(seed), Model.random(seed, discount, (9, 20, 9), 0, None)
    after, reward = (
        rng.integers(5, size=(9, 20)),
        np.where(model.legal, model.reward[..., 0], -np.inf),
    )
    chances = rng.multinomial(7, np.ones(9) / 9, 5) / 7
    model = replace(
        model,
        next_state=np.broadcast_to(np.arange(9), (9, 20, 9)),
        probability=chances[after] * model.legal[..., None],
        reward=np.broadcast_to(model.reward[..., :1], (9, 20, 9)),
    )
    return jt.from_afterstates(
        after, reward, form(chances), discount=discount, start=model.start
    ), model


def both_forms(seed, discount=0.9, ending=0.1):
    model = Model.random(seed, discount, (11, 3, 9), ending, None)
    return [(by_function(model), model), with_afterstates(seed, discount, sparse.csr_array)][
        : 1 + (discount < 1)
    ]


def assert_bounded(found, right, share=1e-4):
    assert found.converged and (np.abs(found.values - right) <= found.state_bounds).all()
    assert found.error_bound <= share * np.abs(right).max()


@pytest.mark.thorough
@pytest.mark.parametrize("discount", [0, 0.9, 0.99, 1])
def test_the_optimum_and_a_policys_values_are_within_their_bounds(discount, unlisted):
    for seed in range(4):
        for mdp, model in both_forms(seed, discount, 0.3 if discount == 1 else 0.1 * (seed % 2)):
            assert not mdp.storage.is_listed
            right = model.optimal_values()
            for planner in jt.solve, jt.value_iteration, jt.policy_iteration:
                assert_bounded(found := planner(mdp), right, 3e-4)
                earned = model.values_of(np.eye(mdp.num_actions)[found.policy])
                assert (np.abs(found.values - earned) <= found.state_bounds).all()
                np.testing.assert_allclose(
                    found.q, model.q_of(right), atol=2 * float(found.error_bound)
                )
            uniform = model.uniform_policy()
            assert_bounded(jt.evaluate(mdp, uniform), model.values_of(uniform), 1e-3)
            assert_bounded(jt.evaluate(mdp, found.policy), earned, 3e-4)


def test_a_small_model_is_its_lists(tmp_path):
    for mdp, model in both_forms(0):
        assert mdp.storage.is_listed
        assert_bounded(jt.solve(mdp), model.optimal_values())
        np.testing.assert_array_equal(mdp.available, model.legal)


def test_a_model_that_is_not_stored_converts_to_lists(unlisted, tmp_path):
    for mdp, model in both_forms(0):
        jt.save_mdp(mdp, tmp_path / "m.npz")
        for listed in mdp.listed(), jt.load_mdp(tmp_path / "m.npz"):
            assert listed.storage.is_stored
            assert_bounded(jt.solve(listed), model.optimal_values())
        visits = (jt.occupancy(x, model.uniform_policy()) for x in (mdp, model.mdp()))
        np.testing.assert_allclose(*visits, rtol=1e-4, atol=1e-7)


@pytest.mark.thorough
def test_soft_values_horizons_and_gains_agree_with_numpy(unlisted):
    for mdp, model in both_forms(1, ending=0):
        soft, rows = np.zeros(mdp.num_states), [np.zeros(mdp.num_states)]
        for _ in range(400):
            soft = 0.5 * special.logsumexp(model.q_of(soft) / 0.5, axis=1)
            rows.append(model.q_of(rows[-1]).max(axis=1))
        assert_bounded(found := jt.soft_value_iteration(mdp, temperature=0.5), soft)
        np.testing.assert_allclose(
            found.log_policy, (model.q_of(soft) - soft[:, None]) / 0.5, atol=2e-5
        )
        staged = jt.finite_horizon(mdp, 30)
        assert np.abs(staged.values - np.array(rows[30::-1])).max() <= staged.error_bound < 1e-3

        bias, undiscounted = np.zeros(mdp.num_states), replace(model, discount=1)
        for _ in range(2000):
            gains = undiscounted.q_of(bias).max(axis=1) - bias
            bias += (gains - gains[0]) / 2
        average = jt.average_reward(mdp)
        assert abs(average.gain - gains[0]) <= average.error_bound < 1e-5
        np.testing.assert_allclose(average.bias, bias, atol=1e-4)


@pytest.mark.thorough
def test_one_ruinous_state_spoils_no_other(unlisted):
    capital = np.linspace(1e-6, 2, 500)
    spent = capital[:, None] ** 0.65 - capital[None]
    reward = np.where(spent > 0, -(np.abs(spent) ** -4) / 4, -np.inf)
    mdp = jt.from_afterstates(
        lambda state, action: action, reward, sparse.eye_array(500), discount=0.95
    )
    right = np.zeros(500)
    for _ in range(1200):
        right = (reward + 0.95 * right[None]).max(axis=1)
    found = jt.solve(mdp)
    assert (np.abs(found.values - right) <= found.state_bounds).all() and right[0] < -1e15
    np.testing.assert_allclose(found.values, right, rtol=1e-5)


def test_a_slow_ring_is_solved_near_discount_1(unlisted):
    def outcome(state, action, event):
        return 0.5, (state + 2 * event - 1) % 200, 1.0 * (state == 0), False

    found = jt.solve(jt.from_dynamics(outcome, states=200, actions=1, events=2, discount=0.999))
    chain = (np.roll(np.eye(200), 1, 0) + np.roll(np.eye(200), -1, 0)) / 2
    assert_bounded(found, np.linalg.solve(np.eye(200) - 0.999 * chain, np.eye(200)[0]), 1e-3)


@pytest.mark.thorough
def test_a_loop_that_gains_is_refused_at_discount_1(unlisted):
    mdp = jt.from_dynamics(lambda *_: (1, 0, 1, False), states=1, actions=1, events=1, discount=1)
    with pytest.raises(jt.ConvergenceError):
        jt.solve(mdp)


PLANNERS = {
    "solve": lambda mdp: jt.solve(mdp).values,
    "soft": lambda mdp: jt.soft_value_iteration(mdp).log_policy[:, 0].clip(-50),
    "horizon": lambda mdp: jt.finite_horizon(mdp, 5).values[0],
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.thorough] * (x != "solve")) for x in PLANNERS]
)
def test_gradients_reach_the_functions_numbers_as_through_lists(name, unlisted):
    model = Model.random(2, 0.9, (11, 3, 9), 0.1, None)
    tables = jax.tree.map(jnp.asarray, tables_of(model))

    def lists(numbers):
        reward, tilt, discount = numbers
        weights = model.probability * jnp.exp(tilt * jnp.arange(9.0)[None, None])
        total = jnp.where(model.legal, weights.sum(axis=2), 1)[..., None]
        return tables.replace(reward=tables.reward + reward, probability=weights / total), discount

    def through_function(numbers):
        outcome, discount = lists(numbers)
        return PLANNERS[name](by_function(model, lambda *x: outcome(*x), discount=discount)).sum()

    def through_lists(numbers):
        outcome, discount = lists(numbers)
        return PLANNERS[name](jt.MDP(**vars(outcome), legal=model.legal, discount=discount)).sum()

    numbers = jnp.zeros((11, 3, 9)), 0.1, 0.9
    found, right = (jax.jit(jax.grad(f))(numbers) for f in (through_function, through_lists))
    for pair in zip(found, right, strict=True):
        np.testing.assert_allclose(*pair, rtol=2e-4, atol=2e-5)


@pytest.mark.thorough
def test_other_numbers_compile_nothing_and_vmap_serves(unlisted, monkeypatch):
    def value(cost):
        return jt.solve(
            jt.envs.perishable_stock(2, most_ordered=3, most_demanded=8, waste_cost=cost)
        ).values[0]

    first = value(7.0)
    with compilations(monkeypatch) as events:
        second = value(9.0)
    assert not [x for x in events if "trace" not in x] and second < first
    np.testing.assert_allclose(jax.vmap(value)(jnp.array([7.0, 9.0])), [first, second], rtol=1e-5)


def test_a_function_that_does_not_fuse_runs_through_xla(unlisted):
    def outcome(state, action, event):
        return 1, state, jnp.sin(1.0 * state) + action, False

    found = jt.solve(jt.from_dynamics(outcome, states=5, actions=2, events=1, discount=0.5))
    np.testing.assert_allclose(found.values, 2 * (np.sin(np.arange(5)) + 1), rtol=1e-6)


PAY = 1.0


@pytest.mark.thorough
@pytest.mark.parametrize("most", [0, 100])
def test_an_edited_function_takes_effect(most, monkeypatch):
    monkeypatch.setattr(dynamics, "MOST_LISTED", most)
    mdp = jt.from_dynamics(
        lambda *_: (1, 0, PAY, False), states=1, actions=1, events=1, discount=0.9
    )
    mdp = mdp.replace(discount=0.5)
    assert jt.solve(mdp).values == 2

    def setup(pay):
        monkeypatch.setitem(globals(), "PAY", pay)
        return mdp, jt.QLearning()

    results = jt.sweep(setup, {"pay": [3.0, 5.0]}, seeds=1, steps=2, metrics="reward")
    assert results["reward"].values[:, 0, -1].tolist() == [6, 10]
    assert jt.solve(mdp).values == 10


def faulty(column, value):
    def outcome(state, action, event):
        found = [0.5, state, 1.0, False]
        here = (state[0] == 1) & (state[1] == 2) & (action == 1) & (event == 1)
        found[column] = jnp.where(here, jnp.asarray(value), found[column])
        return found

    return outcome


@pytest.mark.parametrize("most", [pytest.param(0, marks=pytest.mark.thorough), 100])
@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (faulty(0, 0.4), r"state \(1, 2\), action 1 sum to 0.9"),
        (faulty(0, np.nan), r"state \(1, 2\), action 1, event 1 has probability nan"),
        (faulty(1, [0, 3]), r"\(1, 2\), action 1, event 1 has next state \[0, 3\].*to \(1, 2\)"),
        (faulty(2, np.nan), r"state \(1, 2\), action 1, event 1 has reward nan"),
        (lambda s, a, e: (0.5, s / 1, 0, False), "next state must be of integers"),
        (lambda s, a, e: (0.5, s[0], 0, False), r"next state must have shape \(2,\)"),
        (lambda s, a, e: (0.5, s, 0), "must return"),
    ],
)
def test_a_faulty_function_is_refused_with_the_place(outcome, message, most, monkeypatch):
    monkeypatch.setattr(dynamics, "MOST_LISTED", most)
    with pytest.raises((TypeError, ValueError), match=message):
        jt.from_dynamics(outcome, states=(2, 3), actions=2, events=2, discount=0.9)


def test_faulty_afterstates_and_too_many_states_are_refused():
    after, reward = np.array([[0, 2], [1, 1]]), np.zeros((2, 2))
    with pytest.raises(ValueError, match="state 0, action 1 has afterstate 2"):
        jt.from_afterstates(after, reward, np.eye(2), discount=0.9)
    with pytest.raises(ValueError, match=r"row 1 of transition sum to 0\.5"):
        jt.from_afterstates(after % 2, reward, np.diag([1, 0.5]), discount=0.9)
    with pytest.raises(MemoryError, match="GB of memory"):
        jt.from_dynamics(faulty(0, 0), states=(100,) * 6, actions=2, events=2, discount=0.9)


@pytest.mark.thorough
def test_a_traced_fault_does_not_converge(unlisted):
    def converged(chance):
        mdp = jt.from_dynamics(
            lambda *_: (chance, 0, 1, False), states=1, actions=1, events=2, discount=0.5
        )
        return jt.solve(mdp).converged

    assert jax.vmap(converged)(jnp.array([0.5, 0.4])).tolist() == [True, False]


@pytest.mark.thorough
def test_draws_follow_the_function_and_learners_are_scored(unlisted):
    stock = jt.envs.perishable_stock(1, most_ordered=2, most_demanded=4, discount=0.9)
    for mdp in stock, *(mdp for mdp, _ in both_forms(3, ending=0)):
        P, R = jt.to_dense(mdp, layout="SAS")
        policy = np.asarray(mdp.available.argmax(axis=1))
        seen = jt.rollout(mdp, policy, episodes=200, steps=100).transitions
        state = np.bincount(seen.state.ravel()).argmax()
        counts = np.bincount(seen.next_state[seen.state == state], minlength=len(P))
        expected = P[state, policy[state]] * counts.sum()
        assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()
        assert np.isfinite(R[seen.state, seen.action]).all()
    run = jt.train(
        stock, jt.QLearning(step_size=0.02, exploration=jt.EpsilonGreedy(epsilon=1)), steps=200_000
    )
    error = np.abs(run.q - jt.solve(stock.listed()).q).max()
    assert "policy_value" not in run.metrics and error < 3
    np.testing.assert_allclose(run.metrics["value_error"][-1], error, atol=1e-3)


@pytest.mark.thorough
def test_the_greedy_policy_is_valued_on_request(unlisted):
    mdp, model = both_forms(3)[0]
    run = jt.train(mdp, jt.QLearning(), steps=300, metrics="policy_value", log_points=1)
    right = model.start @ model.values_of(model.greedy_policy(run.q))
    np.testing.assert_allclose(run.metrics["policy_value"], right, rtol=1e-4)


def test_results_name_the_function_and_a_checkpoint_notices_an_edit(unlisted, tmp_path):
    def sweep(target):
        mdp = jt.from_dynamics(
            lambda *_: (1, target, 1, False), states=2, actions=1, events=1, discount=0.5
        )
        options = {"seeds": 2, "steps": 5, "metrics": "reward", "checkpoint": tmp_path / "saved"}
        return jt.sweep(lambda: (mdp, jt.QLearning()), {}, **options)

    jt.save_results(sweep(0), tmp_path / "r.nc")
    assert jt.load_results(tmp_path / "r.nc").identical(sweep(0))
    with pytest.raises(FileExistsError, match="or the model has changed"):
        sweep(1)


def test_a_solve_resumes_from_a_stored_checkpoint_of_its_own_model_alone(
    unlisted, tmp_path, capsys
):
    mdp = by_function(Model.random(0, 0.9, (11, 3, 9), 0, None))
    whole = jt.solve(mdp, progress=True)
    assert "backups" in capsys.readouterr().err
    (tmp_path / "values.npz").write_bytes((STORED / "solve_1/values.npz").read_bytes())
    resumed = jt.solve(mdp, checkpoint=tmp_path)
    assert resumed.iterations <= 1 < whole.iterations
    np.testing.assert_allclose(resumed.values, whole.values, atol=2 * float(whole.error_bound))
    with pytest.raises(FileExistsError, match="another model"):
        jt.solve(mdp.replace(discount=0.8), checkpoint=tmp_path)


LONG = """
import signal, sys, jax, numpy as np
signal.signal(signal.SIGINT, signal.default_int_handler)
folder, life, *cluster = sys.argv[1:]
if cluster:
    options = {"cluster_detection_method": "deactivate"}
    jax.distributed.initialize(cluster[0], 2, int(cluster[1]), **options)
import jaxrl_tabular as jt
found = jt.value_iteration(jt.envs.perishable_stock(int(life)), checkpoint=folder)
np.savez(f"{folder}/found{jax.process_index()}", values=found.values, bounds=found.state_bounds)
"""


def long_solve(*arguments, **environment):
    command = [sys.executable, "-c", LONG, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.thorough
def test_four_devices_and_two_hosts_agree_with_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [long_solve(tmp_path / "hosts", 4, address, i) for i in range(2)]
    processes.append(long_solve(tmp_path / "devices", 4, JAX_NUM_CPU_DEVICES="4"))
    for process in processes:
        errors = process.communicate(timeout=200)[1]
        assert process.returncode == 0, errors
    one, paths = jt.solve(jt.envs.perishable_stock(4)), [*tmp_path.glob("*/found*")]
    assert len(paths) == 3
    for path in paths:
        with np.load(path) as found:
            assert (
                np.abs(found["values"] - one.values) <= found["bounds"] + one.state_bounds
            ).all()


@pytest.mark.thorough
@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_solve_resumes(name, tmp_path):
    how = signal.Signals[name]
    with long_solve(tmp_path, 5) as process:
        while not (tmp_path / "values.npz").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(how)
        process.communicate(timeout=20)
    assert process.returncode == -how and not any(tmp_path.glob("found*"))
    mdp = jt.envs.perishable_stock(5)
    resumed = jt.solve(mdp, checkpoint=tmp_path)
    residual = jt.bellman_backup(mdp, resumed.values) - resumed.values
    assert resumed.converged and np.abs(residual).max() < 2e-3
