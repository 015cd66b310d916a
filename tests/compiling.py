"""Watching for compilations."""

import contextlib

import jax

from jaxrl_tabular.compiler.backends import cpu


@contextlib.contextmanager
def compilations(monkeypatch, *, traces=True):
    """Collects every compilation, by JAX or by LLVM, and by default every trace too."""
    events, compile_natively = [], cpu.kernel_module

    def listen(event, duration, **_):
        if "/compile/" in event and (traces or "jaxpr_trace" not in event):
            events.append(event)

    def noted(loop, processor, build):
        if build is not cpu.Build.OPTIMISED_ROUTINE:  # When that comes depends on earlier tests.
            events.append("llvm")
        return compile_natively(loop, processor, build)

    monkeypatch.setattr(cpu, "kernel_module", noted)
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def quickly_jitted(function):
    """For a function that takes far longer to optimise than to run."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
