"""Writing a file piece by piece, so that only a few weights are in memory at any time."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from fnopt.model.weights import RAW_DATA, RAW_FIELDS, Stored, Weight

Progress: TypeAlias = Callable[[int, int], None]
"""Called, from any thread, with the bytes written so far and the bytes to write in all."""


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

    def write(self, out: BinaryIO) -> None:
        if self.stored:
            self.stored.source.copy(self.stored.offset, self.stored.length, out)
        elif sum(map(out.write, self.weight.blocks())) != len(self):
            raise ValueError(f"the data of {self.weight.name!r} does not match its type and shape")


def write_pieces(pieces: Sequence[bytes | Payload], path: Path, progress: Progress | None) -> None:
    """Fill an existing file. Two threads take turns, so that one can compute a weight while the other writes."""
    offsets = list(itertools.accumulate(map(len, pieces), initial=0))
    turns, failed = itertools.count(), threading.Event()

    def work() -> None:
        try:
            with path.open("r+b") as out:
                while (turn := next(turns)) < len(pieces) and not failed.is_set():
                    if progress:
                        progress(offsets[turn], offsets[-1])
                    out.seek(offsets[turn])
                    piece = pieces[turn]
                    out.write(piece) if isinstance(piece, bytes) else piece.write(out)
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(1) as pool:
        helper = pool.submit(work)
        work()
        helper.result()
    if progress:
        progress(offsets[-1], offsets[-1])
