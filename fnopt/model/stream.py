"""Writing a file piece by piece, so that only a few weights are in memory at any time."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, TypeAlias

from fnopt.model.weights import RAW_DATA, RAW_FIELDS, Stored, Weight

Progress: TypeAlias = Callable[[int, int], None]
"""Called with the bytes written so far and the bytes to write in all."""

_WORKERS = 2
_AHEAD_BYTES = 96 << 20
"""How much may be computed before the file is ready for it. One weight is always allowed."""


@dataclass(frozen=True)
class Payload:
    """The bytes of a weight, not fetched yet."""

    weight: Weight
    stored: Stored | None
    """Where they can be copied from, if they exist already."""

    @classmethod
    def of(cls, weight: Weight, *, raw: bool) -> Payload:
        """Unless `raw`, a weight in one of the varint fields keeps that encoding."""
        data = weight.data
        return cls(weight, data if isinstance(data, Stored) and (not raw or data.field in RAW_FIELDS) else None)

    @property
    def field(self) -> int:
        return self.stored.field if self.stored else RAW_DATA

    def __len__(self) -> int:
        return self.stored.length if self.stored else self.weight.nbytes


def write_pieces(pieces: Sequence[bytes | Payload], out: BinaryIO, progress: Progress | None) -> None:
    """Changed weights are computed on other threads while this one writes."""
    waiting = deque(piece for piece in pieces if isinstance(piece, Payload) and not piece.stored)
    started: deque[Future[memoryview]] = deque()
    total, written, ahead = sum(map(len, pieces)), 0, 0
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(_WORKERS)
        stack.callback(pool.shutdown, cancel_futures=True)
        for piece in pieces:
            while waiting and (not started or ahead + len(waiting[0]) <= _AHEAD_BYTES):
                ahead += len(waiting[0])
                started.append(pool.submit(waiting.popleft().weight.raw_data))
            if isinstance(piece, bytes):
                out.write(piece)
            elif piece.stored:
                piece.stored.source.copy(piece.stored.offset, piece.stored.length, out)
            else:
                if out.write(started.popleft().result()) != len(piece):
                    raise ValueError(f"the data of {piece.weight.name!r} does not match its type and shape")
                ahead -= len(piece)
            written += len(piece)
            if progress:
                progress(written, total)
