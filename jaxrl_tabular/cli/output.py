"""Tables on standard output, and files that are safe to write."""

import csv
import json
import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Rows = Sequence[Mapping[str, Any]]


def require_writable(name: str, *, force: bool) -> None:
    path = Path(name)
    if path.is_dir() or name.endswith("/"):
        raise IsADirectoryError(f"{name} is a folder; give --out the name of a file")
    if path.exists() and not path.is_file():
        raise OSError(f"{name} is not an ordinary file")
    if path.exists() and not force:
        raise FileExistsError(
            f"{name} exists already; give another --out, or --force to overwrite it"
        )
    try:
        with tempfile.NamedTemporaryFile(dir=path.resolve().parent, prefix=f".{path.name}."):
            pass
    except OSError as error:
        raise OSError(f"{name} cannot be written: {error.strerror}") from None


def show(rows: Rows, facts: Mapping[str, Any], form: str) -> None:
    """`facts` hold for all the rows. A CSV has them as further columns."""
    if form == "json":
        plain = [{name: _for_json(x) for name, x in row.items()} for row in (facts, *rows)]
        print(json.dumps({**plain[0], "rows": plain[1:]}, indent=2))
    elif form == "csv":
        shared = {name: x for name, x in facts.items() if name not in rows[0]}
        lines = [[*rows[0], *shared], *([*row.values(), *shared.values()] for row in rows)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(_for_csv, line) for line in lines)
    else:
        for name, fact in facts.items():
            print(f"{name.replace('_', ' ')}: {_for_reading(fact)}")
        cells = [list(map(_for_reading, line)) for line in (rows[0], *(x.values() for x in rows))]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        pads = [str.ljust if isinstance(x, str) else str.rjust for x in rows[0].values()]
        print(end="\n" * bool(facts))
        for line in cells:
            padded = (pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
            print("  ".join(padded).rstrip())


def _for_json(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value


def _for_csv(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    value = value.replace("\r", "\n")  # The writer quotes only the line ending that it uses.
    return (
        "'" + value if value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\n") else value
    )


def _for_reading(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return text if (text := "" if value is None else str(value)).isprintable() else repr(text)
