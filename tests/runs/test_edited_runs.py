"""An edit of a `Run` is either honoured by `resume=`, or refused."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, PlainQ, loop

import jaxrl_tabular as jt

MDP, LEARNER = Model.random(0).mdp(), jt.QLearning()


def trained(steps, learner=LEARNER, **options):
    return jt.train(MDP, learner, steps=steps, metrics="reward", log_points=1, **options)


def rest(run):
    return trained(40, resume=run)


@pytest.mark.parametrize(
    ("name", "edit", "remedy"),
    [
        ("q", lambda q: q + 1, "initial="),
        ("q", lambda q: None, "initial="),
        ("values", lambda values: values[:2], "initial="),
        ("action_probability", lambda _: np.ones(3), "initial="),
        ("weights", lambda _: np.ones(3), "initial="),
        ("diverged", lambda flag: ~flag, "start a new run"),
        ("log_steps", lambda _: (10,), "log_points="),
        ("target", lambda _: "V of the policy", "The learner decides"),
        ("engine", lambda _: "scan", "engine="),
    ],
)
def test_an_edit_that_would_be_ignored_is_refused(name, edit, remedy):
    run = trained(20)

    def edited(run, replace=jt.Run.replace):
        return replace(run, **{name: edit(getattr(run, name))})

    for resume in (
        lambda: rest(edited(run)),
        lambda: rest(edited(run, dataclasses.replace)),
        lambda: rest(pickle.loads(pickle.dumps(edited(run)))),
        lambda: jax.jit(rest)(edited(run)),
        lambda: jax.jit(lambda run: rest(edited(run)))(run),
    ):
        with pytest.raises(ValueError, match=f"{name} was edited.*{remedy}"):
            resume()


def test_an_edit_that_only_traced_numbers_show_gives_nan():
    run = trained(20)
    spoiled = jax.jit(rest)(dataclasses.replace(run, q=run.q + 1))
    assert spoiled.diverged and np.isnan(spoiled.q).all()
    assert np.isnan(spoiled.metrics["reward"][-1])


def test_an_unedited_run_goes_on_wherever_it_has_been():
    run, whole = trained(20), trained(40)
    batch = jax.vmap(lambda seed: trained(20, seed=seed))(jnp.arange(2))
    for same in (
        jax.device_get(run),
        jax.jit(lambda run: run)(run),
        pickle.loads(pickle.dumps(run)),
        jax.tree.map(lambda x: x[0], batch),
        run.replace(q=np.array(run.q)),
        run.replace(q=run.q + 1).replace(q=run.q),
    ):
        np.testing.assert_array_equal(rest(same).q, whole.q)
    resumed = jax.vmap(rest)(batch)
    np.testing.assert_array_equal(resumed.q[0], whole.q)
    assert not resumed.diverged.any()


def test_a_run_that_has_diverged_does_not_pass_for_edited():
    run = trained(20, learner := PlainQ(step_size=np.nan))
    assert np.isnan(run.q).any() and trained(40, learner, resume=run).diverged


def test_an_edit_of_the_memory_or_the_metrics_is_honoured():
    options = {"mdp": loop(0.5), "learner": PlainQ(step_size=0.5), "metrics": "reward"}
    run = jt.train(**options, steps=1)
    edited = run.replace(memory=jnp.full((1, 1), 10.0), metrics={"reward": np.array([7.0])})
    resumed = jt.train(**options, steps=2, resume=edited)
    assert resumed.q == 10 + 0.5 * (1 + 5 - 10) and resumed.metrics["reward"][0] == 7
