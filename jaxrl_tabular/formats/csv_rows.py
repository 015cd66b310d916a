"""Finds the header of a CSV file of transitions, and splits the rows beneath it."""

import csv
import difflib
import io
import itertools
import re
import unicodedata
from pathlib import Path

from jaxrl_tabular.core import wording

LARGEST_FILE = 200_000_000
_HEADER_WITHIN_LINES, _LONGEST_HEADER = 100, 10_000
SPELLINGS = {
    "state": ("state", "s", "from", "fromstate", "currentstate"),
    "action": ("action", "a"),
    "next_state": ("nextstate", "next", "s'", "to", "tostate"),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "r"),
    "terminated": ("terminated", "terminal", "done"),
}
_COLUMNS = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}
_REQUIRED = "state", "action", "next_state", "reward"
Rows = dict[int, dict[str, str]]  # By line number


def read_rows(path: Path, encoding: str) -> Rows:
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
    skipped, delimiter, header = _header(lines[:_HEADER_WITHIN_LINES], path)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = Rows(), skipped
    try:
        for record in reader:
            line, cells = skipped + reader.line_num, [" ".join(cell.split()) for cell in record]
            comment = cells and cells[0].startswith("#") and not any(cells[1:])
            if not any(cells) or comment or _columns(cells) == header:
                continue
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {line} has more cells than the header; "
                    f"quote any cell that holds {delimiter!r}"
                )
            rows[line] = dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise ValueError(f"line {line + 1}: {error}; is a quote left open?") from None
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


def _columns(cells: list[str]) -> list[str]:
    words = [re.sub(r"\(.*\)|[^\w']|_", "", cell.casefold()) for cell in cells]
    while words and not words[-1]:
        words.pop()
    return [_COLUMNS.get(word, word) for word in words]


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, the separator that splits it, and its columns."""
    candidates = [
        (number, delimiter, _columns(cells))
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
        for cells in csv.reader(
            [line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True
        )
    ]
    number, delimiter, header = max(
        candidates, key=lambda found: len({*found[2]} & {*_REQUIRED}), default=(1, ",", [])
    )
    if missing := [name for name in _REQUIRED if name not in header]:
        raise ValueError(
            f"{path} has no header with the column {missing[0]!r}; it needs "
            f"{', '.join(_REQUIRED)}, and may have probability and terminated"
        )
    if twice := [name for name in SPELLINGS if header.count(name) > 1]:
        raise ValueError(f"line {number}: two columns mean {twice[0]!r}")
    # A misspelt optional column must not pass for a column of notes.
    for name in SPELLINGS.keys() - {*header}:
        if near := difflib.get_close_matches(name, header, 1, 0.7):
            raise ValueError(
                f"line {number}: the column {near[0]!r} is unknown; did you mean {name!r}?"
            )
    return number, delimiter, header
