"""Q-learning in this library and in its peers, on the same work."""

import functools
import statistics

import learning_peers as peers
from numba_peers import numpy_uniform, q_learning
from problems import CLASSICS, classic, garnet, lake, q_tables
from reporting import in_turns, print_table, ratio, require_alike, spread

import jaxrl_tabular as jt

RUNS, STEPS = 1024, 300_000
NUMBA = {
    "Numba, np.random": peers.from_numba(q_learning(numpy_uniform)),
    "Numba, inlined generator": peers.from_numba(q_learning()),
}

# With how many times fewer steps each one takes. Its rate is the same.
CONTENDERS = {
    "fused": (q_tables, 1),
    "scan": (functools.partial(q_tables, engine="scan"), 20),
    "plain JAX": (peers.plain_jax, 40),
    **{name: (function, 4) for name, function in NUMBA.items()},
}


def compare_peers():
    models = {name: classic(name) for name in CLASSICS}
    models |= {"Random lake, 12 x 12": lake(), "Garnet, 300 states": garnet(300)}
    rows, ratios = {name: [name] for name in CONTENDERS}, {name: [] for name in CONTENDERS}
    for mdp in models.values():
        require_alike({name: run(mdp, RUNS, 7500) for name, (run, _) in CONTENDERS.items()})
        times = in_turns(
            {
                name: functools.partial(run, mdp, RUNS, STEPS // fewer)
                for name, (run, fewer) in CONTENDERS.items()
            }
        )
        for name, (_, fewer) in CONTENDERS.items():
            rows[name].append(spread(RUNS * STEPS / fewer / times[name] / 1e6))
            ratios[name].append(statistics.median(fewer * times[name] / times["fused"]))
    for name, row in rows.items():
        parts = ratios[name][: len(CLASSICS)], ratios[name][len(CLASSICS) :]
        row += [f"{statistics.geometric_mean(part):.1f}" for part in parts]
    header = ["", *models, "Ratio, classic", "Ratio, random"]
    print_table(f"Million steps a second, {RUNS} runs", header, rows.values())


def compare_extremes():
    works = [(name, classic(name), runs, 4_000_000) for runs in (1, 8) for name in CLASSICS]
    rows = []
    for name, mdp, runs, steps in [*works, ("Garnet, 100,000 states", garnet(100_000), 64, 10**6)]:
        contenders = {"fused": q_tables, **NUMBA}
        times = in_turns({k: functools.partial(f, mdp, runs, steps) for k, f in contenders.items()})
        ratios = [ratio(times[peer] / times["fused"]) for peer in NUMBA]
        rows.append([name, str(runs), spread(runs * steps / times["fused"] / 1e6), *ratios])
    header = ["", "Runs", "Million steps a second", *(f"Over {name}" for name in NUMBA)]
    print_table("Few runs, and large tables", header, rows)


def compare_compensation():
    """At this discount, only the smaller step size needs compensated sums."""

    def tables(mdp, size):
        pair, options = (mdp, jt.QLearning(step_size=size)), {"metrics": (), "tables": True}
        jt.sweep(lambda: pair, {}, seeds=256, steps=STEPS, progress=False, **options)

    rows = []
    for name in CLASSICS:
        times = in_turns({x: functools.partial(tables, classic(name), x) for x in (0.1, 0.01)})
        rows.append([name, ratio(times[0.01] / times[0.1])])
    print_table("Time at step size 0.01, over that at 0.1", ["", "Ratio"], rows)


if __name__ == "__main__":
    compare_peers()
    compare_extremes()
    compare_compensation()
