"""Solves a sweep's MDPs and makes them ready to sample: many small ones of a form as a batch."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import machine
from jaxrl_tabular.core.compiling import cached_jit, is_small
from jaxrl_tabular.core.hashing import fingerprint
from jaxrl_tabular.core.memoising import Memo
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import form_of, row_of, rows_of, stacked, unstacked
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import Criterion, Target
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.answers import with_table
from jaxrl_tabular.runs.draws import Draw, in_blocks
from jaxrl_tabular.runs.problem import Prepared, Problem
from jaxrl_tabular.runs.selection import Selection

Explaining = Callable[[int], AbstractContextManager[None]]  # Names a point in an error
_WORTH_COMPILING = 128
# A search makes one sweep after another on the same few models, which are then solved only once.
_problems, _references, _MOST_KEPT_BYTES = Memo(4), Memo(4), 2**20


@dataclass(frozen=True, eq=False)
class Model:
    mdp: MDP
    task: Task
    content: Hashable  # Its fingerprint, unless it is drawn
    draw: Draw | None = None
    each_seed: MDP | None = None  # Stacked. Then `mdp` is only an example.

    @functools.cached_property
    def form(self) -> Hashable:
        return form_of((self.task, self.mdp))

    @functools.cached_property
    def tasks_with_dead_ends(self) -> dict[int, Task]:
        """By the row of `each_seed`."""
        if self.each_seed is None:
            return {}
        storage: Any = self.each_seed.storage
        rewards = storage.reward
        rows = np.flatnonzero((rewards == -np.inf).reshape(len(rewards), -1).any(axis=1))
        tasks = {row: Task.of(row_of(self.each_seed, row)) for row in rows.tolist()}
        return {row: task for row, task in tasks.items() if task._has_dead_end}


@dataclass(frozen=True, eq=False)
class Request:
    """A distinct pair of a model and a target."""

    model: Model
    target: Target
    first_point: int
    tables: np.ndarray | None = None  # Those of a `Tabulated` target, if each seed has an MDP

    @functools.cached_property
    def form(self) -> Hashable:
        return self.model.form, form_of(self.target), self.model.draw is None


def prepared(
    requests: Iterable[Request], metrics: Selection, explaining: Explaining
) -> dict[Request, Prepared]:
    """Those that have one model and criterion get the very same problem."""
    alike: dict[Hashable, list[Request]] = {}
    for request in requests:
        alike.setdefault(request.form, []).append(request)
    ready, problems = dict[Request, Prepared](), dict[Hashable, Problem]()
    for group in alike.values():
        in_bulk = (
            len(group) >= _WORTH_COMPILING
            and is_small(mdp := group[0].model.mdp)
            and mdp.storage.is_listed
        )
        found = _in_bulk(group, replace(metrics, own=())) if in_bulk else {}
        for request in group:
            model, target = request.model, request.target
            key = model, target.criterion
            if request in found:
                problem, reference = found[request]
                ready[request] = Prepared(problems.setdefault(key, problem), reference)
                continue
            with explaining(request.first_point):
                if key not in problems:
                    problems[key] = _problem(model, metrics, target.criterion)
                ready[request] = Prepared(problems[key], _reference(model, problems[key], target))
    return ready


def _is_kept(model: Model) -> bool:
    is_stored = model.content is not None and model.mdp.storage.is_listed
    return is_stored and machine.size_in_bytes(model.mdp) <= _MOST_KEPT_BYTES


def _problem(model: Model, metrics: Selection, criterion: Criterion) -> Problem:
    def make() -> Problem:
        mdp = machine.on_device(model.mdp) if model.mdp.storage.is_listed else model.mdp
        return machine.on_device(Problem.of(mdp, model.task, metrics, criterion))

    if not _is_kept(model):
        return make()
    setting = machine.local_devices()[0], float_type()
    return _problems.get((model.content, replace(metrics, own=()), criterion, setting), make)


def _reference(model: Model, problem: Problem, target: Target) -> Reference | None:
    def make() -> Reference | None:
        return machine.on_device(problem.reference(target))

    return _references.get((problem, fingerprint(target)), make) if _is_kept(model) else make()


def prepared_for_each_seed(request: Request, metrics: Selection, seeds: np.ndarray) -> Prepared:
    """Stacked. `seeds` are only for naming one in an error."""
    mdps, target, metrics = request.model.each_seed, request.target, replace(metrics, own=())

    def prepare(rows: np.ndarray) -> Any:
        targets = stacked([target], 0 * rows)
        if request.tables is not None:
            targets = with_table(targets, request.tables[rows])
        return _prepared_batch(rows_of(mdps, rows), targets, metrics)

    problems, references = in_blocks(prepare, len(seeds), request.model.mdp)
    if references is not None:
        for row in np.flatnonzero(np.isnan(references.table).reshape(len(seeds), -1).any(axis=1)):
            mdp = machine.on_device(row_of(mdps, row))
            try:  # A plain call says why planning failed.
                Problem.of(mdp, Task.of(mdp), metrics, target.criterion).reference(target)
            except Exception as error:
                error.add_note(f"in the MDP of seed {seeds[row]}")
                raise
    return Prepared(problems.replace(mdp=mdps), references)


def _in_bulk(requests: Sequence[Request], metrics: Selection) -> dict[Request, Prepared]:
    """It leaves out any that planning failed on, which then raise their own errors."""

    def prepare(rows: np.ndarray) -> Any:
        pairs = [(requests[row].model.mdp, requests[row].target) for row in rows]
        mdps, targets = stacked(pairs, np.arange(len(rows)))
        return _prepared_batch(mdps, targets, metrics)

    results = unstacked(in_blocks(prepare, len(requests), requests[0].model.mdp))
    return {
        request: Prepared(
            problem.replace(mdp=request.model.mdp, task=request.model.task), reference
        )
        for request, (problem, reference) in zip(requests, results, strict=True)
        if reference is None or not np.isnan(reference.table).any()
    }


@functools.partial(cached_jit, static=(2,))
def _prepared_batch(mdps: MDP, targets: Target, metrics: Selection) -> Any:
    def one(mdp: MDP, target: Target) -> Prepared:
        problem = Problem.of(mdp, Task.of(mdp), metrics, target.criterion, True)
        return Prepared(problem.replace(mdp=None), problem.reference(target))

    return jax.vmap(one)(mdps, targets)
