"""An MDP for each seed, episodes as the axis, noisy rewards, going on, and halving."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from oracles import Model, loop
from scipy import stats

import jaxrl_tabular as jt

LAKE, LEARNER = jt.envs.frozenlake_4x4(), jt.QLearning(step_size=0.3)
GRID = {"alpha": [0.2, 0.3]}


def on_the_lake(alpha):
    return LAKE, jt.QLearning(step_size=alpha)


def garnet(key):
    return jt.envs.garnet(key, 6, 2, 3, discount=0.8)


def bandit(means, **options):
    ones = np.ones((1, len(means), 1), int)
    lists = {"next_state": 0 * ones, "probability": ones, "terminated": ones}
    return jt.MDP(**lists, reward=jnp.asarray(means)[None], discount=1, **options)


def assert_same(first, second, names=("q", "regret", "reward")):
    for name in names:
        assert first[name].values.tobytes() == second[name].values.tobytes(), name


# An MDP for each seed


@pytest.mark.thorough
def test_each_seed_has_the_mdp_of_its_key_at_every_point():
    def setup(alpha):
        return lambda key: garnet(key), jt.QLearning(step_size=alpha)

    results = jt.sweep(setup, GRID, seeds=[70, 3, 5], steps=500, tables=True)
    assert results["optimal_value"].dims == ("alpha", "seed")
    for seed in 70, 3, 5:
        mdp = garnet(jax.random.key(seed))
        run = jt.train(mdp, LEARNER, seed=seed, steps=500)
        own = results.sel(alpha=0.3, seed=seed)
        np.testing.assert_array_equal(own["q"], run.q)
        np.testing.assert_allclose(own["regret"], run.metrics["regret"], rtol=1e-5)
        best = Model.of(mdp, 0.8).optimal_values().mean()
        np.testing.assert_allclose(results["optimal_value"].sel(seed=seed), best, rtol=1e-5)
    np.testing.assert_array_equal(jt.train(garnet, LEARNER, seed=5, steps=500).q, run.q)
    assert jt.merge([results.sel(seed=70), results.sel(seed=[3, 5])]).equals(results)
    with pytest.raises(TypeError, match="the function that draws"):
        jt.sweep(**jt.sweep_arguments(results))


@pytest.mark.thorough
def test_a_draw_may_use_numpy_and_may_be_traced():
    def draw(key):
        return loop(
            0.5, float(np.random.default_rng(np.asarray(jax.random.key_data(key))).random())
        )

    results = jt.sweep(lambda: (draw, LEARNER), {}, seeds=3, steps=4, metrics="reward")
    wanted = [4 * np.random.default_rng([0, seed]).random() for seed in range(3)]
    np.testing.assert_allclose(results["reward"][:, -1], wanted, rtol=1e-6)
    mapped = jax.vmap(lambda seed: jt.train(garnet, LEARNER, seed=seed, steps=50, metrics=()).q)
    plain = jt.train(garnet(1), LEARNER, seed=1, steps=50, metrics=())
    np.testing.assert_allclose(mapped(jnp.arange(2))[1], plain.q, rtol=1e-6)


def test_a_bad_draw_is_named():
    def sometimes_wrong(key):
        chance = jnp.where(jax.random.key_data(key)[1] == 4, 0.7, 1.0).reshape(1, 1, 1)
        return jt.MDP(next_state=[[[0]]], probability=chance, reward=[[1]], discount=0.5)

    rng = np.random.default_rng(0)
    for draw, message in (
        (sometimes_wrong, r"(?s)sum to 0.69.*seed 4"),
        (lambda _: loop(0.5, rng.random()), "two MDPs for one key"),
        (
            lambda key: jt.envs.forest(3 + int(jax.random.key_data(key)[1])),
            "differ in their shapes",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            jt.sweep(lambda draw=draw: (draw, LEARNER), {}, seeds=6, steps=1, metrics=())


# Episodes


@pytest.mark.parametrize(
    "make", [jt.QLearning, pytest.param(jt.SarsaLambda, marks=pytest.mark.thorough)]
)
def test_a_run_of_episodes_is_the_run_of_as_many_steps(make, engine, monkeypatch):
    options = {"engine": engine, "tables": True, "metrics": ["reward", "steps", "episode_length"]}

    def setup():
        return LAKE, make(initial=1)

    monkeypatch.setenv("JAXRL_TABULAR_THREADS", "1")  # So that runs wait for a lane
    results = jt.sweep(setup, {}, seeds=45, episodes=30, log_points=30, **options)
    assert results["steps"].dims == ("seed", "episode") and not results["capped"].any()
    np.testing.assert_array_equal(results["episode_length"].cumsum("episode"), results["steps"])
    assert len(np.unique(results["steps"][:, -1])) > 20
    for seed in 0, 44:
        ends = results["steps"][seed].values.astype(int)
        plain = jt.train(*setup(), seed=seed, steps=ends[-1], log_points=ends, metrics="episodes")
        np.testing.assert_array_equal(plain.metrics["episodes"], np.arange(1, 31))
        np.testing.assert_array_equal(plain.q, results["q"][seed])


def test_an_episodes_return_is_its_own_whatever_the_log_points():
    def run(seed, log_points):
        return jt.train(
            jt.envs.cliff(), LEARNER, seed=seed, episodes=12, log_points=log_points
        ).metrics

    each, some = run(1, 12), jax.vmap(lambda seed: run(seed, [5]))(jnp.arange(2))
    np.testing.assert_array_equal(each["episode_return"], np.diff(each["reward"], prepend=0))
    np.testing.assert_array_equal(some["episode_return"][1], each["episode_return"][[4, 11]])


def test_a_run_that_cannot_finish_is_capped_and_counted(caplog, tmp_path):
    own = ["steps", "episode_return", {"one": lambda run: 1}]
    results = jt.sweep(lambda: (LAKE, LEARNER), {}, seeds=45, episodes=10, steps=75, metrics=own)
    free = jt.sweep(lambda: (LAKE, LEARNER), {}, seeds=45, episodes=10, metrics=own)
    late = free["steps"] > 75
    assert (
        5 < (capped := int(late[:, -1].sum())) < 40
        and f"{capped} of 45 runs did not" in caplog.text
    )
    np.testing.assert_array_equal(results["capped"], late[:, -1])
    for name in "steps", "episode_return", "one":
        np.testing.assert_array_equal(results[name], free[name].where(~late))
    summary = jt.stats.summary(results["episode_return"])
    assert summary["capped"].item() == capped and np.isnan(summary["mean"].item())
    jt.save_results(results, tmp_path / "saved.nc")
    assert jt.merge([jt.load_results(tmp_path / "saved.nc")]).equals(results)
    assert jt.plot.learning_curves(results["episode_return"]).get_xlabel() == "episode"


@pytest.mark.thorough
def test_a_derivative_passes_through_episodes():
    def q(alpha):
        learner = jt.QLearning(step_size=alpha)
        return jt.train(bandit([2.0]), learner, episodes=3, steps=5, metrics=(), log_points=1).q[
            0, 0
        ]

    np.testing.assert_allclose(jax.grad(q)(0.5), 2 * 3 * 0.5**2, rtol=1e-6)


@pytest.mark.parametrize(
    ("mdp", "learner", "options", "message"),
    [
        (loop(0.5), LEARNER, {"episodes": 3}, "no episode of this MDP ever ends"),
        (LAKE, jt.SynchronousQLearning(), {"episodes": 3}, "has no episodes"),
        (LAKE, LEARNER, {}, "steps= or episodes="),
        (LAKE, LEARNER, {"steps": 3, "metrics": "episode_return"}, "for runs with episodes="),
        (LAKE, LEARNER, {"episodes": 3, "steps": 2**31}, "steps must be at most"),
    ],
)
def test_episodes_that_cannot_be_counted_are_refused(mdp, learner, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jt.train(mdp, learner, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        jt.sweep(lambda: (mdp, learner), {}, seeds=1, **options)


# Noisy rewards


def test_noise_is_normal_and_leaves_the_means_to_the_planner(tmp_path):
    mdp = bandit([1.0, -1.0], reward_std=[[2, 0]])
    jt.save_mdp(mdp, tmp_path / "noisy.npz")
    mdp = jt.load_mdp(tmp_path / "noisy.npz").replace(time_limit=1).replace(start=0)
    noisy, certain = (jt.rollout(mdp, [a], episodes=20_000).returns[:, 0] for a in (0, 1))
    assert stats.kstest(noisy, stats.norm(1, 2).cdf).pvalue > 0.01 and (certain == -1).all()
    np.testing.assert_array_equal(jt.solve(mdp).q, [[1, -1]])
    env = jt.to_gymnasium(mdp)
    env.reset(seed=0)
    assert abs(np.std([env.step(0)[1] for _ in range(2000)]) - 2) < 0.15
    for wrong, message in (-1, "at least 0"), (np.ones(2), r"shape \(1, 2\)"):
        with pytest.raises(ValueError, match=message):
            mdp.replace(reward_std=wrong)


@pytest.mark.thorough
def test_noise_has_the_same_bits_on_both_engines_and_misleads_no_model():
    model = Model.random(3, discount=0.7, time_limit=None)
    mdp = model.mdp().replace(reward_std=1)
    learner = jt.DynaQ(step_size=0.002, behaviour=model.uniform_policy())
    scan, fused = (
        jt.train(mdp, learner, steps=300, engine=x, metrics=()) for x in ("scan", "fused")
    )
    np.testing.assert_array_equal(scan.q, fused.q)
    assert jt.train(mdp, learner, steps=400_000).metrics["value_error"][-1] < 0.15


# Going on


@pytest.mark.parametrize("unit", ["steps", "episodes"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(unit, monkeypatch):
    whole = jt.train(LAKE, LEARNER, seed=3, **{unit: 400}, log_points=4)
    half = jt.train(LAKE, LEARNER, seed=3, **{unit: 200}, log_points=2)

    def rest(run):
        return jt.train(LAKE, LEARNER, **{unit: 400}, log_points=4, resume=run)

    with compilations(monkeypatch, traces=False) as compiled:
        plain = rest(half)
    assert not compiled
    for run in plain, jax.jit(rest)(half):
        assert run.log_steps == whole.log_steps
        np.testing.assert_array_equal(run.q, whole.q)
        np.testing.assert_allclose(run.metrics["rms_error"], whole.metrics["rms_error"], rtol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, plain.metrics, whole.metrics)


def test_a_selection_of_a_saved_sweep_goes_on(tmp_path, monkeypatch, steps_taken):
    grid, options = {"alpha": [0.001, 0.2, 0.3]}, {"tables": True, "log_points": [300, 600]}
    whole = jt.sweep(on_the_lake, grid, seeds=40, steps=1000, **options)
    jt.save_results(
        jt.sweep(on_the_lake, grid, seeds=40, steps=600, resumable=True, **options),
        tmp_path / "half.nc",
    )
    half, seeds = (
        jt.load_results(tmp_path / "half.nc").sel(alpha=[0.3, 0.2]),
        list(range(39, 0, -1)),
    )
    steps_taken.clear()
    with compilations(monkeypatch, traces=False) as compiled:
        rest = jt.sweep(on_the_lake, GRID, seeds=seeds, steps=1000, resume=half, **options)
    assert not compiled and sum(steps_taken) == 2 * 39 * 400
    assert_same(rest, whole.sel(alpha=[0.2, 0.3], seed=seeds))
    assert_same(rest, jt.sweep(**jt.sweep_arguments(rest)))
    listed = jt.sweep(
        on_the_lake,
        [{"alpha": 0.3}],
        seeds=[7],
        steps=1000,
        resume=half.where(half.seed == 7, drop=True).sel(seed=7),
        **options,
    )
    assert_same(listed, whole.sel(alpha=[0.3], seed=[7]))


def test_runs_go_on_in_a_changed_mdp():
    learner, options = jt.QLearning(step_size=0.5), {"metrics": "reward", "log_points": 1}
    first = jt.sweep(lambda: (loop(0.5), learner), {}, seeds=2, steps=1, resumable=True, **options)
    second = jt.sweep(
        lambda: (loop(0.5, 3), learner), {}, seeds=2, steps=2, resume=first, tables=True, **options
    )
    run = jt.train(loop(0.5, 3), learner, steps=2, resume=jt.train(loop(0.5), learner, steps=1))
    np.testing.assert_array_equal(second["reward"], [[1, 4]] * 2)
    assert second["q"][0].item() == run.q.item() == 0.5 + 0.5 * (3 + 0.25 - 0.5)
    with pytest.raises(ValueError, match="changed MDP"):
        jt.sweep_arguments(second)


@pytest.mark.parametrize(
    ("mdp", "learner", "changes", "message"),
    [
        (LAKE, jt.Sarsa(step_size=0.3), {}, "another learner"),
        (LAKE, jt.QLearning(step_size=0.4), {}, "another learner"),
        (LAKE.replace(discount=0.9), LEARNER, {}, "same states, legal actions and discount"),
        (jt.envs.frozenlake_8x8(), LEARNER, {}, "same states, legal actions and discount"),
        (LAKE, LEARNER, {"steps": 10}, "must be more than 10"),
        (LAKE, LEARNER, {"episodes": 30}, "made by steps"),
        (LAKE, LEARNER, {"metrics": ["reward", "rms_error"]}, "metrics that it began with"),
        (LAKE, LEARNER, {"metrics": ()}, "metrics that it began with"),
    ],
)
def test_what_cannot_go_on_is_refused(mdp, learner, changes, message):
    options = {"steps": 10, "metrics": "reward"}
    results = jt.sweep(lambda: (LAKE, LEARNER), {}, seeds=1, resumable=True, **options)
    run, options = jt.train(LAKE, LEARNER, **options), options | {"steps": 20} | changes
    with pytest.raises(ValueError, match=message):
        jt.train(mdp, learner, resume=run, **options)
    with pytest.raises(ValueError, match=message):
        jt.sweep(lambda: (mdp, learner), {}, seeds=1, resume=results, **options)


def test_results_that_lack_a_run_say_so():
    options = {"steps": 10, "metrics": "reward"}
    results = jt.sweep(on_the_lake, GRID, seeds=2, resumable=True, **options)
    for resume, message in (
        (results.drop_vars("run_state"), "resumable=True"),
        (results.sel(seed=[0]), "lack the seed 1"),
        (results.sel(alpha=0.2), "lack the point"),
        (results.isel(step=slice(3)), "not along step"),
    ):
        with pytest.raises(ValueError, match=message):
            jt.sweep(on_the_lake, GRID, seeds=2, resume=resume, **options | {"steps": 20})


@pytest.mark.parametrize("kept", [True, False])
def test_a_checkpoint_is_given_more_steps(tmp_path, steps_taken, monkeypatch, kept):
    monkeypatch.setattr("jaxrl_tabular.sweeps.execution._MOST_STATE_BYTES", kept * 2**30)

    def study(steps, **options):
        steps_taken.clear()
        return jt.sweep(on_the_lake, GRID, seeds=40, steps=steps, tables=True, **options)

    whole = study(900, log_points=[150, 300, 600])
    study(300, log_points=2, checkpoint=tmp_path)
    study(600, log_points=1, checkpoint=tmp_path)
    assert sum(steps_taken) == 80 * (300 if kept else 600)
    for new in (300 if kept else 600), 0:
        assert_same(study(900, log_points=1, checkpoint=tmp_path), whole)
        assert sum(steps_taken) == 80 * new


def test_points_without_labels_are_never_confused():
    def study(mdps, steps, **options):
        points = [{"mdp": mdp} for mdp in mdps]
        return jt.sweep(
            lambda mdp: (mdp, LEARNER), points, seeds=1, steps=steps, metrics="reward", **options
        )

    one, two = loop(0.5), loop(0.5, 2)
    first = study([one, two], 1, resumable=True)
    assert study([two], 2, resume=first.sel(point=[1]))["reward"][0, 0, -1] == 4
    for mdps, resume in ([two], first), ([two, one], first), ([one, two], first.sel(point=[1])):
        with pytest.raises(ValueError, match="do not tell which run"):
            study(mdps, 2, resume=resume)


@pytest.mark.thorough
def test_an_edit_is_noticed_in_a_changed_mdp_and_in_a_plain_draw(tmp_path):
    def study(mdp, steps, number=0, **options):
        metrics = {"x": lambda run: run.table.max() + number}
        return jt.sweep(
            lambda: (mdp, LEARNER), {}, seeds=2, steps=steps, metrics=metrics, **options
        )

    first = study(loop(0.5), 1, resumable=True)
    assert study(loop(0.5, 2), 2, resume=first).sizes["step"] == 2
    with pytest.raises(ValueError, match="a metric has changed"):
        study(loop(0.5, 2), 2, 1000, resume=first)

    def listed(*rewards):
        return lambda key: loop(0.5, rewards[int(jax.random.key_data(key)[1])])

    assert study(listed(1, 2), 1, checkpoint=tmp_path).equals(
        study(listed(1, 2), 1, checkpoint=tmp_path)
    )
    with pytest.raises(FileExistsError, match="MDP of seed 1 has changed"):
        study(listed(1, 3), 1, checkpoint=tmp_path)


def test_a_capped_run_stays_marked_when_it_goes_on(tmp_path):
    short, options = {"episodes": 4, "steps": 2}, {"metrics": "steps", "log_points": 4}
    run = jt.train(mdp := bandit([1.0]), LEARNER, **short, **options)
    assert jt.train(mdp, LEARNER, episodes=8, resume=run, **options).capped
    options |= {"seeds": 1, "checkpoint": tmp_path}
    first = jt.sweep(lambda: (mdp, LEARNER), {}, resumable=True, **short, **options)
    second = jt.sweep(lambda: (mdp, LEARNER), {}, episodes=8, resume=first, **options)
    np.testing.assert_array_equal(second["steps"], [[1, 2, np.nan, np.nan, 6, 8]])
    assert second["capped"].all()


def test_axes_may_have_the_names_that_episodes_use():
    grid = {"capped": [False, True], "episode": [10, 20]}
    results = jt.sweep(lambda **_: (loop(0.5), LEARNER), grid, seeds=2, steps=2, metrics="reward")
    table = jt.stats.summary(jt.stats.area_under_curve(results["reward"]))
    assert table[["capped", "episode"]].values.tolist() == [
        [x, y] for x in (0, 1) for y in (10, 20)
    ]
    with pytest.raises(ValueError, match="uses the name"):
        jt.sweep(lambda **_: (LAKE, LEARNER), grid, seeds=2, episodes=2, metrics="reward")


# Halving


def test_halving_finds_the_best_arm_in_few_steps(steps_taken):
    grid = {"mean": {f"arm {i}": i / 4 for i in (3, 0, 7, 1, 5, 2, 6, 4)}}
    search = jt.successive_halving(
        lambda mean: (bandit([mean], reward_std=1), LEARNER),
        grid,
        seeds=8,
        steps=400,
        metric="reward",
    )
    assert search.winner == {"mean": 1.75} and search.score["mean"] == "arm 7"
    assert [(x.sizes["point"], x["step"][-1]) for x in search.rounds] == [
        (8, 100),
        (4, 200),
        (2, 400),
    ]
    assert sum(steps_taken) == 8 * (800 + 400 + 400 + 400)
    assert search.score["low"] < 700 < search.score["high"] and search.results["seed"].min() == 8


def test_halving_drops_no_point_for_a_tie(caplog):
    grid = {"mean": [1.0, 1.0 + 2**-30, 1.0 + 2**-29, 0.0]}
    search = jt.successive_halving(
        lambda mean: (bandit([mean]), LEARNER), grid, seeds=2, steps=4, metric="reward"
    )
    assert search.rounds[-1].sizes["point"] == 3 and "3 points tie" in caplog.text


@pytest.mark.thorough
def test_halving_on_pure_noise_reports_no_gain():
    mdp, held_out, flattered = bandit([0.0], reward_std=1), [], []

    def noise(run):
        bits = jax.lax.bitcast_convert_type(run.table[0, 0], jnp.int32)
        return jax.random.normal(jax.random.key(bits))

    for first in range(0, 240, 8):
        search = jt.successive_halving(
            lambda alpha: (mdp, jt.QLearning(step_size=alpha)),
            {"alpha": np.linspace(0.1, 0.9, 16)},
            seeds=range(first, first + 4),
            steps=16,
            metric=noise,
            higher_is_better=True,
            factor=4,
        )
        held_out.append(search.score["estimate"].item())
        flattered.append(search.rounds[-1]["noise"][..., -1].mean("seed").max().item())
    assert abs(np.mean(held_out)) < 0.25 < 0.35 < np.mean(flattered)
