"""Finds the header of a CSV file of transitions, and splits the rows beneath it."""

import csv
import difflib
import io
import itertools
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from jaxrl_tabular.core import wording

LARGEST_FILE = 200_000_000
_HEADER_WITHIN_LINES, _LONGEST_HEADER = 100, 10_000
SPELLINGS = {
    "state": ("state", "s", "from", "fromstate", "statefrom", "idstatefrom", "currentstate"),
    "action": ("action", "a", "idaction"),
    "next_state": (
        "nextstate",
        "next",
        "s'",
        "sp",
        "snext",
        "sprime",
        "to",
        "tostate",
        "stateto",
        "idstateto",
    ),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "r"),
    "cost": ("cost",),
    "terminated": ("terminated", "terminal", "done"),
}
_COLUMNS = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}
_REQUIRED = "state", "action", "next_state", "reward"
Rows = dict[int, dict[str, str]]  # By line number


def read_rows(path: Path, encoding: str, columns: Mapping[str, str]) -> Rows:
    """`columns` has the user's own heading for any of `SPELLINGS`."""
    if unknown := columns.keys() - SPELLINGS.keys():
        raise ValueError(
            f"there is no column {min(unknown)!r} to name; choose from {', '.join(SPELLINGS)}"
        )
    # A heading that would mean one of these is only a note then.
    meanings = {
        word: f"other {word}" if name in columns else name for word, name in _COLUMNS.items()
    }
    meanings |= {_word(str(heading)): name for name, heading in columns.items()}
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path} has {size:,} bytes, past {LARGEST_FILE:,}; use from_sparse")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error.reason}); "
            f'save it as "CSV UTF-8", or pass {wording.options.encoding}'
        ) from None
    lines = ["\n" if re.match(r"\s*#+\s", line) else line for line in io.StringIO(text)]
    skipped, delimiter, header = _header(lines[:_HEADER_WITHIN_LINES], path, meanings, columns)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = Rows(), skipped
    try:
        for record in reader:
            line, cells = skipped + reader.line_num, [" ".join(cell.split()) for cell in record]
            comment = cells and cells[0].startswith("#") and not any(cells[1:])
            if not any(cells) or comment or _columns(cells, meanings) == header:
                continue
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {line} has more cells than the header; "
                    f"quote any cell that holds {delimiter!r}"
                )
            rows[line] = dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise ValueError(f"line {line + 1}: {error}; is a quote left open?") from None
    rows = {line: row for line, row in rows.items() if not _is_a_total(row)}
    if not rows:
        raise ValueError(f"{path} has no transitions under its header")
    _refuse_doubtful_comments(rows, header[0])
    return rows


def _refuse_doubtful_comments(rows: Rows, first_column: str) -> None:
    """A full row that begins with # counts only if that is a state which other rows lead to."""
    reached = {row["next_state"] for row in rows.values()}
    for line, row in rows.items():
        if row[first_column].startswith("#") and row[first_column] not in reached:
            raise ValueError(
                f"line {line} may be a comment or a transition; put a space after its #, or rename "
                f"{row[first_column]!r}"
            )


def _is_a_total(row: dict[str, str]) -> bool:
    words = {row[name].casefold().rstrip(":") for name in ("state", "action", "next_state")}
    return words - {""} <= {"total", "totals", "grand total", "sum"} and "" in words


def _word(cell: str) -> str:
    return re.sub(r"\(.*\)|[^\w']|_", "", cell.casefold())


def _columns(cells: list[str], meanings: Mapping[str, str]) -> list[str]:
    words = [*map(_word, cells)]
    while words and not words[-1]:
        words.pop()
    return [meanings.get(word, word) for word in words]


def _header(
    lines: list[str], path: Path, meanings: Mapping[str, str], named: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """The header's line number, the separator that splits it, and its columns."""
    candidates = [
        (number, delimiter, _columns(cells, meanings))
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
        for cells in csv.reader(
            [line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True
        )
    ]
    number, delimiter, header = max(
        candidates, key=lambda found: len({*found[2]} & {*_REQUIRED}), default=(1, ",", [])
    )
    if absent := [heading for name, heading in named.items() if name not in header]:
        raise ValueError(f"{path} has no header with the column {absent[0]!r}")
    if missing := [
        x for x in _REQUIRED if x not in header and (x != "reward" or "cost" not in header)
    ]:
        raise ValueError(
            f"{path} has no header with the column {missing[0]!r}; it needs "
            f"{', '.join(_REQUIRED)} or cost, and may have probability and terminated. "
            f"If it has another heading, pass {wording.options.column.format(missing[0])}"
        )
    if "reward" in header and "cost" in header:
        if len(chosen := {"reward", "cost"} & named.keys()) != 1:
            raise ValueError(
                f"line {number}: there is both a reward and a cost; put their difference in one "
                "column, or name the one that counts with "
                f"{wording.options.column.format('reward')}"
            )
        header = ["other" if x in {"reward", "cost"} - chosen else x for x in header]
    if twice := [name for name in SPELLINGS if header.count(name) > 1]:
        raise ValueError(f"line {number}: two columns mean {twice[0]!r}")
    # A misspelt optional column must not pass for a column of notes.
    for name in {"probability", "terminated"} - {*header}:
        if near := difflib.get_close_matches(name, header, 1, 0.7):
            raise ValueError(
                f"line {number}: the column {near[0]!r} is unknown; did you mean {name!r}?"
            )
    return number, delimiter, header
