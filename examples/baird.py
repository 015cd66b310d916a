"""Off-policy TD diverges on Baird's counterexample, and TDC does not (Sutton and Barto, 11.2)."""

import jaxrl_tabular as jt

PROBLEM = {
    "policy": [1] * 7,
    "behaviour": [[6 / 7, 1 / 7]] * 7,
    "features": jt.envs.features.baird(),
    "initial": [1, 1, 1, 1, 1, 1, 10, 1],
    "step_size": 0.005,
}


def study(seeds=200):
    mdp, grid = (
        jt.envs.baird(),
        {"learner": {"TD": jt.LinearTD(**PROBLEM), "TDC": jt.TDC(**PROBLEM, step_ratio=10)}},
    )
    return jt.sweep(
        lambda learner: (mdp, learner),
        grid,
        seeds=seeds,
        steps=5000,
        metrics=["rmspbe"],
        log_points=100,
    )


def findings(results):
    return jt.stats.summary(results["rmspbe"])


def figure(results):
    ax = jt.plot.learning_curves(results["rmspbe"], statistic=jt.stats.median)
    ax.set(yscale="log", ylim=(1e-3, 1e4))
    return ax


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("baird.png", dpi=120)
