"""A sweep that tests run in processes of their own: python studies.py OUT [JSON keywords]."""

import json
import sys
import time

import jax
from oracles import Model, control

import jaxrl_tabular as jt

MODEL = Model.random(3, shape=(12, 3, 3))
GRID = {"learner": [jt.MonteCarloControl], "alpha": [0.1, 0.3, 0.5]}


def study(grid=GRID, model=MODEL, **options):
    mdp, defaults = model.mdp(), {"seeds": 23, "steps": 3000, "log_points": 5, "tables": True}
    return jt.sweep(
        lambda learner, alpha: (mdp, control(learner, alpha)), grid, **defaults | options
    )


def assert_same_bits(found, expected):
    assert set(found.variables) == set(expected.variables)
    for name, variable in expected.variables.items():
        assert variable.identical(found[name].variable), name


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    if cluster := options.pop("cluster", None):
        jax.distributed.initialize(*cluster)
    time.sleep(options.pop("delay", 0))
    jt.save_results(study(**options), sys.argv[1])
