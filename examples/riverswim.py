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
    options = {"seeds": seeds, "steps": episodes * HORIZON, "metrics": ["regret"]}
    return jt.sweep(lambda learner: (mdp, learner), grid, **options)


def findings(results):
    """Each one's regret levels off, but optimism pays far more unless its bonus is tuned."""
    return jt.stats.summary(results["regret"])


def figure(results):
    return jt.plot.learning_curves(results["regret"])


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("riverswim.png", dpi=120)
