"""The scale of each element of a tensor: how large the numbers are in the part that it belongs to.

An element near zero carries the rounding errors of its larger neighbours, so it cannot be judged by its own size. But a
mask of -1e9, or boxes in pixels, say nothing about the scores beside them.
"""

from __future__ import annotations

import itertools

import numpy as np

from fnopt.model.weights import Array

_LEAST_GAP = 4
"""Magnitudes that are this many powers of two apart, with none between, can belong to different parts."""
_LEAST_SURPRISE = 12
"""Such a gap counts only if chance would leave it less than once in two to this power."""
_FEW_ELEMENTS, _MANY_SLICES = 8, 16
"""Among many slices of few elements some are small by chance, so each takes the scale of its neighbourhood."""


def element_scales(magnitudes: Array) -> Array:
    """Return for each of these finite magnitudes the least scale of its cluster and of the slices that it is in."""
    is_nonzero = magnitudes > 0
    if not is_nonzero.any():
        return np.zeros((), magnitudes.dtype)
    scales = _cluster_scales(magnitudes, is_nonzero)
    for axis, length in enumerate(magnitudes.shape):
        if length > 1:
            others = tuple(other for other in range(magnitudes.ndim) if other != axis)
            counts = np.count_nonzero(is_nonzero, others, keepdims=True)
            sums = magnitudes.sum(others, keepdims=True)
            if length > _MANY_SLICES and (is_thin := counts < _FEW_ELEMENTS).any():
                sums, counts = (np.where(is_thin, _with_neighbours(each), each) for each in (sums, counts))
            scales = np.minimum(scales, np.where(counts > 0, sums / np.maximum(counts, 1), np.inf).astype(scales.dtype))
    return scales


def _with_neighbours(totals: Array) -> Array:
    return np.convolve(totals.reshape(-1), np.ones(_MANY_SLICES + 1), "same").reshape(totals.shape)


def _cluster_scales(magnitudes: Array, is_nonzero: Array) -> Array:
    """Split the magnitudes at wide gaps, and give each the 90th percentile of its cluster, to a power of two."""
    exponents = np.frexp(magnitudes)[1]
    has_zeros = not is_nonzero.all()
    present = exponents[is_nonzero] if has_zeros else exponents.reshape(-1)
    lowest = int(present.min())
    counts = np.bincount(present - lowest)
    occupied, totals = np.flatnonzero(counts), np.cumsum(counts)
    # The chance that the k smallest of some numbers around zero all lie r times below the next is r to the power -k.
    starts = [
        int(above)
        for below, above in itertools.pairwise(occupied)
        if above - below >= _LEAST_GAP and (above - below) * totals[below] >= _LEAST_SURPRISE
    ]
    table = np.zeros(len(counts), magnitudes.dtype)
    for start, end in itertools.pairwise([0, *starts, len(counts)]):
        running = np.cumsum(counts[start:end])
        table[start:end] = np.ldexp(0.5, lowest + start + int(np.searchsorted(running, 0.9 * running[-1])))
    if not starts and not (has_zeros and table[0] > 1):
        return np.asarray(table[0])
    # Zeros beside nothing but a mask must not take its scale.
    return np.where(is_nonzero, table.take(exponents - lowest, mode="clip"), min(table[0], 1))
