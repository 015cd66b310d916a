"""Logged transitions as columns, checked row by row."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.runs.rollout import Rollout

_REQUIRED = "state", "action", "reward", "next_state", "terminated"
_OPTIONAL = "truncated", "next_action", "mask"
_FLAGS = "mask", "terminated", "truncated"


@dataclass
class Log:
    """Columns are NumPy's arrays unless they are traced.

    A check that fails raises an error if it can be seen to, and otherwise shows in `is_valid`.
    """

    columns: dict[str, Any]
    given_shape: tuple[int, ...]  # [T], or a roll-out's [episodes, steps]
    mask: Any = None  # Which rows count, if not all do
    origins: np.ndarray | None = None  # The rows' given numbers, if masked ones were dropped
    _is_good: Any = np.True_  # For each row, since XLA takes a pass over the data for each `all`

    @classmethod
    def of(cls, experience: Any) -> Self:
        """From a `Rollout`, a stack of transitions, or named columns, such as a data frame."""
        if isinstance(experience, Rollout):
            fields = vars(experience.transitions) | {"mask": experience.mask}
            columns = {x: _numbers(x, fields[x]).reshape(-1) for x in (*_REQUIRED, *_OPTIONAL)}
            log = cls(columns, experience.mask.shape)
        else:
            columns = _named_columns(experience)
            log = cls(columns, columns["state"].shape)
        for name in (x for x in _FLAGS if x in columns):
            columns[name] = log._flags(name)
            if name == "mask":
                log.mask = columns.pop(name)
        if isinstance(log.mask, np.ndarray) and log.mask.all():
            log.mask = None
        elif isinstance(log.mask, np.ndarray) and log.mask.any():
            log.origins, log.mask = np.flatnonzero(log.mask), None
            log.columns = {name: column[log.origins] for name, column in columns.items()}
        if (labels := log.columns.get("episode")) is not None:
            is_labelled = ~jnp.isnan(labels) if checks.is_traced(labels) else labels >= 0
            log.require(is_labelled, "the episode has no label")
        return log

    def __len__(self) -> int:
        return len(self.columns["state"])

    def where_used(self, column: Any, otherwise: Any) -> Any:
        """A masked row may hold anything."""
        if self.mask is None:
            return column
        return namespace(self.mask, column).where(self.mask, column, otherwise)

    def require(self, good: Any, problem: str, *columns: Any) -> None:
        """`problem` has a place for the bad row's entry in each of the `columns`."""
        good = self.where_used(good, True)
        if checks.is_traced(good):
            self.require_traced(good)
        elif not np.all(good):
            row = int(np.argmin(good))
            found = problem.format(*(column[row] for column in columns))
            number = row if self.origins is None else int(self.origins[row])
            raise ValueError(f"in {name_of_row(number, self.given_shape)}, {found}")

    def require_traced(self, good: Any) -> None:
        """`good` is for each row, or for all."""
        self._is_good = self._is_good & good

    def is_valid(self) -> Any:
        return self._is_good.all()

    def indices(self, name: str, column: Any, count: int) -> Any:
        """As int32, with some index in place of what is masked or wrong."""
        xp, good = namespace(column), (column >= 0) & (column < count)
        if column.dtype.kind == "f":
            good &= column == xp.floor(column)
        self.require(
            good, f"{name} is {{}}, but must be a whole number from 0 to {count - 1}", column
        )
        with np.errstate(invalid="ignore"):
            return xp.clip(column.astype(np.int32), 0, count - 1)

    def check(self, states: int, actions: int) -> None:
        """Give the required columns their types, and harmless entries in the masked rows."""
        columns = self.columns
        with np.errstate(over="ignore"):
            reward = columns["reward"].astype(float_type())
        self.require(namespace(reward).isfinite(reward), "the reward is not finite")
        columns["reward"] = self.where_used(reward, 0)
        reached, ends = columns["next_state"], columns["terminated"]
        # Logs often give an ending no state.
        columns["next_state"] = namespace(reached, ends).where(ends & ~(reached >= 0), 0, reached)
        for name, count in ("state", states), ("next_state", states), ("action", actions):
            columns[name] = self.indices(name, columns[name], count)

    def _flags(self, name: str) -> Any:
        column = self.where_used(self.columns[name], False)
        if checks.is_traced(column) and column.dtype != bool:
            self.require_traced((column == 0) | (column == 1))
        return checks.flags(name, column, column.shape, default=False)


def name_of_row(number: int, shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return f"row {number}"
    return "row {} (episode {}, step {})".format(number, *divmod(number, shape[-1]))


def spoiled_unless(is_valid: Any, array: Any) -> Any:
    """NaN in place of floats that came from invalid data, and in place of their derivatives."""
    if not checks.is_traced(is_valid) or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return array * jnp.where(is_valid, 1, jnp.nan).astype(array.dtype)


def checked_shape(shape: Any) -> tuple[int, int]:
    states, actions = (
        checks.whole_number("each of shape", n, least=1, most=2**29)
        for n in checks.shaped("shape", shape, (2,))
    )
    return states, actions


def _named_columns(experience: Any) -> dict[str, Any]:
    if isinstance(experience, Transition):
        experience = {name: x for name, x in vars(experience).items() if x is not None}
    if not hasattr(experience, "keys"):
        raise TypeError(
            f"expected a Rollout or a dictionary of the columns {', '.join(_REQUIRED)}, "
            f"not {experience!r:.60}"
        )
    names = {str(name).strip().lower().replace(" ", "_"): name for name in experience}
    if missing := [name for name in _REQUIRED if name not in names]:
        raise ValueError(f"the column {missing[0]!r} is missing; there are {', '.join(names)}")
    wanted = (name for name in (*_REQUIRED, *_OPTIONAL) if name in names)
    columns = {name: _numbers(name, experience[names[name]]) for name in wanted}
    if "episode" in names:
        columns["episode"] = _labels(experience[names["episode"]])
    if not (count := columns["state"].size):
        raise ValueError("there are no transitions")
    if columns["state"].ndim > 1:
        raise ValueError(
            f"the column 'state' must have one axis, but has shape {columns['state'].shape}; "
            "for several logs, use jax.vmap"
        )
    for name, column in columns.items():
        checks.shaped(f"the column {name!r}", column, (count,))
    return columns


def _labels(column: Any) -> Any:
    """Unless they are traced, they are numbered from 0, with -1 for one that is missing."""
    if checks.is_traced(column):
        return jnp.asarray(column)
    import pandas

    array = np.asarray(column) if hasattr(column, "shape") else pandas.Series(column).to_numpy()
    return pandas.factorize(array.ravel())[0].astype(np.int32).reshape(array.shape)


def _numbers(name: str, column: Any) -> Any:
    """In a type that is wide enough to be compared with any number of states."""
    untyped = getattr(column, "dtype", None) == np.dtype(object)
    array = checks.numeric_array(f"the column {name!r}", list(column) if untyped else column)
    if name in _FLAGS or array.dtype.itemsize >= 4:
        return array
    return array.astype(np.int32 if array.dtype.kind in "biu" else np.float32)
