"""How many runs go at once. One source serves either width, and gives a run the same bits."""

from abc import abstractmethod

from jaxrl_tabular.compiler.routines import LANES, Ints, Lanes, Record, floats, ints, lanes


class Width(Record):
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def room(self, size: int) -> Lanes:
        """For so many numbers in each lane."""

    def lane_runs(self, which: Ints, count: int) -> Ints:
        """The first of these runs get a lane each. Spare lanes repeat the last."""
        runs = ints(self.count())
        for lane in range(self.count()):
            runs[lane] = which[min(lane, count - 1)]
        return runs


class AllLanes(Width):
    def count(self) -> int:
        return LANES

    def room(self, size: int) -> Lanes:
        return lanes(size)


class OneLane(Width):
    """Plain floats, which spare a lone run the memory of idle lanes."""

    def count(self) -> int:
        return 1

    def room(self, size: int) -> Lanes:
        return floats(size)
