"""The default cache: a folder with a file for each entry, of which the least recently used go first."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fnopt import metrics
from fnopt.cache.digests import LEAST_REMEMBERED_BYTES
from fnopt.cache.interface import WORK_FOLDER, Cache, default_folder, make_private_folder
from fnopt.cache.locks import locked
from fnopt.errors import UsageError
from fnopt.options import parse_size

DEFAULT_CAPACITY = 8 << 30

_ENTRY = re.compile(r"[0-9a-f]{32}\.fnopt")
_LEFTOVER = re.compile(r"[0-9a-f]{32}\.(failure|digest|\w+\.draft)")
_DIGEST = re.compile(r"[0-9a-f]{32}\.digest")
_LOCK = re.compile(r"[0-9a-f]{32}\.lock")
_ABANDONED_SECONDS, _DIGEST_SECONDS = 600, 30 * 24 * 3600
_BLOCK = 4096
_EXTRA_EVICTION = 20
"""Evict an extra one in this many entries, so that scans of the folder are rare."""


@dataclass(frozen=True)
class Usage:
    entries: int
    bytes: int


class DiskCache(Cache):
    """A cache in a folder. It keeps a running total of its size, so that it stays fast with many entries."""

    capacity: int

    def __init__(self, folder: str | os.PathLike[str] | None = None, capacity: int | None = None) -> None:
        """The defaults are FNOPT_CACHE_DIR or else the user's cache folder, and FNOPT_CACHE_SIZE or else 8 GiB."""
        self._folder = Path(folder).expanduser().absolute() if folder else None
        if capacity is None and (text := os.environ.get("FNOPT_CACHE_SIZE")):
            capacity = parse_size(text, "FNOPT_CACHE_SIZE")
        self.capacity = DEFAULT_CAPACITY if capacity is None else capacity

    @property
    def folder(self) -> Path:
        """The cache's folder. The default is looked up on each use, as a worker may be on another machine."""
        return self._folder or default_folder()

    @property
    def work_folder(self) -> Path:
        return self.folder / WORK_FOLDER

    def get(self, key: str) -> Path | None:
        path = self._path(key)
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        if hasattr(os, "geteuid") and status.st_uid not in (os.geteuid(), 0):
            raise PermissionError(f"{path} belongs to another user, and is not trusted")
        with contextlib.suppress(OSError):  # a read-only cache can still be read
            if status.st_size >= LEAST_REMEMBERED_BYTES:  # A new time on the entry itself would look like an edit.
                (path_to_mark := self._use_mark(path)).touch(0o600)
            else:
                path_to_mark = path
            _mark_as_used(path_to_mark)
        return path

    def put(self, key: str, write: Callable[[Path], None]) -> None:
        make_private_folder(self.work_folder)
        self._remove_leftovers()
        draft, path = self.work_folder / f"{key}.{os.urandom(8).hex()}.draft", self._path(key)
        try:
            draft.touch(0o600, exist_ok=False)
            write(draft)
            if (size := _disk_size(draft)) > self.capacity:  # making room would empty the cache, and still not do
                raise OSError(f"an entry of {size:,} bytes is over its size of {self.capacity:,}")
            _mark_as_used(draft)
            with self._locking_the_total():
                # The total goes up first. After a kill it is then too high, which the next eviction mends.
                total = self._set_total(self._total() + _disk_size(draft) - _disk_size(path))
                draft.replace(path)
                if total > self.capacity:
                    metrics.CACHE_EVICTIONS.add(self._evict(self.capacity, ahead=True).entries)
                metrics.CACHE_SIZE.add(self._total())
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, key: str) -> None:
        if (path := self._path(key)).exists():
            with self._locking_the_total():
                total = self._total() - _disk_size(path)
                path.unlink(missing_ok=True)
                self._use_mark(path).unlink(missing_ok=True)
                self._set_total(total)

    def usage(self) -> Usage:
        sizes = [size for _, size, _ in self._entries()]
        return Usage(len(sizes), sum(sizes))

    def prune(self, capacity: int | None = None) -> Usage:
        """Remove what killed processes left, and the oldest entries down to `capacity`. Return what was removed."""
        if not self.folder.is_dir():
            return Usage(0, 0)
        with self._locking_the_total():
            self._remove_leftovers()
            for path in self.work_folder.iterdir():
                if _LOCK.fullmatch(path.name):
                    with contextlib.suppress(TimeoutError), locked(path, wait=False):
                        pass
                elif _DIGEST.fullmatch(path.name) and capacity == 0:
                    path.unlink(missing_ok=True)
            return self._evict(self.capacity if capacity is None else capacity, ahead=False)

    def _path(self, key: str) -> Path:
        if not _ENTRY.fullmatch(name := f"{key}.fnopt"):
            raise UsageError(f"a cache's key is 32 hexadecimal digits, not {key!r}")
        return self.folder / name

    def _use_mark(self, entry: Path) -> Path:
        """Return the empty file whose time says when a large entry was last used."""
        return self.work_folder / f"{entry.stem}.used"

    def _last_use(self, entry: os.DirEntry[str]) -> int:
        status = entry.stat()
        with contextlib.suppress(FileNotFoundError):
            if status.st_size >= LEAST_REMEMBERED_BYTES:
                return max(status.st_mtime_ns, self._use_mark(Path(entry.path)).stat().st_mtime_ns)
        return status.st_mtime_ns

    @contextlib.contextmanager
    def _locking_the_total(self) -> Iterator[None]:
        with locked(make_private_folder(self.work_folder) / "total.lock", keep_file=True):
            yield

    def _total(self) -> int:
        try:
            return int((self.work_folder / "total").read_bytes())
        except (FileNotFoundError, ValueError):
            return self.usage().bytes

    def _set_total(self, total: int) -> int:
        # Overwritten in place: ext4 flushes a file that is truncated and written again.
        with open(os.open(self.work_folder / "total", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(b"%20d" % max(total, 0))
        return total

    def _entries(self) -> list[tuple[int, int, str]]:
        """Return each entry's time of last use, size and path."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):
                    if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        found.append((self._last_use(entry), _in_blocks(entry.stat().st_size), entry.path))
        return found

    def _evict(self, capacity: int, *, ahead: bool) -> Usage:
        entries = sorted(self._entries())
        total = before = sum(size for _, size, _ in entries)
        extra, count = len(entries) // _EXTRA_EVICTION if ahead and total > capacity else 0, 0
        for _, size, path in entries:
            if total <= capacity and ((extra := extra - 1) < 0 or path == entries[-1][2]):  # the newest has just come
                break
            with contextlib.suppress(PermissionError):  # Windows keeps a file that is in use
                Path(path).unlink(missing_ok=True)
                self._use_mark(Path(path)).unlink(missing_ok=True)
                total, count = total - size, count + 1
        return Usage(count, before - self._set_total(total))

    def _remove_leftovers(self) -> None:
        for path in self.work_folder.iterdir():
            with contextlib.suppress(OSError):
                limit = _DIGEST_SECONDS if _DIGEST.fullmatch(path.name) else _ABANDONED_SECONDS
                if _LEFTOVER.fullmatch(path.name) and time.time() - path.lstat().st_mtime > limit:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _mark_as_used(path: Path) -> None:
    now = time.time_ns()  # the file system's own clock is too coarse to order quick uses
    os.utime(path, ns=(now, now))


def _disk_size(path: Path) -> int:
    try:
        return _in_blocks(path.stat().st_size)
    except FileNotFoundError:
        return 0


def _in_blocks(size: int) -> int:
    return size + -size % _BLOCK
