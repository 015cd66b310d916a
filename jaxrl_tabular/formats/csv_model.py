"""A model from a CSV file of transitions."""

import contextlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import wording
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.formats import csv_cells
from jaxrl_tabular.formats.csv_rows import SPELLINGS, Rows, read_rows
from jaxrl_tabular.formats.function import from_function
from jaxrl_tabular.model.feasibility import infeasible_states
from jaxrl_tabular.model.mdp import MDP

_log = logging.getLogger("jaxrl_tabular")


def from_csv(
    path: str | os.PathLike[str],
    *,
    discount: Any,
    start: Any = None,
    terminal: Any = (),
    time_limit: Any = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    columns: Mapping[str, str] | None = None,
) -> MDP:
    """Read a table with a row for each transition. A pair that has none is illegal.

    Its columns are state, action, next_state, probability, reward and terminated, in any order.
    Without `probability` each row is certain, and without `terminated` none ends the episode.
    A `cost` in place of the reward is a negative reward.

    Args:
        path: The file, of at most 200 MB.
        discount: From 0 to 1. Over a finite horizon it may be larger.
        start: A state's name, or `{name: probability}`. By default any feasible state with an
            action.
        terminal: The names of states that end the episode when they are entered.
        time_limit: As for `MDP`.
        decimal: "." or ",", for a file whose own numbers do not show which it uses.
        encoding: Of the file.
        columns: The file's own heading for any column, as in `{"state": "Week"}`.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    rows = read_rows(Path(path), encoding, columns or {})
    _refuse_several_models(rows)
    pay, sign = ("reward", 1) if "reward" in next(iter(rows.values())) else ("cost", -1)
    if sign < 0:
        _log.info(
            "Each cost in %s counts as a negative reward, so values are minus the costs", path
        )
    _refuse_unknown_flags(rows)
    states, actions = _names(rows, "state", "next_state"), _names(rows, "action")
    terminal = {str(name) for name in ([terminal] if np.isscalar(terminal) else terminal)}
    if unknown := terminal - set(states):
        raise ValueError(f"the terminal state {min(unknown)!r} is not in the file")
    numbers = (row.get(column, "") for row in rows.values() for column in ("probability", pay))
    decimal = decimal or csv_cells.decimal_mark(set(numbers))

    acting = {row["state"] for row in rows.values()} - terminal
    outcomes, lines = defaultdict(list), defaultdict(list)
    for line, row in rows.items():
        row = {"probability": "1", "terminated": "0"} | row
        chance, reward = (
            _cell(line, row, c, lambda text: csv_cells.number(text, decimal))
            for c in ("probability", pay)
        )
        ends = _cell(line, row, "terminated", csv_cells.truth) or row["next_state"] in terminal
        if not 0 <= chance <= 1:
            raise ValueError(
                f"line {line}: the probability {row['probability']!r} is not from 0 to 1"
            )
        if sign * reward == np.inf:
            raise ValueError(f"line {line}: the {pay} {row[pay]!r} is an infinite gain")
        if chance and not ends and row["next_state"] not in acting:
            raise ValueError(
                f"line {line}: the next state {row['next_state']!r} has no row of its own; "
                "mend its spelling, or if it ends episodes, say so in the row or pass "
                + wording.options.terminal
            )
        if row["state"] in acting:
            outcomes[row["state"], row["action"]].append(
                (chance, row["next_state"], sign * reward + 0.0, ends)
            )
            lines[row["state"], row["action"]].append(line)
    for (state, action), listed in outcomes.items():
        total, own = sum(outcome[0] for outcome in listed), lines[state, action]
        slack = sum(csv_cells.rounding(rows[line].get("probability", "")) for line in own)
        if abs(total - 1) <= slack + 1e-12:
            listed[:] = [(x[0] / total, *x[1:]) for x in listed]
        elif not sums_to_one(total, len(listed)):
            hint = (
                "a third may be written 1/3 or 0.333"
                if "probability" in rows[own[0]]
                else "no column is headed 'probability', so each row counts as certain"
            )
            raise ValueError(
                f"line {', '.join(map(str, own[:20]))}: the probabilities of "
                f"state {state!r}, action {action!r} sum to {total:.9g}, not 1; {hint}"
            )

    has_start = start is not None
    if not has_start:
        start = dict.fromkeys(acting, 1 / max(len(acting), 1))
    start = (
        {str(name): p for name, p in start.items()} if isinstance(start, Mapping) else str(start)
    )
    mdp = from_function(
        lambda state, action: outcomes.get((state, action), ()),
        states=states,
        actions=actions,
        start=start,
        discount=discount,
        time_limit=time_limit,
    )
    return mdp if has_start else _starting_where_feasible(mdp)


def _starting_where_feasible(mdp: MDP) -> MDP:
    storage, legal = jax.device_get((mdp.storage, mdp.legal))
    infeasible = infeasible_states(storage, legal, storage.available(legal))
    feasible = legal.any(axis=1) & ~infeasible
    if not (infeasible.any() and feasible.any()):
        return mdp
    return mdp.replace(start=feasible / feasible.sum())


def _cell(line: int, row: dict[str, str], column: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(row[column])
    except ValueError as error:
        raise ValueError(f"line {line}: the {column} {row[column]!r:.60} {error}") from None


def _refuse_several_models(rows: Rows) -> None:
    if (count := len({row.get("idoutcome") for row in rows.values()})) > 1:
        raise ValueError(
            f"the column 'idoutcome' numbers {count} different models; keep the rows of one of them"
        )


def _refuse_unknown_flags(rows: Rows) -> None:
    """Without a column for termination, a column of truth values is most likely meant as one."""
    columns = next(iter(rows.values())).keys()
    for column in (
        () if "terminated" in columns else sorted(columns - {*SPELLINGS, "", "idoutcome"})
    ):
        with contextlib.suppress(ValueError):
            flags = [csv_cells.truth(row[column]) for row in rows.values()]
            if any(flags):
                break
    else:
        return
    raise ValueError(
        f"the column {column!r} holds truth values; if they end episodes, name it 'terminated', "
        "and otherwise add an empty column of that name"
    )


def _names(rows: Rows, *columns: str) -> list[str]:
    """In order of first appearance, or by value if all are whole numbers."""
    first: dict[str, tuple[str, int]] = {}
    for column in columns:
        for line, row in rows.items():
            # pandas writes the whole numbers of some columns as 1.0.
            name = row[column] = re.sub(r"^(-?\d+)\.0$", r"\1", row[column])
            if not name:
                raise ValueError(
                    f"line {line}: the {column} is empty; if cells were merged, unmerge them and "
                    "fill in every row"
                )
            known, where = first.setdefault(name.casefold(), (name, line))
            if known != name:
                raise ValueError(
                    f"line {line}: {name!r} differs only in case from {known!r} in line {where}"
                )
    names = [name for name, _ in first.values()]
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else names
