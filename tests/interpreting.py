"""Runs routines as plain Python, where an index out of range raises and unset memory is NaN."""

import jax
import numpy as np

from jaxrl_tabular.compiler.routines import Record


def interpreted(function, *arguments):
    outputs = []

    def plain(x):
        if isinstance(x, Record):
            return type(x)(**{name: plain(field) for name, field in vars(x).items()})
        if isinstance(x, int):
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            outputs.append(np.zeros(x.shape, x.dtype))
            return outputs[-1].reshape(-1)
        wide = np.asarray(x, {"f": float, "i": int, "b": bool}[x.dtype.kind])
        return wide.reshape(-1) if x.shape else wide[()]

    with np.errstate(all="ignore"):
        return int(function(*map(plain, arguments))), outputs
