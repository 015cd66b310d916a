"""An environment that can be stepped, but whose outcomes nobody knows."""

from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Closure
from jaxrl_tabular.core.structs import static
from jaxrl_tabular.model.storage.protocol import Storage


class Simulated(Storage):
    """Each function also gives the row of the hidden state that it reaches."""

    reset: Closure  # (key) -> hidden, row
    step: Closure  # (hidden, action, key) -> hidden, row, reward, terminated
    sizes: tuple[int, int, int] = static()  # The last is 0 if it is not known.
    can_terminate: bool = static()

    has_outcomes: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def listed(self) -> NoReturn:
        raise TypeError(
            "a simulator has no model, so it serves only train, sweep and rollout; "
            "to plan, give its outcomes to from_dynamics"
        )

    def available(self, legal: Any) -> Any:
        return legal

    def extent(self, available: Any) -> tuple[Any, Any]:
        return np.array([-np.inf, np.inf], float_type()), np.bool_(self.can_terminate)

    def drawn(self, available: Any, refused: Any) -> Self:
        return self

    def is_valid(self, available: Any, terminal: Any) -> Any:
        return np.True_
