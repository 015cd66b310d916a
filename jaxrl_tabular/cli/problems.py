"""From a problem's name to its MDP."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import jaxrl_tabular as jt
from jaxrl_tabular.cli.choices import chosen, nearest

_DISCOUNT = 0.99
_CSV_OPTIONS = "terminal", "decimal", "encoding", "column"


def built_in() -> dict[str, Any]:
    """Those that need no arguments."""
    makers = {name: getattr(jt.envs, name) for name in jt.envs.__all__}
    return {
        name: make
        for name, make in makers.items()
        if all(
            x.default is not x.empty or x.kind is x.VAR_KEYWORD
            for x in inspect.signature(make).parameters.values()
        )
    }


def gymnasium_ids() -> list[str]:
    """Those known to publish their table."""
    import gymnasium

    homes = {name: str(spec.entry_point) for name, spec in gymnasium.registry.items()}
    return [name for name, home in homes.items() if "toy_text" in home and "blackjack" not in home]


def load(options: argparse.Namespace) -> Any:
    name, path = options.problem, Path(options.problem)
    for_csv = {key: value for key in _CSV_OPTIONS if (value := getattr(options, key)) is not None}
    is_file = path.is_file() or bool(path.suffix)
    if is_file:
        require_file(path)
    if is_file and path.suffix.lower() != ".npz":
        columns = dict(for_csv.pop("column", ()))
        mdp = jt.from_csv(
            path, discount=_discount_or_default(options.discount), columns=columns, **for_csv
        )
    elif for_csv:
        raise ValueError(f"--{next(iter(for_csv))} is for a CSV file, which {name} is not")
    elif is_file:
        mdp = jt.load_mdp(path)
        mdp = mdp if options.discount is None else mdp.replace(discount=options.discount)
    else:
        mdp = _named(name, options.discount)

    if options.time_limit is not None:
        mdp = mdp.replace(time_limit=options.time_limit)
    if options.start is not None:
        names = [str(mdp.state_name(state)) for state in range(mdp.num_states)]
        mdp = mdp.replace(start=names.index(chosen("state", options.start, names)))
    return mdp


def _discount_or_default(discount: float | None) -> float:
    """For a problem that has no discount of its own."""
    return _DISCOUNT if discount is None else discount


def _named(name: str, discount: float | None) -> Any:
    import gymnasium

    makers = built_in()
    if name not in gymnasium.registry:
        name = chosen("problem", name, [*makers, *gymnasium_ids()])
    try:
        if name not in makers:
            return jt.from_gymnasium(name, discount=_discount_or_default(discount))
        return makers[name]() if discount is None else makers[name](discount=discount)
    except gymnasium.error.Error as error:
        raise ValueError(f"{name} cannot be made: {error}") from None


def require_file(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a file")
    if not path.exists():
        others = [str(x) for x in path.parent.glob("*") if x.suffix.lower() == path.suffix.lower()]
        hint = f"; the nearest is {nearest(str(path), others)}" if others else ""
        raise FileNotFoundError(f"there is no file {path}{hint}")
