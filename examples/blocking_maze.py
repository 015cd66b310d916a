"""The short way closes after 1,000 steps (Sutton and Barto, Example 8.2)."""

import jaxrl_tabular as jt

LEARNERS = {
    "Dyna-Q": jt.DynaQ(step_size=1, planning_steps=10),
    "Dyna-Q+": jt.DynaQPlus(step_size=1, planning_steps=10, bonus=1e-3),
}


def study(seeds=500):
    results = None
    for wall, steps in ("########.", 1000), (".########", 3000):
        rows = ["........G", "." * 9, "." * 9, wall, "." * 9, "...S....."]
        maze = jt.from_grid(rows, discount=0.95)
        results = jt.sweep(
            lambda learner, maze=maze: (maze, learner),
            {"learner": LEARNERS},
            seeds=seeds,
            steps=steps,
            metrics=["reward"],
            log_points=60,
            resume=results,
            resumable=True,
        )
    return results


def findings(results):
    """Goals reached so far. Dyna-Q+ looks for a new way sooner."""
    return results["reward"].mean("seed").sel(step=[1000, 2000, 3000]).to_pandas()


def figure(results):
    return jt.plot.learning_curves(results["reward"])


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("blocking_maze.png", dpi=120)
