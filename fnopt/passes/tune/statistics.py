"""What calibration keeps of the activations. Neither kind takes more memory with more samples."""

from __future__ import annotations

import io
import pickle
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

_DROPPED_BITS = 19
"""A histogram's bins are the floats that agree in their sign, their exponent and four bits of their fraction."""
_BINS = np.arange(1 << 32 - _DROPPED_BITS, dtype=np.uint32)
_CENTRES = (_BINS << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(np.float32)
_SHARES_OF_THE_RANGE = 0.93 ** np.arange(24)


class Spill:
    """Lists of objects in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self.close = weakref.finalize(self, self._file.close)
        self._offsets: dict[Hashable, list[int]] = defaultdict(list)

    def append(self, key: Hashable, item: object) -> None:
        self._offsets[key].append(self._file.seek(0, io.SEEK_END))
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

    def read(self, key: Hashable) -> Iterator[Any]:
        for offset in self._offsets[key]:
            self._file.seek(offset)
            yield pickle.load(self._file)


@dataclass(frozen=True)
class Rows:
    """Some of the rows that a layer multiplied by its weights in one call, with the extremes of all of them."""

    values: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


@dataclass(frozen=True)
class Grid:
    """The 256 values `(q - zero_point) * scale` that a tensor is rounded to."""

    scale: np.ndarray
    zero_point: np.ndarray
    error: float
    """The mean squared error that this causes."""


class Histogram:
    """Counts a tensor's values over many runs, to choose a grid for it."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_BINS), np.int64)
        self._lowest = self._highest = 0.0

    def add(self, values: np.ndarray) -> None:
        if values.size:
            bins = np.ascontiguousarray(values).reshape(-1).view(np.uint32) >> _DROPPED_BITS
            self._counts += np.bincount(bins, minlength=len(_BINS))
            self._lowest, self._highest = min(self._lowest, values.min()), max(self._highest, values.max())

    def grid(self, *, may_clip: bool) -> Grid | None:
        """Return the grid with the least squared error, or None if there were no values, or some were not finite."""
        is_used = (self._counts > 0) & (_BINS % (len(_BINS) // 2) > 0)  # zero is on every grid
        centres, counts = _CENTRES[is_used].astype(float), self._counts[is_used]
        if not (len(centres) and np.isfinite(centres).all()):
            return None
        centres = centres.clip(self._lowest, self._highest)
        shares = _SHARES_OF_THE_RANGE if may_clip else np.ones(1)
        low, high = (np.unique(shares * end) for end in (self._lowest, self._highest))
        clipping_low, clipping_high = (
            np.square(np.maximum(sign * (centres - ends[:, None]), 0)) @ counts for sign, ends in ((-1, low), (1, high))
        )
        steps = (high - low[:, None]) / 255
        errors = np.square(steps) / 12 * counts.sum() + clipping_low[:, None] + clipping_high
        best = np.unravel_index(errors.argmin(), errors.shape)
        zero_point = np.rint(-low[best[0]] / steps[best])
        return Grid(
            np.array(steps[best], np.float32), np.array(zero_point, np.uint8), errors[best] / self._counts.sum()
        )
