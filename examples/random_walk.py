"""TD(0) against Monte Carlo on the five-state random walk (Sutton and Barto, Example 6.2)."""

import jaxrl_tabular as jt

mdp = jt.envs.random_walk(5)


def study(seeds=1000):
    def setup(learner, alpha):
        return mdp, learner(policy=[0] * mdp.num_states, step_size=alpha, initial=0.5)

    grid = {
        "learner": {"TD(0)": jt.TD, "Monte Carlo": jt.MonteCarloPrediction},
        "alpha": [0.01, 0.02, 0.05, 0.1, 0.15],
    }
    return jt.sweep(setup, grid, seeds=seeds, episodes=100, metrics=["rms_error"], log_points=50)


def findings(results):
    """The error, averaged over the run. TD's best beats Monte Carlo's best."""
    return jt.stats.summary(jt.stats.area_under_curve(results["rms_error"]))


def figure(results):
    return jt.plot.learning_curves(results["rms_error"].sel(alpha=[0.02, 0.05, 0.1]))


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("random_walk.png", dpi=120)
