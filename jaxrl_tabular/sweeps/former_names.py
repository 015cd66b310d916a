"""The names by which 0.3.0 knew models from afterstates, so that its sweeps go on.

It described a large one as a function with a transition, and one whose rewards or legal actions
were replaced as lists. A point on such a model has a `former` entry, with what that description
needs beyond the model. The name is worked out only when a sweep from 0.3.0 is met.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.hashing import digest, digest_in_blocks
from jaxrl_tabular.core.numerics import float_type, lookup
from jaxrl_tabular.core.programs import Closure, result_of
from jaxrl_tabular.model.as_given import Built, Replaced, Table
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.storage.choice import from_lists
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.lists import COLUMNS, Lists
from jaxrl_tabular.model.storage.ragged import Ragged
from jaxrl_tabular.records.encoding import Arrays, Encoder, decoded
from jaxrl_tabular.records.recipe import Recipe

_OUTCOMES_IN_A_BLOCK, _INDEX = 2**18, np.int32(0)


class Former(NamedTuple):
    """It has either the first two, or the third."""

    outcome: Any = None  # The description of the function
    program: str | None = None  # Its digest
    reward: Any = None  # Those of the lists, by pair

    def entry(self, own_code: Any, encoded: Encoder) -> dict[str, Any]:
        if self.outcome is None:
            return {"reward": encoded(self.reward)}
        return {"outcome": self.outcome, "code": digest([own_code, self.program])}


def former_of(mdp: MDP) -> Former | None:
    """None if its description is unchanged, or if 0.3.0 had no such model."""
    storage, given = mdp.storage, mdp._given
    if not isinstance(storage, Factored) or len(storage.transition.factors) > 1:
        return None
    if isinstance(given, Replaced):
        return Former(reward=given.reward)
    if storage.is_listed:
        return None
    given = given or Built(*(Table(x, x.dtype) for x in (storage.afterstate, storage.reward)))
    code = tuple(x.array() if isinstance(x, Table) else x for x in given)
    adapter = functools.partial(_outcome, storage.transition.rows)
    outcome = Closure.of(adapter, code, _INDEX, _INDEX, _INDEX)
    return Former(outcome=Encoder({})(outcome), program=outcome.program.digest)


def _outcome(afterstates: int, code: Any, state: Array, action: Array, _: Array) -> Any:
    """It is never run, but must trace to the very program that it did in 0.3.0."""
    reached, reward = (x(state, action) if callable(x) else lookup(x, state, action) for x in code)
    reached = result_of("the afterstate", reached, np.int32)
    successor = jnp.where(reached.astype(jnp.uint32) < afterstates, reached, -1)
    certain = jnp.ones((), float_type())
    return certain, successor, result_of("the reward", reward, float_type()), jnp.bool_(False)


def former_name(mdp: MDP, former: Former) -> str:
    arrays: Arrays = {}
    return _name(Encoder(arrays)(mdp), arrays, former)


def _name(model: dict[str, Any], arrays: Arrays, former: Former) -> str:
    fields = dict(model["fields"])
    if "storage" not in fields:  # It is small, and so is described by its lists now too.
        shape = arrays[fields["reward"]["array"]].shape
        fields["reward"] = Encoder({})(np.broadcast_to(np.asarray(former.reward)[..., None], shape))
    elif former.outcome is None:
        fields |= _as_lists(decoded(fields.pop("storage"), arrays), np.asarray(former.reward))
    else:
        fields["storage"] = _as_function(decoded(fields["storage"], arrays), former.outcome)
        del fields["legal"]
    return digest(model | {"fields": fields})


def _as_lists(storage: Factored, reward: np.ndarray) -> dict[str, Any]:
    states, actions, width = storage.shape
    size = max(_OUTCOMES_IN_A_BLOCK // (actions * width), 1)

    def blocks() -> Iterator[list[np.ndarray]]:
        for first in range(0, states, size):
            part = slice(first, first + size)
            lists = Factored.of(storage.afterstate[part], reward[part], storage.transition).listed()
            yield [np.asarray(lists.padded(x)) for x in COLUMNS]

    return {x: {"array": y} for x, y in zip(COLUMNS, digest_in_blocks(blocks()), strict=True)}


def _as_function(storage: Factored, outcome: Any) -> dict[str, Any]:
    encoded, rewards = Encoder({}), storage.reward[storage.reward > -np.inf]
    sizes = np.abs(rewards[rewards != 0])
    survey = {
        "reward_range": encoded(np.array([rewards.min(), rewards.max()])),
        "least_reward": encoded(sizes.min()) if sizes.size else 0.0,
        "can_terminate": False,
        "valid": True,
    }
    fields = {
        "outcome": outcome,
        "transition": encoded(_with_all_columns(*storage.transition.matrices)),
        "survey": {"class": "jaxrl_tabular:Survey", "fields": survey},
        "used": None,
        "states": storage.shape[0],
        "actions": storage.shape[1],
        "events": 1,
    }
    return {"class": "jaxrl_tabular:Computed", "fields": fields}


def _with_all_columns(matrix: Lists) -> Lists:
    nothing = np.zeros_like(matrix.probability)
    columns = {"reward": nothing, "terminated": nothing.astype(bool)}
    if isinstance(matrix, Ragged):
        return matrix.replace(**columns)
    return from_lists(**{x: matrix.padded(x) for x in COLUMNS[:2]}, **columns)


class Renaming:
    """Between the points of a recipe, and those that 0.3.0 described for the same sweep."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._names = recipe, dict[str, str]()

    def _former_name(self, point: dict[str, Any]) -> str:
        if (key := digest([point["model"], point["former"]])) not in self._names:
            recipe, entry = self._recipe, point["former"]
            reward = decoded(entry.get("reward"), recipe.arrays)
            former = Former(outcome=entry.get("outcome"), reward=reward)
            self._names[key] = _name(recipe.models[point["model"]], recipe.arrays, former)
        return self._names[key]

    def renamed(self, stored: dict[str, Any], own: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """The stored point in today's words, if it is on the model of one of these `own` points."""
        if "former" in stored:
            return stored
        alike = [x for x in own if "former" in x and self._former_name(x) == stored["model"]]
        if not alike:
            return stored
        for point in alike:
            if stored["code"] and stored["code"]["digest"] == point["former"].get("code"):
                return stored | {name: point[name] for name in ("model", "former", "code")}
        return stored | {name: alike[0][name] for name in ("model", "former")}

    def with_points(self, stored: Recipe, points: list[dict[str, Any]]) -> Recipe:
        """The stored recipe with `renamed` points, and with the models that they name."""
        return replace(stored, points=points, models=self._recipe.models | stored.models)

    def in_todays_words(self, stored: Recipe) -> Recipe:
        if len(stored.points) != len(own := self._recipe.points):
            return stored
        return self.with_points(
            stored, [self.renamed(x, [y]) for x, y in zip(stored.points, own, strict=True)]
        )

    def in_former_words(self) -> Recipe:
        """Enough of it for its `name` and its `code_digest`."""

        def described(point: dict[str, Any]) -> dict[str, Any]:
            if "former" not in point:
                return point
            code = point["former"].get("code")
            model = {"model": self._former_name(point)}
            return point | model | ({"code": {"digest": code}} if code else {})

        return replace(self._recipe, points=[*map(described, self._recipe.points)])


def in_the_same_words(recipes: list[Recipe]) -> list[Recipe]:
    """A model that some have under its former name, and others under today's, gets today's."""
    for recipe in list(recipes):
        if own := {digest(x["former"]) + x["model"]: x for x in recipe.points if "former" in x}:
            renaming = Renaming(recipe)
            recipes = [
                renaming.with_points(x, [renaming.renamed(y, own.values()) for y in x.points])
                for x in recipes
            ]
    return recipes
