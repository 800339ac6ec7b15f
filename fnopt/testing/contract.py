"""What every cache must do, as tests."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fnopt
from fnopt.registry import DEFAULT_PASS
from fnopt.testing.assertions import model_text


class CacheContract:
    """Subclass it under a name that starts with Test, and supply a fixture `cache` with an empty fnopt.Cache."""

    def test_an_entry_comes_back_whole_under_its_own_key(self, cache: fnopt.Cache) -> None:
        contents = {_key(number): os.urandom(size) for number, size in enumerate((1, 1000, 3 << 20))}
        for key, content in contents.items():
            assert cache.get(key) is None
            cache.put(key, _writing(content))
        assert {key: _read(cache, key) for key in contents} == contents

    def test_a_deleted_entry_is_gone_and_may_be_deleted_again(self, cache: fnopt.Cache) -> None:
        for number in (1, 2):
            cache.put(_key(number), _writing(b"content"))
        for _ in range(2):
            cache.delete(_key(1))
        assert (_read(cache, _key(1)), _read(cache, _key(2))) == (None, b"content")

    def test_the_writer_gets_an_empty_file_that_no_reader_sees(self, cache: fnopt.Cache) -> None:
        def write(path: Path) -> None:
            assert path.read_bytes() == b""
            path.write_bytes(b"half")
            assert _read(cache, _key(1)) == b"old"
            raise InterruptedError

        cache.put(_key(1), _writing(b"old"))
        with pytest.raises(InterruptedError):
            cache.put(_key(1), write)
        assert _read(cache, _key(1)) == b"old"

    def test_a_file_that_is_open_is_never_edited(self, cache: fnopt.Cache) -> None:
        cache.put(_key(1), _writing(b"old"))
        path = cache.get(_key(1))
        assert path is not None
        with path.open("rb") as file:
            with contextlib.suppress(PermissionError):  # Windows replaces no open file
                cache.put(_key(1), _writing(b"new"))
                assert _read(cache, _key(1)) == b"new"
                cache.delete(_key(1))
            assert file.read() == b"old"

    def test_racing_writers_leave_one_entry_whole(self, cache: fnopt.Cache) -> None:
        contents = [bytes([number]) * 200_000 for number in range(16)]

        def race(content: bytes) -> bytes | None:
            cache.put(_key(1), _writing(content))
            return _read(cache, _key(1))

        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(race, contents)) <= set(contents)

    def test_a_second_compile_is_a_hit_with_the_right_result(self, cache: fnopt.Cache) -> None:
        model = model_text("(float[2] x) => (float[2] y) <float[2] w = {1, 2}> { n = Neg(w)  y = Mul(x, n) }")
        with warnings.catch_warnings(action="error", category=fnopt.CacheWarning):
            both = [fnopt.compile(model, cache=cache, passes=DEFAULT_PASS) for _ in range(2)]
        assert [executable.report.cached for executable in both] == [False, True]
        assert both[1].run(None, {"x": np.array([3, 4], np.float32)})[0].tolist() == [-3, -8]


def _key(number: int) -> str:
    return f"{number:032x}"


def _writing(content: bytes) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        path.write_bytes(content)

    return write


def _read(cache: fnopt.Cache, key: str) -> bytes | None:
    path = cache.get(key)
    return None if path is None else path.read_bytes()
