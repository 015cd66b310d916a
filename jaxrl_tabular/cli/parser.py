"""The command's arguments. Nothing here loads JAX."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jaxrl_tabular.cli.choices import HYPERPARAMETERS, chosen, nearest

_USUAL_NAMES = {"--alpha": "--step-size", "--gamma": "--discount", "--lambda": "--trace-decay"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _one_of(kind: str, *choices: str) -> dict[str, Any]:
    return {
        "type": _reporting(lambda word: chosen(kind, word, choices)),
        "metavar": "|".join(choices),
    }


def _reporting(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def converted(word: str) -> Any:
        try:
            return convert(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converted


@_reporting
def _count(word: str) -> int:
    digits = word.replace(",", "").replace("_", "")
    try:
        if (number := int(digits) if digits.isdecimal() else float(digits)) == int(number):
            return int(number)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{word!r} is not a whole number, such as 50000 or 1e6")


def _words(text: str) -> list[str]:
    if not (words := [word.strip() for word in text.split(",") if word.strip()]):
        raise argparse.ArgumentTypeError("it needs a value, or several with commas between")
    return words


def _heading(text: str) -> tuple[str, str]:
    name, _, heading = text.partition("=")
    if not heading:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=HEADING, such as state=Week")
    return name.strip().lower().replace("-", "_"), heading


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    top = _Parser(prog="jaxrl-tabular", description="Fast, exact tabular reinforcement learning.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    solve, sweep, report, plot, listing = (
        commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        for name, purpose in (
            ("solve", "Find the optimal values and policy of a problem."),
            ("sweep", "Run learners over hyperparameters and seeds, and report the outcome."),
            ("report", "Summarise a saved sweep."),
            ("plot", "Draw a saved sweep."),
            ("list", "List the problems, learners and metrics."),
        )
    )
    for parser in solve, sweep:
        add = parser.add_argument
        add("problem", help="a built-in name, a Gymnasium id, or a CSV or .npz model file")
        add("--discount", type=float, help="by default the problem's own, or else 0.99")
        add("--time-limit", type=_count, metavar="STEPS", help="cut episodes short there")
        add("--start", metavar="STATE", help="the name or number of the one start state")
        add("--terminal", type=_words, metavar="STATES", help="those of a CSV that end an episode")
        add("--decimal", **_one_of("decimal mark", ".", ","), help="of a CSV that does not show it")
        add("--encoding", help="of a CSV; by default UTF-8")
        add(
            "--column",
            type=_heading,
            action="append",
            metavar="NAME=HEADING",
            help="a CSV's own heading for state, action, next_state, probability, terminated, "
            "reward, or cost, which is a negative reward",
        )
        add("--float64", action="store_true", help="compute in double precision")
    solve.add_argument("--tolerance", type=float, help="the largest error of any value")

    add = sweep.add_argument
    add(
        "--learner",
        type=_words,
        default=["q-learning"],
        metavar="NAMES",
        help="by default q-learning",
    )
    for name, (_, purpose) in HYPERPARAMETERS.items():
        add(f"--{name.replace('_', '-')}", type=_words, metavar="VALUES", help=purpose)
    add("--seeds", type=_count, default=32, help="how many; by default 32")
    add("--steps", type=_count, help="in each run; by default 100,000")
    add("--episodes", type=_count, help="in each run; --steps is then the most that they may take")
    add(
        "--until-stable",
        type=_count,
        metavar="STEPS",
        help="stop a run once no greedy action has changed for so many steps",
    )
    add("--log-points", type=_count, default=25, metavar="COUNT", help="by default 25")
    add("--metrics", type=_words, metavar="NAMES", help="to record; by default all that apply")
    add("--tables", action="store_true", help="save the final tables too")
    add("--engine", default="auto", **_one_of("engine", "auto", "scan", "fused"))
    add("--checkpoint", metavar="FOLDER", help="save the work there, and resume from it")
    add("--out", metavar="FILE", help="save the result there, as netCDF")
    add("--quiet", action="store_true", help="show no progress")

    for parser in report, plot:
        parser.add_argument("results", help="a file that sweep saved")
        parser.add_argument(
            "--select", action="append", default=[], metavar="AXIS=LABEL", help="keep only these"
        )
    add = plot.add_argument
    add("--out", required=True, metavar="FILE", help="such as figure.png, .pdf or .svg")
    add(
        "--along",
        type=_words,
        metavar="AXES",
        help="one for a sensitivity curve, two for a heat map",
    )
    add("--statistic", **_one_of("statistic", "mean", "median", "interquartile-mean"))
    add("--log", action="store_true", help="make both axes of a learning curve logarithmic")

    for parser in sweep, report, plot:
        parser.add_argument(
            "--metric", help="the one to show; by default policy_value, or rms_error for prediction"
        )
        parser.add_argument(
            "--better",
            **_one_of("direction", "higher", "lower"),
            help="which way is better, where the metric does not say; a failed run is the worst",
        )
    for parser in sweep, plot:
        parser.add_argument("--force", action="store_true", help="overwrite an existing --out")
    for parser in solve, sweep, report, listing:
        parser.add_argument("--format", default="text", **_one_of("format", "text", "json", "csv"))
    return top, commands.choices


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    top, commands = _parsers()
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        top.parse_args(["--help"])
    command, rest = chosen("command", arguments[0], commands), list(arguments[1:])
    known = [name for action in commands[command]._actions for name in action.option_strings]
    for option in (word.split("=")[0] for word in rest if word.startswith("--") and word != "--"):
        if option not in known:
            raise ValueError(
                f"{command} has no option {option}; the nearest is "
                f"{nearest(_USUAL_NAMES.get(option, option), known)}"
            )
    return top.parse_args([command, *rest])
