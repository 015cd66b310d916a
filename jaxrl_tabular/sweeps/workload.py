"""Sorts a sweep's runs into batches that share their compiled code."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_tabular.core import machine
from jaxrl_tabular.core.compiling import SMALL_BYTES
from jaxrl_tabular.core.hashing import digest, fingerprint
from jaxrl_tabular.core.programs import without_numbers
from jaxrl_tabular.core.randomness import words_of_seeds
from jaxrl_tabular.core.sources import SourceWatch
from jaxrl_tabular.core.structs import form_of, row_of
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.model.mdp import MDP, concrete_if_known, require_one_model
from jaxrl_tabular.model.targets import Target
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.answers import answered, is_tabulated, tables_for_each
from jaxrl_tabular.runs.changed_mdps import for_several_mdps, keeps_evidence
from jaxrl_tabular.runs.dead_ends import require_no_dead_end
from jaxrl_tabular.runs.draws import Draw
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import Point, RunPlan
from jaxrl_tabular.runs.settings import Settings, checked_learner, require_countable_episodes
from jaxrl_tabular.runs.user_code import Code, CodeReader
from jaxrl_tabular.sweeps.former_names import Former, former_of
from jaxrl_tabular.sweeps.preparation import (
    Explaining,
    Model,
    Request,
    prepared,
    prepared_for_each_seed,
)
from jaxrl_tabular.sweeps.results import Runs
from jaxrl_tabular.sweeps.resuming import Earlier

_LANES = 64


@dataclass
class Group:
    """The points with one tree structure and one set of shapes."""

    plan: RunPlan
    problem_bytes: int
    points_by_mdp: dict[int, list[int]] = field(default_factory=dict)

    @property
    def points(self) -> list[int]:
        return [point for points in self.points_by_mdp.values() for point in points]

    def batches(self, wanted: np.ndarray, placement: Placement, threads: int) -> Iterator[Runs]:
        """The `wanted` runs, batch by batch."""
        width, lists = placement.capacity, list(self.points_by_mdp.values())
        runs = int(wanted[self.points].sum())
        # A batch holds one MDP once. Where that would leave lanes empty, each run gets a copy.
        if (
            runs / len(lists) < max(_LANES, width / 4)
            and width * self.problem_bytes <= placement.model_bytes
        ):
            lists = [self.points]
        size = min(width, max(-(-runs // threads), len(placement.devices)))
        if len(lists) == 1 and runs > threads * width:
            # Each thread gets as many batches, of whole vectors, so none is left alone at the end.
            vectors = -(-runs // (threads * -(-runs // (threads * width)) * _LANES))
            size = min(width, vectors * _LANES)
        for points in map(np.array, lists):
            places = np.flatnonzero(wanted[points])
            for first in range(0, len(places), size):
                place, seed = np.divmod(places[first : first + size], wanted.shape[1])
                yield Runs(points[place], seed)


class _Added(NamedTuple):
    request: Request
    learner: Learner
    code: Code
    former: Former | None


class _Seen(NamedTuple):
    mdp: MDP
    storage: Any
    model: Model
    former: Former | None


class Workload:
    """The points of a sweep. Equal MDPs are kept, prepared and solved once, and so are arrays."""

    def __init__(self, settings: Settings, seeds: np.ndarray, earlier: Earlier | None) -> None:
        self._seeds, self._earlier = seeds, earlier
        self.points: list[Point] = []  # These three are filled once all points have been added.
        self.plans: list[RunPlan] = []
        self.groups: list[Group] = []
        self._settings, self._reader = settings, CodeReader(settings.metrics.own, settings.until)
        self._models: dict[Hashable, Model] = {}
        self._requests: dict[Hashable, Request] = {}
        self._arrays: dict[Hashable, np.ndarray] = {}
        self._added: list[_Added] = []
        self._alike: dict[tuple[Any, ...], list[int]] = {}
        self._last: _Seen | None = None
        self._last_form: Any = None  # Comparing with it is quicker than hashing.
        self._last_alike: list[int] = []
        self._draw_watch, self._target_watch = SourceWatch(), SourceWatch()

    @property
    def draws(self) -> list[Draw | None]:
        """Of each point."""
        return [added.request.model.draw for added in self._added]

    @property
    def formers(self) -> list[Former | None]:
        """Of each point."""
        return [added.former for added in self._added]

    @property
    def distinct_plans(self) -> list[RunPlan]:
        return list(dict.fromkeys(group.plan for group in self.groups))

    def add(self, mdp: Any, learner: Any) -> None:
        model, former = (self._drawn_model(mdp), None) if callable(mdp) else self._model(mdp)
        number, is_only_task = len(self._added), model.draw is None
        learner = checked_learner(model.task, learner, is_only_task=is_only_task, kept=self._kept)
        earlier = self._earlier
        if (
            earlier
            and keeps_evidence(learner)
            and earlier.has_known_another(number, model.mdp, former)
        ):
            learner = for_several_mdps(learner)
        for row, task in model.tasks_with_dead_ends.items():
            try:
                require_no_dead_end(learner, task)
            except ValueError as error:
                error.add_note(f"in the MDP of seed {self._seeds[row]}")
                raise
        if self._settings.cap:
            require_countable_episodes(learner, model.task)
        code = self._reader.read(learner, model.task, model.mdp, model.form)
        request = self._request(model, target_of(learner), code)
        may_stall = self._earlier.may_stall(number) if self._earlier else None
        structure, shapes = form_of(learner)
        # Users' learners that compute the same go together, whatever their static fields.
        form = may_stall, code, request.form, None if code.methods else structure, shapes
        if form != self._last_form:
            self._last_form, self._last_alike = form, self._alike.setdefault(form, [])
        self._last_alike.append(number)
        self._added.append(_Added(request, learner, code, former))

    def _request(self, model: Model, given: Target, code: Code) -> Request:
        """`setup` may refill its arrays or change a global, so each is read now."""
        key: Hashable = id(model), fingerprint(given)
        if is_tabulated(given):
            key = key, code, self._target_watch.source_of(without_numbers(given))
        if key not in self._requests:
            metrics, tables = self._settings.metrics, None
            target = answered(given, code, model.mdp, model.task, metrics)
            target = jax.tree.map(lambda x: self._kept(np.array(x)), target)
            if model.each_seed is not None:
                tables = tables_for_each(given, target, model.each_seed, metrics)
            self._requests[key] = Request(model, target, len(self._added), tables)
        return self._requests[key]

    def _model(self, mdp: Any) -> tuple[Model, Former | None]:
        last = self._last
        if last is None or last.mdp is not mdp or mdp._origin:
            require_one_model(mdp)  # It also makes an MDP from a function anew if that has changed.
        if last is None or last.mdp is not mdp or last.storage is not mdp.storage:
            plain = concrete_if_known(mdp)
            if (content := fingerprint(plain)) not in self._models:
                size = machine.size_in_bytes(plain)
                machine.require_memory(8 * size, "preparing one more distinct MDP")
                # A small one is read several times more, which is quicker from NumPy's arrays.
                kept = plain if mdp.storage.is_listed and size <= SMALL_BYTES else mdp
                self._models[content] = Model(kept.unnamed(), Task.of(kept), content)
            self._last = last = _Seen(mdp, mdp.storage, self._models[content], former_of(mdp))
        return last.model, last.former

    def _drawn_model(self, function: Callable[[Any], MDP]) -> Model:
        """`setup` may make its function anew at each point, so it is known by what it reads."""
        if (source := self._draw_watch.source_of(function)) not in self._models:
            draw = Draw(function)
            same = source if draw.program is None else draw.program
            if same not in self._models:
                mdps = draw.stack(words_of_seeds(self._seeds))
                self._models[same] = Model(draw.example, Task.of(draw.example), None, draw, mdps)
            self._models[source] = self._models[same]
        return self._models[source]

    def drawn_digests(self, runs: Runs) -> dict[str, np.ndarray]:
        """What a checkpoint knows MDPs by, if some come from a function that has no program."""
        if all(x.draw is None or x.draw.program for x in self._models.values()):
            return {}
        stacks = (self._added[point].request.model.each_seed for point in runs.points)
        leaves = (jax.tree.leaves(row_of(*pair)) for pair in zip(stacks, runs.seeds, strict=True))
        return {"drawn/digest": np.array([*map(digest, leaves)], "S32")}

    def _kept(self, array: np.ndarray) -> np.ndarray:
        return self._arrays.setdefault(fingerprint(array), array) if array.ndim else array

    def complete(self, explaining: Explaining) -> None:
        """Make the groups and their plans, each in the context for its first point."""
        self._reader.confirm()
        ready = prepared(self._requests.values(), self._settings.metrics, explaining)
        each_seed = {}
        for request in (x for x in self._requests.values() if x.model.draw):
            with explaining(request.first_point):
                each_seed[request] = prepared_for_each_seed(
                    request, self._settings.metrics, self._seeds
                )
        self.points = [
            Point(*ready[request], learner, code, request.target, each_seed.get(request))
            for request, learner, code, _ in self._added
        ]
        plans = {}
        for (may_stall, *_), numbers in self._alike.items():
            points = [self.points[number] for number in numbers]
            with explaining(numbers[0]):
                plan = RunPlan.of(points, self._settings, may_stall)
            size = machine.size_in_bytes(points[0].problem.for_stacking())
            self.groups.append(group := Group(plan, size))
            for number, point in zip(numbers, points, strict=True):
                group.points_by_mdp.setdefault(id(point.problem), []).append(number)
                plans[number] = plan
        self.plans = [plans[number] for number in range(len(self.points))]
