"""No damaged file may pass for a sound one, and no write may lose what was saved."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import xarray
from oracles import loop
from processes import needs_posix

import jaxrl_tabular as jt
from jaxrl_tabular.core.files import checked_npz
from jaxrl_tabular.records.encoding import difference


def sweep(**options):
    options = {"seeds": 2, "steps": 500, "log_points": 2, "metrics": ["reward"]} | options
    return jt.sweep(lambda a: (loop(0.5), jt.QLearning(step_size=a)), {"a": [0.1]}, **options)


def each_flipped(path):
    """Writes the file anew with one bit of each byte flipped in turn."""
    content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(content):
            file.write(bytes([byte ^ 1 << place % 8]))
            yield
            file.seek(place)
            file.write(bytes([byte]))


def test_any_damage_to_a_result_is_found_before_hdf5_reads_it(tmp_path, monkeypatch):
    jt.save_results(results := sweep(), path := tmp_path / "r.nc")
    assert xarray.load_dataset(path).equals(results) and jt.load_results(path).identical(results)
    monkeypatch.setattr(xarray, "load_dataset", lambda *_, **__: pytest.fail("HDF5 was reached"))
    for _ in each_flipped(path):
        with pytest.raises(ValueError, match=r"r\.nc is not a sweep's result, or is damaged"):
            jt.load_results(path)
    content = path.read_bytes()
    for damaged in content[:-1], content[:-40], content[:5000], content[:-512] + bytes(512):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cut short, or fails its checksum"):
            jt.load_results(path)


def test_a_result_that_plain_xarray_has_saved_again_opens(tmp_path):
    jt.save_results(results := sweep(), tmp_path / "r.nc")
    xarray.load_dataset(tmp_path / "r.nc").sel(seed=[1]).drop_encoding().to_netcdf(
        tmp_path / "s.nc"
    )
    assert jt.load_results(tmp_path / "s.nc").equals(results.sel(seed=[1]))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_unless_its_arrays_are_untouched(save, tmp_path):
    arrays = {"long": np.arange(1200, dtype=np.int32), "short": np.ones(2), "last": np.int8(3)}
    save(path := tmp_path / "a.npz", **arrays)
    for _ in each_flipped(path):
        try:
            with checked_npz(path) as archive:
                found = dict(archive)
        except ValueError:
            continue
        np.testing.assert_equal(found, arrays)


@needs_posix
def test_the_folder_is_synced_between_a_new_file_and_the_deletions(tmp_path, monkeypatch):
    events, fsync, unlink, replace = [], os.fsync, Path.unlink, Path.replace

    def synced(descriptor):
        events.extend(["sync"] * stat.S_ISDIR(os.fstat(descriptor).st_mode))
        fsync(descriptor)

    def deleted(path, **options):
        events.extend(["delete"] * (path.suffix == ".npz"))
        unlink(path, **options)

    monkeypatch.setenv("JAXRL_TABULAR_THREADS", "1")
    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(Path, "unlink", deleted)
    monkeypatch.setattr(Path, "replace", lambda *paths: events.append("new") or replace(*paths))
    sweep(checkpoint=tmp_path, checkpoint_seconds=0)
    assert events[-3:] == ["new", "sync", "delete"] and events.count("delete") == 1


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_folder_that_cannot_be_locked_is_named_with_a_remedy(number, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.raises(OSError, match=f"{tmp_path} cannot be locked .* on a local disk"):
        sweep(checkpoint=tmp_path)
    monkeypatch.undo()
    assert sweep(checkpoint=tmp_path).equals(sweep())


LONG = list(range(100))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (LONG, [*LONG[:-1], 7], "x[99] was 99, and is now 7"),
        (LONG, [*LONG, 7], "x had 100 entries, and now has 101"),
        ({"tuple": LONG}, {"tuple": [*LONG[:-1], 7]}, "x[99] was 99, and is now 7"),
        ("a" * 200 + "b", "a" * 200 + "c", f'x was ...{"a" * 50}b", and is now ...{"a" * 50}c"'),
        (
            {"class": "m:Mine", "fields": {"rate": 1}},
            {"class": "m:Mine", "fields": {"rate": 1, "decay": 2}},
            "x lacked decay",
        ),
    ],
)
def test_a_refusal_shows_the_part_that_differs(old, new, expected):
    assert difference(old, new, "x") == expected
