"""The entry point. Whatever goes wrong becomes one line."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from jaxrl_tabular.cli.parser import parse
from jaxrl_tabular.core import wording

_NAME = "jaxrl-tabular"
_OPTIONS = wording.Options(
    float64="use --float64",
    only_totals="--metrics reward,episodes",
    time_limit="--time-limit",
    decimal="--decimal ",
    encoding="--encoding",
    terminal="--terminal",
    column="--column {}=HEADING",
)


def _say(message: object) -> None:
    print(f"{_NAME}: {' '.join(str(message).split())}", file=sys.stderr)


@contextlib.contextmanager
def _showing_notes() -> Iterator[None]:
    log, handler = logging.getLogger("jaxrl_tabular"), logging.StreamHandler()
    level = log.level
    handler.setFormatter(logging.Formatter(f"{_NAME}: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        from jaxrl_tabular.cli import commands

        with warnings.catch_warnings(), wording.naming(_OPTIONS), _showing_notes():
            warnings.showwarning = lambda message, *_, **__: _say(message)
            commands.COMMANDS[options.command](options)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    except (ValueError, TypeError, OSError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename
        _say(f"{named}: {error.strerror}" if named else error)  # type: ignore[union-attr]
        return 2
    return 0
