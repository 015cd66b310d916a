"""An MDP's arrays as the routines take them."""

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.steps import varies
from jaxrl_tabular.native.chains import stages
from jaxrl_tabular.native.chains.reading import Table


def table_of(mdp: MDP) -> Table:
    """A model made in float64 gives results in float32 if JAX's x64 mode has ended since."""
    storage = mdp.storage.listed()
    info = np.finfo(min(storage.probability.dtype, float_type()))
    states, actions, longest = storage.shape
    return Table(
        **storage.strides._asdict(),
        states=states,
        step_states=states,
        actions=actions,
        longest=longest,
        next_state=storage.next_state,
        probability=storage.probability,
        reward=storage.reward,
        terminated=storage.terminated,
        legal=mdp.legal,
        discount=mdp.discount,
        rounded=mdp.rounded,
        roundoff=info.epsneg,
        tiny=info.tiny,
        largest=info.max,
    )


def table_and_steps(mdp: MDP, horizon: int) -> tuple[Table, stages.Steps]:
    discounts, rounded = (checks.numeric_array("it", x) for x in (mdp.discount, mdp.rounded))
    table, states = table_of(mdp), mdp.num_states
    if varies(mdp):
        are_valid = ((discounts >= 0) & (discounts < np.inf)).all()
        discount = namespace(discounts).where(are_valid, discounts[0], np.nan)
        table.states, table.rounded = horizon * states, rounded.max(axis=0)
        table.discount = discount.astype(discounts.dtype)
    each = {"discounts": discounts.reshape(-1), "discount_errors": rounded[..., 2].reshape(-1)}
    return table, stages.Steps(horizon=horizon, states=states, varies=varies(mdp), **each)
