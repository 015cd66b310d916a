"""Every learner on both engines, and three of them beside Numba.

python benchmarks/learners.py [--parts family numba scaling] [--only NAME ...]
"""

import argparse
import functools
import statistics

import jax
import numpy as np
import optax
import reporting
from problems import CLASSICS, classic
from reporting import REPEATS, print_table, require_alike

import jaxrl_tabular as jt

RUNS = 256
PLANNING_STEPS, TRACE_DECAY = 10, 0.9
rates = functools.partial(reporting.rates, runs=RUNS)


def family(mdp):
    """For each learner, its MDP and its table updates in one step."""
    uniform, river = np.full(mdp.legal.shape, 1 / mdp.num_actions), jt.envs.riverswim_osband()
    falling = jt.EpsilonGreedy(epsilon=jt.Linear(start=1, end=0.1, duration=10_000))
    learners = {
        "QLearning": jt.QLearning(),
        "QLearning, behaviour policy": jt.QLearning(behaviour=uniform),
        "Sarsa": jt.Sarsa(),
        "ExpectedSarsa": jt.ExpectedSarsa(),
        "DoubleQLearning": jt.DoubleQLearning(),
        "TD": jt.TD(policy=uniform),
        "SynchronousQLearning": jt.SynchronousQLearning(),
        "QLearning, Softmax": jt.QLearning(exploration=jt.Softmax(temperature=0.1)),
        "ExpectedSarsa, Softmax": jt.ExpectedSarsa(exploration=jt.Softmax(temperature=0.1)),
        "QLearning, UCB": jt.QLearning(exploration=jt.UCB()),
        "QLearning, two schedules": jt.QLearning(
            step_size=jt.Polynomial(power=0.7), exploration=falling
        ),
        "NStepTD": jt.NStepTD(policy=uniform),
        "NStepSarsa": jt.NStepSarsa(),
        "TDLambda": jt.TDLambda(policy=uniform),
        "SarsaLambda": jt.SarsaLambda(trace_decay=TRACE_DECAY),
        "QLambda": jt.QLambda(),
        "DynaQ": jt.DynaQ(planning_steps=PLANNING_STEPS),
        "MonteCarloPrediction": jt.MonteCarloPrediction(policy=uniform),
        "MonteCarloControl": jt.MonteCarloControl(),
        "Reinforce": jt.Reinforce(),
        "ActorCritic": jt.ActorCritic(),
        "ActorCritic, Adam": jt.ActorCritic(optimizer=optax.adam, step_size=0.01),
    }
    updates = {"SynchronousQLearning": mdp.legal.size, "DynaQ": 1 + PLANNING_STEPS}
    goes_on = mdp.replace(terminated=None)
    return {
        **{name: (mdp, learner, updates.get(name, 1)) for name, learner in learners.items()},
        "DifferentialQLearning": (goes_on, jt.DifferentialQLearning(), 1),
        "UCBVI (RiverSwim)": (river, jt.UCBVI(horizon=20), 1),
        "PSRL (RiverSwim)": (river, jt.PSRL(horizon=20), 1),
    }


def ours(mdp, learner, steps, engine="fused"):
    options = {"seeds": RUNS, "steps": steps, "engine": engine, "metrics": (), "tables": True}
    (table,) = jt.sweep(lambda: (mdp, learner), {}, progress=False, **options).data_vars.values()
    return table.values


def compare_family(models, only):
    rows = []
    for name in only or family(models[0]):
        fused, ratios = [], []
        for mdp in models[: 1 if "RiverSwim" in name else None]:
            own, learner, updates = family(mdp)[name]
            found = rates(
                {
                    "fused": functools.partial(ours, own, learner),
                    "baseline": functools.partial(ours, mdp, jt.QLearning()),
                }
            )
            fused.append(found["fused"])
            ratios.append(found["baseline"] / found["fused"] / updates)
        scan = functools.partial(ours, *family(models[0])[name][:2], engine="scan")
        speeds = ", ".join(f"{rate:.3g}" for rate in fused)
        times = "" if "RiverSwim" in name else ", ".join(f"{ratio:.1f}" for ratio in ratios)
        rows.append([name, speeds, times, f"{rates({'scan': scan})['scan']:.2g}"])
    header = ["", "fused", "Time per update, over Q-learning's", "scan, first problem"]
    print_table(f"Million steps a second on {', '.join(CLASSICS)}", header, rows)


def compare_with_numba(models, only):
    import numba_peers as peers
    from learning_peers import from_numba

    loops = {
        "MonteCarloControl": [peers.monte_carlo()],
        "SarsaLambda": [peers.sarsa_lambda(TRACE_DECAY, dense) for dense in (False, True)],
        "DynaQ": [peers.dyna_q(PLANNING_STEPS)],
    }
    rows = []
    for name in (name for name in loops if not only or name in only):
        cells, ratios = [], []
        for mdp in models:
            contenders = {"fused": functools.partial(ours, *family(mdp)[name][:2])}
            for number, loop in enumerate(loops[name]):
                run = functools.partial(from_numba(loop), mdp, RUNS)
                contenders[number] = run
            require_alike({key: run(20_000) for key, run in contenders.items()})
            found = rates(contenders, steps=200_000 if name == "MonteCarloControl" else 40_000)
            own = found.pop("fused")
            ratios.append(own / max(found.values()))
            cells.append(f"{own:.3g} against {max(found.values()):.3g}: {ratios[-1]:.1f}")
        rows.append([name, *cells, f"{statistics.geometric_mean(ratios):.1f}"])
    title = "Million steps a second, against the faster Numba loop"
    print_table(title, ["", *CLASSICS, "Geometric mean"], rows)


def without_tables(mdp, learner, steps):
    jt.sweep(lambda: (mdp, learner), {}, seeds=RUNS, steps=steps, metrics=(), progress=False)


def compare_sizes():
    """The episodes stay the same as states are added, since they never reach the new ones."""
    sizes, rows = (100, 10_000, 100_000), []
    models = [jt.envs.random_walk(size - 2).replace(time_limit=20) for size in sizes]
    for learner in jt.MonteCarloControl(), jt.QLearning():
        contenders = {
            mdp.num_states: functools.partial(without_tables, mdp, learner) for mdp in models
        }
        found = rates(contenders, steps=1_000_000)
        rows.append([type(learner).__name__, *(f"{rate:.3g}" for rate in found.values())])
    print_table("Million steps a second on random walks", ["States", *map(str, sizes)], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = "family", "numba", "scaling"
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME")
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, {RUNS} runs, median of {REPEATS}")
    models = [classic(problem) for problem in CLASSICS]
    if "family" in options.parts:
        compare_family(models, options.only)
    if "numba" in options.parts:
        compare_with_numba(models, options.only)
    if "scaling" in options.parts:
        compare_sizes()


if __name__ == "__main__":
    main()
