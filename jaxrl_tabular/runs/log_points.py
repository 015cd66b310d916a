"""The one loop over log points: learn for a stretch of steps, score, record, and go on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import Struct

Learn = Callable[[Any, Array], Any]  # From the run and a number of steps
Score = Callable[[Any, Any], tuple[Any, Any, Any]]  # To scores, the scorer's state, and success


class Logged(Struct):
    run: Any
    scorer: Any  # What scoring carries from one log point to the next
    records: Any  # The scores, with a row for each stretch in front
    count: Array  # The rows that have been filled


def over_log_points(
    learn: Learn,
    score: Score,
    run: Any,
    scorer: Any,
    stretches: Array,
    used: Array | None = None,
    scored: Array | None = None,
) -> Logged:
    """Take each of `stretches` steps in turn, and score after each.

    A slice of a longer run takes only `used` stretches, of which it scores the first `scored`, so
    that it can end between log points. It also ends where `score` does not succeed. Without those
    two the loop has a fixed length, and reverse mode can pass through it.
    """
    score, stretches = jax.jit(score), jnp.asarray(stretches)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(score, run, scorer)[0])

    def stretch(number: Array, loop: Logged) -> Logged:
        if scored is None:
            run = learn(loop.run, stretches[number])
            scores, scorer, succeeded = score(run, loop.scorer)
        else:
            goes_on = loop.count == number
            run = learn(loop.run, jnp.where(goes_on, stretches[number], 0))
            scores, scorer, succeeded = lax.cond(
                goes_on & (number < scored),
                score,
                lambda _, x: (nothing, x, False),
                run,
                loop.scorer,
            )
        records = jax.tree.map(lambda rows, row: rows.at[number].set(row), loop.records, scores)
        return Logged(run=run, scorer=scorer, records=records, count=loop.count + succeeded)

    if used is None and not checks.is_eager():
        # Reverse mode then stores the steps of one stretch at a time.
        stretch = jax.checkpoint(stretch, prevent_cse=False)
    records = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(stretches), *x.shape)), nothing)
    first = Logged(run=run, scorer=scorer, records=records, count=jnp.int32(0))
    return lax.fori_loop(0, len(stretches) if used is None else used, stretch, first)
