"""The models of runs that each have their own."""

from abc import abstractmethod
from dataclasses import replace

from jaxrl_tabular.compiler.routines import Floats, Ints, Record
from jaxrl_tabular.native.chains.reading import Table
from jaxrl_tabular.native.scoring.criteria import Criterion
from jaxrl_tabular.native.scoring.runs import Runs

OWN_ARRAYS = "offsets", "next_state", "probability", "reward", "terminated", "legal", "start"


class Strides(Record):
    """The elements from one model to the next in each array, or 0 if all share it."""

    offsets: int
    next_state: int
    probability: int
    reward: int
    terminated: int
    legal: int
    start: int


class Models(Record):
    tables: Table
    starts: Floats
    discounts: Floats
    strides: Strides

    def table(self, number: int, criterion: Criterion) -> Table:
        tables, strides = self.tables, self.strides
        return replace(
            tables,
            offsets=tables.offsets[number * strides.offsets :],
            next_state=tables.next_state[number * strides.next_state :],
            probability=tables.probability[number * strides.probability :],
            reward=tables.reward[number * strides.reward :],
            terminated=tables.terminated[number * strides.terminated :],
            legal=tables.legal[number * strides.legal :],
            discount=criterion.discount(self.discounts[number]),
        )

    def start(self, number: int) -> Floats:
        return self.starts[number * self.strides.start :]


class Elimination(Record):
    """A way to solve the greedy chains of distinct models together."""

    @abstractmethod
    def score(
        self, models: Models, criterion: Criterion, runs: Runs, first: int, which: Ints, count: int
    ) -> None:
        """Set the values of `which` runs. Run i has model `first + i`."""
