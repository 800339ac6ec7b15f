"""Laying a transposed matrix out in rows. NumPy's own copy misses the processor's cache at every element."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np


def row_major(array: np.ndarray) -> np.ndarray:
    if not is_transposed(array):
        return np.require(array, requirements="C")
    result, top = np.empty(array.shape, array.dtype), 0
    for block in _transposed_rows(array):
        result[top : (top := top + len(block))] = block
    return result


def row_major_blocks(array: np.ndarray) -> Iterator[memoryview]:
    """Yield the array's bytes in row-major order. Each block is valid until the next is asked for."""
    for block in _transposed_rows(array) if is_transposed(array) else [array]:
        yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def is_transposed(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.strides[0] < array.strides[1]


def _transposed_rows(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of a transposed matrix in contiguous blocks."""
    rows, columns = 128, 256
    block = np.empty((rows, array.shape[1]), array.dtype)
    tile = np.empty((columns, rows + 8), array.dtype).T  # the 8 keeps its columns out of one another's cache sets
    for top in range(0, array.shape[0], rows):
        band = array[top : top + rows]
        for left in range(0, array.shape[1], columns):
            part = band[:, left : left + columns]
            cached = tile[: part.shape[0], : part.shape[1]]
            cached[...] = part
            block[: len(band), left : left + columns] = cached
        yield block[: len(band)]
