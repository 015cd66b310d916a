"""Where only a few states pay better than the rest, their values spread outward as a front.

Ahead of it the policy means nothing, and behind it the policy is still changing. A close evaluation
is then wasted, and acceleration gains nothing on a front. A few plain sweeps serve best, for as
long as the residual keeps falling.
"""

import math

from jaxrl_tabular.compiler.routines import Record, unordered
from jaxrl_tabular.native.chains.chain import geometry
from jaxrl_tabular.native.chains.iteration import Tolerance, relative_residual, system_of
from jaxrl_tabular.native.control.methods.passes import Part

_FEW = 8  # One in so many of the states that move
_SAME_REWARD = 2.0**-20  # As a share
_SWEEPS = 12  # After each pass
_PASSES_TO_HALVE = 6  # The residual, or else the front has stalled


class Front(Record):
    moves: bool
    mark: float  # The residual when it last fell by half
    passes: int  # Since then

    def note(self, residual: float) -> None:
        self.passes += 1
        if residual < self.mark / 2:
            self.mark, self.passes = residual, 0
        self.moves = self.passes < _PASSES_TO_HALVE


def no_front() -> Front:
    return Front(moves=False, mark=math.inf, passes=0)


def has_few_goals(part: Part, lowest: float) -> bool:
    """Given the policy of the best rewards, and the `lowest` of those."""
    chain, moving, goals = part.chain, 0, 0
    above = lowest + _SAME_REWARD * abs(lowest)
    for i in unordered(0, part.size):
        moves, pays = chain.end[i] > chain.begin[i], part.b[i] > above
        moving += 1 if moves else 0
        goals += 1 if moves and pays else 0
    return _FEW * goals < moving and not geometry(chain).is_scattered


def follow_front(part: Part, tolerance: Tolerance) -> None:
    tolerance.slack = 1.0
    system = system_of(part.chain, part.b, tolerance)
    for turn in range(_SWEEPS):
        system.sweep(part.b, part.x, system.goes_down(turn))
    part.slack = relative_residual(system, part.x)
