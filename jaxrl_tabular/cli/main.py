"""The entry point. Whatever goes wrong becomes one line."""

import os
import re
import sys
import warnings
from collections.abc import Sequence

from jaxrl_tabular.cli.parser import parse

_NAME = "jaxrl-tabular"
_IN_ITS_OWN_WORDS = {
    r"build the model in float64: \S+ True\)|turn on JAX's x64 mode": "use --float64",
    r'metrics=\("reward", "episodes"\)': "--metrics reward,episodes",
    r"\b(decimal|encoding|terminal)=": r"--\1 ",
    r"\ba time_limit\b": "a --time-limit",
}


def _say(message: object) -> None:
    text = " ".join(str(message).split())
    for pattern, replacement in _IN_ITS_OWN_WORDS.items():
        text = re.sub(pattern, replacement, text)
    print(f"{_NAME}: {text}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        from jaxrl_tabular.cli import commands

        with warnings.catch_warnings():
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
