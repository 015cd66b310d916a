"""TD, GTD2, TDC and TDRC, off-policy on the random walk (Ghiassian et al., 2020)."""

import jaxrl_tabular as jt

mdp = jt.envs.random_walk(5, left_reward=-1, steered=True)
POLICIES = {"policy": [[0.4, 0.6]] * 7, "behaviour": [[0.5, 0.5]] * 7}


def study(seeds=200):
    def setup(features, learner, alpha):
        return mdp, learner(
            **POLICIES, features=jt.envs.features.random_walk(features), step_size=alpha
        )

    grid = {
        "features": ["tabular", "inverted", "dependent"],
        "learner": [jt.LinearTD, jt.GTD2, jt.TDC, jt.TDRC],
        "alpha": [2.0**-n for n in range(7, 0, -1)],
    }
    return jt.sweep(
        setup, grid, seeds=seeds, steps=3000, metrics=["rmspbe"], log_points=range(0, 3000, 20)
    )


def findings(results):
    """The mean error over the run, at each one's best step size. TDRC keeps up with TD."""
    return jt.stats.best_setting(jt.stats.area_under_curve(results["rmspbe"]), "alpha")[
        "estimate"
    ].to_pandas()


def figure(results):
    ax = jt.plot.sensitivity(
        jt.stats.area_under_curve(results["rmspbe"]).sel(features="dependent"), "alpha"
    )
    ax.set(ylim=(0, 0.2), ylabel="mean RMSPBE, dependent features")
    return ax


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("gradient_td.png", dpi=120)
