"""The optimal values and policy of Gymnasium's slippery 8 x 8 lake."""

import jaxrl_tabular as jt

mdp = jt.from_gymnasium("FrozenLake8x8-v1", discount=0.99)


def study():
    return jt.solve(mdp)


def figure(solution):
    return jt.plot.values(mdp, solution.values, solution.policy)


if __name__ == "__main__":
    figure(study()).figure.savefig("lake_values.png", dpi=100)
