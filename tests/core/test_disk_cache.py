"""Compiled code is made once for a machine, and its cache can cost only time."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import needs_posix

from jaxrl_tabular.core import disk_cache, numerics
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.structs import Struct, static

STUDY = """
import sys, jax, jaxrl_tabular as jt
from oracles import PlainQ, loop

class Mine(PlainQ):
    def update(self, memory, transition, key):
        return memory + float(sys.argv[1])

made = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: made.extend([event] * ("backend_compile" in event))
)
learners = {"built in": jt.QLearning(step_size=1), "mine": Mine()}
results = jt.sweep(lambda x: (loop(0.5), x), {"x": learners}, seeds=1, steps=2, tables=True)
print(*results["q"].values.ravel(), results["policy_value"].values.max(), bool(made))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path))
    return tmp_path / "compiled"


def study(amount):
    command, tests = [sys.executable, "-c", STUDY, amount], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=tests, check=True, text=True, capture_output=True)
    assert done.stderr == ""
    return done.stdout.split()


@pytest.mark.thorough
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's code is cached")
def test_a_second_process_compiles_nothing_unless_the_code_has_changed(cache):
    assert study("1") == ["1.5", "2.0", "2.0", "True"]
    entries = set(cache.iterdir())
    assert study("1") == ["1.5", "2.0", "2.0", "False"] and set(cache.iterdir()) == entries
    assert study("3") == ["1.5", "6.0", "2.0", "True"]
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.thorough
def test_processes_may_fill_a_cache_at_once_and_mend_a_damaged_one(cache):
    with ThreadPoolExecutor() as pool:
        assert [x[:3] for x in pool.map(study, "111")] == [["1.5", "2.0", "2.0"]] * 3
    for number, path in enumerate(cache.iterdir()):
        content = path.read_bytes()
        path.write_bytes([b"", content[:-40], content[:9] + b"\0\1" + content[11:]][number % 3])
    assert [study("1") for _ in range(2)] == [["1.5", "2.0", "2.0", x] for x in ("True", "False")]


def test_an_entry_comes_back_only_whole_and_under_its_own_key(cache):
    disk_cache.write("a", b"code")
    assert disk_cache.read("a") == b"code" and disk_cache.read("b") is None
    (path,) = cache.iterdir()
    path.with_stem("b").write_bytes(content := path.read_bytes())
    path.write_bytes(b"C" + content[1:])
    assert disk_cache.read("a") is None and disk_cache.read("b") is None


def test_a_patched_library_neither_reads_nor_fills_the_cache(cache, monkeypatch):
    def counted():
        return cached_jit(lambda x: numerics.one_more(x))(np.uint32(2))

    assert counted() == 3
    with monkeypatch.context() as patch:
        patch.setattr(numerics, "one_more", lambda x: 2 * x)
        assert counted() == 4
    assert counted() == 3 and len([*cache.iterdir()]) == 1


@needs_posix
def test_a_folder_that_others_can_write_to_is_not_used(cache):
    disk_cache.write("a", b"code")
    cache.chmod(0o777)
    disk_cache.write("b", b"code")
    assert disk_cache.read("a") is None and len([*cache.iterdir()]) == 1


@pytest.mark.parametrize("setting", ["off", "OFF", "file/folder"])
def test_a_cache_that_is_off_or_cannot_be_made_holds_nothing(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    monkeypatch.setenv(disk_cache.VARIABLE, setting)
    disk_cache.write("a", b"code")
    assert disk_cache.read("a") is None and os.listdir() == ["file"]


def test_the_cache_is_bounded_and_keeps_what_is_in_use(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 100_000)
    disk_cache.write("used", b"code")
    for number in range(100):
        disk_cache.write(str(number), bytes(5000))
        assert disk_cache.read("used") == b"code"
        assert sum(path.stat().st_size for path in cache.iterdir()) <= 100_000


class Scale(Struct):
    factor: object = static()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's code is cached")
def test_a_stored_function_is_told_apart_by_static_fields_types_and_settings(cache):
    def scaled(scale, x):
        traces.append(1)
        return {"product": scale.factor * x}

    def products():
        function, one = cached_jit(scaled), np.int32(1)
        found = [function(Scale(factor=x), one)["product"] for x in (2, 2.5, 3)]
        with jax.enable_x64(True):
            found.append(function(Scale(factor=2.5), one)["product"])
        return [(x.item(), x.dtype.name) for x in found]

    traces, expected = [], [(2, "int32"), (2.5, "float32"), (3, "int32"), (2.5, "float64")]
    assert products() == products() == expected and len(traces) == 4
