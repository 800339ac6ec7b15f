"""A compilation cache that machines share through fsspec, with the local cache in front."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fnopt

_SECONDS_AWAY = 60
"""After a failure the store is left alone for this long, so that a batch does not wait for it at every model."""
_CONNECT_SECONDS = 10
_DISK_BLOCK = 4096
_S3_CONFIG = {"retries": {"mode": "standard", "total_max_attempts": 3}}
"""s3fs does not repeat a request after a server error, so botocore must."""
_failures: dict[str, tuple[float, str]] = {}


class _TooLargeError(Exception):
    """The entry that was fetched does not fit into the local cache."""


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
        aside = self.work_folder / f"{key}.{os.urandom(8).hex()}.draft"

        def fetch(draft: Path) -> None:
            self._at_store(key, functools.partial(_download, draft))
            if draft.stat().st_size + _DISK_BLOCK > self.capacity:
                draft.replace(aside)
                raise _TooLargeError

        try:
            super().put(key, fetch)
        except FileNotFoundError:
            return None
        except _TooLargeError:  # it serves this job, and pushes nothing out of the local cache
            weakref.finalize(self, aside.unlink, missing_ok=True)
            return aside
        return super().get(key)

    def put(self, key: str, write: Callable[[Path], None]) -> None:
        super().put(key, write)
        if (path := super().get(key)) is not None:
            self._at_store(key, functools.partial(_upload, path))

    def delete(self, key: str) -> None:
        super().delete(key)
        with contextlib.suppress(FileNotFoundError):
            self._at_store(key, _remove)

    def _at_store(self, key: str, action: Callable[[Any, str], None]) -> None:
        """Call `action` with the file system and the entry's path. Raises FileNotFoundError or ConnectionError."""
        until, message = _failures.get(self._url, (0, ""))
        if time.monotonic() < until:
            raise ConnectionError(message)
        try:
            store, root = self._connect()
            remote = f"{root.rstrip('/')}/{key}.fnopt"
            try:
                action(store, remote)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception:
                if store.async_impl:  # such a client opens connections and repeats requests by itself
                    raise
                type(store).clear_instance_cache()  # the server may have closed the connection while it was idle
                action(self._connect()[0], remote)
        except FileNotFoundError:
            raise
        except Exception as error:
            message = f"the shared store: {error}".replace(f"{key}.fnopt", "")
            if not isinstance(error, PermissionError):  # one that may only be read is still read
                _failures[self._url] = time.monotonic() + _SECONDS_AWAY, message
            raise ConnectionError(message) from error

    def _connect(self) -> tuple[Any, str]:
        """fsspec keeps the connections, and gives each thread its own where the protocol needs that."""
        import fsspec  # a hit in the local cache does without it

        protocol = self._url.partition("://")[0]
        configured = fsspec.config.conf.get("s3" if protocol == "s3a" else protocol, {})
        defaults = {name: value for name, value in _default_options(protocol).items() if name not in configured}
        options = defaults | self._storage_options
        try:
            store, root = fsspec.url_to_fs(self._url, **options)
        except FileNotFoundError as error:  # of a key file, say, which must not pass for a miss
            raise ConnectionError(error) from error
        if options.get("config_kwargs") is _S3_CONFIG:
            store.retries = 2  # s3fs's own, which multiply botocore's: with five, a store that is down takes minutes
        store.invalidate_cache()  # a listing from earlier lacks what other machines have stored since
        return store, root


def _default_options(protocol: str) -> dict[str, Any]:
    """No option suits every protocol: some pass all that they do not know on to their client, which refuses it."""
    if protocol in ("s3", "s3a"):
        return {"config_kwargs": _S3_CONFIG}
    if protocol in ("sftp", "ssh"):
        return {"timeout": _CONNECT_SECONDS, "host_key_policy": _known_hosts_policy()}
    return {}


@functools.cache
def _known_hosts_policy() -> Any:
    """fsspec would accept any server, even one that the user knows by another key."""
    import paramiko

    class KnownHosts(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
        def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
            path = Path.home() / ".ssh/known_hosts"
            known = paramiko.HostKeys(str(path) if path.exists() else None)
            if known.lookup(hostname) and not known.check(hostname, key):
                raise paramiko.SSHException(f"the {key.get_name()} key of {hostname} is not the one in {path}")

    return KnownHosts


def _download(target: Path, store: Any, remote: str) -> None:
    if not _is_object_store(store):
        store.info(remote)  # over FTP, only this says FileNotFoundError
    store.get_file(remote, str(target))


def _upload(path: Path, store: Any, remote: str) -> None:
    if _is_object_store(store):
        store.put_file(str(path), remote)
        return
    draft = f"{remote}.{os.urandom(8).hex()}.draft"
    store.makedirs(remote.rpartition("/")[0], exist_ok=True)
    try:
        store.put_file(str(path), draft)
        store.mv(draft, remote)
    except BaseException:
        with contextlib.suppress(Exception):
            store.rm_file(draft)
        raise


def _remove(store: Any, remote: str) -> None:
    if not _is_object_store(store):
        store.info(remote)
    store.rm_file(remote)


def _is_object_store(store: Any) -> bool:
    """There an object appears whole or not at all. A file in a folder grows in plain sight."""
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
