"""Problems of operations research and economics that are given by rules, and can be huge."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.envs.building import size
from jaxrl_tabular.formats.afterstates import from_afterstates
from jaxrl_tabular.formats.dynamics import from_dynamics
from jaxrl_tabular.formats.kronecker import Kronecker
from jaxrl_tabular.model.mdp import MDP


class _Day(Struct):
    demand: Any  # Its probabilities
    order_cost: Any
    shortage_cost: Any
    waste_cost: Any
    holding_cost: Any

    def __call__(self, stock: Array, order: Array, demand: Array) -> Any:
        unmet, left = demand, list[Array]()
        for units in stock[::-1]:
            left, unmet = [jnp.maximum(units - unmet, 0), *left], jnp.maximum(unmet - units, 0)
        *kept, wasted = left
        cost = self.shortage_cost * unmet + self.waste_cost * wasted + self.holding_cost * sum(kept)
        return (
            self.demand[demand],
            jnp.stack([order, *kept]),
            -(cost + self.order_cost * order),
            False,
        )


def perishable_stock(
    shelf_life: int = 2,
    *,
    most_ordered: int = 10,
    most_demanded: int = 100,
    order_cost: Any = 3.0,
    shortage_cost: Any = 5.0,
    waste_cost: Any = 7.0,
    holding_cost: Any = 1.0,
    discount: Any = 0.99,
) -> MDP:
    """De Moor et al. (2022). An order arrives the next morning, and the oldest stock is sold first.

    A state is the units of each age, the youngest first, and starts at none. Demand is gamma with
    mean 4 and coefficient of variation 0.5, rounded. The costs are for each unit.
    """
    from scipy import special

    levels = size("most_ordered", most_ordered) + 1
    edges = np.arange(size("most_demanded", most_demanded)) + 0.5
    day = _Day(
        demand=-np.diff(special.gammaincc(4, edges), prepend=1, append=0),
        order_cost=order_cost,
        shortage_cost=shortage_cost,
        waste_cost=waste_cost,
        holding_cost=holding_cost,
    )
    sizes = (levels,) * checks.whole_number("shelf_life", shelf_life, least=1, most=64)
    return from_dynamics(
        day, states=sizes, actions=levels, events=len(day.demand), discount=discount, start=0
    )


class _Utility(Struct):
    cash: Array  # [S]
    assets: Array  # [A]
    risk_aversion: float = static()

    def __call__(self, state: Array, saved: Array) -> Array:
        spent, power = self.cash[state] - self.assets[saved], 1 - self.risk_aversion
        some = jnp.where(spent > 0, spent, 1)
        utility = (
            some ** (int(power) if power.is_integer() else power) / power
            if power
            else jnp.log(some)
        )
        return jnp.where(spent > 0, utility, -jnp.inf)


class _Saving(Struct):
    incomes: int = static()

    def __call__(self, state: Array, saved: Array) -> Array:
        return saved * self.incomes + state % self.incomes


def savings(
    assets: int = 100,
    incomes: int = 5,
    *,
    interest: Any = 0.03,
    wage: Any = 1.0,
    most_assets: float = 40.0,
    persistence: float = 0.9,
    deviation: float = 0.4,
    risk_aversion: float = 2.0,
    discount: Any = 0.96,
) -> MDP:
    """Aiyagari's (1994) household, which cannot borrow. An action is the level of assets to keep.

    State `level * incomes + income` has one of `assets` even levels from 0 to `most_assets`. The
    log of income follows Rouwenhorst's chain, with this `persistence` and long-run standard
    `deviation`. Utility is c^(1 - `risk_aversion`) / (1 - `risk_aversion`), or log c.
    """
    levels = np.linspace(0, checks.positive("most_assets", most_assets), size("assets", assets, 2))
    staying, chain = (1 + checks.fraction("persistence", persistence)) / 2, np.ones((1, 1))
    for _ in range(size("incomes", incomes) - 1):
        grown = sum(
            (staying if i == j else 1 - staying) * np.pad(chain, [(i, 1 - i), (j, 1 - j)])
            for i, j in np.ndindex(2, 2)
        )
        chain = grown / np.sum(grown, axis=1, keepdims=True)
    reach = checks.not_negative("deviation", deviation) * (incomes - 1) ** 0.5
    earned = wage * np.exp(np.linspace(-reach, reach, incomes))
    utility = _Utility(
        cash=((1 + interest) * levels[:, None] + earned[None]).reshape(-1),
        assets=levels,  # type: ignore[arg-type]
        risk_aversion=checks.not_negative("risk_aversion", risk_aversion),
    )
    transition = Kronecker(len(levels), chain)
    return from_afterstates(
        _Saving(incomes=incomes), utility, transition, actions=len(levels), discount=discount
    )
