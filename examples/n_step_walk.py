"""n-step TD on the 19-state random walk (Sutton and Barto, Example 7.1)."""

import jaxrl_tabular as jt

mdp = jt.envs.random_walk(19)


def study(seeds=500, lengths=(1, 2, 4, 8, 16, 64)):
    """1,000 steps are about the book's 10 episodes."""

    def setup(n, alpha):
        return mdp, jt.NStepTD(policy=[0] * mdp.num_states, n=n, step_size=alpha)

    grid = {"n": lengths, "alpha": [0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0]}
    return jt.sweep(setup, grid, seeds=seeds, steps=1000, metrics=["rms_error"], log_points=10)


if __name__ == "__main__":
    print("RMS error, averaged over the run. An n between the extremes does best.\n")
    print(study()["rms_error"].mean(["seed", "step"]).to_pandas().round(3))
