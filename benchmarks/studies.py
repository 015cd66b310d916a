"""Episodes, drawn MDPs and resuming beside a plain sweep; linear learners beside Numba."""

import functools

import numpy as np
from numba import prange
from numba_peers import inline, parallel, splitmix_uniform
from reporting import in_turns, print_table, ratio, require_alike

import jaxrl_tabular as jt

SEEDS, LEARNER = 1024, jt.QLearning()


def swept(mdp, learner=LEARNER, **options):
    return jt.sweep(lambda: (mdp, learner), {}, seeds=SEEDS, **options)


def garnet(key):
    return jt.envs.garnet(key, 50, 4, 5, discount=0.95)


def pairs(steps):
    """The plain sweep takes as many steps in all, with the same metrics."""
    for name in "frozenlake_8x8", "taxi":
        mdp = getattr(jt.envs, name)()
        episodes = int(swept(mdp, steps=steps, metrics="episodes")["episodes"][:, -1].mean())
        yield (
            f"Episodes, {name}",
            lambda m=mdp, n=episodes: swept(m, episodes=n),
            lambda m=mdp: swept(m, steps=steps),
        )
    half = swept(mdp, steps=steps, resumable=True)
    yield (
        "Resuming, taxi",
        lambda: swept(mdp, steps=2 * steps, log_points=50, resume=half),
        lambda: swept(mdp, steps=steps),
    )
    one = garnet(0)
    yield (
        "A Garnet for each seed",
        lambda: swept(garnet, steps=steps),
        lambda: swept(one, steps=steps),
    )
    noisy = mdp.replace(reward_std=1)
    yield "Noisy rewards, taxi", lambda: swept(noisy, steps=steps), lambda: swept(mdp, steps=steps)


@inline
def pick(u, cumulative):
    index = 0
    while u > cumulative[index] and index < len(cumulative) - 1:
        index += 1
    return index


@parallel
def numba_tdc(next_state, cumulative, reward, ratio, features, steps, corrects):
    """From a uniform behaviour, in an MDP that never ends. Without `corrects` it is TD."""
    (states, count), alpha, discount = features.shape, np.float32(0.01), np.float32(0.95)
    weights = np.zeros((SEEDS, count), np.float32)
    for run in prange(SEEDS):
        w, h, rng = (
            np.zeros(count, np.float32),
            np.zeros(count, np.float32),
            np.uint64(run) << np.uint64(40),
        )
        state = run % states
        for _ in range(steps):
            rng, u = splitmix_uniform(rng)
            action = int(4 * u)
            k = pick(4 * u - action, cumulative[state, action])
            reached, rho = next_state[state, action, k], ratio[state, action]
            delta, expected = reward[state, action, k], np.float32(0)
            for i in range(count):
                delta += w[i] * (discount * features[reached, i] - features[state, i])
            if corrects:
                for i in range(count):
                    expected += h[i] * features[state, i]
                for i in range(count):
                    w[i] += (
                        alpha
                        * rho
                        * (delta * features[state, i] - discount * expected * features[reached, i])
                    )
                    h[i] += alpha * (rho * delta - expected) * features[state, i]
            else:
                for i in range(count):
                    w[i] += alpha * rho * delta * features[state, i]
            state = reached
        weights[run] = w
    return weights


def linear(make, count, steps=50_000):
    mdp, rng = garnet(0), np.random.default_rng(0)
    features = (rng.random((50, count)) / count**0.5).astype(np.float32)
    policy, behaviour = np.tile([0.1, 0.2, 0.3, 0.4], (50, 1)), np.full((50, 4), 0.25)
    learner = make(policy=policy, behaviour=behaviour, features=features)
    lists = (
        np.asarray(mdp.next_state),
        np.cumsum(np.asarray(mdp.probability), 2),
        np.asarray(mdp.reward),
    )
    ratios = (policy / behaviour).astype(np.float32)
    calls = {
        "ours": lambda: swept(mdp, learner, steps=steps, metrics=(), tables=True)["values"].values,
        "numba": lambda: numba_tdc(*lists, ratios, features, steps, make is jt.TDC) @ features.T,
    }
    require_alike({name: call()[..., None] for name, call in calls.items()})
    times = in_turns(calls, 3)
    return ratio(times["numba"] / times["ours"])


def baselines(states, steps=20_000):
    """Million steps a second."""
    mdp = jt.envs.garnet(0, states, 4, 5, discount=0.95)
    off = {
        "policy": np.tile([0.1, 0.2, 0.3, 0.4], (states, 1)),
        "behaviour": np.full((states, 4), 0.25),
    }
    learners = [LEARNER, jt.PolyakAveraging(inner=LEARNER), jt.MaxminQLearning(), jt.DynaQPlus()]
    learners += [jt.OptimisticQLearning(horizon=5), jt.TD(**off), jt.Retrace(**off)]
    calls = {
        type(x).__name__: functools.partial(swept, mdp, x, steps=steps, metrics=())
        for x in learners
    }
    return {
        name: f"{SEEDS * steps / np.median(x) / 1e6:.0f}" for name, x in in_turns(calls, 3).items()
    }


if __name__ == "__main__":
    columns = {}
    for steps in 20_000, 200_000:
        for name, study, plain in pairs(steps):
            times = in_turns({"study": study, "plain": plain}, 3)
            columns.setdefault(name, []).append(ratio(times["study"] / times["plain"]))
    rows = ([name, *cells] for name, cells in columns.items())
    print_table("Time over that of a plain sweep", ["", "20,000 steps", "200,000"], rows)
    counts = 4, 8, 16, 32
    rows = ([x.__name__, *(linear(x, count) for count in counts)] for x in (jt.LinearTD, jt.TDC))
    print_table("Numba's time over ours", ["Features", *map(str, counts)], rows)
    small, large = baselines(50), baselines(1000)
    print_table(
        "Million steps a second",
        ["States", "50", "1,000"],
        ([x, small[x], large[x]] for x in small),
    )
