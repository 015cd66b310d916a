"""Posterior sampling."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.elementary import exp, log
from jaxrl_tabular.learners.parts.replanning import Evidence, Replanning


class PSRL(Replanning):
    """Before each episode, solve one model drawn from the posterior (Osband et al., 2013).

    The prior is worth `prior` visits to each pair. Next states are Dirichlet, with those visits
    spread evenly. Mean rewards are normal, around the middle of the rewards' range, and the
    standard deviation of one reward is taken to be half of that range.
    """

    prior: Any = 1.0
    exploration_fields = ("prior",)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["prior"] = checks.positive("prior", self.prior)

    def plan(self, evidence: Evidence, key: Array) -> Array:
        task, visits, keys = evidence.task, evidence.visits, jax.random.split(key)
        (least, most), states = task.reward_range, task.num_states
        known = visits + self.prior
        mean = (visits * evidence.rewards.values + self.prior * (least + most) / 2) / known
        rewards = mean + (most - least) / 2 * _normal(keys[0], visits) / jnp.sqrt(known)

        shapes = evidence.arrivals.astype(visits.dtype) + self.prior / (states + task.can_terminate)
        possible = task.can_terminate | (jnp.arange(states + 1) < states)
        logs = jnp.where(possible[None, None], log_gamma_draws(keys[1], shapes), -jnp.inf)
        weights = exp(logs - logs.max(axis=2, keepdims=True))
        totals = weights.sum(axis=2)
        return self.induct(
            task, lambda ahead: rewards + (weights * ahead[None, None]).sum(axis=2) / totals
        )


def _normal(key: Array, like: Array) -> Array:
    return jax.random.normal(key, like.shape, jnp.float32).astype(like.dtype)


def _log_uniform(key: Array, like: Array) -> Array:
    return log(1 - jax.random.uniform(key, like.shape, jnp.float32).astype(like.dtype))


def log_gamma_draws(key: Array, shapes: Array) -> Array:
    """Logarithms of gamma variates (Marsaglia and Tsang, 2000), a whole array at a time.

    Small shapes give variates that underflow. JAX's own sampler loops over the elements.
    """
    d = shapes + 2 / 3

    def attempt(carry: Any) -> Any:
        key, logs = carry
        key, first, second = jax.random.split(key, 3)
        x = _normal(first, d)
        y = x / jnp.sqrt(9 * d)
        log_cube = 3 * jnp.log1p(y)
        # Their x^2 / 2 + d (1 - v + log v) for v = (1 + y)^3. Its terms cancel where y is small.
        series = -d * y**4 * (3 / 4 - y * (3 / 5 - y / 2))
        bound = jnp.where(jnp.abs(y) < 0.05, series, x * x / 2 + d * (1 - (1 + y) ** 3 + log_cube))
        accepted = (logs == -jnp.inf) & (_log_uniform(second, d) <= bound)
        return key, jnp.where(accepted, log(d) + log_cube, logs)

    key, last = jax.random.split(key)
    pending = jnp.where((d > 0) & (d < 2.0**64), -jnp.inf, jnp.nan * d)
    logs = lax.while_loop(lambda carry: (carry[1] == -jnp.inf).any(), attempt, (key, pending))[1]
    return logs + _log_uniform(last, d) / shapes
