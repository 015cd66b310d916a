"""Runs that stop by a rule, against the tables of the same runs at every step without one."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from family import FAMILY, MODEL

import jaxrl_tabular as jt

MDP, STEPS, SEEDS = MODEL.mdp(), 300, 5
LEARNER = jt.QLearning(step_size=0.3, exploration=jt.EpsilonGreedy(epsilon=0.3))
GAME = jt.from_payoffs(np.random.default_rng(0).random((2, 2, 3)), discount=0.8)


def swept(mdp=MDP, learner=LEARNER, **options):
    options = {"seeds": SEEDS, "steps": STEPS, **options}
    return jt.sweep(lambda: (mdp, learner), {}, **options)


def every_table(mdp, learner, **options):
    """[seeds, STEPS + 1, ..., actions]"""
    results = swept(mdp, learner, metrics=(), tables="all", log_points=range(STEPS), **options)
    (tables,) = results.data_vars.values()
    return tables.values


def first_stable_steps(tables, patience):
    found = np.full(len(tables), np.nan)
    for run, policies in enumerate(tables.argmax(axis=-1)):
        for step in range(patience, len(policies)):
            if (policies[step - patience : step] == policies[step]).all():
                found[run] = step
                break
    return found


def assert_stops_when_stable(mdp, learner, patience, **options):
    tables = every_table(mdp, learner, **options)
    expected = first_stable_steps(tables, patience)
    assert (expected > patience).any(), "no run tells a rule that sees nothing from a right one"

    until = jt.StablePolicy(steps=patience)
    results = swept(mdp, learner, until=until, metrics=(), tables=True, **options)

    np.testing.assert_array_equal(results["stopped_at"], expected)
    last = tables[np.arange(len(tables)), np.nan_to_num(expected, nan=STEPS).astype(int)]
    assert next(iter(results.data_vars.values())).values.tobytes() == last.tobytes()


class Own(jt.Learner):
    """It ranks illegal actions first, and now and then learns of another state than its own."""

    def init(self, task, key):
        return jnp.where(task.legal, 0.0, 99.0)

    def act(self, q, observation, key):
        legal = jnp.where(observation.legal, q[observation.state], -jnp.inf)
        return jt.EpsilonGreedy(epsilon=0.5).select(legal, key)

    def update(self, q, step, key):
        pair = jnp.where(step.time == 2, step.next_state, step.state), step.action
        return q.at[pair].set(jnp.round(q[pair] + step.reward))  # Whole numbers often tie.


@pytest.mark.parametrize("engine", ["fused", pytest.param("scan", marks=pytest.mark.thorough)])
def test_a_run_stops_at_the_first_step_that_ends_a_stable_stretch(engine):
    assert_stops_when_stable(MDP, LEARNER, 40, engine=engine, seeds=150)


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [Own(), FAMILY["dyna"][0], FAMILY["synchronous"][0]])
def test_a_learner_stops_when_stable_wherever_it_writes(learner):
    assert not MDP.legal.all()
    assert_stops_when_stable(MDP, learner, 8)


@pytest.mark.thorough
def test_a_game_stops_when_every_player_is_stable():
    assert_stops_when_stable(GAME, [LEARNER, jt.Sarsa(step_size=0.3)], 25)


def test_a_stopped_run_keeps_the_scores_of_its_last_step():
    plain = swept(log_points=range(STEPS))
    results = swept(until=jt.StablePolicy(steps=70), log_points=100)

    stops = results["stopped_at"]
    assert stops.isnull().any() and stops.notnull().any()
    steps = np.minimum(stops.fillna(STEPS), results["step"]).astype(int).reset_coords(drop=True)
    for name in results:
        expected = plain[name].sel(step=steps.rename(step="asked"))
        np.testing.assert_array_equal(results[name], expected)


def is_rich(run):
    return run.table.max() > 1.5


@pytest.mark.thorough
def test_a_function_is_asked_at_the_log_points():
    tables, asked = every_table(MDP, LEARNER), np.arange(0, STEPS + 1, 30)
    says = tables[:, asked].max(axis=(2, 3)) > 1.5
    expected = np.where(says.any(axis=1), asked[says.argmax(axis=1)], np.nan)
    assert len(set(expected)) > 1

    results = swept(until=is_rich, log_points=asked, metrics=(), tables=True)

    np.testing.assert_array_equal(results["stopped_at"], expected)
    last = tables[np.arange(SEEDS), np.nan_to_num(expected, nan=STEPS).astype(int)]
    np.testing.assert_array_equal(results["q"], last)
    options = {"steps": STEPS, "until": is_rich, "log_points": asked, "metrics": ()}
    assert jax.jit(lambda: jt.train(MDP, LEARNER, **options))().stopped_at == expected[0]


@pytest.mark.thorough
def test_train_stops_as_a_sweep_does_and_goes_on_likewise():
    options = {"until": jt.StablePolicy(steps=70)}
    whole = swept(**options, log_points=10, tables=True)

    def trained(seed, steps=STEPS, **more):
        return jt.train(
            MDP, LEARNER, seed=seed, steps=steps, log_points=steps // 30, **options, **more
        )

    runs = jax.jit(jax.vmap(trained))(jnp.arange(SEEDS))
    np.testing.assert_array_equal(runs.stopped_at, whole["stopped_at"])
    np.testing.assert_array_equal(runs.q, whole["q"])
    np.testing.assert_array_equal(runs.metrics["policy_value"], whole["policy_value"])
    for seed in range(SEEDS):
        run = trained(seed, resume=trained(seed, 150))
        np.testing.assert_array_equal(run.stopped_at, whole["stopped_at"][seed])
        np.testing.assert_array_equal(run.metrics["reward"], whole["reward"][seed])

    half = swept(**options, steps=150, log_points=5, resumable=True)
    assert swept(**options, log_points=10, tables=True, resume=half).equals(whole)
    with pytest.raises(ValueError, match="the rule that it began with"):
        swept(resume=half)
    with pytest.raises(ValueError, match="the rule that it began with"):
        jt.train(MDP, LEARNER, steps=2 * STEPS, until=jt.StablePolicy(steps=5), resume=run)


@pytest.mark.thorough
def test_a_derivative_is_that_of_the_steps_that_were_taken():
    def total(step_size, steps, until=None):
        learner = LEARNER.replace(step_size=step_size)
        run = jt.train(MDP, learner, steps=steps, until=until, metrics=())
        return run.values.sum(), run.stopped_at

    slope, step = jax.grad(total, has_aux=True)(0.3, STEPS, jt.StablePolicy(steps=20))

    assert 20 < step < STEPS
    np.testing.assert_allclose(slope, jax.grad(total, has_aux=True)(0.3, int(step))[0], rtol=1e-5)


@pytest.mark.thorough
def test_a_run_that_stops_amid_an_episode_keeps_its_last_whole_one():
    options = {"episodes": 60, "log_points": 60, "metrics": ["episode_return", "steps"]}
    plain, results = swept(**options), swept(**options, until=jt.StablePolicy(steps=20))

    expected = first_stable_steps(every_table(MDP, LEARNER), 20)
    np.testing.assert_array_equal(results["stopped_at"], expected)
    assert not results["capped"].any()
    finished = (plain["steps"].values <= expected[:, None]).sum(axis=1)
    kept = np.minimum(np.arange(60), finished[:, None] - 1)
    returns = np.take_along_axis(plain["episode_return"].values, kept, axis=1)
    np.testing.assert_array_equal(results["episode_return"], returns)


def test_results_with_a_rule_are_saved_merged_repeated_and_counted(tmp_path, caplog):
    options = {"until": jt.StablePolicy(steps=70), "log_points": 100}
    results = swept(**options, checkpoint=tmp_path / "work")
    stops = results["stopped_at"].values
    unstopped = int(np.isnan(stops).sum())

    assert f"{unstopped} of {SEEDS} runs reached the end" in caplog.text
    jt.save_results(results, tmp_path / "saved.nc")
    loaded = jt.load_results(tmp_path / "saved.nc")
    assert jt.merge([loaded.sel(seed=0), results.sel(seed=slice(1, None))]).equals(results)
    assert jt.sweep(**jt.sweep_arguments(loaded)).equals(results)
    assert swept(**options, checkpoint=tmp_path / "work").equals(results)
    with pytest.raises(FileExistsError, match="until was 70, and is now 71"):
        swept(until=jt.StablePolicy(steps=71), log_points=100, checkpoint=tmp_path / "work")
    assert jt.stats.summary(loaded["policy_value"])["unstopped"].item() == unstopped
    middle = jt.stats.median(loaded["stopped_at"])
    assert middle["estimate"] == np.median(np.nan_to_num(stops, nan=np.inf))
    assert np.isnan(jt.stats.mean(loaded["stopped_at"])["estimate"])


def test_stored_runs_with_a_rule_go_on():
    options = {"until": jt.StablePolicy(steps=70), "log_points": 100}
    stored = jt.load_results(Path(__file__).parents[1] / "stored" / "results_1_until.nc")

    resumed, whole = swept(**options, resume=stored), swept(**options)

    assert stored["stopped_at"].count() < whole["stopped_at"].count()
    assert resumed["reward"].reset_coords(drop=True).equals(whole["reward"].reset_coords(drop=True))
    np.testing.assert_array_equal(resumed["stopped_at"], whole["stopped_at"])


def test_a_huge_cap_costs_nothing_once_all_runs_have_stopped():
    results = swept(until=jt.StablePolicy(steps=70), steps=10**15, log_points=100)

    assert results["stopped_at"].max(skipna=False) < 10_000
    assert (results["reward"] == results["reward"][:, 0]).all()


@pytest.mark.parametrize(
    ("learner", "until", "message"),
    [
        (LEARNER, 1000, "until must be a rule"),
        (LEARNER, jt.StablePolicy, "until must be a rule"),
        (LEARNER, lambda run: run.table > 0, "until must give one bool"),
        (LEARNER, lambda run: None, "until must give one bool"),
        (FAMILY["td"][0], jt.StablePolicy(steps=5), "needs a table that ranks actions"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(learner, until, message):
    with pytest.raises(TypeError, match=message):
        jt.train(MDP, learner, steps=10, until=until, metrics=())


def test_a_stable_stretch_has_at_least_one_step():
    with pytest.raises(ValueError, match="steps must be at least 1"):
        jt.StablePolicy(steps=0)
