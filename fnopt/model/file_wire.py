"""A serialized model that is read from its file a little at a time, so that its weights are never read."""

from __future__ import annotations

from collections.abc import Callable
from typing import overload

_WINDOW_BYTES = 16 << 10
_LEAST_AHEAD = 32
"""Enough for the key and the length of any field."""


class FileWire:
    """A file that can be indexed, sliced and searched like its bytes."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        """`read(offset, length)` must give exactly that many bytes, or raise."""
        self._read, self._size = read, size
        self._start, self._end, self._window = 0, 0, b""

    def __len__(self) -> int:
        return self._size

    def window(self, position: int) -> tuple[int, bytes]:
        """Return the offset and content of a part of the file that holds `position` and some bytes after it."""
        if position < self._start or min(position + _LEAST_AHEAD, self._size) > self._end:
            end = min(position + _WINDOW_BYTES, self._size)
            self._window, self._start, self._end = self._read(position, end - position), position, end
        return self._start, self._window

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> bytes: ...
    def __getitem__(self, index: int | slice) -> int | bytes:
        if isinstance(index, int):
            if not self._start <= index < self._end:
                self.window(index)
            return self._window[index - self._start]
        start, end, _ = index.indices(self._size)
        if self._start <= start <= end <= self._end:
            return self._window[start - self._start : end - self._start]
        return self._read(start, max(end - start, 0))

    def find(self, wanted: bytes, start: int, end: int) -> int:
        if self._start <= start and end <= self._end:
            offset, found = self._start, self._window.find(wanted, start - self._start, end - self._start)
        else:
            offset, found = start, self[start:end].find(wanted)
        return found if found < 0 else offset + found
