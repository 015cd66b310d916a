"""Planning speeds learning up in a maze (Sutton and Barto, Example 8.1)."""

import jaxrl_tabular as jt

mdp = jt.envs.dyna_maze()


def study(seeds=500, planning=(0, 5, 50)):
    def setup(planning_steps):
        return mdp, jt.DynaQ(planning_steps=planning_steps, step_size=0.1)

    grid = {"planning_steps": planning}
    return jt.sweep(
        setup, grid, seeds=seeds, episodes=50, log_points=50, metrics=["episode_length"]
    )


def findings(results):
    """Steps per episode. The shortest path has 14, and exploring adds a few."""
    return results["episode_length"].mean("seed").sel(episode=[2, 5, 10, 25, 50]).to_pandas()


def figure(results):
    ax = jt.plot.learning_curves(results["episode_length"], optimum=14)
    ax.set(yscale="log", ylim=(10, 2000))
    return ax


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("dyna_maze.png", dpi=120)
