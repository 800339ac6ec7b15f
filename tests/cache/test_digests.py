"""A warm start reads neither the model nor the entries, and still notices every edit."""

import mmap
import os
import time

import numpy as np
import psutil
import pytest

import fnopt
from fnopt.cache import digests
from fnopt.model.sources import SourceFile
from tests.model.files import write
from tests.support import parse

FEED = {"x": np.ones((1, 600), np.float32)}


@pytest.fixture
def model(tmp_path):
    path = write(tmp_path / "m.onnx", parse("(float[1,600] x) => (float[1,600] y) { y = MatMul(x, w) }", w=(600, 600)))
    if not digests._is_flushed(SourceFile(path)):
        pytest.skip("Digests are not remembered on this file system.")
    time.sleep(0.05)
    return path


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the large files that are hashed."""
    sizes, digest = [], SourceFile.digest

    def counting(file, *length):
        sizes.extend([file.size] if file.size > 1 << 20 else [])
        return digest(file, *length)

    monkeypatch.setattr(SourceFile, "digest", counting)
    return sizes


def total(path):
    executable = fnopt.compile(path)
    return executable.report.cached, float(executable.run(None, FEED)[0].sum())


def test_a_warm_start_hashes_nothing_large(model, hashed):
    _, cold = total(model)
    hashed.clear()
    assert total(model) == total(model) == (True, cold) and not hashed


def test_an_edit_under_the_same_size_and_date_is_a_miss(model):
    (_, before), status = total(model), model.stat()
    with model.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(4000))
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    is_cached, after = total(model)
    assert not is_cached and after != before


def test_each_edit_through_one_mapped_page_is_a_miss(model):
    with model.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for byte in (1, 2, 3):
            mapped[8192:8200] = bytes([byte] * 8)
            time.sleep(0.05)
            assert not total(model)[0]


def test_a_file_of_this_tick_is_hashed_again(model, hashed, monkeypatch):
    monkeypatch.setattr(digests, "_TICK_NANOSECONDS", 10**12)
    total(model)
    hashed.clear()
    assert total(model)[0] and hashed == [model.stat().st_size]


def test_a_file_system_without_true_change_times_is_not_trusted(model, hashed, monkeypatch):
    mounts = [each._replace(fstype="vfat") for each in psutil.disk_partitions(all=True)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)
    total(model)
    hashed.clear()
    assert total(model)[0] and len(hashed) == 2


def test_a_damaged_session_is_still_noticed(model):
    _, expected = total(model)
    time.sleep(0.05)
    largest = max(fnopt.DiskCache().folder.glob("*.fnopt"), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.write(bytes(100_000))
    assert total(model)[1] == expected


def test_a_large_entry_that_is_used_outlives_a_newer_one(tmp_path):
    cache = fnopt.DiskCache(tmp_path / "own", capacity=5 << 20)
    old, newer, newest = (digit * 32 for digit in "abc")
    for key in (old, newer, newest):
        cache.get(old)
        cache.put(key, lambda path: path.write_bytes(bytes(2 << 20)))
    assert [cache.get(key) is not None for key in (old, newer, newest)] == [True, False, True]
    cache.prune(0)
    assert not list(cache.work_folder.glob("*.used"))
