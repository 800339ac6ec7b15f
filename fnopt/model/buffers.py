"""Memory for a weight that is read, used and dropped, as each one is during a verification."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections import deque

import numpy as np

_LEAST_MAPPED = 2 << 20
_MOST_KEPT = 64 << 20
_spare: deque[mmap.mmap] = deque(maxlen=1)


def borrow(length: int) -> memoryview:
    """Return a writable buffer, whose memory is reused by the next call once nothing refers to it.

    Clearing new pages takes as long as reading into them. Large buffers stay out of the heap, where the gaps that they
    leave would raise the peak memory.
    """
    if length < _LEAST_MAPPED:
        return np.empty(length, np.uint8).data
    memory = _take_spare(length) or _allocate(length)
    array = np.frombuffer(memory, np.uint8, length)
    if len(memory) <= _MOST_KEPT:
        weakref.finalize(array, _spare.append, memory)
    return array.data


def _take_spare(length: int) -> mmap.mmap | None:
    """Take the spare buffer if it is large enough. A smaller one is dropped before a new one is made."""
    try:
        memory = _spare.pop()
    except IndexError:
        return None
    return memory if len(memory) >= length else None


def _allocate(length: int) -> mmap.mmap:
    memory = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)  # so that a forked child gets its own
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
