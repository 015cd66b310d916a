"""Sweeps on several devices and hosts, and sweeps that are broken off."""

import collections
import errno
import json
import logging
import os
import random
import socket
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import studies
from oracles import PlainQ, loop
from processes import needs_posix
from studies import GRID, MODEL, assert_same_bits, study

import jaxrl_tabular as jt
from jaxrl_tabular.core import slicing
from jaxrl_tabular.records.checkpoint import Checkpoint
from jaxrl_tabular.runs import placement

TOTALS = ["reward", "episodes"]


def start(out, environment=(), **options):
    command = [sys.executable, studies.__file__, out, json.dumps(options)]
    return subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu", **dict(environment)})


@pytest.mark.thorough
def test_four_devices_give_the_bits_of_one(engine, tmp_path):
    assert start(tmp_path / "r.nc", {"JAX_NUM_CPU_DEVICES": "4"}, engine=engine).wait(200) == 0
    found = jt.load_results(tmp_path / "r.nc")
    assert found.attrs["devices"] == 4
    assert_same_bits(found, study(engine=engine))


def start_hosts(folder, *each, **options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [
        start(folder / f"{i}.nc", cluster=[address, len(each), i], **own, **options)
        for i, own in enumerate(each)
    ]


@pytest.mark.thorough
def test_two_hosts_give_the_bits_of_one_and_share_a_checkpoint(tmp_path, steps_taken):
    options = {"metrics": TOTALS, "checkpoint": str(tmp_path / "saved")}
    hosts = start_hosts(tmp_path, {}, {}, **options)
    assert [host.wait(200) for host in hosts] == [0, 0]
    shares = [np.load(path)["seeds"].size for path in (tmp_path / "saved").glob("finished-0-*")]
    assert sum(shares) == 35

    assert_same_bits(resumed := study(**options), study(metrics=TOTALS))
    assert sum(steps_taken) == 69 * 3000 and resumed.attrs["devices"] == 1
    for i in range(2):
        assert_same_bits(found := jt.load_results(tmp_path / f"{i}.nc"), resumed)
        assert found.attrs["devices"] == 2


def test_a_sweep_that_must_go_in_small_pieces_gives_the_same_results(monkeypatch):
    whole = study()
    monkeypatch.setattr(placement, "_CPU_BATCH", (64, 150_000))
    monkeypatch.setattr(placement, "_CPU_SCORING_BYTES", 8000)
    pieces = study()
    assert_same_bits(pieces[["q", *TOTALS]], whole[["q", *TOTALS]])
    for name in "policy_value", "rms_error":
        np.testing.assert_allclose(pieces[name], whole[name], atol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("kills", [2, 12])
def test_a_killed_sweep_resumes_to_the_same_bits(kills, tmp_path, steps_taken):
    """It saves without a pause, and every other kill waits for a file that is half written."""
    rng, folder = random.Random(0), tmp_path / "saved"
    options = {"metrics": TOTALS, "seeds": 70, "steps": 200_000, "log_points": 200}
    for kill in range(kills):
        before = set(folder.glob("*.npz"))
        process = start(tmp_path / "r.nc", checkpoint=str(folder), checkpoint_seconds=0, **options)
        while not set(folder.glob("*.npz")) - before and process.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1 / kills))
        while kill % 2 and not any(folder.glob(".*")) and process.poll() is None:
            pass
        process.kill()
        assert process.wait() == -9
    resumed = study(checkpoint=folder, **options)
    assert 0 < sum(steps_taken) < 210 * 200_000
    assert_same_bits(resumed, study(**options))
    assert {path.name.split("-")[0] for path in folder.glob("*.npz*")} == {"finished"}


def break_off(folder, monkeypatch, writes, **options):
    """Fill the disk after so many files."""
    sync, count = os.fsync, iter(range(10**6))

    def full(descriptor):
        if next(count) > writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*saved"):
        patch.setattr(os, "fsync", full)
        patch.setenv("JAXRL_TABULAR_THREADS", "1")
        study(checkpoint=folder, checkpoint_seconds=0, **options)


# The count of 9 includes syncs of the folder, which Windows does not make.
@pytest.mark.parametrize("writes", [3, pytest.param(9, marks=needs_posix)])
def test_a_full_disk_stops_the_sweep_and_loses_nothing(writes, tmp_path, monkeypatch, steps_taken):
    monkeypatch.setattr(slicing, "_SECONDS", 1000)  # A slow machine would save after fewer steps.
    # The unbroken sweep goes first, on as many threads, so that the slices have grown by the break.
    with monkeypatch.context() as patch:
        patch.setenv("JAXRL_TABULAR_THREADS", "1")
        unbroken = study(tables="all")
    break_off(tmp_path / "saved", monkeypatch, writes, tables="all")
    steps_taken.clear()
    resumed = study(checkpoint=tmp_path / "saved", tables="all")
    assert sum(steps_taken) < 69 * 3000 - 64 * 600
    assert_same_bits(resumed, unbroken)


def test_seeds_can_be_added_and_left_out(tmp_path, monkeypatch, steps_taken):
    break_off(folder := tmp_path / "saved", monkeypatch, 3)
    whole = study(seeds=30)
    assert_same_bits(study(seeds=[5, 2], checkpoint=folder), whole.sel(seed=[5, 2]))
    study(checkpoint=folder)
    steps_taken.clear()
    assert_same_bits(study(seeds=30, checkpoint=folder), whole)
    assert sum(steps_taken) == 3 * 7 * 3000


@pytest.mark.parametrize("victim", ["finished-*", "checkpoint.json"])
@pytest.mark.parametrize(
    "damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:900] + b"\xff" + x[901:]]
)
def test_a_damaged_file_is_made_again(victim, damage, tmp_path, steps_taken, caplog):
    study(seeds=10, checkpoint=tmp_path)
    path, expected = next(tmp_path.glob(victim)), study(checkpoint=tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    steps_taken.clear()
    with caplog.at_level(logging.WARNING, "jaxrl_tabular"):
        assert_same_bits(study(checkpoint=tmp_path), expected)
    assert sum(steps_taken) <= 30 * 3000 * (victim != "checkpoint.json")
    assert ("is damaged" in caplog.text) == (victim != "checkpoint.json")


def test_a_second_sweep_on_one_folder_is_turned_away(tmp_path, monkeypatch):
    parts = Checkpoint.parts

    def intruded(self):
        with pytest.raises(BlockingIOError, match="another sweep is using the checkpoint"):
            study(checkpoint=tmp_path)
        return parts(self)

    monkeypatch.setattr(Checkpoint, "parts", intruded)
    assert_same_bits(study(checkpoint=tmp_path), study())


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": replace(MODEL, reward=-MODEL.reward)}, "model.reward holds other numbers"),
        ({"model": replace(MODEL, discount=0.8)}, "model.discount was 0.9, and is now 0.8"),
        ({"grid": GRID | {"alpha": [0.1, 0.3]}}, r"the grid's alpha was \[0.1, 0.3, 0.5\]"),
        (
            {"grid": GRID | {"alpha": {0.1: 0.1, 0.3: 0.4, 0.5: 0.5}}},
            "'alpha': 0.3}, learner.step_size was 0.3, and is now 0.4",
        ),
        ({"grid": GRID | {"learner": {"MonteCarloControl": jt.Sarsa}}}, "learner.* is now .*Sarsa"),
        ({"engine": "scan"}, 'engine was "fused", and is now "scan on'),
        ({"steps": 2000}, "steps was 3000, and is now 2000"),
    ],
)
def test_another_sweeps_checkpoint_is_refused_and_left_alone(change, message, tmp_path):
    study(checkpoint=tmp_path, metrics=TOTALS)
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match=message):
        study(checkpoint=tmp_path, metrics=TOTALS, **change)
    assert snapshot(tmp_path) == before


Rates = collections.namedtuple("Rates", "size")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"amount": 2.0}, "the code of .*Mine"),
        ({"size": 0.2}, "learner.rates.leaves was"),
        ({"target": jt.EpsilonGreedyQ(epsilon=0.1)}, "target.* is now .*EpsilonGreedyQ"),
    ],
)
def test_an_edited_learner_is_another_learner(edit, message, tmp_path):
    def sweep(amount=1.0, size=0.1, target=jt.OptimalQ(), **options):  # noqa: B008
        class Mine(PlainQ):
            rates: Rates

            def update(self, memory, transition, key):
                return memory + amount * self.rates.size

            def target(self):
                return target

        pair = loop(0.5), Mine(rates=Rates(size))
        return jt.sweep(lambda: pair, {}, **{"seeds": 1} | options, steps=2, metrics=())

    first = sweep(checkpoint=tmp_path)
    assert first.identical(sweep(checkpoint=tmp_path))
    with pytest.raises(FileExistsError, match=message):
        sweep(checkpoint=tmp_path, **edit)
    with pytest.raises(ValueError, match=message):
        jt.merge([first, sweep(seeds=[1], **edit)])


@pytest.mark.thorough
def test_hosts_wait_for_one_that_is_late(tmp_path):
    hosts = start_hosts(tmp_path, {}, {"delay": 40}, metrics=TOTALS)
    assert [host.wait(200) for host in hosts] == [0, 0]
