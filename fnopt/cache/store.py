"""One job's use of a cache. Whatever the cache does, the job gets the right result, and at most one warning."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fnopt import metrics, notices
from fnopt.cache.digests import KnownDigests
from fnopt.cache.entries import DamagedError, Draft, Entry
from fnopt.cache.factory import get_cache_factory
from fnopt.cache.interface import Cache, make_private_folder
from fnopt.cache.locks import KeyLock
from fnopt.errors import CacheWarning, Error, UsageError, summary
from fnopt.model.sources import SourceFile, require_unchanged

_CAN_RENAME_OPEN_FILES = os.name == "posix"


class Store:
    def __init__(self, cache: Cache, notes: list[str]) -> None:
        self._cache, self._notes, self._has_warned = cache, notes, False
        self.digests = KnownDigests(lambda: cache.work_folder)
        self.sources: Sequence[SourceFile] = ()
        """The model's files. If one of them has changed, a failure is raised and not put down to the cache."""

    @classmethod
    def of(cls, choice: bool | Cache, notes: list[str]) -> Store | None:
        """Return the store for the keyword `cache`, or None. Each reason to go without it is added to `notes`."""
        if not choice and not isinstance(choice, Cache):
            notes.append("the cache is turned off")
            return None
        try:
            cache = get_cache_factory()() if choice is True else choice
        except Error:
            raise
        except Exception as error:
            notes.append(_report_failure(error))
            return None
        if not isinstance(cache, Cache):
            raise UsageError(f"a cache must be an fnopt.Cache, not {cache!r}")
        if cache.capacity == 0:
            notes.append("the cache is turned off, as its size is 0")
            return None
        return cls(cache, notes)

    def note(self, reason: str) -> None:
        """Tell the report why something is not cached."""
        if reason not in self._notes:
            self._notes.append(reason)

    def find(self, kind: str, key: str) -> Entry | None:
        return _counted(kind, self.peek(key))

    def find_or_make(self, kind: str, key: str, make: Callable[[], Draft | None]) -> Entry | None:
        """Return the entry, or None if it cannot be stored. Of the jobs that miss at once, only one calls `make`."""
        if entry := self.peek(key):
            return _counted(kind, entry)
        with contextlib.ExitStack() as held:
            key_lock = None
            with self.tolerating_failure():
                key_lock = KeyLock(make_private_folder(self._cache.work_folder), key)
                held.enter_context(key_lock.lock)
            if entry := self.find(kind, key):
                return entry
            if key_lock:
                key_lock.raise_awaited_failure()
                held.enter_context(key_lock.sharing_failure())
            draft = make()
            return self.put(key, draft) if draft else None

    def peek(self, key: str) -> Entry | None:
        """Look an entry up without counting a hit or a miss."""
        with self.tolerating_failure():
            path = self._cache.get(key)
            try:
                return Entry.read(key, path, self.digests) if path else None
            except FileNotFoundError:  # evicted this instant
                return None
            except DamagedError:
                metrics.CACHE_ERRORS.add(1)
                self._cache.delete(key)
        return None

    def put(self, key: str, draft: Draft) -> Entry | None:
        """Store an entry, and return it as it was written, even if it is evicted at once."""
        written: list[Entry | None] = [None]

        def write(path: Path) -> None:
            draft.write(key, path)
            if _CAN_RENAME_OPEN_FILES:
                written[0] = Entry.read(key, path, None)

        with self.tolerating_failure():
            if self._cache.capacity is not None and draft.body_size > self._cache.capacity:
                raise OSError(f"an entry of {draft.body_size:,} bytes is over its size of {self._cache.capacity:,}")
            self._cache.put(key, write)
        entry = written[0] if _CAN_RENAME_OPEN_FILES else self.peek(key)
        if entry and _CAN_RENAME_OPEN_FILES:
            with self.tolerating_failure():
                entry.remember_checksum(self.digests)
        if entry is None and not self._has_warned:
            self.note("the cache did not take the entry")
        metrics.CACHE_WRITTEN_BYTES.add(entry.size if entry else 0)
        return entry

    def delete(self, key: str) -> None:
        with self.tolerating_failure():
            self._cache.delete(key)

    @contextlib.contextmanager
    def scratch(self, key: str) -> Iterator[Path | None]:
        """Yield an empty temporary folder on the cache's disk, or None if there can be none."""
        folder = None
        with self.tolerating_failure():
            folder = Path(tempfile.mkdtemp(".draft", f"{key}.", make_private_folder(self._cache.work_folder)))
        try:
            yield folder
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            require_unchanged(self.sources)
            if not self._has_warned:
                self._has_warned = True
                self.note(_report_failure(error))


def _counted(kind: str, entry: Entry | None) -> Entry | None:
    (metrics.CACHE_HITS if entry else metrics.CACHE_MISSES).add(1, kind)
    if entry:
        metrics.CACHE_READ_BYTES.add(entry.size)
    return entry


def _report_failure(error: Exception) -> str:
    """Count a failure of the cache, warn of it, and return the note for the report."""
    metrics.CACHE_ERRORS.add(1)
    # Without the file's name, a program that meets the same trouble with each model hears of it once.
    cause = error.strerror if isinstance(error, OSError) and error.strerror else summary(error)
    notices.warn(CacheWarning(f"going on without the cache, which failed: {cause}"))
    return f"the cache failed: {cause}"
