"""A compilation cache that machines share through fsspec, with the local cache in front."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fnopt

_SECONDS_AWAY = 60
"""After a failure the store is left alone for this long, so that a batch does not wait for it at every model."""
_failures: dict[str, tuple[float, str]] = {}


class RemoteCache(fnopt.DiskCache):
    """`folder` and `capacity` are those of the local cache. `storage_options` go to fsspec."""

    def __init__(
        self,
        url: str,
        folder: str | os.PathLike[str] | None = None,
        capacity: int | None = None,
        **storage_options: Any,
    ) -> None:
        super().__init__(folder, capacity)
        self._url, self._storage_options = url, storage_options

    def get(self, key: str) -> Path | None:
        if (path := super().get(key)) is not None:
            return path
        with self._reaching(key) as (store, remote):
            try:
                super().put(key, lambda draft: store.get_file(remote, str(draft)))
            except FileNotFoundError:
                return None
        return super().get(key)

    def put(self, key: str, write: Callable[[Path], None]) -> None:
        super().put(key, write)
        if (path := super().get(key)) is None:
            return
        with self._reaching(key) as (store, remote):
            if _has_atomic_uploads(store):
                store.put_file(str(path), remote)
                return
            draft = f"{remote}.{os.urandom(8).hex()}.draft"
            store.makedirs(remote.rpartition("/")[0], exist_ok=True)
            try:
                store.put_file(str(path), draft)
                store.mv(draft, remote)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    store.rm_file(draft)

    def delete(self, key: str) -> None:
        super().delete(key)
        with self._reaching(key) as (store, remote), contextlib.suppress(FileNotFoundError):
            store.rm_file(remote)

    @contextlib.contextmanager
    def _reaching(self, key: str) -> Iterator[tuple[Any, str]]:
        until, message = _failures.get(self._url, (0, ""))
        if time.monotonic() < until:
            raise ConnectionError(message)
        try:
            store, root = self._store
            yield store, f"{root.rstrip('/')}/{key}.fnopt"
        except Exception as error:
            message = f"the shared store: {error}".replace(f"{key}.fnopt", "")
            if not isinstance(error, PermissionError):  # one that may only be read is still read
                _failures[self._url] = time.monotonic() + _SECONDS_AWAY, message
            raise ConnectionError(message) from error

    @functools.cached_property
    def _store(self) -> tuple[Any, str]:
        import fsspec  # a hit in the local cache does without it

        options: dict[str, Any] = {"use_listings_cache": False}
        if self._url.startswith("s3://") and "config_kwargs" not in fsspec.config.conf.get("s3", {}):
            # s3fs tries five times. With botocore's own five tries in each, a store that is down would take a minute.
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        store, root = fsspec.url_to_fs(self._url, **options | self._storage_options)
        return store, root


def _has_atomic_uploads(store: Any) -> bool:
    """An object appears whole or not at all. A file in a folder grows in plain sight."""
    return bool(
        {"s3", "gs", "az"}.intersection([store.protocol] if isinstance(store.protocol, str) else store.protocol)
    )


@fnopt.hookimpl
def fnopt_cache_factory(url: str) -> fnopt.Cache | None:
    scheme = url.partition("://")[0]
    if scheme not in ("s3", "gs", "gcs", "file"):
        import fsspec

        if scheme not in fsspec.available_protocols():
            return None
    return RemoteCache(url, os.environ.get("FNOPT_LOCAL_CACHE_DIR"))
