"""Savings problems from afterstates, beside NumPy on the same factors: time and peak memory.

python benchmarks/afterstates.py [--scale X] [--repeats N] [--no-memory] [--only WORK ...]
"""

import argparse
import statistics
import time
from functools import partial

import jax
import numpy as np
from reporting import in_new_process, own_task, peak_megabytes, print_table, seconds, spread
from scipy import sparse, special

import jaxrl_tabular as jt

SHARE = 1e-5  # Of each value, or of all the probability: the error that everybody must meet
INTEREST, PERSISTENCE, SHOCK = 1.01, 0.9, 0.1
FORMS = {
    "Kronecker": jt.Kronecker,
    "sparse": lambda levels, chain: sparse.kron(sparse.eye_array(levels), chain, "csr"),
}


def tauchen(count):
    """Levels of income whose log follows an AR(1), and their chain."""
    logs = np.linspace(-3, 3, count) * SHOCK / np.sqrt(1 - PERSISTENCE**2)
    edges = np.r_[-np.inf, (logs[1:] + logs[:-1]) / 2, np.inf]
    return np.exp(logs), np.diff(special.ndtr((edges - PERSISTENCE * logs[:, None]) / SHOCK))


class Household:
    """A state is its assets and its income, and an action is the assets that it keeps."""

    def __init__(self, levels, incomes):
        self.assets, (self.income, self.chain) = np.linspace(0.01, 5, levels), tauchen(incomes)
        self.shape = levels, incomes
        self.afterstate = np.tile(
            incomes * np.arange(levels) + np.arange(incomes)[:, None], (levels, 1)
        )

    def utility(self, wage=1.0):
        """[assets, income, kept]"""
        cash = INTEREST * self.assets[:, None] + wage * self.income
        spent = cash[..., None] - self.assets
        return np.where(spent > 0, -1 / np.maximum(spent, 1e-10), -np.inf)

    def mdp(self, utility, transition, discount):
        reward = utility.reshape(self.afterstate.shape)
        return jt.from_afterstates(self.afterstate, reward, transition, discount=discount)

    def greedy(self, utility, discount, values):
        q = utility + discount * (self.chain @ values.T)
        policy = q.argmax(-1)
        return np.take_along_axis(q, policy[..., None], -1)[..., 0], policy

    def destinations(self, policy):
        return policy * self.shape[1] + np.arange(self.shape[1])


class LifeCycle(Household):
    def __init__(self, scale):
        super().__init__(round(120 * scale), 7)
        age = np.arange(60)
        self.wages = 1 + 0.04 * age - 0.0008 * age**2
        self.discounts = 0.97 * (1 - 0.0005 * np.exp(0.09 * age))

    def utilities(self):
        return map(self.utility, self.wages[::-1])

    def models(self, form):
        """From the last age to the first, as the utilities are."""
        transition = FORMS[form](self.shape[0], self.chain)
        ages = zip(self.utilities(), self.discounts[::-1], strict=True)
        return [self.mdp(utility, transition, discount) for utility, discount in ages]

    def induct(self, utilities):
        values, policies = np.zeros(self.shape), []
        for utility, discount in zip(utilities, self.discounts[::-1], strict=True):
            values, policy = self.greedy(utility, discount, values)
            policies.append(policy)
        return values.ravel()


class Savings(Household):
    discount = 0.98

    def __init__(self, scale):
        super().__init__(round(150 * scale), round(100 * scale))
        self.reward = self.utility()

    def model(self, form):
        return self.mdp(self.reward, FORMS[form](self.shape[0], self.chain), self.discount)

    def optimistic(self, sweeps, tolerance):
        """Optimistic policy iteration, until the values change by less than the tolerance."""
        values = np.zeros(self.shape)
        while True:
            later, policy = self.greedy(self.reward, self.discount, values)
            paid = np.take_along_axis(self.reward, policy[..., None], -1)[..., 0]
            going, onward = self.destinations(policy), self.discount * self.chain.T
            for _ in range(sweeps):
                later = paid + (later @ onward).take(going)
            if abs(later - values).max() < tolerance:
                return later.ravel()
            values = later

    def power_iteration(self, policy, tolerance):
        going = self.destinations(policy.reshape(self.shape)).ravel()
        shares = np.full(len(going), 1 / len(going))
        while True:
            kept = np.bincount(going, shares, len(going))
            later = (kept.reshape(self.shape) @ self.chain).ravel()
            if abs(later - shares).sum() < tolerance:
                return later
            shares = later


def first_values(models):
    return np.asarray(jax.block_until_ready(jt.finite_horizon(models[::-1])).values)[0]


def life_cycle_built(scale, form):
    problem = LifeCycle(scale)
    return lambda: first_values(problem.models(form))


def life_cycle(scale, form):
    return partial(first_values, LifeCycle(scale).models(form))


def savings(scale, form):
    mdp = Savings(scale).model(form)
    return lambda: np.asarray(jt.solve(mdp).values)


def distribution(scale, form):
    mdp = Savings(scale).model(form)
    policy = jt.solve(mdp).policy
    return lambda: np.asarray(jt.stationary_distribution(mdp, policy))


WORKS = {x.__name__: x for x in (life_cycle_built, life_cycle, savings, distribution)}


def peers(work, scale):
    """For each method its calls from the loosest to the tightest, and the error of an answer."""
    if work.startswith("life_cycle"):
        problem = LifeCycle(scale)
        utilities = [*problem.utilities()]
        given = problem.utilities if work == "life_cycle_built" else lambda: utilities
        return [[lambda: problem.induct(given())]], relative_error(problem.induct(utilities))
    problem, tolerances = Savings(scale), 10.0 ** -np.arange(1, 10, 0.5)
    if work == "savings":
        calls = [[partial(problem.optimistic, n, x) for x in tolerances] for n in (30, 60, 120)]
        return calls, relative_error(problem.optimistic(200, 1e-10))
    policy = np.asarray(jt.solve(problem.model("Kronecker")).policy)
    exact = problem.power_iteration(policy, 1e-14)
    calls = [partial(problem.power_iteration, policy, x) for x in tolerances]
    return [calls], lambda shares: abs(shares - exact).sum()


def relative_error(exact):
    return lambda values: abs(values / exact - 1).max()


def milliseconds(call, repeats):
    time.sleep(0.15)  # The threads of BLAS spin for a while after their work.
    return [1e3 * seconds(call) for _ in range(repeats + 1)][1:]


def memory(work, scale, form):
    """The megabytes by which building and solving raise the peak, once all is loaded."""
    WORKS[work](0.1, form)()
    before = peak_megabytes()
    WORKS[work](scale, form)()
    return peak_megabytes() - before


def compare(work, scale, repeats):
    methods, error = peers(work, scale)
    accurate = [next(x for x in calls if error(x()) <= SHARE) for calls in methods]
    theirs = min((milliseconds(x, repeats) for x in accurate), key=statistics.median)
    row = [work, spread(theirs)]
    for form in FORMS:
        call = WORKS[work](scale, form)
        if not error(call()) <= SHARE:
            raise SystemExit(f"{work} with a {form} transition has an error of {error(call())}")
        ours = milliseconds(call, repeats)
        row += [spread(ours), f"{statistics.median(theirs) / statistics.median(ours):.2f}"]
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of each grid's length")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    options = parser.parse_args()
    if not options.no_memory:
        rows = (
            [work, *(f"{in_new_process(memory, work, options.scale, x):.0f}" for x in FORMS)]
            for work in options.only
            if work != "life_cycle_built"
        )
        print_table("MB to build and solve", ["work", *FORMS], rows)
    header = ["work", "NumPy", *(x for form in FORMS for x in (form, "NumPy over ours"))]
    rows = (compare(work, options.scale, options.repeats) for work in options.only)
    print_table(f"Milliseconds, to an error of {SHARE}", header, rows)


if __name__ == "__main__":
    own_task(globals())
    main()
