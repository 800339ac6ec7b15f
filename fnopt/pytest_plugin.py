"""Fixtures for the authors of plugins. pytest loads this into every test run, so it imports nothing more until used."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

import fnopt

if TYPE_CHECKING:
    from fnopt import DiskCache, Pass, PassRegistry, PassRunner


@pytest.fixture
def fnopt_runner() -> PassRunner:
    """A new fnopt.PassRunner."""
    return fnopt.PassRunner()


@pytest.fixture
def fnopt_use_pass() -> Iterator[Callable[[str | Pass], PassRegistry]]:
    """A function that makes a pass, given by name or as an object, the global one until the test ends."""
    from fnopt.registry import as_global, registry_of

    with contextlib.ExitStack() as undo:

        def use(choice: str | Pass) -> PassRegistry:
            undo.enter_context(as_global(registry_of(choice)))
            return fnopt.global_registry()

        yield use


@pytest.fixture
def fnopt_cache(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Iterator[DiskCache]:
    """An empty cache in place of the user's, for this test and the processes that it starts."""
    cache, factory = (
        fnopt.DiskCache(tmp_path_factory.mktemp("fnopt-cache", numbered=True), 8 << 30),
        fnopt.get_cache_factory(),
    )
    monkeypatch.setenv("FNOPT_CACHE_DIR", str(cache.folder))
    monkeypatch.delenv("FNOPT_CACHE_SIZE", raising=False)
    fnopt.set_cache_factory(None)
    yield cache
    fnopt.set_cache_factory(factory)
