"""An order of the states in which threads can share a sweep that works in place.

The states are cut into stretches. Those that another stretch reads form the seams, and wait until
the rest of every stretch is done. So no thread reads what another writes, and the sweep is that of
Gauss-Seidel in a fixed order, with the same bits on any number of threads.
"""

from jaxrl_tabular.compiler.routines import (
    Flags,
    Ints,
    Record,
    filled,
    flags,
    in_parallel,
    ints,
    unordered,
)

# News crosses one seam in a sweep, so there are no more stretches than long ones.
_STRETCH_LENGTH, _MOST_STRETCHES = 2**17, 16
_MOST_IN_SEAMS = 4  # One in so many states
_HUB = 8  # A state that can move to one in so many of the others


class Schedule(Record):
    """Stretch n is `order[first(n):first(n + 1)]`, and its seam begins at `seam[n]`."""

    size: int
    stretches: int
    order: Ints
    seam: Ints
    in_seam: Flags

    def first(self, stretch: int) -> int:
        return stretch * self.size // self.stretches

    def seam_at(self, turn: int, downward: bool) -> tuple[int, int]:
        """The range of `order` of the seam whose turn it is."""
        stretch = self.stretches - 1 - turn if downward else turn
        return self.seam[stretch], self.first(stretch + 1)

    def is_hub(self, outcomes: int) -> bool:
        """Such a state goes into a seam itself, in place of all those that it reads."""
        return _HUB * outcomes > self.size


def in_order(size: int) -> Schedule:
    """One stretch, with no seam."""
    order = ints(size)
    for state in unordered(0, size):
        order[state] = state
    seam = filled(ints(1), 1, size)
    return Schedule(size=size, stretches=1, order=order, seam=seam, in_seam=flags(0))


def unarranged(size: int) -> Schedule:
    """The caller marks the states that are `in_seam`, and then has it `arranged`."""
    stretches = min(2 * (size // (2 * _STRETCH_LENGTH) + 1), _MOST_STRETCHES)
    return Schedule(
        size=size,
        stretches=stretches,
        order=ints(size),
        seam=ints(stretches),
        in_seam=filled(flags(size), size, False),
    )


def arranged(schedule: Schedule, interleaves: bool) -> Schedule:
    """Or a single stretch, if the seams would leave the threads too little to share.

    Where a state's work is so short that it would wait for the result of the one before it, the
    halves of a stretch can take turns.
    """
    waiting = 0
    for state in unordered(0, schedule.size):
        waiting += 1 if schedule.in_seam[state] else 0
    if _MOST_IN_SEAMS * waiting > schedule.size:
        filled(schedule.in_seam, schedule.size, False)
        schedule.stretches = 1
    in_parallel(_arrange, schedule.stretches, schedule.size, schedule, interleaves)
    return schedule


def _arrange(schedule: Schedule, interleaves: bool, start: int, end: int) -> float:
    order, in_seam = schedule.order, schedule.in_seam
    for stretch in range(start, end):
        first, last = schedule.first(stretch), schedule.first(stretch + 1)
        place, half = first, (last - first + 1) // 2
        for turn in range(last - first):
            state = first + (turn // 2 + turn % 2 * half if interleaves else turn)
            if not in_seam[state]:
                order[place], place = state, place + 1
        schedule.seam[stretch] = place
        for state in range(first, last):
            if in_seam[state]:
                order[place], place = state, place + 1
    return 0.0
