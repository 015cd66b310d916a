"""Carries out this process's runs of a sweep, and keeps its checkpoint."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_tabular.core import machine
from jaxrl_tabular.core.randomness import words_of_seeds
from jaxrl_tabular.records.checkpoint import Checkpoint, Pace, Part
from jaxrl_tabular.records.states import STATE, packed
from jaxrl_tabular.runs.batch import Batch, Stride
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.runs.tables import named_tables
from jaxrl_tabular.runs.until import STOPPED_AT
from jaxrl_tabular.sweeps.results import Results, Runs
from jaxrl_tabular.sweeps.resuming import Earlier
from jaxrl_tabular.sweeps.workload import Workload

_MOST_STATE_BYTES = 2**30  # That a checkpoint keeps unasked, so that it can be given more steps


@dataclass(frozen=True)
class _Job:
    runs: Runs
    file: Path | None = None  # If a checkpoint has their state
    rows: Any = None  # Theirs in that file


@dataclass
class Execution:
    workload: Workload
    seeds: np.ndarray
    settings: Settings
    tables: bool | str
    results: Results
    placements: dict[Any, Placement]  # For each plan
    checkpoint: Checkpoint | None
    earlier: Earlier | None
    report: Callable[[int], Any]  # Hears of the steps taken

    def run(self, mine: np.ndarray, threads: int) -> bool:
        """Do the runs that `mine`, which is [points, seeds], marks. False if all were done."""
        self._reporting, self._superseded = threading.Lock(), list[Path]()
        self._strides = {plan: Stride() for plan in self.placements}
        left = mine.copy()
        resumed = self._load(self.checkpoint, left) if self.checkpoint else []

        def jobs() -> Iterator[_Job]:
            yield from resumed
            for group in self.workload.groups:
                yield from map(_Job, group.batches(left, self.placements[group.plan], threads))

        machine.run_in_parallel(self._work, jobs(), threads=threads)
        if self.checkpoint:
            self.checkpoint.finish(None, *self._superseded)
        return bool(resumed or left.any())

    def _tell(self, steps: int) -> None:
        with self._reporting:
            self.report(steps)

    def _load(self, checkpoint: Checkpoint, left: np.ndarray) -> list[_Job]:
        """Take the finished runs off `left`, and those under way too, for which it gives jobs."""
        order, running = np.argsort(self.seeds), []
        finished = np.zeros_like(left)
        for path, part in checkpoint.parts():
            seeds = order[np.searchsorted(self.seeds, part.seeds, sorter=order) % len(order)]
            asked = self.seeds[seeds] == part.seeds
            drawn = self.workload.drawn_digests(Runs(part.points[asked], seeds[asked]))
            for name, now in drawn.items():
                if (changed := part.results[name][asked] != now).any():
                    checkpoint.refuse(
                        f"the MDP of seed {part.seeds[asked][changed][0]} has changed"
                    )
            if part.state:
                running.append((-part.steps, path, part.points, seeds, asked))
                continue
            if STATE in self.results.schema.arrays and STATE not in part.results:
                continue  # These runs are made again, for their last state.
            self.results.make_room(part.results)
            finished[part.points[asked], seeds[asked]] = True
            rows = asked & left[part.points, seeds]
            self.results.fill(Runs(part.points[rows], seeds[rows]), part.rows(rows).results)
            left[part.points[rows], seeds[rows]] = False
            self._tell(int(rows.sum()) * self.settings.log_steps[-1])

        jobs, mine = [], left.copy()
        for _, path, points, seeds, asked in sorted(running, key=lambda item: item[:2]):
            rows = np.flatnonzero(asked & left[points, seeds])
            left[points[rows], seeds[rows]] = False
            size = self.placements[self.workload.plans[points[0]]].capacity
            pieces = [rows[first : first + size] for first in range(0, len(rows), size)]
            jobs += [_Job(Runs(points[piece], seeds[piece]), path, piece) for piece in pieces]
            # A file with runs that this process will not finish must stay.
            if (asked & (mine | finished)[points, seeds]).all():
                self._superseded.append(path)
        return jobs

    def _work(self, job: _Job) -> None:
        runs, checkpoint = job.runs, self.checkpoint
        plan = self.workload.plans[runs.points[0]]
        words = words_of_seeds(self.seeds[runs.seeds])
        batch = Batch(
            plan, self.placements[plan], self.workload.points, runs.points, words, runs.seeds
        )
        self._resume(batch, job)
        own_file = checkpoint and checkpoint.new_path("running")
        pace = checkpoint and Pace(checkpoint.seconds)

        def part(**progress: Any) -> Part:
            rows = self.results.rows(runs) | self.workload.drawn_digests(runs)
            return Part(runs.points, self.seeds[runs.seeds], rows, **progress)

        # Saving can happen only between slices.
        stride = Stride() if checkpoint and not checkpoint.seconds else self._strides[plan]
        for advance in batch.advance(self.settings, stride, tables=self.tables == "all"):
            self._tell(advance.steps * len(words))
            for name, values in advance.records.items():
                self.results.record(runs, name, values, advance.log_points)
            if checkpoint and own_file and pace and pace.due:
                with pace.saving():
                    progress = {"steps": batch.steps, "logged": batch.logged}
                    checkpoint.write(own_file, part(state=batch.state(), **progress))
                checkpoint.save_finished()
        final, diverged = batch.tables(wanted=self.tables is True)
        self.results.record(runs, "diverged", diverged)
        if self.tables is True:
            target = self.workload.points[runs.points[0]].target
            for name, table in named_tables(target, final, axis=1).items():
                self.results.record(runs, name, table)
        if (capped := batch.capped()) is not None:
            self.results.record(
                runs, "capped", capped | self.results.rows(runs, "capped")["capped"]
            )
        if plan.until:
            self.results.record(runs, STOPPED_AT, batch.stopped_at())
        schema, last = self.results.schema, {}
        all_states = len(self.workload.points) * len(self.seeds) * schema.state_bytes
        if STATE in schema.arrays or (checkpoint and all_states <= _MOST_STATE_BYTES):
            last[STATE] = packed(batch.state(), plan.may_stall, schema.state_bytes)
        if STATE in schema.arrays:
            self.results.record(runs, STATE, last[STATE])
        if checkpoint and own_file:
            finished = part()
            finished.results |= last
            checkpoint.finish(finished, own_file)

    def _resume(self, batch: Batch, job: _Job) -> None:
        if job.file and self.checkpoint and (part := self.checkpoint.read(job.file)):
            part = part.rows(job.rows)
            if batch.restore(part.state, part.steps, part.logged):
                self.results.fill(job.runs, part.results)
        if self.earlier and not batch.steps:
            self.earlier.restore(batch, job.runs)
        self._tell(batch.steps * len(job.runs.points))
