"""Users' learners and metrics, traced as they stand at a call.

Runs use only the programs, so all that is compiled belongs to them, and to no class or function.
"""

import contextlib
import functools
import pickle
import random
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.jax_internals import trace_key
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.sources import Source, SourceWatch
from jaxrl_tabular.core.structs import form_of
from jaxrl_tabular.learners.players import Players, each_player
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.learners.traced import Methods, TracedLearner
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.own_metrics import traced_metrics
from jaxrl_tabular.runs.selection import OwnMetrics
from jaxrl_tabular.runs.until import Until, verdict


@dataclass(frozen=True)
class Code:
    # Of each player, or of the one learner. There are none if all the code is the library's own.
    methods: tuple[Methods, ...] = ()
    metrics: Program | None = None
    until: Program | None = None

    def runnable(self, learner: Any) -> Any:
        if not self.methods:
            return learner
        traced = tuple(
            TracedLearner(leaves=jax.tree.leaves(one), methods=methods)
            for (one,), methods in zip(each_player(learner), self.methods, strict=True)
        )
        return learner.replace(learners=traced) if isinstance(learner, Players) else traced[0]

    @property
    def has_tracers(self) -> bool:
        """Whether a function of a `Snapshot` closes over a traced value."""
        return any(x.has_tracers for x in (self.metrics, self.until) if x)

    def description(self) -> list[Any] | None:
        if not self.methods:
            return None
        parts = [*(x.description() for x in self.methods), self.metrics and self.metrics.digest]
        return [*parts, self.until.digest] if self.until else parts


_BUILT_IN = Code()


class CodeReader:
    """For one call. A later point reuses a trace only if all that the code reads is unchanged."""

    def __init__(self, metrics: OwnMetrics = (), until: Until = None) -> None:
        self._metrics = metrics
        self._until = (("until", functools.partial(verdict, until)),) if callable(until) else ()
        self._built_in: set[Hashable] = set()
        self._watch = SourceWatch()
        self._traced: dict[Hashable, Code] = {}
        self._unconfirmed: tuple[Code, tuple[Any, ...]] | None = None

    def read(
        self, learner: Learner, task: Task, mdp: MDP | None = None, model_form: Hashable = None
    ) -> Code:
        """`mdp` is for the metrics. A caller that has the form of the task and the MDP gives it."""
        self._unconfirmed = None
        structure, shapes = form_of(learner)
        if structure in self._built_in:
            return _BUILT_IN
        without_leaves = structure.unflatten([None] * structure.num_leaves)
        source = self._watch.source_of(without_leaves, self._metrics, self._until)
        if source.is_built_in and not (self._metrics or self._until):
            self._built_in.add(structure)
            return _BUILT_IN
        form = structure, shapes, model_form or form_of((task, mdp))
        if code := self._traced.get((form, source)):
            self._unconfirmed = code, (learner, task, mdp, source)
            return code
        before, code = _global_generators(), self._trace(learner, task, mdp, source)
        if (after := _global_generators()) != before:
            self._trace(learner, task, mdp, source)  # Code that seeds them first ends as before.
            if _global_generators() != after:
                raise TypeError(
                    f"{type(learner).__name__} or a metric draws from numpy.random or random. It "
                    "is traced once, so every step and seed would get the same number; draw from "
                    "the key with jax.random"
                )
        # Tracing may itself change what the code reads, as by counting its calls.
        afterward = self._watch.source_of(without_leaves, self._metrics, self._until)
        self._traced[form, source] = self._traced[form, afterward] = code
        return code

    def confirm(self) -> None:
        """After the last point. Code may read what no digest covers, such as the clock."""
        if self._unconfirmed is None:
            return
        code, arguments = self._unconfirmed
        if self._trace(*arguments).description() != code.description():
            raise ValueError(
                f"{type(arguments[0]).__name__} or a metric gave another program at the last point "
                "than at an earlier one. Draw random numbers from the key, and if setup changes "
                "something outside Python that the code reads, put it in a field of the learner"
            )

    def _trace(self, learner: Learner, task: Task, mdp: Any, source: Source) -> Code:
        rules = source.digest if checks.is_transformed(learner, task, mdp) else None
        # JAX keeps its trace of a helper given to `jit`, `cond` or `scan`, whatever its globals do.
        with trace_key(source.digest), jax.disable_jit(False), _explaining_traced_fields(learner):
            players = each_player(learner, task.players or task)
            methods = tuple(Methods.of(one, own, rules) for one, own in players)
            metrics, until = (
                traced_metrics(functions, mdp, learner, methods, rules) if functions else None
                for functions in (self._metrics, self._until)
            )
            return Code(methods, metrics, until)


@contextlib.contextmanager
def _explaining_traced_fields(learner: Learner) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        # A traced length gives a plain TypeError.
        types = (leaf.dtype for leaf in jax.tree.leaves(learner))
        has_whole_numbers = any(jax.dtypes.issubdtype(dtype, np.integer) for dtype in types)
        if isinstance(error, jax.errors.JAXTypeError) or has_whole_numbers:
            error.add_note("A learner's fields are traced, unless declared with jt.static().")
        raise


def _global_generators() -> bytes:
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))
