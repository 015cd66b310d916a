"""All that decides a sweep's numbers, but for its seeds."""

import io
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxrl_tabular.records.encoding import Arrays, difference, digest

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
VERSION_NAME = "jaxrl_tabular_format"


def require_format(version: Any, subject: Any) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{subject} has format {version}; upgrade jaxrl_tabular, which reads {FORMAT_VERSION}"
        )


@dataclass
class Recipe:
    """Each point has its `labels`, the name of its `model`, its `learner`, `target` and `engine`.

    If it runs a user's code, which can only be named, `code` is a digest of its program. Another
    version of this library or of JAX may give another digest for the same code.
    """

    settings: dict[str, Any]
    axes: list[str]
    versions: str
    points: list[dict[str, Any]] = field(default_factory=list)
    models: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    def description(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "arrays"}

    def name(self) -> str:
        """A digest that an upgrade does not change."""
        return digest([self.settings, self.axes, [point | {"code": None} for point in self.points]])

    def attributes(self) -> dict[str, Any]:
        packed = io.BytesIO()
        np.savez(packed, allow_pickle=False, **dict(sorted(self.arrays.items())))
        return {
            VERSION_NAME: FORMAT_VERSION,
            "recipe": json.dumps(self.description()),
            "recipe_arrays": np.frombuffer(packed.getbuffer(), np.uint8),
        }

    @classmethod
    def of(cls, results: "xarray.Dataset") -> Self:
        attributes = getattr(results, "attrs", {})
        if not {VERSION_NAME, "recipe", "recipe_arrays"} <= set(attributes):
            raise ValueError("this is not the result of a sweep, or it has lost its attributes")
        require_format(attributes[VERSION_NAME], "this result")
        packed = io.BytesIO(np.asarray(attributes["recipe_arrays"], np.uint8).tobytes())
        with np.load(packed, allow_pickle=False) as arrays:
            return cls(**json.loads(attributes["recipe"]), arrays=dict(arrays))

    def point_difference(self, mine: Any, other: Self, theirs: Any) -> str | None:
        """How a point of another recipe differs from one of this."""
        old, new = (
            {**point, "labels": None, "code": None, "model": recipe.models[point["model"]]}
            for recipe, point in ((self, mine), (other, theirs))
        )
        found = difference(old, new)
        if not found and self.versions == other.versions and mine["code"] != theirs["code"]:
            found = (
                f"the code of {mine['learner']['class'].split(':')[1]} or of a metric has changed"
            )
        return found and (f"at the point {mine['labels']}, {found}" if mine["labels"] else found)

    def difference(self, other: Self) -> str | None:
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
        pairs = zip(self.points, other.points, strict=True)
        found_each = (self.point_difference(mine, other, theirs) for mine, theirs in pairs)
        return next(filter(None, found_each), None) or difference(labels[0], labels[1], "the grid")
