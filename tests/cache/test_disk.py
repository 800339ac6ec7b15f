import json
import os
import stat
import time

import platformdirs
import pytest

import fnopt
from fnopt.options import parse_size
from fnopt.testing import CacheContract
from tests.model.files import write
from tests.support import cli, metric


class TestContract(CacheContract):
    @pytest.fixture
    def cache(self, tmp_path):
        return fnopt.DiskCache(tmp_path / "cache")


def put(cache, number, size=4096):
    cache.put(f"{number:032x}", lambda path: path.write_bytes(bytes(size)))


def held(cache):
    return sorted(int(path.stem, 16) for path in cache.folder.glob("0*.fnopt"))


def test_the_least_recently_used_goes_first_and_is_counted(tmp_path):
    cache, before = fnopt.DiskCache(tmp_path, 3 * 4096), metric("fnopt_cache_evictions_total")
    for number in (1, 2, 3):
        put(cache, number)
    cache.get(f"{1:032x}")
    put(cache, 4)
    assert held(cache) == [1, 3, 4]
    put(cache, 5, 2 * 4096)
    assert held(cache) == [4, 5]
    assert (metric("fnopt_cache_evictions_total") - before, metric("fnopt_cache_size_bytes")) == (3, 3 * 4096)


def test_few_stores_into_a_full_cache_list_its_folder(tmp_path, monkeypatch):
    cache, listings, scandir = fnopt.DiskCache(tmp_path, 1000 * 4096), [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    for number in range(1500):
        put(cache, number, 1)
    assert listings.count(tmp_path) <= 12
    assert held(cache) == list(range(1500 - len(held(cache)), 1500))
    assert 950 <= len(held(cache)) <= 1000


@pytest.mark.parametrize("damage", [lambda total: total.unlink(), lambda total: total.write_text("?")])
def test_a_lost_total_is_counted_again(tmp_path, damage):
    cache = fnopt.DiskCache(tmp_path, 2 * 4096)
    for number in range(4):
        put(cache, number)
        damage(cache.work_folder / "total")
    assert held(cache) == [2, 3]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_the_default_is_8_gib_in_a_private_folder_of_the_users(tmp_path, monkeypatch):
    monkeypatch.delenv("FNOPT_CACHE_DIR")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    fnopt.compile(write(tmp_path / "m.onnx"))
    cache = fnopt.get_cache_factory()()
    assert (cache.folder.is_relative_to(tmp_path), cache.capacity, cache.usage().entries) == (True, 8 << 30, 4)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (cache.folder, *cache.folder.rglob("*")))


def test_a_cache_that_names_no_folder_is_where_the_setting_says(fnopt_cache, monkeypatch):
    assert fnopt.DiskCache().folder == fnopt_cache.folder
    assert fnopt.Cache.work_folder.fget(None) == fnopt_cache.work_folder
    monkeypatch.setenv("FNOPT_CACHE_DIR", "s3://bucket/prefix")
    assert fnopt.DiskCache().folder == platformdirs.user_cache_path("fnopt", appauthor=False)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can give a file away")
def test_another_users_entry_is_not_trusted(tmp_path, fnopt_cache):
    fnopt.optimize(write(tmp_path / "m.onnx"))
    for path in fnopt_cache.folder.glob("*.fnopt"):
        os.chown(path, 4321, -1)
    with pytest.warns(fnopt.CacheWarning, match="another user"):
        assert not fnopt.optimize(tmp_path / "m.onnx").report.cached


@pytest.mark.parametrize(
    ("text", "size"), [("500MB", 5e8), ("20GiB", 20 << 30), (" 1.5 g ", 1.5e9), ("10k", 1e4), ("123", 123), ("0", 0)]
)
def test_sizes(text, size):
    assert parse_size(text, "it") == size


def test_a_wrong_size_is_an_error_and_zero_turns_the_cache_off(tmp_path, monkeypatch, fnopt_cache):
    monkeypatch.setenv("FNOPT_CACHE_SIZE", "lots")
    with pytest.raises(fnopt.UsageError, match="FNOPT_CACHE_SIZE is 'lots'"):
        fnopt.optimize(write(tmp_path / "m.onnx"))
    monkeypatch.setenv("FNOPT_CACHE_SIZE", "0")
    fnopt.optimize(tmp_path / "m.onnx")
    assert not any(fnopt_cache.folder.iterdir())


def test_the_commands_remove_only_what_the_cache_wrote(fnopt_cache):
    for number in range(3):
        put(fnopt_cache, number)
    folder, work = fnopt_cache.folder, fnopt_cache.work_folder
    foreign = [folder / "notes.fnopt", folder / f"{7:032x}", work / "notes.draft"]
    abandoned, young = (work / f"{9:032x}.{name}.draft" for name in ("old", "new"))
    for path in (*foreign, abandoned, young):
        path.write_text("mine")
        os.utime(path, (time.time() if path == young else 0,) * 2)
    assert json.loads(cli("cache", "info", "--json").stdout) == {
        "folder": str(folder),
        "entries": 3,
        "bytes": 3 * 4096,
        "capacity": 8 << 30,
    }
    assert cli("cache", "prune", "--size", "8KiB").stdout == "Removed 1 entry, 4.1 kB.\n"
    assert (held(fnopt_cache), abandoned.exists(), young.exists()) == ([1, 2], False, True)
    assert json.loads(cli("cache", "clear", "--json").stdout) == {"removed": {"entries": 2, "bytes": 8192}}
    assert (held(fnopt_cache), [path.read_text() for path in foreign]) == ([], ["mine"] * 3)


def test_an_entry_that_is_too_large_evicts_nothing_and_one_that_just_fits_stays(tmp_path):
    cache = fnopt.DiskCache(tmp_path, 50 * 4096)
    for number in range(45):
        cache.put(f"{number:032x}", lambda path: path.write_bytes(b"small"))
    with pytest.raises(OSError, match="over its size"):
        cache.put("f" * 32, lambda path: path.write_bytes(bytes(cache.capacity + 1)))
    assert cache.usage().entries == 45
    cache.put("f" * 32, lambda path: path.write_bytes(bytes(cache.capacity)))
    assert cache.get("f" * 32)
