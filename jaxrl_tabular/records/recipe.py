"""All that decides a sweep's numbers, but for its seeds."""

import io
import json
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxrl_tabular.core.files import Npz, write_npz
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.records.encoding import Arrays, difference

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
VERSION_NAME = "jaxrl_tabular_format"
IF_UNCHANGED = "if you have not edited it, pass code_unchanged=True"


def joined_versions(*lists: str) -> str:
    """One list of releases from several."""
    return "; ".join(dict.fromkeys(release for x in lists for release in x.split("; ") if release))


def warn_if_mixed(versions: str) -> None:
    if len({release.partition(",")[0] for release in versions.split("; ")}) > 1:
        logging.getLogger("jaxrl_tabular").warning(
            "These runs are from several releases (%s); the changelog says which runs differ "
            "between them",
            versions,
        )


def require_format(version: Any, subject: Any) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{subject} has format {version}; upgrade jaxrl_tabular, which reads {FORMAT_VERSION}"
        )


@dataclass
class Recipe:
    """Each point has its `labels`, the name of its `model`, its `learner`, `target` and `engine`.

    If it runs a user's code, which can only be named, `code` has the `digest` of its program, and
    the `release` that traced it: another may give another digest for the same code. `versions`
    lists the releases that made runs, each a version of this library and one of JAX.

    A point with an MDP for each seed names its `draw`, and its model is that of seed 0. One that
    went on in a changed model lists its `earlier_models`, each after the step at which it ended.
    One whose model 0.3.0 described otherwise has a `former` entry, which no comparison reads.
    """

    settings: dict[str, Any]
    axes: list[str]
    versions: str
    points: list[dict[str, Any]] = field(default_factory=list)
    models: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    @classmethod
    def from_description(cls, description: Any, **more: Any) -> Self:
        recipe = cls(**description, **more)
        for point in recipe.points:
            if isinstance(point["code"], str):  # Up to 0.2.0, it was the digest alone.
                point["code"] = {"digest": point["code"], "release": recipe.versions}
        return recipe

    def description(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "arrays"}

    @property
    def axis(self) -> str:
        """What its log points count."""
        return "episode" if "episodes" in self.settings else "step"

    def place(self, point: dict[str, Any]) -> tuple[Any, ...]:
        """The point's label on each axis."""
        return tuple(point["labels"][axis] for axis in self.axes)

    def name(self) -> str:
        """A digest that an upgrade does not change."""
        return digest([self.settings, self.axes, [*map(_without_code, self.points)]])

    def code_digest(self) -> str:
        """Of the users' code at all points; empty if there is none."""
        digests = [point["code"] and point["code"]["digest"] for point in self.points]
        return digest(digests) if any(digests) else ""

    def attributes(self) -> dict[str, Any]:
        packed = io.BytesIO()
        write_npz(packed, dict(sorted(self.arrays.items())))
        return {
            VERSION_NAME: FORMAT_VERSION,
            "versions": self.versions,
            "recipe": json.dumps(self.description(), check_circular=False),
            "recipe_arrays": np.frombuffer(packed.getbuffer(), np.uint8),
        }

    @classmethod
    def of(cls, results: "xarray.Dataset") -> Self:
        attributes = getattr(results, "attrs", {})
        if not {VERSION_NAME, "recipe", "recipe_arrays"} <= set(attributes):
            raise ValueError("this is not the result of a sweep, or it has lost its attributes")
        require_format(attributes[VERSION_NAME], "this result")
        packed = io.BytesIO(np.asarray(attributes["recipe_arrays"], np.uint8).tobytes())
        with Npz(packed) as arrays:
            return cls.from_description(json.loads(attributes["recipe"]), arrays=dict(arrays))

    def point_difference(
        self, mine: Any, other: Self, theirs: Any, code_unchanged: bool
    ) -> str | None:
        """How a point of another recipe differs from one of this."""
        old, new = (
            _without_code(point) | {"labels": None, "model": recipe.models[point["model"]]}
            for recipe, point in ((self, mine), (other, theirs))
        )
        found = difference(old, new) or self._code_difference(mine, other, theirs, code_unchanged)
        return _at(mine, found)

    def learner_difference(
        self, mine: Any, other: Self, theirs: Any, code_unchanged: bool
    ) -> str | None:
        """Like `point_difference`, for points whose models may differ."""
        if found := difference(mine["learner"], theirs["learner"], "learner"):
            return found
        old, new = (
            point | {"code": code and code | {"digest": code.get("without_model", code["digest"])}}
            for point, code in ((mine, mine["code"]), (theirs, theirs["code"]))
        )
        if old["model"] == new["model"]:
            return self._code_difference(old, other, new, code_unchanged)
        if not code_unchanged and self._code_difference(old, other, new, False):
            return (
                f"the code of {self._coded_parts(mine)} or a metric has changed, unless the new "
                f"model only makes it trace otherwise; {IF_UNCHANGED}"
            )
        return None

    def _code_difference(
        self, mine: Any, other: Self, theirs: Any, code_unchanged: bool
    ) -> str | None:
        before, now = (
            point["code"] or {"digest": None, "release": recipe.versions}
            for recipe, point in ((self, mine), (other, theirs))
        )
        if before["digest"] == now["digest"]:
            return None
        change = f"the code of {self._coded_parts(mine)}, a metric or the model has changed"
        if before["release"] == now["release"]:
            return change
        if code_unchanged:
            return None
        return (
            f"{change}, unless {now['release']} only traces it otherwise "
            f"than {before['release']} did; {IF_UNCHANGED}"
        )

    def _coded_parts(self, point: dict[str, Any]) -> str:
        """What may hold a user's code, besides the metrics and the model."""
        learner = "a learner" if is_game(point) else point["learner"]["class"].split(":")[1]
        has_function = isinstance(self.settings.get("until"), str)
        return f"{learner}, the function given as until" if has_function else learner

    def difference(self, other: Self, code_unchanged: bool) -> str | None:
        labels = [[point["labels"] for point in recipe.points] for recipe in (self, other)]
        if found := difference(self.settings, other.settings):
            return found
        if found := difference(self.axes, other.axes, "the grid's list of axes"):
            return found
        for name in dict.fromkeys(name for points in labels for point in points for name in point):
            old, new = (
                [*{repr(x.get(name)): x.get(name) for x in points}.values()] for points in labels
            )
            if found := difference(old, new, f"the grid's {name}"):
                return found
        pairs = zip(self.points, other.points, strict=False)
        found_each = (self.point_difference(x, other, y, code_unchanged) for x, y in pairs)
        return next(filter(None, found_each), None) or difference(labels[0], labels[1], "the grid")


def _without_code(point: dict[str, Any]) -> dict[str, Any]:
    bare = point | {"code": None}
    bare.pop("former", None)
    return bare


def is_game(point: dict[str, Any]) -> bool:
    return point["learner"]["class"] == "jaxrl_tabular:Players"


def _at(point: Any, found: str | None) -> str | None:
    return found and (f"at the point {point['labels']}, {found}" if point["labels"] else found)
