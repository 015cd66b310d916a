"""How Q-learning's error falls under constant, 1/n and polynomial step sizes."""

import numpy as np

import jaxrl_tabular as jt

mdp = jt.envs.garnet(0, 10, 2, 3, discount=0.9)
STEP_SIZES = {
    "0.1": 0.1,
    "0.01": 0.01,
    "1/n": jt.Polynomial(power=1),
    "1/n^0.8": jt.Polynomial(power=0.8),
    "1/n^0.6": jt.Polynomial(power=0.6),
}


def study(seeds=1000, steps=500_000):
    def setup(step_size):
        return mdp, jt.QLearning(step_size=step_size, behaviour=np.full((10, 2), 0.5))

    options = {"metrics": ["rms_error"], "log_points": np.geomspace(100, steps, 30)}
    return jt.sweep(setup, {"step_size": STEP_SIZES}, seeds=seeds, steps=steps, **options)


def findings(results):
    """The slope over the last decade. A constant step stalls, and 1/n crawls at 1 - discount."""
    late = results["rms_error"].sel(step=slice(int(results["step"][-1]) // 10, None))
    return jt.stats.convergence_rate(late).to_pandas()


def figure(results):
    return jt.plot.learning_curves(results["rms_error"], log=True)


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("step_sizes.png", dpi=120)
