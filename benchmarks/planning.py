"""`solve` beside QuantEcon and mdpsolver, each with its best settings, to one measured error.

python benchmarks/planning.py [--repeats N] [--only PROBLEM]
"""

import argparse
import statistics
import sys

import jax
import numpy as np
from problems import DISCOUNT, SEED, garnet, slippery_grid
from reporting import in_new_process, own_task, peak_megabytes, print_table, seconds

import jaxrl_tabular as jt

ERROR = 1e-3


def lists(mdp):
    """Next states, probabilities and mean rewards in float64, with a leading axis of models."""
    next_state, probability, reward = (
        np.asarray(x).reshape(-1, *x.shape[-3:])
        for x in (mdp.next_state, mdp.probability, mdp.reward)
    )
    probability = probability / probability.sum(-1, keepdims=True, dtype=float)
    return next_state, probability, (probability * reward).sum(-1)


def dense(states=1000, actions=10):
    rng = np.random.default_rng(SEED)
    P = rng.dirichlet(np.ones(states), (states, actions))
    return jt.from_dense(P, rng.random((states, actions)), layout="SAS", discount=DISCOUNT)


PROBLEMS = {
    "Garnet": lambda: garnet(100_000),
    "grid": lambda: slippery_grid(300),
    "maze": lambda: slippery_grid(200, walls=0.2),
    "dense": dense,
    "batch": lambda: jax.vmap(lambda seed: garnet(50, seed))(SEED + np.arange(1000)),
}


class Ours:
    name, settings = "solve", ({},)

    def __init__(self, mdp):
        self.solve = lambda model: jt.solve(model, tolerance=ERROR)
        self.fields = {
            name: np.asarray(x) for name, x in vars(mdp).items() if isinstance(x, jax.Array)
        }
        self.batched = mdp.reward.ndim == 4
        if self.batched:
            self.solve = jax.jit(jax.vmap(self.solve))

    def build(self):
        if self.batched:
            self.model = jax.vmap(lambda fields: jt.MDP(**fields))(self.fields)
        else:
            self.model = jt.MDP(**self.fields)
        jax.block_until_ready(self.model)

    def prepare(self):
        pass

    def run(self):
        solution = jax.block_until_ready(self.solve(self.model))
        assert np.asarray(solution.converged).all()
        return np.asarray(solution.values)


class QuantEcon:
    name = "QuantEcon"
    settings = tuple(
        {"k": k, "epsilon": ERROR * loose} for k in (2, 5, 20, 50) for loose in (2, 20)
    )

    def __init__(self, mdp):
        self.lists = lists(mdp)

    def build(self):
        from quantecon.markov import DiscreteDP
        from scipy import sparse

        self.models = []
        for next_state, probability, reward in zip(*self.lists, strict=True):
            states, actions, outcomes = next_state.shape
            rows = np.arange(states * actions + 1) * outcomes
            P = sparse.csr_matrix(
                (probability.ravel(), next_state.ravel(), rows),
                (states * actions, states),
                copy=True,
            )
            P = P.toarray() if states <= 1000 else P  # Its dense form is the faster one there.
            pairs = np.divmod(np.arange(states * actions), actions)
            self.models.append(DiscreteDP(reward.ravel(), P, DISCOUNT, *pairs))

    def prepare(self):
        pass

    def run(self, **settings):
        return np.array([model.solve("mpi", max_iter=10**6, **settings).v for model in self.models])


class MdpSolver:
    name = "mdpsolver"
    settings = tuple(
        {**method, "tolerance": ERROR * loose}
        for method in (
            *({"parIterLim": k, "parallel": both} for k in (3, 20) for both in (True, False)),
            {"update": "gs", "parIterLim": 20},
            {"algorithm": "vi"},
        )
        for loose in (1, 10)
    )

    def __init__(self, mdp):
        self.lists = [
            [array.tolist() for array in model] for model in zip(*lists(mdp), strict=True)
        ]

    def build(self):
        import mdpsolver

        self.models = [mdpsolver.model() for _ in self.lists]
        for model, (next_state, probability, reward) in zip(self.models, self.lists, strict=True):
            model.mdp(DISCOUNT, reward, tranMatProbs=probability, tranMatColumns=next_state)

    prepare = build  # A solved model starts from its last answer.

    def run(self, **settings):
        for model in self.models:
            model.solve(makeFinalCheck=False, **settings)
        return np.array([model.getValueVector() for model in self.models])


def attempt(solver, settings, exact):
    solver.prepare()
    values = []
    took = seconds(lambda: values.append(solver.run(**settings)))
    return took, np.abs(values[0].reshape(exact.shape) - exact).max()


def best_settings(solver, exact):
    """The fastest of those whose measured error is small enough."""
    times, given_up = {}, []
    for number, settings in enumerate(solver.settings):
        method = {
            name: value for name, value in settings.items() if name not in ("epsilon", "tolerance")
        }
        if method not in given_up:
            took, error = attempt(solver, settings, exact)
            if error <= ERROR:
                times[number] = took
            if error > ERROR or took > 3 * min(times.values()):
                given_up.append(method)
    return solver.settings[min(times, key=times.get)]


def compare(name, repeats):
    mdp = PROBLEMS[name]()
    solvers, rows = [Ours(mdp), QuantEcon(mdp), MdpSolver(mdp)], []
    building = [seconds(solver.build) for solver in solvers for _ in range(2)][1::2]
    first = seconds(solvers[0].run)
    exact = solvers[1].run(k=20, epsilon=1e-9)
    chosen = [best_settings(solver, exact) for solver in solvers]
    results = [
        [attempt(*pair, exact) for pair in zip(solvers, chosen, strict=True)]
        for _ in range(repeats)
    ]
    times, errors = np.transpose(results, (2, 1, 0))
    for solver, settings, built, took, error in zip(
        solvers, chosen, building, times, errors, strict=True
    ):
        median = statistics.median(took)
        rows.append(
            [
                name,
                " ".join([solver.name, *(f"{key}={value}" for key, value in settings.items())]),
                f"{1e3 * median:.0f} ({1e3 * min(took):.0f}-{1e3 * max(took):.0f})",
                f"{median / statistics.median(times[0]):.2f}",
                f"{error.max():.0e}",
                f"{1e3 * built:.0f}",
                f"{first - median:.1f}" if solver is solvers[0] else "",
            ]
        )
    return rows


def memory_of_solving(states):
    """The peak and the model's size, from arrays that the caller drops once they are validated."""
    rng, shape = np.random.default_rng(0), (states, 4, 3)
    mdp = jt.MDP(
        next_state=rng.integers(states, size=shape, dtype=np.int32),
        probability=np.broadcast_to(np.float32([0.5, 0.25, 0.25]), shape).copy(),
        reward=rng.random(shape, np.float32),
        discount=DISCOUNT,
    )
    jt.solve(mdp)
    return peak_megabytes(), sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=[*PROBLEMS, "memory"])
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, Python {sys.version.split()[0]}")
    if options.only in (None, "memory"):
        (own, _), (peak, model) = (in_new_process(memory_of_solving, n) for n in (1000, 10**6))
        row = [f"{model:.0f}", f"{own:.0f}", f"{peak:.0f}", f"{(peak - own) / model:.1f}"]
        header = ["model", "peak for 1,000 states", "peak", "their difference over the model"]
        print_table("MB to validate and solve a million states", header, [row])
    rows = [
        row
        for name in PROBLEMS
        if options.only in (None, name)
        for row in compare(name, options.repeats)
    ]
    header = [
        "problem",
        "solver",
        "ms: median (range)",
        "over solve",
        "error",
        "build, ms",
        "compile, s",
    ]
    print_table(f"To a measured error of {ERROR} at discount {DISCOUNT}", header, rows)


if __name__ == "__main__":
    own_task(globals())
    main()
