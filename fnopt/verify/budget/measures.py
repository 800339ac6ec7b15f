"""The three measures of agreement. Each scores the rows of an output, and gives 1 for a row that is unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_CHUNK_ELEMENTS = 1 << 20
"""Rows are scored in chunks of this size, as a language model's logits can take gigabytes."""
_LEAST_SCALE = 1e-6
"""A column's scale is at least this share of the largest, so that a column of zeros tolerates rounding."""


@dataclass(frozen=True)
class Measure:
    """How one output is scored."""

    kind: str
    axis: int | None = -1
    """The axis of the classes, the features or the columns. With None, each element is a row."""
    is_logits: bool = False
    """True if a softmax must first turn the classes into probabilities."""
    scales: np.ndarray | None = None
    """For `values`, each column's mean magnitude on the first few samples."""

    def scores(self, expected: np.ndarray, actual: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return a score for each row that counts. `counts` has the output's shape, and is False at padding."""
        counts = self.rows(counts)
        is_row = counts.any(axis=1)
        if actual.shape != expected.shape:
            return np.zeros(max(int(is_row.sum()), 1))
        first, second = self.rows(expected), self.rows(actual)
        if not is_row.all():
            first, second, counts = first[is_row], second[is_row], counts[is_row]
        if not len(first):
            return np.zeros(0)
        if first.dtype.kind not in "fiub" or (self.kind == "classes" and not is_float(first)):
            return np.asarray((first == second).mean(axis=1))
        is_finite = np.isfinite(first)
        if not (is_finite.all() and np.isfinite(second).all() and counts.all()):
            is_same = (first == second) | (np.isnan(first) & np.isnan(second))
            if (counts & ~is_same & ~(is_finite & np.isfinite(second))).any():
                return np.zeros(len(first))  # a new NaN or infinity spoils the whole input
            neutral = -np.inf if self.is_logits else 0
            first, second = (np.where(counts & is_finite, each, neutral) for each in (first, second))
        with np.errstate(all="ignore"):
            scores = self._of_rows(first, second)
        return np.where((first == second).all(axis=1), 1, np.nan_to_num(scores))

    def rows(self, array: np.ndarray) -> np.ndarray:
        """Return the array as a matrix."""
        if self.axis is None or not -array.ndim <= self.axis < array.ndim or not array.size:
            return array.reshape(-1, 1)
        return np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])

    def _of_rows(self, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        if self.kind == "values":
            return _closeness(expected.astype(float), actual.astype(float), self.scales)
        if self.kind == "features":
            return _cosine(expected.astype(float), actual.astype(float))
        step = max(_CHUNK_ELEMENTS // expected.shape[1], 1)
        chunks = (slice(start, start + step) for start in range(0, len(expected), step))
        return np.concatenate([_overlap(*map(self._probabilities, (expected[c], actual[c]))) for c in chunks])

    def _probabilities(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1] == 1:  # one logit or probability stands for two classes
            rows = np.hstack([rows, np.zeros_like(rows) if self.is_logits else 1 - rows])
        return softmax(rows) if self.is_logits else np.maximum(rows.astype(float), 0)


def softmax(rows: np.ndarray) -> np.ndarray:
    powers = rows.astype(np.promote_types(rows.dtype, np.float32))
    powers -= powers.max(axis=1, keepdims=True)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def as_array(output: Any) -> np.ndarray:
    """Convert any output to one array. A sequence of maps becomes a matrix, and one of tensors a vector."""
    if isinstance(output, Mapping):
        return np.array(list(output.values()))
    if isinstance(output, list):
        parts = [as_array(part) for part in output] or [np.zeros(0)]
        is_table = all(isinstance(part, Mapping) for part in output) and len({part.shape for part in parts}) == 1
        return np.stack(parts) if is_table else np.concatenate([part.ravel() for part in parts])
    array = np.zeros(0) if output is None else np.asarray(output)
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # such as bfloat16


def _overlap(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the probability that two distributions share. The divisor is 2, unless the classes are independent."""
    return np.asarray(2 * np.minimum(expected, actual).sum(axis=1, dtype=float) / (expected + actual).sum(1, float))


def _cosine(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    return np.asarray(np.minimum((expected * actual).sum(axis=1) / lengths, 1))


def _closeness(expected: np.ndarray, actual: np.ndarray, usual_scales: np.ndarray | None) -> np.ndarray:
    """Return one minus each row's root mean square error, with each column divided by its mean magnitude.

    The mean, and not the norm, makes the loss of a few confident scores among many zeros count in full.
    """
    scales = np.abs(expected).mean(axis=0)
    if usual_scales is not None and usual_scales.shape == scales.shape:
        scales = np.maximum(scales, usual_scales)
    scales = np.maximum(scales, _LEAST_SCALE * scales.max() or 1)
    return np.asarray(1 - np.sqrt(np.square((actual - expected) / scales).mean(axis=1)))
