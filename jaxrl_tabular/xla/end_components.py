"""The largest sets of states in which a policy can stay for ever, and go anywhere.

Under a given policy they are its closed classes. Passes over all states find one after another.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.xla.choices import CHOICES, normalised
from jaxrl_tabular.xla.distributions import recurrent_state
from jaxrl_tabular.xla.listed import Listed
from jaxrl_tabular.xla.model import Model, as_pairs


class Ends(Struct):
    root: Array  # [S]: one busy state of each one's end component, or -1
    inside: Array  # [S, A]: the pairs that stay in theirs


def mean_rewards(model: Model) -> Array:
    """[S, A], and -inf where a pair is not available or risks a lost state."""
    zeros = as_pairs(jnp.zeros(model.states, model.discount.dtype))
    rewards = model.backed_up(zeros, zeros, None, ("advantage",)).advantage
    assert rewards is not None
    return rewards if model.stops is None else jnp.where(model.stops[:, None], -np.inf, rewards)


def end_components(model: Model, rule: Rule, usable: Array) -> Ends:
    """A set that the [S, A] pairs which are left cannot leave is one. No later one can risk it."""
    taken = CHOICES[rule.choice].unavoidable(rule, model.available)
    states, number = jnp.arange(model.states, dtype=jnp.int32), model.discount.dtype
    stays = model.staying() if isinstance(model, Listed) else jnp.zeros_like(usable)

    def one_class(left: Array) -> Array:
        weights = normalised(left.astype(number))
        steps = model.pushing(weights), model.following(weights)
        pin, reached, _ = recurrent_state(*steps, left.any(axis=1))
        return jnp.where(reached, pin, -1).astype(jnp.int32)

    def pruned(last: tuple[Array, Array]) -> tuple[Array, Array]:
        left = last[0]
        risky = left & (model.ahead((~left.any(axis=1)).astype(number)) > 0)
        return left & ~(risky if taken is None else risky.any(axis=1, keepdims=True)), risky.any()

    def take_out(last: tuple[Ends, Array]) -> tuple[Ends, Array]:
        ends, left = last
        is_alone = left.any(axis=1) & (stays | ~left).all(axis=1)
        root = lax.cond(is_alone.any(), lambda _: jnp.where(is_alone, states, -1), one_class, left)
        inside = left & (root >= 0)[:, None]
        left = lax.while_loop(lambda x: x[1], pruned, (left & ~inside, jnp.bool_(True)))[0]
        return Ends(root=jnp.maximum(ends.root, root), inside=ends.inside | inside), left

    first = Ends(root=jnp.full_like(states, -1), inside=jnp.zeros_like(usable))
    left = (usable if taken is None else usable & taken) & model.valid
    return lax.while_loop(lambda last: last[1].any(), take_out, (first, left))[0]


def closed_classes(model: Model, rule: Rule) -> tuple[Array, Array]:
    """A status, and the `root` of each state."""
    model, rule = model.checked(rule)
    model = model.without_infeasible(rule)
    return model.status(True), end_components(model, rule, mean_rewards(model) > -np.inf).root
