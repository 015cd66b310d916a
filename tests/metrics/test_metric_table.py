"""One entry of the table is all that a built-in metric takes."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from oracles import loop

import jaxrl_tabular as jt
from jaxrl_tabular.metrics.table import TABLE, Metric, Need
from jaxrl_tabular.stats.recording import meaning_of

OPTIONS = {"steps": 4, "log_points": 2}


@pytest.fixture
def added(monkeypatch):
    def mixture(run):
        return run.totals.reward + run.errors.largest

    metric = Metric("mixture", "", mixture, Need.REWARD | Need.EXACT_TABLE, higher_is_better=False)
    monkeypatch.setitem(TABLE, metric.name, metric)


def test_an_entry_gets_what_it_needs_in_train_and_sweep(added):
    mdp, learner = loop(0.5), jt.QLearning(step_size=1.0)
    # Each step pays 1, and halves the distance from Q* = 2.
    expected = [2 + 2 / 2**2, 4 + 2 / 2**4]

    def trained(learner):
        return jt.train(mdp, learner, metrics="mixture", **OPTIONS).metrics["mixture"]

    swept = jt.sweep(lambda: (mdp, learner), {}, seeds=1, metrics="mixture", **OPTIONS)["mixture"]
    for found in trained(learner), jax.jit(trained)(learner), swept.sel(seed=0):
        np.testing.assert_array_equal(found, expected)
    assert meaning_of(swept).higher_is_better is False


def test_an_entry_is_left_out_by_default_and_where_its_needs_are_not_met(added):
    assert "mixture" not in jt.train(loop(0.5), jt.QLearning(), **OPTIONS).metrics
    for learner in jt.ActorCritic(), jt.SynchronousQLearning():
        assert not jt.train(loop(0.5), learner, metrics="mixture", **OPTIONS).metrics


def test_the_table_loads_without_jax():
    script = "import sys, jaxrl_tabular.metrics.table; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
