"""Watching for compilations."""

import contextlib

import jax

from jaxrl_tabular.compiler.backends import cpu


@contextlib.contextmanager
def compilations(monkeypatch, *, traces=True):
    """Collects every compilation, by JAX or by LLVM, and by default every trace too."""
    events, compile_natively = [], cpu.optimised_module

    def listen(event, duration, **_):
        if "/compile/" in event and (traces or "jaxpr_trace" not in event):
            events.append(event)

    monkeypatch.setattr(
        cpu, "optimised_module", lambda *a: events.append("llvm") or compile_natively(*a)
    )
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
