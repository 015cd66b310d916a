"""`solve` beside SciPy, QuantEcon and mdpsolver, each at its best settings, to one measured error.

python benchmarks/planning.py [--repeats N] [--larger X] [--only MODEL ...]
"""

import argparse
import itertools
import statistics
import sys
import time

import jax
import numpy as np
from planning_peers import PEERS
from problems import SEED, garnet
from real_models import MODELS, from_mdp
from reporting import in_new_process, own_task, peak_megabytes, print_table, seconds, spread

import jaxrl_tabular as jt

SHARE = 1e-5  # Of each state's value: what the defaults promise
LOOSENESS = "epsilon", "tolerance", "share"


class Ours:
    name, settings = "jaxrl_tabular", ({},)

    def __init__(self, problem):
        self.mdp, self.average = problem.mdp(), problem.discount is None

    def prepare(self):
        pass

    def run(self):
        if self.average:
            return np.atleast_1d(jt.average_reward(self.mdp).gain)
        return np.asarray(jt.solve(self.mdp).values)


def exact_and_allowed(problem):
    """The rewards of each model have one sign, so a state's scale is its value."""
    with jax.enable_x64(True):
        exact = Ours(problem).run() if problem.discount is None else finest(problem.mdp())
    sizes = np.abs(problem.R[np.isfinite(problem.R)])
    return exact, SHARE * np.maximum(np.abs(exact), sizes[sizes > 0].min())


def finest(mdp):
    return np.asarray(jt.policy_iteration(mdp, initial_policy=jt.solve(mdp).policy).values)


def attempt(solver, settings, exact, allowed):
    """The seconds, and the largest error as a share of what is allowed."""
    time.sleep(0.15)  # The threads of BLAS and OpenMP spin for a while after their work.
    values = []
    for _ in range(2):  # The first call of a quick one only warms the caches, or compiles.
        solver.prepare()
        if (took := seconds(lambda: values.append(solver.run(**settings)))) > 2:
            break
    return took, (np.abs(values[0] - exact) / allowed).max()


def method_of(settings):
    return {name: value for name, value in settings.items() if name not in LOOSENESS}


def best_settings(solver, *truth):
    """The fastest of those that are accurate enough, or None."""
    times, given_up = {}, []
    for number, settings in enumerate(solver.settings):
        if (method := method_of(settings)) not in given_up:
            took, error = attempt(solver, settings, *truth)
            if error <= 1:
                times[number] = took
            if not error <= 1 or took > 3 * min(times.values()):
                given_up.append(method)
    return solver.settings[min(times, key=times.get)] if times else None


def on_larger(problem, peer, method, repeats):
    """Our milliseconds and the peer's, by the same method if it still has that."""

    def milliseconds(solver, settings):
        return statistics.median(1e3 * attempt(solver, settings, *truth)[0] for _ in range(repeats))

    truth = exact_and_allowed(problem)
    ours, other = milliseconds(Ours(problem), {}), peer(problem, truth[1])
    other.settings = [x for x in other.settings if method_of(x) == method] or other.settings
    if (settings := best_settings(other, *truth)) is None:
        return f"{ours:.0f}, gave up"
    theirs = milliseconds(other, settings)
    return f"{ours:.0f}, {theirs:.0f}: {theirs / ours:.1f}"


def compare(name, larger, repeats, ratios):
    """A row of the table. The fastest peer's time over ours is added to `ratios`."""
    problem = MODELS[name]()
    truth = exact_and_allowed(problem)
    solvers = [Ours(problem), *(peer(problem, truth[1]) for peer in PEERS)]
    chosen = {solver: best_settings(solver, *truth) for solver in solvers}
    entrants = {solver: settings for solver, settings in chosen.items() if settings is not None}
    turns = [
        {x: 1e3 * attempt(x, entrants[x], *truth)[0] for x in entrants} for _ in range(repeats)
    ]
    times = {solver: [turn[solver] for turn in turns] for solver in entrants}
    own, *others = entrants
    best = min(others, key=lambda solver: statistics.median(times[solver]))
    ratios.append(statistics.median(times[best]) / statistics.median(times[own]))
    shown = (
        f"{key}={value:.2g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in chosen[best].items()
    )
    cells = [spread(times[solver]) if solver in times else "" for solver in solvers]
    row = [name, *cells, " ".join([best.name, *shown]), f"{ratios[-1]:.1f}"]
    if not larger:
        return row
    return [*row, on_larger(MODELS[name](larger), type(best), method_of(chosen[best]), 3)]


def batch(repeats):
    """A thousand small models under `vmap`, against the peers on each in turn."""
    mdps = jax.vmap(lambda seed: garnet(50, seed))(SEED + np.arange(1000))
    solve, sample = jax.jit(jax.vmap(jt.solve)), [garnet(50, SEED + i) for i in range(20)]
    own = [1e3 * seconds(lambda: jax.block_until_ready(solve(mdps))) for _ in range(repeats + 1)][
        1:
    ]
    totals, settings = dict.fromkeys(PEERS, 0.0), {}
    for problem in map(from_mdp, sample):
        truth = exact_and_allowed(problem)
        for peer in PEERS:
            solver = peer(problem, truth[1])
            if peer not in settings:
                settings[peer] = best_settings(solver, *truth)
            totals[peer] += 1e6 / len(sample) * attempt(solver, settings[peer], *truth)[0]
    best = min(totals, key=totals.get)
    cells = [f"{total:.3g}" for total in totals.values()]
    return ["batch", spread(own), *cells, best.name, f"{totals[best] / statistics.median(own):.1f}"]


def memory(name, scale):
    """The megabytes by which building and solving raise the peak, once all is loaded."""
    Ours(MODELS[name](0.01)).run()
    before = peak_megabytes()
    Ours(MODELS[name](scale)).run()
    return peak_megabytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--larger", type=float, default=10, help="0 to leave it out")
    parser.add_argument("--only", nargs="+", choices=[*MODELS, "batch", "memory"])
    options = parser.parse_args()
    wanted = options.only or [*MODELS, "batch", "memory"]
    print(f"JAX {jax.__version__}, Python {sys.version.split()[0]}")
    if "memory" in wanted:
        rows = [
            [name, *(f"{in_new_process(memory, name, scale):.0f}" for scale in (1, 10))]
            for name in ("renewal", "garnet", "protocol")
        ]
        print_table("MB to make, import and solve", ["model", "as it is", "ten times"], rows)
    ratios = []
    rows = itertools.chain(
        (compare(x, options.larger, options.repeats, ratios) for x in MODELS if x in wanted),
        map(batch, [options.repeats] * ("batch" in wanted)),
    )
    header = ["model", Ours.name, *(peer.name for peer in PEERS), "fastest peer", "over ours"]
    header += [f"{options.larger:g} times as large: ours, that peer's"] * bool(options.larger)
    print_table(f"Milliseconds, to {SHARE} of each state's scale", header, rows)
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}")


if __name__ == "__main__":
    own_task(globals())
    main()
