"""The one loop over log points: learn for a stretch of steps, score, record, and go on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.runs.stopping import stopped


class Scored(NamedTuple):
    scores: dict[str, Any]
    guess: Any  # For the next log point
    stops: Array | None  # What a function given as `until` says


Learn = Callable[[Any, Array], Any]  # From the run and a number of steps
Score = Callable[[Any, Any], Scored]  # From the run and a guess


class Logged(Struct):
    run: Any
    guess: Any  # What scoring carries from one log point to the next
    records: Any  # The scores, with a row for each stretch in front


def over_log_points(
    learn: Learn,
    score: Score,
    run: Any,
    guess: Any,
    stretches: Array,
    used: Array | None = None,
    scored: Array | None = None,
) -> Logged:
    """Take each of `stretches` steps in turn, and score after each.

    A slice of a longer run takes only `used` stretches, of which it scores the first `scored`, so
    that it can end between log points. Without those two the loop has a fixed length, and reverse
    mode can pass through it.
    """
    score, stretches = jax.jit(score), jnp.asarray(stretches)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(score, run, guess))

    def stretch(number: Array, loop: Logged) -> Logged:
        run = learn(loop.run, stretches[number])
        if scored is None:
            scores, guess, stops = score(run, loop.guess)
        else:
            scores, guess, stops = lax.cond(
                number < scored, score, lambda _, x: nothing._replace(guess=x), run, loop.guess
            )
        records = jax.tree.map(lambda rows, row: rows.at[number].set(row), loop.records, scores)
        return Logged(run=stopped(run, stops), guess=guess, records=records)

    records = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(stretches), *x.shape)), nothing.scores
    )
    first = Logged(run=run, guess=guess, records=records)
    if used is None and len(stretches) == 1:
        return stretch(jnp.int32(0), first)
    if used is None and not checks.is_eager():
        # Reverse mode then stores no more than the run at each log point.
        stretch = jax.checkpoint(stretch, prevent_cse=False)
    return lax.fori_loop(0, len(stretches) if used is None else used, stretch, first)
