"""What the problems share."""

from collections.abc import Callable, Container, Iterable
from typing import Any

from jaxrl_tabular.core import checks
from jaxrl_tabular.formats.function import from_function
from jaxrl_tabular.model.mdp import MDP

Listed = list[tuple[Any, ...]]


def numbered(
    outcomes: Callable[[int, int], Iterable[tuple[Any, int, Any]]],
    states: int,
    actions: int | Iterable[str],
    *,
    terminal: Container[int] = (),
    **fields: Any,
) -> MDP:
    """From `(probability, next_state, reward)`. A terminal state's actions end for nothing."""
    names = None if isinstance(actions, int) else tuple(actions)

    def listed(state: int, action: int) -> Listed:
        if state in terminal:
            return [(1, state, 0, True)]
        return [
            (p, reached, reward, reached in terminal)
            for p, reached, reward in outcomes(state, action)
        ]

    count = actions if isinstance(actions, int) else len(names or ())
    mdp = from_function(listed, states=range(states), actions=range(count), **fields)
    return mdp.unnamed().replace(action_names=names)


def size(name: str, value: Any, least: int = 1) -> int:
    return checks.whole_number(name, value, least=least, most=10**7)
