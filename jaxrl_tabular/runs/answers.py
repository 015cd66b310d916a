"""Runs users' code for a target at once, so that runs need only its table.

No cache then holds that code, and an edit to it takes effect at the next call.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.concrete import computed_now
from jaxrl_tabular.core.jax_internals import trace_key
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Program, without_numbers
from jaxrl_tabular.core.sources import source_of
from jaxrl_tabular.core.structs import row_of
from jaxrl_tabular.learners.players import Targets
from jaxrl_tabular.metrics.references import robust_q
from jaxrl_tabular.metrics.table import Need, needs_of
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import (
    OfPolicy,
    OptimalQ,
    Tabulated,
    Target,
    has_own_answer,
    is_open,
    with_shape,
)
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.draws import in_blocks
from jaxrl_tabular.runs.problem import fixed_mdp
from jaxrl_tabular.runs.selection import Selection
from jaxrl_tabular.runs.user_code import Code


def is_tabulated(target: Target) -> bool:
    if isinstance(target, Targets):
        return any(map(is_tabulated, target.players))
    return is_open(target) or (isinstance(target, OptimalQ) and target.ambiguity is not None)


def described(target: Target, code: Code, task: Task) -> Target:
    """With a `Tabulated` that has no table yet in place of each that `is_tabulated`."""
    if not is_tabulated(target):
        return target
    shapes = [methods.table.result.shape for methods in code.methods]
    if not isinstance(target, Targets):
        return _described(target, shapes[0], task)
    return Targets(players=tuple(map(_described, target.players, shapes, task.players)))


def _described(target: Target, shape: tuple[int, ...], task: Task) -> Target:
    if not is_tabulated(target):
        return target
    if is_open(target):
        acting = target.acting if isinstance(target, OfPolicy) else None
        acting = None if acting is None else task.checked_policy(acting)
        found: Any = with_shape(target, shape, task.legal.shape)
        return found.replace(name=_name_of(target), acting=acting)
    is_optimistic = getattr(target.ambiguity, "optimistic", False)  # type: ignore[attr-defined]
    return Tabulated(
        name=f"{'optimistic' if is_optimistic else 'robust'} optimal Q",
        table_name="q",
        has_error=True,
        shape=shape,
        maximised=target.criterion,
    )


def _name_of(target: Target) -> str:
    """A name that it has only inherited from a built-in target would mislabel its results."""
    inherited = {getattr(base, "name", None) for base in type(target).__mro__ if _is_ours(base)}
    name = getattr(target, "name", None)
    if has_own_answer(target) and name in inherited:
        return type(target).__name__
    if not isinstance(name, str):
        raise TypeError(f"{type(target).__name__}.name must be a string, not {name!r:.60}")
    return name


def _is_ours(kind: type) -> bool:
    return kind.__module__ == Target.__module__


def answered(target: Target, code: Code, mdp: MDP, task: Task, metrics: Selection) -> Target:
    """`described`, with its table if a metric needs that."""
    found = described(target, code, task)
    if (answer := _answer(target, found, mdp, metrics)) is None:
        return found
    table = computed_now(lambda: answer(mdp), mdp, target)
    return with_table(found, table)


def with_table(target: Target, table: Any) -> Target:
    """Only a lone player of a game has one."""
    if isinstance(target, Targets):
        return Targets(players=(with_table(target.players[0], table),))
    return target.replace(table=table)


def tables_for_each(target: Target, found: Target, mdps: MDP, metrics: Selection) -> Any:
    """For a stack of models, or None. What JAX can trace takes a block of them at a time."""
    count, example = len(mdps.discount), row_of(mdps, 0)
    if (answer := _answer(target, found, example, metrics)) is None:
        return None
    try:
        # As a program it is compiled once, however often it is made, and is safe on threads.
        program = Program(answer, example)
    except (TypeError, ValueError):  # It has just worked on a plain model.
        return np.array([answer(row_of(mdps, row)) for row in range(count)])
    tables = in_blocks(lambda rows: _batch(program, row_of(mdps, rows)), count, example)
    for row in np.flatnonzero(np.isnan(tables).reshape(count, -1).any(axis=1)):
        tables[row] = answer(row_of(mdps, row))  # A plain call says why planning failed.
    return tables


@functools.partial(cached_jit, static=(0,))
def _batch(program: Program, mdps: MDP) -> Any:
    return jax.vmap(program)(mdps)


def _answer(target: Any, found: Any, mdp: MDP, metrics: Selection) -> Callable[[MDP], Any] | None:
    if not is_tabulated(target) or Need.EXACT_TABLE not in needs_of(
        metrics.suited_to(mdp).built_in
    ):
        return None
    if isinstance(target, Targets):
        target, found = target.players[0], found.players[0]
    return functools.partial(_exact_table, target, found.shape) if found.has_error else None


def _exact_table(target: Any, shape: tuple[int, ...], model: MDP) -> Any:
    mdp: Any = fixed_mdp(model if checks.is_traced(model) else machine.on_device(model))
    if not has_own_answer(target):
        with without_debugging():
            table = robust_q(mdp, target.ambiguity)
        return checks.numeric_array("it", table)
    subject = f"{type(target).__name__}.answer"
    # JAX keeps its trace of a helper given to `jit`, `cond` or `scan`, whatever its globals do.
    with trace_key(source_of(without_numbers(target)).digest):
        try:
            table = target.answer(mdp.unnamed())
        except jax.errors.JAXTypeError as error:
            error.add_note(f"{subject} was given traced numbers, so it must be written in JAX.")
            raise
    table = checks.numeric_array(subject, table)
    if table.shape != shape:
        raise ValueError(
            f"{subject} gives shape {table.shape}, but the learner's table has shape {shape}"
        )
    return table.astype(float_type())
