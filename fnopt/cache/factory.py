"""Where a job gets its cache from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from fnopt import plugins
from fnopt.cache.disk import DiskCache
from fnopt.cache.interface import Cache, configured_place
from fnopt.errors import PluginError, UsageError

CacheFactory: TypeAlias = Callable[[], Cache]


def default_cache() -> Cache:
    """Return the cache that FNOPT_CACHE_DIR names: a folder, or a URL that an extension handles."""
    place, scheme = configured_place()
    if not scheme:
        return DiskCache(place)
    for extension in plugins.extensions():
        with plugins.blaming(extension):
            for cache in plugins.hooks_of(extension).fnopt_cache_factory(url=place):
                if not isinstance(cache, Cache):
                    raise PluginError("fnopt_cache_factory() must return an fnopt.Cache or None")
                return cache
    raise UsageError(
        f"FNOPT_CACHE_DIR is a {scheme}:// URL, which no extension has a cache for: try fnopt-remote-cache"
    )


_factory: CacheFactory = default_cache


def get_cache_factory() -> CacheFactory:
    """Return the function that each job calls, with no arguments, to get its cache."""
    return _factory


def set_cache_factory(factory: CacheFactory | None) -> None:
    """Set the function that gives each later job its cache, in any thread. None restores the default."""
    global _factory
    if factory is not None and not callable(factory):
        raise UsageError(f"a cache factory is a function or a class, not {factory!r}")
    _factory = factory or default_cache  # one assignment, which needs no lock
