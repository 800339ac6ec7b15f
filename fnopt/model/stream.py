"""Writing a file piece by piece, so that only a few weights are in memory at any time."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from fnopt.model.framing import RAW_DATA, RAW_FIELDS
from fnopt.model.sources import Stored, Transposed

if TYPE_CHECKING:
    from fnopt.model.weights import Data

_LEAST_FOR_TWO_THREADS = 1 << 20

Progress: TypeAlias = Callable[[int, int], None]
"""Called, from any thread, with the bytes written so far and the bytes to write in all."""


@dataclass(frozen=True)
class Payload:
    """The bytes of a weight, not fetched yet."""

    data: Data
    dtype: int
    dims: Sequence[int]
    nbytes: int
    is_external: bool = False
    """Whether it is for a data file. In a model file, a weight in one of the varint fields keeps that encoding."""

    @property
    def stored(self) -> Stored | None:
        """The place that the bytes can be copied from, or None if they must be computed."""
        data = self.data
        return data if isinstance(data, Stored) and (not self.is_external or data.field in RAW_FIELDS) else None

    @property
    def field(self) -> int:
        return self.stored.field if self.stored else RAW_DATA

    def __len__(self) -> int:
        return self.stored.length if self.stored else self.nbytes

    def _blocks(self) -> Iterator[memoryview]:
        """Compute the bytes in blocks. The imports are local, as a model that is only copied does not need them."""
        if isinstance(self.data, Transposed):
            from fnopt.model.transposing import row_major_blocks

            return row_major_blocks(self.data.view(f"u{self.nbytes // math.prod(self.dims)}", self.dims))
        import onnx_ir as ir

        from fnopt.model.weights import Weight

        return Weight(self.data, ir.DataType(self.dtype), self.dims).blocks()

    def write(self, out: BinaryIO) -> None:
        if stored := self.stored:
            stored.source.copy(stored.offset, stored.length, out)
        elif sum(map(out.write, self._blocks())) != len(self):
            raise ValueError(f"the data of a weight does not match its type and its shape {list(self.dims)}")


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

    if offsets[-1] < _LEAST_FOR_TWO_THREADS:
        work()
    else:
        with ThreadPoolExecutor(1) as pool:
            helper = pool.submit(work)
            work()
            helper.result()
    if progress:
        progress(offsets[-1], offsets[-1])
