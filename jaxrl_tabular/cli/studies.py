"""From the options of `sweep` to its grid and its learners."""

import argparse
import dataclasses
import re
from typing import Any

import numpy as np

import jaxrl_tabular as jt
from jaxrl_tabular.cli.choices import HYPERPARAMETERS, LEARNERS, chosen


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _value(name: str, word: str) -> tuple[Any, Any]:
    """Its label, and itself."""
    whole = name in ("n", "planning_steps", "horizon")
    falling = re.fullmatch(r"1/n(?:(?:\^|\*\*)([\d.]+))?", word.lower().replace(" ", ""))
    try:
        if falling and name in ("step_size", "epsilon", "temperature"):
            return word, jt.Polynomial(power=float(falling[1])) if falling[1] else jt.Harmonic()
        number = int(word) if whole else float(word)
    except ValueError:
        wanted = "whole numbers" if whole else "numbers, such as 0.1,0.3"
        raise ValueError(f"{_flag(name)} takes {wanted}, not {word!r}") from None
    return number, number


def _fields(learner: str) -> set[str]:
    return {field.name for field in dataclasses.fields(getattr(jt, LEARNERS[learner]))}


def _learns_state_values(learner: str) -> bool:
    return issubclass(getattr(jt, LEARNERS[learner]), jt.Prediction)


def grid_of(options: argparse.Namespace) -> dict[str, Any]:
    learners = [chosen("learner", word, LEARNERS) for word in options.learner]
    if options.epsilon and options.temperature:
        raise ValueError("give --epsilon or --temperature, since each is a way to explore")
    for learner in learners:
        if options.until_stable is not None and _learns_state_values(learner):
            raise ValueError(
                f"--until-stable watches greedy actions, and {learner} learns state values only; "
                "leave it out, and set the length with --steps or --episodes"
            )
    grid: dict[str, Any] = {"learner": learners}
    for name, (field, _) in HYPERPARAMETERS.items():
        takers = [learner for learner in LEARNERS if field in _fields(learner)]
        if (words := getattr(options, name)) is None:
            if name == "horizon" and (needy := set(takers) & set(learners)):
                raise ValueError(f"{min(needy)} needs --horizon")
            continue
        if not set(takers) & set(learners):
            raise ValueError(
                f"{_flag(name)} is not for {learners[0]}, but for one such as {takers[0]}"
            )
        values = [_value(name, word) for word in words]
        if any(isinstance(label, str) for label, _ in values):
            values = [(word, value) for word, (_, value) in zip(words, values, strict=True)]
        if len(grid.setdefault(name, dict(values))) < len(values):
            raise ValueError(f"{_flag(name)} repeats a value")
    return grid


def learner_of(mdp: Any, learner: str, **settings: Any) -> Any:
    """A setting that it has no field for is left out. Prediction is of the uniform policy."""
    fields = _fields(learner)
    if "epsilon" in settings:
        settings["exploration"] = jt.EpsilonGreedy(epsilon=settings["epsilon"])
    if "temperature" in settings:
        settings["exploration"] = jt.Softmax(temperature=settings["temperature"])
    if "policy" in fields:
        legal = np.asarray(jt.Task.of(mdp).legal)
        settings["policy"] = legal / legal.sum(axis=1, keepdims=True)
    return getattr(jt, LEARNERS[learner])(**{k: x for k, x in settings.items() if k in fields})
