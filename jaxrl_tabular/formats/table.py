"""A model from a CSV file of transitions."""

import csv
import difflib
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl_tabular import checks
from jaxrl_tabular.formats import cells
from jaxrl_tabular.formats.function import from_function
from jaxrl_tabular.mdp import MDP

LARGEST_FILE = 200_000_000
_HEADER_WITHIN = 100
_SPELLINGS = {
    "state": ("state", "s", "from", "fromstate", "currentstate"),
    "action": ("action", "a"),
    "next_state": ("nextstate", "next", "s'", "to", "tostate"),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "r"),
    "terminated": ("terminated", "terminal", "done"),
}
_COLUMNS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_REQUIRED = "state", "action", "next_state", "reward"
Rows = dict[int, dict[str, str]]  # By line number


def from_csv(
    path: str | os.PathLike[str],
    *,
    discount: Any,
    start: Any = None,
    terminal: Iterable[str] | str = (),
    time_limit: Any = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> MDP:
    """Read a table with a row for each transition. A pair that has none is illegal.

    Its columns are state, action, next_state, probability, reward and terminated, in any order.
    Without `probability` each row is certain, and without `terminated` none ends the episode.

    Args:
        path: The file, of at most 200 MB.
        discount: From 0 to 1.
        start: A state's name, or `{name: probability}`. By default any state with an action.
        terminal: The names of states that end the episode when they are entered.
        time_limit: As for `MDP`.
        decimal: "." or ",", for a file whose own numbers do not show which it uses.
        encoding: Of the file.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    rows = _rows(Path(path), encoding)
    states, actions = _names(rows, "state", "next_state"), _names(rows, "action")
    terminal = {str(name) for name in ([terminal] if isinstance(terminal, str | int) else terminal)}
    if unknown := terminal - set(states):
        raise ValueError(f"the terminal state {min(unknown)!r} is not in the file")
    numbers = (row.get(column, "") for row in rows.values() for column in ("probability", "reward"))
    decimal = decimal or cells.decimal_mark(set(numbers))

    acting = {row["state"] for row in rows.values()} - terminal
    outcomes, lines = defaultdict(list), defaultdict(list)
    for line, row in rows.items():
        row = {"probability": "1", "terminated": "0"} | row
        chance, reward = (
            _cell(line, row, c, lambda text: cells.number(text, decimal))
            for c in ("probability", "reward")
        )
        ends = _cell(line, row, "terminated", cells.truth) or row["next_state"] in terminal
        if not 0 <= chance <= 1:
            raise ValueError(
                f"line {line}: the probability {row['probability']!r} is not from 0 to 1"
            )
        if chance and not ends and row["next_state"] not in acting:
            raise ValueError(
                f"line {line}: the next state {row['next_state']!r} has no row of its own; "
                "mend its spelling, or if it ends episodes, say so in the row or pass terminal="
            )
        if row["state"] in acting:
            outcomes[row["state"], row["action"]].append((chance, row["next_state"], reward, ends))
            lines[row["state"], row["action"]].append(line)
    for (state, action), listed in outcomes.items():
        if not checks.sums_to_one(total := sum(outcome[0] for outcome in listed), len(listed)):
            raise ValueError(
                f"line {', '.join(map(str, lines[state, action][:20]))}: the probabilities of "
                f"state {state!r}, action {action!r} sum to {total:.9g}, not 1; "
                "a third may be written 1/3"
            )

    if start is None:
        start = dict.fromkeys(acting, 1 / max(len(acting), 1))
    start = (
        {str(name): p for name, p in start.items()} if isinstance(start, Mapping) else str(start)
    )
    return from_function(
        lambda state, action: outcomes.get((state, action), ()),
        states=states,
        actions=actions,
        start=start,
        discount=discount,
        time_limit=time_limit,
    )


def _cell(line: int, row: dict[str, str], column: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(row[column])
    except ValueError as error:
        raise ValueError(f"line {line}: the {column} {row[column]!r:.60} {error}") from None


def _rows(path: Path, encoding: str) -> Rows:
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path} has {size:,} bytes, past {LARGEST_FILE:,}; use from_sparse")
    try:
        text = path.read_text(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error.reason}); "
            'save it as "CSV UTF-8", or pass encoding='
        ) from None
    lines = io.StringIO(text).readlines()
    skipped, delimiter, header = _header(lines[:_HEADER_WITHIN], path)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
    rows: Rows = {}
    try:
        for record in reader:
            line, record = skipped + reader.line_num, [" ".join(cell.split()) for cell in record]
            comment = record and record[0].startswith("#") and not any(record[1:])
            if not any(record) or comment or _columns(record) == header:
                continue
            if any(record[len(header) :]):
                raise ValueError(
                    f"line {line} has more cells than the header; "
                    f"quote any cell that holds {delimiter!r}"
                )
            record += [""] * (len(header) - len(record))
            rows[line] = {
                name: cell for name, cell in zip(header, record, strict=False) if name in _SPELLINGS
            }
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no transitions under its header")
    return rows


def _columns(record: list[str]) -> list[str]:
    words = [re.sub(r"\(.*\)|[^\w']|_", "", cell.casefold()) for cell in record]
    while words and not words[-1]:
        words.pop()
    return [_COLUMNS.get(word, word) for word in words]


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, the separator that splits it, and its columns."""
    candidates = [
        (
            number,
            delimiter,
            _columns(
                next(
                    csv.reader(
                        [line[:10_000].replace("\0", "")],
                        delimiter=delimiter,
                        skipinitialspace=True,
                    ),
                    [],
                )
            ),
        )
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
    ]
    number, delimiter, header = max(
        candidates, key=lambda found: len({*found[2]} & {*_REQUIRED}), default=(1, ",", [])
    )
    if missing := [name for name in _REQUIRED if name not in header]:
        raise ValueError(
            f"{path} has no header with the column {missing[0]!r}; it needs "
            f"{', '.join(_REQUIRED)}, and may have probability and terminated"
        )
    if twice := [name for name in _SPELLINGS if header.count(name) > 1]:
        raise ValueError(f"line {number}: two columns mean {twice[0]!r}")
    # A misspelt optional column must not pass for a column of notes.
    for name in _SPELLINGS.keys() - {*header}:
        if near := difflib.get_close_matches(name, header, 1, 0.7):
            raise ValueError(
                f"line {number}: the column {near[0]!r} is unknown; did you mean {name!r}?"
            )
    return number, delimiter, header


def _names(rows: Rows, *columns: str) -> list[str]:
    """In order of first appearance, or by value if all are whole numbers."""
    first: dict[str, tuple[str, int]] = {}
    for column in columns:
        for line, row in rows.items():
            if not (name := row[column]):
                raise ValueError(f"line {line}: the {column} is empty")
            known, where = first.setdefault(name.casefold(), (name, line))
            if known != name:
                raise ValueError(
                    f"line {line}: {name!r} differs only in case from {known!r} in line {where}"
                )
    names = [name for name, _ in first.values()]
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else names
