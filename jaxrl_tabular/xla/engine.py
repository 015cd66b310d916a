"""The `xla` engine: from an MDP to a `Model`, and from that to an answer."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.float64 import in_float64
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.mdp import MDP, with_lists
from jaxrl_tabular.model.steps import legal_next, varies
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.xla import distributions, end_components, equations, multichain
from jaxrl_tabular.xla.average_reward import average_reward
from jaxrl_tabular.xla.choices import CHOICES
from jaxrl_tabular.xla.computed import Unlisted
from jaxrl_tabular.xla.factored import Afterstates, request_on_factors
from jaxrl_tabular.xla.induction import induction
from jaxrl_tabular.xla.listed import Listed
from jaxrl_tabular.xla.model import Model
from jaxrl_tabular.xla.robust.faults import unless_unsound
from jaxrl_tabular.xla.robust.model import Robust
from jaxrl_tabular.xla.robust.nature import Nature
from jaxrl_tabular.xla.total_reward import total_reward
from jaxrl_tabular.xla.watching import Watch

# In rounds. Backups alone cannot tell a slow chain from one with no answer, but its graph can.
_PATIENCE, _PATIENCE_BEFORE_A_FALLBACK = np.int32(12), np.int32(2)
_PATIENCE_WITH_NATURE = np.int32(200)  # Its choices may be changing while the policy is not.


class _Call(Struct):
    """`function(model, *arguments, *settings)`"""

    arguments: tuple[Any, ...]
    function: Callable[..., Any] = static()
    settings: tuple[Any, ...] = static()
    nature: Nature | None
    fuses: bool = static()

    def on(self, model: Model, mdp: MDP) -> Any:
        if self.nature is None:
            return self.function(model, *self.arguments, *self.settings)
        model = Robust.of(model, mdp, self.nature, self.fuses)
        return unless_unsound(*self.function(model, *self.arguments, *self.settings))


@dataclass(frozen=True)
class Xla:
    """Its methods are those of `planning.engines.Engine`."""

    name: ClassVar[str] = "xla"
    choices: ClassVar[Container[Choice]] = CHOICES
    fuses: bool  # Whether our compiler may run a function's backups in lanes
    has_fallback: bool

    def total_reward(
        self,
        mdp: MDP,
        rule: Rule,
        goal: Goal,
        request: Request,
        watch: Watch,
        nature: Nature | None = None,
    ) -> tuple[Any, Estimate]:
        if isinstance(mdp.storage, Factored):
            request = request_on_factors(mdp, request)
        if request.method == Method.IN_PLACE:
            mdp = with_lists(mdp)
        is_hasty = self.has_fallback and mdp.storage.is_stored  # Listing a model takes long too.
        patience = _PATIENCE_BEFORE_A_FALLBACK if is_hasty else _PATIENCE
        if nature is not None:
            patience = _PATIENCE_WITH_NATURE
        return self._watched(total_reward, mdp, (rule, goal, request, patience), watch, nature)

    def average_reward(
        self, mdp: MDP, rule: Rule, goal: Goal, watch: Watch
    ) -> tuple[Any, Estimate]:
        patience = _PATIENCE_BEFORE_A_FALLBACK if self.has_fallback else _PATIENCE
        mdp, question = _undiscounted(mdp), (rule, goal, patience)
        first = self._watched(average_reward, mdp, question, watch)
        if self.has_fallback or not (checks.is_traced(first) or int(first[0]) == Status.FELL_SHORT):
            return first
        return self._run(multichain.mended, mdp, (*question, first))

    def finite_horizon(
        self,
        mdp: MDP,
        rule: Rule,
        goal: Goal,
        final: Any,
        horizon: int,
        keeps_advantage: bool,
        watch: Watch,
        nature: Nature | None = None,
    ) -> tuple[Any, Estimate]:
        settings = horizon, keeps_advantage
        return self._run(induction, mdp, (rule, goal, final), settings, watch, nature=nature)

    def policy_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        return self._run(equations.policy_equations, mdp, (weights, given), (transpose,))

    def stage_equations(self, mdp: MDP, weights: Any, given: Any, transpose: bool) -> Any:
        return self._run(equations.stage_equations, mdp, (weights, given), (transpose,))

    def loops(self, mdp: MDP, rule: Rule) -> Any:
        return self._run(distributions.loops, mdp, (rule, mdp.start))

    def stationary(self, mdp: MDP, rule: Rule) -> Any:
        return self._run(distributions.stationary, _undiscounted(mdp), (rule, mdp.start))

    def classes(self, mdp: MDP, rule: Rule) -> Any:
        return self._run(end_components.closed_classes, _undiscounted(mdp), (rule,))

    def stage_visits(self, mdp: MDP, rule: Rule, start: Any, horizon: int) -> Any:
        return self._run(distributions.stage_visits, mdp, (rule, start), (horizon,))

    def _watched(
        self, function: Any, mdp: MDP, arguments: Any, watch: Watch, nature: Nature | None = None
    ) -> Any:
        """For a function that goes in rounds. Those of a stored model are all one computation."""
        if mdp.storage.is_stored:
            return self._run(function, mdp, arguments, (Watch(),), nature=nature)
        return self._run(function, mdp, arguments, (watch,), watch, is_whole=False, nature=nature)

    @without_debugging()
    def _run(
        self,
        function: Any,
        mdp: MDP,
        arguments: Any,
        settings: tuple[Any, ...] = (),
        watch: Watch | None = None,
        is_whole: bool = True,
        nature: Nature | None = None,
    ) -> Any:
        call = _Call(
            function=function,
            arguments=arguments,
            settings=settings,
            nature=nature,
            fuses=self.fuses,
        )
        mdp = mdp.unnamed()._changed(start=None, time_limit=None, reward_std=None)
        if mdp.storage.is_stored:
            return in_float64(_on_arrays, mdp, call)
        if checks.is_transformed(mdp, call):
            mdp, call, watch = *lax.stop_gradient((mdp, call)), None
        devices = watch.devices_for(mdp, arguments) if watch and nature is None else ()
        model = Unlisted.of(mdp, devices, self.fuses)
        found = _jitted(call, model, mdp) if is_whole else call.on(model, mdp)
        # Every device has all of each result, so one copy serves.
        return machine.on_device(jax.tree.map(np.asarray, found)) if model.devices else found


_jitted = cached_jit(_Call.on)


def _undiscounted(mdp: MDP) -> MDP:
    return mdp._changed(discount=np.ones((), float_type()))


def _on_arrays(result: np.dtype, mdp: MDP, call: _Call) -> Any:
    if isinstance(mdp.storage, Factored):
        return call.on((Afterstates.of_stack if varies(mdp) else Afterstates.of)(mdp, result), mdp)
    if not varies(mdp):
        return call.on(Listed.of(mdp, result), mdp)
    stack = jax.vmap(lambda one, legal: Listed.of(one, result, legal))(mdp, legal_next(mdp))
    return call.on(stack, mdp)
