"""n-step TD on the 19-state random walk (Sutton and Barto, Example 7.1)."""

import jaxrl_tabular as jt

mdp = jt.envs.random_walk(19)


def study(seeds=500, lengths=(1, 2, 4, 8, 16, 64)):
    def setup(n, alpha):
        return mdp, jt.NStepTD(policy=[0] * mdp.num_states, n=n, step_size=alpha)

    grid = {"n": lengths, "alpha": [0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0]}
    return jt.sweep(setup, grid, seeds=seeds, episodes=10, metrics=["rms_error"], log_points=10)


def findings(results):
    """The best step size for each n, and its error over the run. An n in between does best."""
    return jt.stats.best_setting(
        jt.stats.area_under_curve(results["rms_error"]), "alpha"
    ).to_pandas()


def figure(results):
    ax = jt.plot.sensitivity(jt.stats.area_under_curve(results["rms_error"]), "alpha")
    ax.set(xscale="linear", ylabel="RMS error, averaged over the run")
    return ax


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("n_step_walk.png", dpi=120)
