"""Value iteration on a 4 x 4 grid, sweep by sweep. Moves cost 1, and the far corner pays 10."""

import jaxrl_tabular as jt

mdp = jt.envs.gould_grid_stand_in()


def study():
    return jt.value_iteration(mdp, iterates=8)


def figure(solution):
    return jt.plot.q_iterates(mdp, solution.iterates)[0]


if __name__ == "__main__":
    figure(study()).figure.savefig("grid_iterates.png", dpi=100)
