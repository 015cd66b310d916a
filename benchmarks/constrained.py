"""`solve_constrained` against the linear program over occupancies, in SciPy's HiGHS.

Arguments pick the rows that contain them, such as `queue` or `"Garnet, 2,000 states, 5"`.
"""

import sys

import numpy as np
import scipy.sparse
from problems import DISCOUNT, SEED, garnet
from reporting import print_table, seconds
from scipy.optimize import linprog

import jaxrl_tabular as jt

PATIENCE = 15  # Seconds for each of HiGHS's methods


def queue(states):
    """A faster service costs more, and so does each customer who waits."""
    length, service = np.arange(states)[:, None], np.array([0.4, 0.7, 1.0])
    chances = np.stack([np.full(3, 0.6), service, 1 - service], axis=1) / 1.6
    next_state = np.clip(length[..., None] + np.array([1, -1, 0]), 0, states - 1)
    return jt.MDP(
        next_state=np.broadcast_to(next_state, (states, 3, 3)),
        probability=np.broadcast_to(chances, (states, 3, 3)),
        reward=-(length / 100 + np.array([0, 0.4, 1.2])),
        discount=DISCOUNT,
    )


def constraints(mdp, count):
    """Random costs. Each limit is halfway from the free optimum's cost to a frugal policy's."""
    costs = np.random.default_rng(SEED).random((count, *mdp.legal.shape))
    policies = jt.solve(mdp).policy, jt.solve(mdp.replace(reward=-costs.sum(axis=0))).policy
    spent = [(costs * np.asarray(jt.occupancy(mdp, x))).sum(axis=(1, 2)) for x in policies]
    return costs, np.mean(spent, axis=0)


def program(mdp, costs, limits):
    """The keywords of `linprog`. The start is scaled up, to keep it clear of the tolerances."""
    states, actions, outcomes = mdp.probability.shape
    chances = np.asarray(mdp.probability, float)
    chances /= chances.sum(axis=2, keepdims=True)
    pairs, shape = np.arange(states * actions), (states, states * actions)
    place = np.ravel(mdp.next_state), pairs.repeat(outcomes)
    arriving = scipy.sparse.csc_array((chances.ravel(), place), shape)
    leaving = scipy.sparse.csc_array((np.ones(len(pairs)), (pairs // actions, pairs)), shape)
    return {
        "c": -(chances * np.asarray(mdp.reward)).sum(axis=2).ravel(),
        "A_ub": costs.reshape(len(costs), -1),
        "b_ub": limits * states,
        "A_eq": leaving - DISCOUNT * arriving,
        "b_eq": np.asarray(mdp.start, float) * states,
    }


def peer(mdp, costs, limits):
    """The seconds and the name of the faster method, and the value if either finished."""
    keywords, results = program(mdp, costs, limits), []
    fastest, name, value = PATIENCE, "neither finished", None
    for method in "highs-ipm", "highs-ds":
        options = {"method": method, "options": {"time_limit": fastest}}
        took = seconds(lambda x=options: results.append(linprog(**keywords, **x)))
        if results[-1].success and took < fastest:
            fastest, name, value = took, method, -results[-1].fun / mdp.num_states
    return fastest, name, value


def row(name, mdp, count):
    costs, limits = constraints(mdp, count)
    found = jt.solve_constrained(mdp, costs, limits)
    ours = np.median([seconds(jt.solve_constrained, mdp, costs, limits) for _ in range(3)])
    theirs, method, value = peer(mdp, costs, limits)
    if value is not None and abs(found.value - value) > found.error_bound + 1e-7 * abs(value):
        sys.exit(f"{name}: the value is {found.value}, and the linear program's is {value}")
    ratio = f"{'over ' if value is None else ''}{theirs / ours:.1f}"
    bound = f"{found.error_bound / abs(found.value):.1e}"
    return name, f"{1e3 * ours:.0f}", str(found.iterations), bound, f"{theirs:.2f}", method, ratio


if __name__ == "__main__":
    models = {"Garnet, 2,000 states": garnet(2000), "queue, 5,000 states": queue(5000)}
    cases = [(f"{name}, {n}", mdp, n) for name, mdp in models.items() for n in (1, 5)]
    print_table(
        "Constrained MDPs",
        ["Model, constraints", "Ours, ms", "Solves", "Relative bound", "HiGHS, s", "By", "Ratio"],
        (row(*x) for x in cases if not sys.argv[1:] or any(y in x[0] for y in sys.argv[1:])),
    )
