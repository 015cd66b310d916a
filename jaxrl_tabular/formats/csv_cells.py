"""Numbers and truth values as people and spreadsheets write them."""

import re
from collections.abc import Iterable

from jaxrl_tabular.core import wording

_TRUTH = dict.fromkeys(
    ("1", "1.0", "1,0", "true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero"), True
)
_TRUTH |= dict.fromkeys(
    ("", "0", "0.0", "0,0", "false", "f", "no", "n", "falsch", "faux", "falso"), False
)
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)


def truth(text: str) -> bool:
    if text.casefold() not in _TRUTH:
        raise ValueError("is neither true nor false")
    return _TRUTH[text.casefold()]


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that the numbers of a file show to be theirs, if they agree and any shows it."""
    shown = set()
    for text in texts:
        marks = [mark for mark in ".," if _read(text, mark) is not None]
        if len(marks) == 1:
            shown.update(marks)
    return shown.pop() if len(shown) == 1 else None


def number(text: str, mark: str | None) -> float:
    """A decimal, a percentage or a fraction, where `mark` is the decimal mark if it is known."""
    readings = {_read(text, each) for each in mark or ".,"} - {None}
    if len(readings) > 1:
        option = wording.options.decimal
        raise ValueError(f'can be read in two ways; pass {option}"." or {option}","')
    if (value := readings.pop() if readings else None) is None:
        raise ValueError("is not a number" if text else "is empty")
    return value


def rounding(text: str) -> float:
    """How far a probability can be from what was meant, if it has three decimals or more."""
    typed = re.fullmatch(r"\d*[.,](\d+)\s*(%?)", text)
    decimals = len(typed[1]) + 2 * len(typed[2]) if typed else 0
    return 0.5 * 10.0**-decimals if decimals >= 3 else 0


def _read(text: str, mark: str) -> float | None:
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))|\s+(?=%)", "", text)  # As in 1 000 and 80 %
    text = re.sub(r"\s*[$\u20ac\u00a3\u00a5]\s*", "", text, count=1)
    text = re.sub(r"^\((.*)\)$", r"-\1", text).replace("\u2212", "-").replace("\u2013", "-")
    top, slash, bottom = text.removesuffix("%").partition("/")
    values = []
    for part in (top.strip(), bottom.strip() if slash else "1"):
        if _GROUPED[mark].fullmatch(part):
            part = part.replace("," if mark == "." else ".", "")
        if (mark == "," and "." in part) or not _PLAIN.fullmatch(part := part.replace(mark, ".")):
            return None
        values.append(float(part))
    return values[0] / (values[1] * (100 if text.endswith("%") else 1)) if values[1] else None
