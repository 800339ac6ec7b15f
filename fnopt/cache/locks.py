"""One compilation for each key, among threads and processes. The system frees the lock of a process that is killed."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnopt import errors
from fnopt.outcome import Verification

_SHARED_FAILURES = (errors.PassError, errors.UsageError, errors.VerificationError)
"""Those that follow from the key. Others, such as an unreadable source, are the holder's own."""


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True, keep_file: bool = False) -> Iterator[None]:
    """Without `keep_file`, two may on rare occasions hold it at once, so it can only spare work."""
    import filelock  # a hit needs no lock

    with filelock.FileLock(path, mode=0o600).acquire(poll_interval=0.005, blocking=wait):
        try:
            yield
        finally:
            if not keep_file:
                with contextlib.suppress(OSError):
                    path.unlink()


class KeyLock:
    """A wait for the right to make one entry. A holder that fails leaves a note for those who were waiting."""

    def __init__(self, folder: Path, key: str) -> None:
        self.lock = locked(folder / f"{key}.lock")
        self._note = folder / f"{key}.failure"
        self._note_before = self._read_note()

    def raise_awaited_failure(self) -> None:
        """A note that was there before the wait is about an earlier call, and this one tries again."""
        if (note := self._read_note()) and note != self._note_before:
            _, kind, message, verification = note
            error = getattr(errors, kind)
            raise error(message, Verification.from_dict(verification)) if verification else error(message)

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        try:
            yield
        except _SHARED_FAILURES as error:
            kind = next(each.__name__ for each in type(error).__mro__ if each.__module__ == errors.__name__)
            verification = error.verification.to_dict() if isinstance(error, errors.VerificationError) else None
            with contextlib.suppress(OSError):
                self._note.write_text(json.dumps([os.urandom(8).hex(), kind, str(error), verification]), "utf-8")
            raise

    def _read_note(self) -> list[Any] | None:
        try:
            return list(json.loads(self._note.read_bytes()))
        except (OSError, ValueError):
            return None
