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
"""The failures that any job with the same key would have, unlike an unreadable source."""


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True, keep_file: bool = False) -> Iterator[None]:
    """Hold a file lock. Without `keep_file`, two holders are rare but possible, so use it only to save work."""
    import filelock  # a hit needs no lock

    with filelock.FileLock(path, mode=0o600).acquire(poll_interval=0.005, blocking=wait):
        try:
            yield
        finally:
            if not keep_file:
                with contextlib.suppress(OSError):
                    path.unlink()


class KeyLock:
    """The lock for making one entry. A holder that fails leaves its error in a file for the jobs that wait."""

    def __init__(self, folder: Path, key: str) -> None:
        self.lock = locked(folder / f"{key}.lock")
        self._note = folder / f"{key}.failure"
        self._note_before = self._read_note()

    def raise_awaited_failure(self) -> None:
        """Raise the error of a holder that failed during this wait. An older error is ignored, so the job retries."""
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
