"""The names that the command accepts, and the nearest one to a mistake."""

import difflib
import re
from collections.abc import Iterable

LEARNERS = {
    "q-learning": "QLearning",
    "sarsa": "Sarsa",
    "expected-sarsa": "ExpectedSarsa",
    "double-q-learning": "DoubleQLearning",
    "n-step-sarsa": "NStepSarsa",
    "sarsa-lambda": "SarsaLambda",
    "q-lambda": "QLambda",
    "dyna-q": "DynaQ",
    "monte-carlo-control": "MonteCarloControl",
    "differential-q-learning": "DifferentialQLearning",
    "synchronous-q-learning": "SynchronousQLearning",
    "td": "TD",
    "n-step-td": "NStepTD",
    "td-lambda": "TDLambda",
    "monte-carlo-prediction": "MonteCarloPrediction",
    "tree-backup": "TreeBackup",
    "retrace": "Retrace",
    "reinforce": "Reinforce",
    "actor-critic": "ActorCritic",
    "ucbvi": "UCBVI",
    "psrl": "PSRL",
    "ucrl2": "UCRL2",
    "optimistic-q-learning": "OptimisticQLearning",
    "speedy-q-learning": "SpeedyQLearning",
    "maxmin-q-learning": "MaxminQLearning",
    "dyna-q-plus": "DynaQPlus",
}

# For each option that makes an axis: the learner's field that it sets, and its help
HYPERPARAMETERS = {
    "step_size": ("step_size", "numbers, or 1/n or 1/n^0.7 over visits"),
    "epsilon": ("exploration", "for epsilon-greedy exploration"),
    "temperature": ("exploration", "for softmax exploration"),
    "initial": ("initial", "the table's first value"),
    "trace_decay": ("trace_decay", "lambda"),
    "n": ("n", "of an n-step learner"),
    "planning_steps": ("planning_steps", "of dyna-q"),
    "horizon": ("horizon", "of a finite-horizon learner"),
}


def nearest(word: str, choices: Iterable[str]) -> str:
    by_case = {choice.lower(): choice for choice in choices}
    (match,) = difflib.get_close_matches(word.lower(), by_case, n=1, cutoff=0)
    return by_case[match]


def chosen(kind: str, word: str, choices: Iterable[str]) -> str:
    """The choice that `word` spells, whatever its letter case and separators."""

    def plain(name: str) -> str:
        return name[:1].lower() + re.sub("[-_ ]", "", name[1:].lower())

    if not (choices := list(choices)):
        raise ValueError(f"there is no {kind} {word!r}, nor any other")
    if matches := [x for x in choices if x == word] or [
        x for x in choices if plain(x) == plain(word)
    ]:
        return matches[0]
    listed = f", of {', '.join(choices)}" if 1 < len(choices) <= 6 else ""
    raise ValueError(
        f"there is no {kind} {word!r}; the nearest is {nearest(word, choices)!r}{listed}"
    )
