"""Exact values of a chain in each lane. One ordering of the union of their edges serves them all.

At discount 1 each step has a `NEGLIGIBLE` chance of being the last. So a loop that pays nothing is
worth 0, and any other its gain over that chance.
"""

from dataclasses import replace

from jaxrl_tabular.compiler.routines import Lanes, Record, filled, scratch
from jaxrl_tabular.native.chains.chain import Chain
from jaxrl_tabular.native.chains.elimination import Factors, eliminate, room_for_factors, substitute
from jaxrl_tabular.native.chains.ordering import Ordering
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE
from jaxrl_tabular.native.scoring.widths import Width

MOST_SWEEPS = 128  # An elimination may cost as much as so many sweeps.


class LaneChains(Record):
    """The caller sets the weights and leaks of `chain`, and the rewards."""

    chain: Chain
    reward: Lanes
    factors: Factors

    def values(self) -> Lanes:
        """They take the place of the rewards."""
        chain = self.chain
        for state in range(chain.size):
            chain.leak[state] = max(chain.leak[state], NEGLIGIBLE)
        with scratch():
            substitute(eliminate(chain, self.factors), self.reward, self.reward, False)
        return self.reward


def lane_chains(union: Chain, ordering: Ordering, width: Width) -> LaneChains:
    leak = filled(width.room(union.size), 1, 0.0)
    chain = replace(union, weight=width.room(union.end[union.size - 1]), leak=leak, diagonal=leak)
    factors = room_for_factors(chain, ordering)
    return LaneChains(chain=chain, reward=width.room(union.size), factors=factors)


def unless_negligible(weight: Lanes) -> Lanes:
    """A move that is rarer than the faint leak would lose to it."""
    return weight if weight > NEGLIGIBLE else 0.0
