import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from compiling import compilations
from oracles import Model, PlainQ, control, loop
from processes import needs_posix
from scipy import sparse

import jaxrl_tabular as jt
from jaxrl_tabular.model.storage import choice
from jaxrl_tabular.runs import batch_programs
from jaxrl_tabular.runs.problem import Problem

MODELS = [Model.random(seed).mdp() for seed in range(3)]


def setup(alpha=0.2, epsilon=0.3, model=0):
    return MODELS[model], control(step_size=alpha, epsilon=epsilon)


def test_the_result_is_labelled():
    results = jt.sweep(
        setup,
        {"alpha": [0.1, 0.5, 1], "epsilon": {"low": 0.1, "high": 0.9}},
        seeds=[4, 2],
        steps=100,
        tables=True,
    )
    assert set(results.data_vars) == {
        "policy_value",
        "value_error",
        "rms_error",
        "regret",
        "reward",
        "episodes",
        "q",
    }
    assert results["regret"].dims == ("alpha", "epsilon", "seed", "step")
    assert results["q"].dims == ("alpha", "epsilon", "seed", "state", "action")
    assert results["step"].values.tolist() == list(range(4, 101, 4))
    assert results["episodes"].dtype == np.int64 and results.attrs["engine"] == "fused"
    alone = jt.train(*setup(0.5, 0.9), seed=2, steps=100)
    at = results.sel(alpha=0.5, epsilon="high", seed=2)
    np.testing.assert_array_equal(at["q"], alone.q)
    for name, curve in alone.metrics.items():
        np.testing.assert_array_equal(at[name], curve)


def test_an_empty_grid_is_one_point_and_no_metrics_records_nothing():
    results = jt.sweep(setup, {}, seeds=3, steps=10, metrics=())
    assert not results.data_vars and results["diverged"].dims == ("seed",)


def test_a_run_does_not_depend_on_the_sweep_around_it(engine, monkeypatch):
    alone = jt.train(*setup(0.3, model=1), seed=5, steps=3000, engine=engine, metrics=()).q
    for grid, seeds, log_points, threads in [
        ({"alpha": [0.3], "model": [1]}, [5], 1, 1),
        ({"alpha": [0.1, 0.3], "model": [0, 1, 2]}, 7, 7, 2),
        ({"model": [1], "alpha": [0.9, 0.3]}, 131, [1, 999], 5),
    ]:
        monkeypatch.setenv("JAXRL_TABULAR_THREADS", str(threads))
        results = jt.sweep(
            setup,
            grid,
            seeds=seeds,
            steps=3000,
            engine=engine,
            metrics=["reward"],
            log_points=log_points,
            tables=True,
        )
        assert (
            results["q"].sel(alpha=0.3, model=1, seed=5).values.tobytes()
            == np.asarray(alone).tobytes()
        )


def test_equal_seeds_share_their_random_numbers_across_points():
    results = jt.sweep(
        lambda alpha: setup(alpha, epsilon=1),
        {"alpha": [0.1, 0.9]},
        seeds=4,
        steps=500,
        metrics=["reward"],
    )
    low, high = results["reward"].values
    np.testing.assert_array_equal(low, high)
    assert len(set(low[:, -1])) == 4


def test_a_second_sweep_with_other_numbers_compiles_nothing(engine, monkeypatch):
    monkeypatch.setenv("JAXRL_TABULAR_THREADS", "2")

    def fresh(alpha, discount, learner):
        model = Model.random(
            int(100 * discount), discount, (5, 2, 2), time_limit=int(20 * discount)
        )
        return model.mdp(), control(learner, alpha, epsilon=alpha)

    def sweep(alphas, discounts, **options):
        grid = {"alpha": alphas, "discount": discounts, "learner": [jt.QLearning, jt.Sarsa]}
        jt.sweep(fresh, grid, engine=engine, tables=True, **options)

    with compilations(monkeypatch) as events:
        sweep([0.1, 0.2], [0.9], seeds=64, steps=100)
        assert events
        events.clear()
        sweep([0.3, 1, 0.7], [0.5, 0.8], seeds=range(5, 133), steps=333, log_points=3)
        assert events == []


def test_a_model_that_points_or_successive_sweeps_share_is_prepared_once(monkeypatch):
    def setup(alpha, model):
        return Model.random(model, discount=0.321).mdp(), control(step_size=alpha)

    prepared, prepare = [], Problem.of
    monkeypatch.setattr(Problem, "of", lambda *a: prepared.append(a) or prepare(*a))
    for models, count in ([0, 1], 2), ([1, 2], 3):
        jt.sweep(setup, {"alpha": [0.1, 0.2, 0.3], "model": models}, seeds=1, steps=1, metrics=())
        assert len(prepared) == count


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [jt.QLearning, jt.Sarsa])
def test_many_models_prepared_in_bulk_give_the_runs_of_each_alone(learner):
    def own(model):
        return Model.random(model, discount=(0.9, 0.5)[model % 2]).mdp(), control(learner)

    results = jt.sweep(own, {"model": range(140)}, seeds=8, steps=300, log_points=2)
    for model in 0, 77, 139:
        for name, curve in jt.train(*own(model), seed=5, steps=300, log_points=2).metrics.items():
            np.testing.assert_allclose(results[name].sel(model=model, seed=5), curve, rtol=1e-6)
        best = jt.solve(mdp := own(model)[0]).values @ mdp.start
        np.testing.assert_allclose(results["optimal_value"].sel(model=model), best, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [jt.QLearning(), jt.SynchronousQLearning()])
@pytest.mark.parametrize("storage", ["Padded", "Ragged"])
def test_runs_that_share_a_batch_draw_from_their_own_models(storage, learner, monkeypatch):
    def mdp(model):
        rng = np.random.default_rng(model)
        P = np.tril(rng.random((2, 20, 20)))
        P = map(sparse.csr_array, P / P.sum(-1, keepdims=True))
        return jt.from_sparse(list(P), rng.random((20, 2)), layout="ASS", discount=0.9)

    monkeypatch.setattr(choice, "_FEW_OUTCOMES", np.inf if storage == "Padded" else 0)
    monkeypatch.setattr(choice, "_MOST_PADDING", 0)
    assert type(mdp(0).storage).__name__ == storage
    options = {"steps": 200, "metrics": (), "engine": "fused"}
    found = jt.sweep(lambda i: (mdp(i), learner), {"i": range(5)}, seeds=3, tables=True, **options)
    for i in range(5):
        alone = jt.train(mdp(i), learner, seed=2, **options)
        np.testing.assert_array_equal(found["q"].sel(i=i, seed=2), alone.q)


def test_one_unbounded_model_among_many_is_named():
    def own(pay):
        return loop(1 if pay == 99 else 0.9, pay), control()

    with pytest.raises(jt.ConvergenceError, match=r"(?s)no finite value.*'pay': 99"):
        jt.sweep(own, {"pay": range(140)}, seeds=1, steps=10**15)


def test_a_large_field_that_points_share_is_stored_once(monkeypatch):
    mdp, shapes, begin = jt.envs.garnet(0, 600, 4, 2), [], batch_programs.first_state

    def recorded(inputs):
        memory = (run := begin(inputs)).memory
        shapes.append((inputs.agent.learner.policy.shape, memory.behaviour.columns.shape))
        return run

    monkeypatch.setattr(batch_programs, "first_state", recorded)

    def own(alpha, first=0.25):
        policy = np.tile([first, 0.5 - first, 0.25, 0.25], (600, 1))
        return mdp, jt.TD(policy=policy, step_size=alpha)

    options = {"seeds": 3, "steps": 500, "metrics": (), "tables": True}
    shared = jt.sweep(own, {"alpha": [0.1, 0.2]}, **options)
    assert set(shapes) == {((600, 4), (1, 600, 4))}
    mixed = jt.sweep(own, {"alpha": [0.1, 0.2], "first": [0.25, 0.4]}, **options)
    np.testing.assert_array_equal(mixed["values"].sel(first=0.25), shared["values"])
    assert (mixed["values"].sel(first=0.4) != shared["values"]).any()
    begun = jt.sweep(own, {"alpha": [0.1, 0.2]}, **options | {"steps": 200}, resumable=True)
    resumed = jt.sweep(own, {"alpha": [0.1, 0.2]}, **options, resume=begun)
    np.testing.assert_array_equal(resumed["values"], shared["values"])


class Projected(PlainQ):
    """It multiplies by a large field, and by a table that it only reads."""

    features: jax.Array

    def init(self, task, key):
        return jnp.zeros(100), self.features * task.discount

    def act(self, memory, observation, key):
        return super().act(self.table(memory), observation, key)

    def update(self, memory, transition, key):
        q = self.table(memory)
        change = super().update(q, transition, key) - 1.001 * q
        return memory[0] + change.ravel() @ memory[1], memory[1]

    def table(self, memory):
        return (self.features @ memory[0]).reshape(20, 3)


@pytest.mark.thorough
def test_a_users_products_round_alike_whatever_the_points_share(engine, monkeypatch):
    monkeypatch.setenv("JAXRL_TABULAR_THREADS", "1")
    features = np.random.default_rng(0).normal(size=(2, 60, 100)) / 10

    def first_tables(points):
        def own(number):
            return jt.envs.garnet(number, 20, 3, 3), Projected(features=features[number])

        options = {"seeds": 8, "steps": 300, "metrics": (), "tables": True, "engine": engine}
        return jt.sweep(own, {"number": points}, **options)["q"].sel(number=0)

    np.testing.assert_array_equal(first_tables([0]), first_tables([0, 1]))


@pytest.mark.thorough
def test_one_sweep_crosses_models_of_different_sizes_with_learner_classes():
    def cross(model, learner):
        return model.mdp(), jt.TD(policy=model.uniform_policy()) if learner is jt.TD else learner()

    models = {"small": Model.random(0, shape=(5, 2, 2)), "large": Model.random(0)}
    learners = [jt.QLearning, jt.Sarsa, jt.TD]
    results = jt.sweep(
        cross, {"model": models, "learner": learners}, seeds=2, steps=300, tables=True
    )
    assert results["target"].sel(model="small").values.tolist() == [
        "optimal Q",
        "best epsilon-greedy Q",
        "V of the policy",
    ]
    for name, model in models.items():
        for learner in learners:
            at = results.sel(model=name, learner=learner.__name__, seed=1)
            alone = jt.train(*cross(model, learner), seed=1, steps=300)
            found, right = (at["values"], alone.values) if learner is jt.TD else (at["q"], alone.q)
            np.testing.assert_array_equal(found[tuple(map(slice, right.shape))], right)
            assert found.count() == right.size  # The rest is NaN.
            np.testing.assert_array_equal(at["rms_error"], alone.metrics["rms_error"])


def test_a_list_of_points_gives_one_axis():
    points = [{"alpha": 0.1 * (n + 1), "model": n % 3} for n in range(6)]
    results = jt.sweep(setup, points, seeds=2, steps=200)
    assert results["policy_value"].dims == ("point", "seed", "step")
    assert results["model"].values.tolist() == [0, 1, 2, 0, 1, 2]
    for number, point in enumerate(points):
        for name, curve in jt.train(*setup(**point), seed=1, steps=200).metrics.items():
            np.testing.assert_allclose(
                results[name].sel(point=number, seed=1), curve, rtol=1e-5, atol=1e-4
            )


class Overshooting(PlainQ):
    gain: float = 1.0

    def update(self, memory, transition, key):
        pair = transition.state, transition.action
        change = super().update(memory, transition, key)[pair] - memory[pair]
        return memory.at[pair].add(self.gain * change)


def test_each_point_keeps_its_own_numbers_and_their_labels():
    gain = np.zeros((), np.float32)

    def refill(value):
        gain[...] = value
        return loop(0.9), Overshooting(gain=gain, step_size=1)

    results = jt.sweep(
        refill, {"value": np.float32([0.1, 0.3])}, seeds=1, steps=1, metrics=(), tables=True
    )
    np.testing.assert_allclose(results["q"].sel(value=[0.1, 0.3]).values.ravel(), [0.1, 0.3])


def test_a_run_that_diverges_shows_and_spoils_no_other(engine, caplog):
    def sweep(gains):
        return jt.sweep(
            lambda gain: (MODELS[0], Overshooting(gain=gain)),
            {"gain": gains},
            seeds=3,
            steps=5000,
            engine=engine,
        )

    results = sweep([1.0, 500.0])
    assert results["diverged"].values.tolist() == [[False] * 3, [True] * 3]
    assert "3 of 6 runs diverged" in caplog.text
    last = results.sel(gain=500.0, step=5000)
    assert not any(
        np.isfinite(last[name]).any() for name in ("policy_value", "value_error", "rms_error")
    )
    xarray.testing.assert_equal(results.sel(gain=[1.0]), sweep([1.0]))


def test_values_past_the_range_of_floats_diverge_and_spoil_no_other():
    results = jt.sweep(
        lambda pay: (loop(0.99, pay), control()), {"pay": [1.0, 1e38]}, seeds=1, steps=500
    )
    assert results["diverged"].values.tolist() == [[False], [True]]
    np.testing.assert_allclose(results["policy_value"].sel(pay=1.0), 100, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"seeds": 0}, "seeds must be at least 1"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": [1, 1]}, "must not repeat 1"),
        ({"seeds": [-1]}, "each seed must be at least 0"),
        ({"seeds": 10**12}, "GB of memory"),
        ({"seeds": 10**6, "log_points": 10**4, "metrics": (), "tables": "all"}, "GB of memory"),
        ({"grid": {name: range(10**4) for name in "abc"}}, "GB of memory"),
        ({"grid": {"alpha": []}}, "axis 'alpha' is empty"),
        ({"grid": {"alpha": 0.1}}, "axis 'alpha' must be a list"),
        ({"grid": {"alpha": [0.1, 0.1]}}, "must not repeat 0.1"),
        ({"grid": {"alpha": [0.1, 2]}}, r"(?s)step_size must be between.*'alpha': 2"),
        ({"grid": {"model": MODELS}}, "give it as {label: object}"),
        ({"grid": {"seed": [1]}}, "uses the name 'seed'"),
        ({"grid": [{"reward": 1}]}, "uses the name 'reward'"),
        ({"grid": []}, "list of points is empty"),
        ({"grid": [0.1]}, "dictionary of axes or a list of points"),
        ({"setup": lambda: MODELS[0]}, r"must return \(mdp, learner\)"),
        ({"setup": lambda: setup()[::-1]}, "expected an MDP"),
        ({"engine": "fast"}, "engine must be one of"),
        ({"metrics": ["return"]}, "no metric 'return'"),
        ({"log_points": 0}, "log_points must be at least 1"),
        ({"log_points": [10**16]}, "log_points must be at most"),
        ({"tables": "last"}, "tables must be"),
    ],
)
def test_bad_input_is_named_before_any_long_work(change, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        jt.sweep(**{"setup": setup, "grid": {}, "seeds": 2, "steps": 10**15} | change)


def test_the_progress_bar_counts_every_step(capsys):
    jt.sweep(setup, {"alpha": [0.1, 0.2]}, seeds=50, steps=1000, metrics=(), progress=True)
    assert "100k/100k" in capsys.readouterr().err


ENDLESS = """
import signal, sys
import jaxrl_tabular as jt
signal.signal(signal.SIGINT, signal.default_int_handler)
mdp = jt.from_gymnasium("FrozenLake-v1", discount=0.9)
setup = lambda: (mdp, jt.QLearning())
for steps in 1, 10**15:
    jt.sweep(setup, {}, seeds=4096, steps=steps, metrics=(), engine=sys.argv[1])
    print("compiled", flush=True)
"""


@pytest.mark.thorough
@needs_posix
def test_ctrl_c_stops_an_endless_sweep(engine):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ENDLESS, engine], **pipes) as process:
        try:
            assert process.stdout.readline() == "compiled\n"
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=10)[1]
        finally:
            process.kill()
