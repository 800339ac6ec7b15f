"""Remembering the digests of large files, so that a warm start need not read them.

As in git's index, a digest is trusted while the file has the same device, inode, size, modification time and change
time. No program can set the change time back. Three cases would slip past that, and each is ruled out when a digest is
recorded: an edit in the same tick of the clock, a file system that keeps no true change time, and an edit through a
mapped page that is still waiting to be written.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import xxhash

from fnopt.cache.interface import make_private_folder
from fnopt.model.sources import SourceFile

LEAST_REMEMBERED_BYTES = 1 << 20
_TICK_NANOSECONDS, _COARSE_TICK_NANOSECONDS = 20_000_000, 2_000_000_000
_KEEP_CHANGE_TIMES = ("ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "apfs")


class KnownDigests:
    def __init__(self, work_folder: Callable[[], Path]) -> None:
        self._work_folder = work_folder
        self.learns = False
        """Whether to record new digests, which first waits until the file is on the disk."""

    def of(self, file: SourceFile, length: int | None = None) -> bytes:
        """Return what `file.digest(length)` does."""
        if not _may_be_remembered(file):
            return file.digest(length)
        state = _state(file, length)
        with contextlib.suppress(OSError):
            known_state, _, digest = self._note(file).read_bytes().partition(b"\n")
            if known_state == state and len(digest) == 16:
                return digest
        may_record = self.learns and _is_settled(file)
        digest = file.digest(length)
        if may_record and _state(file, length) == state:
            self._record(file, state, digest)
        return digest

    def learn(self, file: SourceFile, length: int, digest: bytes) -> None:
        """Record the digest of a file that this process has just written, and that nothing edits."""
        if self.learns and _may_be_remembered(file) and _is_flushed(file):
            self._record(file, _state(file, length), digest)

    def _note(self, file: SourceFile) -> Path:
        status = _status(file)
        return self._work_folder() / f"{xxhash.xxh3_128_hexdigest(b'%d %d' % (status.st_dev, status.st_ino))}.digest"

    def _record(self, file: SourceFile, state: bytes, digest: bytes) -> None:
        with contextlib.suppress(OSError):  # A cache that is read-only or full only costs the time to hash.
            note = self._note(file)
            draft = make_private_folder(note.parent) / f"{note.stem}.{os.urandom(8).hex()}.draft"
            draft.touch(0o600)
            draft.write_bytes(state + b"\n" + digest)
            draft.replace(note)


def _may_be_remembered(file: SourceFile) -> bool:
    """A small file is quicker to hash, and on Windows the change time is that of the creation."""
    return file.size >= LEAST_REMEMBERED_BYTES and sys.platform != "win32"


def _status(file: SourceFile) -> os.stat_result:
    with file.opened() as opened:
        return os.fstat(opened.fileno())


def _state(file: SourceFile, length: int | None) -> bytes:
    status = _status(file)
    return repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns, length)).encode()


def _is_settled(file: SourceFile) -> bool:
    """Return True if any edit from now on will give the file another change time."""
    changed = _status(file).st_ctime_ns
    tick = _TICK_NANOSECONDS if changed % 1_000_000_000 else _COARSE_TICK_NANOSECONDS
    return time.time_ns() - changed > tick and _is_flushed(file)


def _is_flushed(file: SourceFile) -> bool:
    """Write the file to its disk, if its file system can be trusted. A crash then cannot damage it unseen either."""
    import psutil

    with contextlib.suppress(OSError), file.opened() as opened:
        path = file.path.resolve()
        holders = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
        if holders and max(reversed(holders), key=lambda each: len(each.mountpoint)).fstype in _KEEP_CHANGE_TIMES:
            os.fsync(opened.fileno())
            return True
    return False
