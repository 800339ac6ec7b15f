"""Whether the files on disk still hold the code that this process has loaded."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Iterable

import fnopt

_TICK_SECONDS = 0.01


class FileWatch:
    """Notices a change to a package's files, from the earliest time at which this process can have imported it."""

    def __init__(self, package: str, paths: Iterable[str]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        self._imported_ns = _earliest_import(package) if package in sys.modules else float("inf")

    def first_changed(self) -> str | None:
        """Return the path of a file that has changed, or None."""
        for path, stamp in self._stamps.items():
            if stamp is None or stamp[0] > self._imported_ns or stamp != _stamp(path):
                return path
        return None


def _stamp(path: str) -> tuple[int, int, int] | None:
    """Return the time of the file's latest change, its size and its inode, or None if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    # A program can set the modification time back, but not the change time, which Windows lacks.
    return status.st_ctime_ns if os.name == "posix" else status.st_mtime_ns, status.st_size, status.st_ino


def _earliest_import(package: str) -> int:
    """Return when fnopt was imported, or when the process started if the package was imported before fnopt.

    The start will not do for all packages: the process may have been a shell that installed them first.
    """
    fnopt_imported: int = vars(fnopt)["_IMPORTED_AT"]
    # This module was imported before fnopt only if fnopt has been reloaded.
    came_first = (__name__ if package == "fnopt" else package) in vars(fnopt)["_IMPORTED_EARLIER"]
    return min(fnopt_imported, _process_start()) if came_first else fnopt_imported


@functools.cache
def _process_start() -> int:
    """Return the time in nanoseconds since the epoch."""
    import psutil  # the command imports fnopt first, and so does without it

    start = psutil.Process().create_time()
    if sys.platform == "linux":  # where psutil counts from a boot time in whole seconds, and rounds down to a tick
        start += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time() + _TICK_SECONDS
    return int(start * 1e9)
