"""Notices a process that was forked while JAX was running. Importing this does not load JAX."""

import os
import sys
import threading


def _has_lost_its_threads() -> bool:
    """For a process that was forked before it imported the library."""
    if "jax" not in sys.modules:
        return False
    import psutil

    from jaxrl_tabular.core import jax_internals

    return (
        jax_internals.has_started() and psutil.Process().num_threads() <= threading.active_count()
    )


_jax_ran_at_fork = _parent_ran_jax = _has_lost_its_threads()


def _before_fork() -> None:
    global _jax_ran_at_fork
    if "jax" in sys.modules:
        from jaxrl_tabular.core import jax_internals

        _jax_ran_at_fork = jax_internals.has_started()


def _in_child() -> None:
    global _parent_ran_jax
    _parent_ran_jax = _jax_ran_at_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def require_own_jax() -> None:
    """A fork copies none of XLA's threads, so a computation would wait for them for ever."""
    if _parent_ran_jax:
        raise RuntimeError(
            "this process was forked after JAX had started, so JAX would hang in it; start it with "
            'multiprocessing.get_context("spawn"), or leave the cores to sweep, which uses them all'
        )
