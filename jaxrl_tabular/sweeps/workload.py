"""Sorts a sweep's runs into batches that share their compiled code."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import machine
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.structs import form_of
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import Plan, Point, Problem
from jaxrl_tabular.runs.settings import Settings, checked_learner
from jaxrl_tabular.runs.user_code import CodeReader

_MOST_STACKED_BYTES = 2**26


@dataclass
class Group:
    """The points with one tree structure and one set of shapes."""

    plan: Plan
    problem_bytes: int
    points_by_mdp: dict[int, list[int]] = field(default_factory=dict)

    @property
    def points(self) -> list[int]:
        return [point for points in self.points_by_mdp.values() for point in points]

    def batches(
        self, wanted: np.ndarray, placement: Placement, threads: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbers of the point and of the seed of each `wanted` run, batch by batch."""
        width, lists = placement.capacity, list(self.points_by_mdp.values())
        runs = int(wanted[self.points].sum())
        # A batch holds one MDP once. Where that leaves it mostly padding, each run gets a copy.
        if runs / len(lists) < width / 4 and width * self.problem_bytes <= _MOST_STACKED_BYTES:
            lists = [self.points]
        size = min(width, max(-(-runs // threads), len(placement.devices)))
        for points in map(np.array, lists):
            places = np.flatnonzero(wanted[points])
            for first in range(0, len(places), size):
                place, seed = np.divmod(places[first : first + size], wanted.shape[1])
                yield points[place], seed


class Workload:
    """The points of a sweep. Equal MDPs are kept, prepared and solved once."""

    def __init__(self, settings: Settings) -> None:
        self.points: list[Point] = []
        self.plans: list[Plan] = []  # Of each point, once all have been added
        self.groups: list[Group] = []
        self._settings, self._reader = settings, CodeReader(settings.metrics.own)
        self.problems: dict[Hashable, Problem] = {}
        self._references: dict[Hashable, Reference | None] = {}
        self._alike: dict[Hashable, list[int]] = {}
        self._last: tuple[MDP, Task, Hashable] | None = None

    def add(self, mdp: MDP, learner: Any) -> None:
        if self._last is None or self._last[0] is not mdp:
            self._last = mdp, Task.of(mdp), _content(mdp)
        _, task, content = self._last
        learner = checked_learner(task, learner)
        target = jax.tree.map(np.array, learner.target())  # A copy: `setup` may refill it.
        if (wanted := (content, target.criterion)) not in self.problems:
            machine.require_memory(
                8 * machine.size_in_bytes(mdp), "preparing one more distinct MDP"
            )
            self.problems[wanted] = Problem.of(mdp, task, self._settings.metrics, target.criterion)
        problem = self.problems[wanted]
        if (key := (id(problem), _content(target))) not in self._references:
            self._references[key] = problem.reference(target)
        code = self._reader.read(learner, task, problem.mdp)
        point = Point(problem, learner, code, target, self._references[key])
        form = code, form_of((problem.mdp, point.learner, point.reference))
        self._alike.setdefault(form, []).append(len(self.points))
        self.points.append(point)

    def complete(self, explaining: Callable[[int], AbstractContextManager[None]]) -> None:
        """Make the groups and their plans, each in the context for its first point."""
        self._reader.confirm()
        plans = {}
        for numbers in self._alike.values():
            points = [self.points[number] for number in numbers]
            with explaining(numbers[0]):
                plan = Plan.of(points[0], self._settings, any(x.may_stall for x in points))
            self.groups.append(group := Group(plan, machine.size_in_bytes(points[0].problem)))
            for number, point in zip(numbers, points, strict=True):
                group.points_by_mdp.setdefault(id(point.problem), []).append(number)
                plans[number] = plan
        self.plans = [plans[number] for number in range(len(self.points))]


def _content(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, digest(leaves)
