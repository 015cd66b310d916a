"""Planning speeds learning up in a maze (Sutton and Barto, Example 8.1)."""

import jaxrl_tabular as jt

mdp = jt.envs.dyna_maze()


def study(seeds=500, planning=(0, 5, 50)):
    def setup(planning_steps):
        return mdp, jt.DynaQ(planning_steps=planning_steps, step_size=0.1)

    grid = {"planning_steps": planning}
    return jt.sweep(setup, grid, seeds=seeds, steps=5000, metrics=["episodes"])


def steps_per_episode(results):
    """Between each log point and the one before."""
    return results["step"].diff("step") / results["episodes"].mean("seed").diff("step")


if __name__ == "__main__":
    print("Steps per episode. The shortest path has 14, and exploring adds a few.\n")
    print(steps_per_episode(study()).isel(step=slice(3, None, 4)).to_pandas().T.round(1))
