"""What the default metrics add to a million steps of Q-learning."""

from functools import partial

from problems import CLASSICS, classic, garnet, lake, q_learning, slippery_grid
from reporting import in_turns, print_table, ratio

RUNS, STEPS = 128, 1_000_000
PROBLEMS = {
    **{name: partial(classic, name) for name in (*CLASSICS, "CliffWalkingSlippery-v1")},
    "Rainy Taxi": partial(classic, "Taxi-v4", is_rainy=True),
    "Random lake, 12 x 12": lake,
}
DISCOUNTED_ONLY = {
    "Garnet, 200 states": partial(garnet, 200),
    "Garnet, 2,000 states": partial(garnet, 2000),
    "Slippery grid, 30 x 30": partial(slippery_grid, 30),
}


def cost(mdp):
    run = partial(q_learning, mdp, RUNS, STEPS)
    times = in_turns({"alone": partial(run, metrics=()), "scored": run})
    return ratio(times["scored"] / times["alone"])


if __name__ == "__main__":
    rows = [[name, cost(make()), cost(make(discount=1))] for name, make in PROBLEMS.items()]
    rows += [[name, cost(make()), ""] for name, make in DISCOUNTED_ONLY.items()]
    header = ["", "Discount 0.99", "Discount 1"]
    print_table("Time with the default metrics, over that without", header, rows)
