"""Sessions of ONNX Runtime that start from a graph that it has already optimized, with the weights mapped in place."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from fnopt.cache.entries import Draft, Entry
from fnopt.cache.hashing import key_of
from fnopt.cache.store import Store
from fnopt.errors import UsageError, summary
from fnopt.model.sources import SourceFile, Stored
from fnopt.model.stream import Payload
from fnopt.runtime.ort.sessions import Session, Sessions
from fnopt.runtime.settings import SessionSettings

if TYPE_CHECKING:
    from fnopt.runtime.fragments import Fragment

_UINT8 = 2


class CachedSessions(Sessions):
    def __init__(self, devices: Sequence[str], jit_level: int, settings: SessionSettings, store: Store) -> None:
        super().__init__(devices, jit_level, settings)
        self._store, self._count = store, 0
        self.prefix: str | None = None
        """The part of each key that identifies the graph. While it is None, nothing is cached."""
        self.latest_key: str | None = None
        """The key of the entry that the latest session came from."""

    def find(self, key: str) -> Session | None:
        """Return the cached session of a whole model, or None."""
        return self._reopened(self._store.find("session", key), is_alone=True)

    def open(self, fragment: Fragment, *, is_alone: bool) -> Session:
        self.latest_key, self._count = None, self._count + 1
        if self.prefix is None:
            return super().open(fragment, is_alone=is_alone)
        # The fragment has no weights in it. Which they are follows from the graph and from its place in the plan.
        key = key_of(self.prefix, self._count, xxhash.xxh3_128_hexdigest(fragment.proto.SerializeToString()))
        with contextlib.ExitStack() as cleanup:
            entry = self._store.find_or_make(
                "session", key, lambda: self._draft(fragment, cleanup.enter_context(self._store.scratch(key)))
            )
        if session := self._reopened(entry, is_alone=is_alone):
            self.latest_key = key
            return session
        return super().open(fragment, is_alone=is_alone)

    def _draft(self, fragment: Fragment, folder: Path | None) -> Draft | None:
        if folder is None:
            return None
        try:
            model, data = map(SourceFile, self.export(fragment, folder))
        except Exception as error:  # opening it in the ordinary way then succeeds, or gives the real error
            self._store.note(f"ONNX Runtime cannot save a session: {summary(error)}")
            return None
        pieces = [Payload(Stored(file, 0, file.size), _UINT8, [file.size], file.size) for file in (data, model)]
        return Draft({"data": data.size, "model": model.size}, pieces)

    def _reopened(self, entry: Entry | None, *, is_alone: bool) -> Session | None:
        if entry is None:
            return None
        data_size, model_size = entry.facts["data"], entry.facts["model"]
        try:
            data = entry.body.view(0, data_size)
            session = self.reopen(bytes(entry.body.read(data_size, model_size)), data, is_alone=is_alone)
        except UsageError:
            raise
        except Exception as error:
            self._store.note(f"ONNX Runtime cannot read back a session that it saved: {summary(error)}")
            return None
        if isinstance(data.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            data.obj.madvise(mmap.MADV_DONTNEED)  # the weights that it has packed for itself are not read again
        return session
