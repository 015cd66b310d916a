"""UCRL2's regret on RiverSwim, and the episodes that PSRL needs on DeepSea as that grows."""

import matplotlib.pyplot as plt
import numpy as np

import jaxrl_tabular as jt


def episodes_to_solve(size, seeds):
    """Until a tenth of all episodes have found the treasure"""
    mdp, most = jt.envs.deep_sea(size), size**3
    neighbours = np.stack([mdp.next_state[:, :, 0]] * 2, axis=1)  # Either action may go either way.
    learner = jt.PSRL(horizon=size, support=neighbours)
    options = {"seeds": seeds, "episodes": most, "log_points": 100, "metrics": ["reward"]}
    reward = jt.sweep(lambda: (mdp, learner), {}, **options)["reward"]
    is_solved = reward > 0.1 * reward["episode"]
    return float(reward["episode"].where(is_solved).min("episode").fillna(np.inf).median())


def study(seeds=16, steps=1_000_000, sizes=(5, 10, 15, 20)):
    river = jt.envs.riverswim_osband(), jt.UCRL2()
    regret = jt.sweep(lambda: river, {}, seeds=seeds, steps=steps, metrics=["regret"])["regret"]
    return regret, {size: episodes_to_solve(size, seeds) for size in sizes}


def figure(results):
    regret, episodes = results
    left, right = plt.figure(figsize=(10, 4), layout="constrained").subplots(1, 2)
    jt.plot.learning_curves(regret, ax=left).set(title="UCRL2 on RiverSwim")
    sizes = np.array(list(episodes))
    right.semilogy(sizes, list(episodes.values()), "o-", label="PSRL")
    right.semilogy(sizes, 2.0**sizes, "--", color="grey", label="random actions, to one treasure")
    right.set(title="DeepSea", xlabel="size", ylabel="episodes to solve")
    right.legend()
    return right


if __name__ == "__main__":
    results = study()
    print(f"Regret {float(results[0][:, -1].mean()):.0f}; episodes by size: {results[1]}")
    figure(results).figure.savefig("exploration.png", dpi=120)
