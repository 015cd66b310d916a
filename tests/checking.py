"""Runs routines in the checked mode, where an index out of range raises and unset memory is NaN."""

import contextlib
import logging
import logging.handlers
import math

import jax
import pytest

from jaxrl_tabular.compiler.routines import checked

_mode = jax.make_user_context()  # It keeps JAX from reusing a trace of the other mode.


@contextlib.contextmanager
def checking():
    """Holds for all threads. A fault under a transformation fails the test even if it is caught."""
    log, faults = logging.getLogger(checked.__name__), logging.handlers.BufferingHandler(math.inf)
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv(checked.VARIABLE, "1")
        stack.callback(_mode.set_global, _mode.get_global())
        _mode.set_global("checked")
        log.addHandler(faults)
        stack.callback(log.removeHandler, faults)
        yield
        for array in jax.live_arrays():  # A call whose inputs were not ready may have yet to run.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                array.block_until_ready()
    assert not faults.buffer, faults.buffer[0].getMessage()
