"""Posterior sampling against optimism on RiverSwim (Osband, Russo and Van Roy, 2013)."""

import jaxrl_tabular as jt

HORIZON = 20
mdp = jt.envs.riverswim_osband(discount=1)
LEARNERS = {
    "PSRL": jt.PSRL(horizon=HORIZON),
    "UCBVI": jt.UCBVI(horizon=HORIZON),
    "UCBVI, a tenth of the bonus": jt.UCBVI(horizon=HORIZON, bonus=0.1),
}


def study(seeds=64, episodes=10_000):
    grid = {"learner": LEARNERS}
    return jt.sweep(lambda learner: (mdp, learner), grid, seeds=seeds, steps=episodes * HORIZON)


if __name__ == "__main__":
    print("Total regret. Each levels off, but optimism pays far more unless its bonus is tuned.\n")
    print(study()["regret"].mean("seed").isel(step=slice(4, None, 5)).to_pandas().round())
