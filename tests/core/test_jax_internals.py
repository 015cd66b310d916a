"""A private name that JAX no longer has must disable only what needs it."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from oracles import PlainQ, loop
from processes import python

import jaxrl_tabular as jt
from jaxrl_tabular.compiler import lowering
from jaxrl_tabular.core import jax_internals

NAMES = sorted(set(re.findall(r'"(jax\.[\w.]+:\w+)"', Path(jax_internals.__file__).read_text())))


@pytest.mark.parametrize("name", NAMES)
def test_this_release_of_jax_has_the_name(name):
    """So that a slower way is not taken unnoticed."""
    assert jax_internals._found(name) is not None


# JAX itself needs these names, so they are hidden from the library alone.
WITHOUT_THEM = """
import pkgutil, sys
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_renamed" if name in sys.argv else name)

import jax, jaxrl_tabular as jt
from oracles import PlainQ, loop

[getattr(jt, name) for name in jt.__all__]
print(jt.solve(loop(0.5)).values[0])
sizes = {"states": 1, "actions": 1, "events": 1}
from_code = jt.from_dynamics(lambda *_: (1.0, 0, 1.0, False), **sizes, discount=0.5)
print(jt.train(from_code, jt.QLearning(step_size=1), steps=2).q.item())
print(round(jax.grad(lambda x: jt.solve(loop(0.5).replace(discount=x)).values[0])(0.5).item(), 3))
for has_x64 in False, True:
    with jax.enable_x64(has_x64):
        learning = loop(0.5), PlainQ(step_size=1)
        q = jt.sweep(lambda: learning, {}, seeds=1, steps=2, metrics=(), tables=True)["q"]
        print(q.item(), q.dtype)
"""


@pytest.mark.thorough
def test_one_cpu_needs_none_of_them():
    assert len(NAMES) > 5
    found = python(WITHOUT_THEM, *NAMES)
    assert found == ["2.0", "1.5", "4.0", "1.5", "float32", "1.5", "float64"]


def test_what_cannot_do_without_a_name_says_which(monkeypatch):
    monkeypatch.setattr(jax_internals, "_found", lambda _: None)
    with pytest.raises(RuntimeError, match=r"no jax\S+global_state, .* several hosts; upgrade"):
        jax_internals.wait_at_barrier("meeting", 1)
    with pytest.raises(RuntimeError, match=r"no jax\S+buffer_callback, .* on a GPU; upgrade"):
        jax_internals.buffer_callback(print, [])


def test_keys_whose_generator_cannot_be_found_are_left_to_scan(monkeypatch, caplog):
    class Drawing(PlainQ):
        def update(self, memory, transition, key):
            return memory + jnp.ceil(jax.random.uniform(key, minval=0.25))

    monkeypatch.setattr(lowering, "generator_of", lambda _: None)
    assert jt.train(loop(0.5), Drawing(), steps=3, metrics=()).q == 3
    assert "Using the scan engine" in caplog.text and "random keys in JAX" in caplog.text
