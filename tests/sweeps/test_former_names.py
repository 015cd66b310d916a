"""Sweeps that 0.3.0 stored on large models from afterstates.

It made the samples by `sweep(2, checkpoint=...)`, with its own `MOST_LISTED` set to 0.
"""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tabular as jt

STORED = Path(__file__).parents[1] / "stored"
FORMS = "tables", "functions", "replaced"
WEATHER = np.array([[0.5, 0.5, 0], [0.25, 0.5, 0.25], [0.125, 0.125, 0.75]])


def saver(form, cost):
    """The action is the next level of two. State 0 cannot afford the second."""

    def afterstate(state, action):
        return jnp.where(state < action, 99, 3 * action + state % 3)

    def reward(state, action):
        return jnp.where(state < action, -jnp.inf, state - cost * action)

    given, pairs = (afterstate, reward), np.indices((6, 2))
    if form != "functions":
        given = np.asarray(afterstate(*pairs), np.int16), np.asarray(reward(*pairs))
    mdp = jt.from_afterstates(*given, np.kron(np.eye(2), WEATHER), discount=0.875, actions=2)
    return mdp.replace(reward=pairs[0] - cost * pairs[1]) if form == "replaced" else mdp


def sweep(seeds, *, steps=50, cost=1.5, forms=FORMS, **options):
    def setup(form):
        return saver(form, cost), jt.QLearning()

    options |= {"metrics": (), "tables": True, "resumable": True, "log_points": [steps]}
    options["code_unchanged"] = jax.__version__ != "0.10.2"  # Another may trace it otherwise.
    return jt.sweep(setup, {"form": list(forms)}, seeds=seeds, steps=steps, **options)


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr("jaxrl_tabular.model.storage.factored.MOST_LISTED", 0)
    monkeypatch.setattr("jaxrl_tabular.sweeps.former_names._OUTCOMES_IN_A_BLOCK", 24)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "checkpoint_1_large_afterstates", tmp_path / "sweep")


@pytest.fixture
def stored():
    return jt.load_results(STORED / "results_1_large_afterstates.nc")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_checkpoint_goes_on_with_more_seeds(has_manifest, folder, stored):
    if not has_manifest:
        (folder / "checkpoint.json").unlink()
    assert sweep(2, checkpoint=folder).attrs["versions"] == stored.attrs["versions"]
    sweep(3, checkpoint=folder)
    np.testing.assert_array_equal(sweep(3, checkpoint=folder).q.sel(seed=[0, 1]), stored.q)


def test_results_resume_and_merge(stored):
    resumed = sweep(2, steps=100, resume=stored)
    np.testing.assert_array_equal(resumed.q, sweep(2, steps=100).q)
    assert not any("earlier_models" in x for x in json.loads(resumed.attrs["recipe"])["points"])
    np.testing.assert_array_equal(jt.merge([stored, sweep([2])]).q, sweep(3).q)


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="an edit looks like JAX's own change")
@pytest.mark.parametrize("form", FORMS)
def test_another_model_is_still_told_apart(form, stored):
    with pytest.raises(ValueError, match="part 1 disagrees"):
        jt.merge([stored.sel(form=[form]), sweep([2], cost=1.25, forms=[form])])


def test_an_action_that_is_legal_again_pays_what_it_did():
    mdp = saver("tables", 1.5)
    again = mdp.replace(legal=np.tile([True, False], (6, 1))).replace(legal=mdp.legal)
    np.testing.assert_array_equal(again.reward, mdp.reward)
