"""Rounding weights to integers so that the errors cancel in the layer's output, as GPTQ does."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

_MOST_COUPLED_ROWS = 2048
"""Errors are passed on only within runs of this many rows, as the cost grows with the cube."""
_PANEL_ROWS, _PANEL_COLUMNS = 32, 4096
_PAIR_LIMIT = 128
"""Without VNNI, x86 adds two products of uint8 and int8 in 16 bits, and clamps. Up to 255 * 128, nothing is lost."""


@dataclass(frozen=True)
class Rounded:
    """Weights of the shape [depth, width] as `integers * scales`, with one row of scales for each block of rows."""

    integers: np.ndarray
    scales: np.ndarray

    def values(self, columns: slice) -> np.ndarray:
        integers, scales = self.integers[:, columns], self.scales[:, columns]
        return np.asarray(integers.reshape(len(scales), -1, scales.shape[1]) * scales[:, None]).reshape(integers.shape)


@dataclass(frozen=True)
class Precision:
    bits: int
    block: int | None = None
    """The number of rows that share a scale. With None, a whole column does."""
    keeps_pairs_small: bool = False
    """Whether the two weights of each pair of rows must be safe from the clamping of x86 CPUs without VNNI."""

    @property
    def highest(self) -> int:
        return (1 << self.bits - 1) - 1

    def scales_for(self, weights: np.ndarray) -> np.ndarray:
        blocks = weights.reshape(-1, self.block or len(weights), weights.shape[1])
        top, bottom = blocks.max(axis=1), blocks.min(axis=1)
        if self.bits == 4:  # The one extra integer, which is negative, goes to the weight of the largest magnitude.
            scales = np.where(top > -bottom, top, bottom) / -(self.highest + 1)
        else:
            scales = np.maximum(top, -bottom) / self.highest
        if self.keeps_pairs_small:
            pairs = weights[: len(weights) // 2 * 2 : 2] + weights[1::2]
            scales = np.maximum(scales, np.abs(pairs).max(axis=0, initial=0) / _PAIR_LIMIT)
        return np.where(np.abs(scales) < np.finfo(np.float32).tiny, 1, scales).astype(np.float32)


def can_compensate(inputs: np.ndarray | None) -> bool:
    """Tell whether there are enough rows of inputs to show how their columns go together."""
    return inputs is not None and len(inputs) * 8 >= min(inputs.shape[1], _MOST_COUPLED_ROWS)


def round_weights(
    weights: np.ndarray,
    factors: np.ndarray,
    precision: Precision,
    inputs: np.ndarray | None,
    least_scales: np.ndarray | None = None,
) -> Rounded:
    """Round `weights * factors[:, None]`. Given rows of the inputs that those will meet, keep their products close."""
    depth, width = weights.shape
    runs = math.ceil(depth / _MOST_COUPLED_ROWS)
    spans = list(itertools.pairwise([*(depth * run // runs // 2 * 2 for run in range(runs)), depth]))
    coupled = inputs is not None and can_compensate(inputs)
    feedback = [_feedback(inputs[:, start:end]) for start, end in spans] if inputs is not None and coupled else []
    integers, scales = np.empty((depth, width), np.int8), []
    for first in range(0, width, _PANEL_COLUMNS):
        columns = slice(first, first + _PANEL_COLUMNS)
        panel = np.multiply(weights[:, columns], factors[:, None], order="C")
        scales.append(precision.scales_for(panel))
        if least_scales is not None:
            np.maximum(scales[-1], least_scales[columns], out=scales[-1])
        if not coupled:
            blocks = panel.reshape(len(scales[-1]), -1, panel.shape[1]) / scales[-1][:, None]
            integers[:, columns] = _nearest(blocks.reshape(panel.shape), precision)
        for (start, end), matrix in zip(spans, feedback, strict=False):
            steps = [scales[-1][row // (precision.block or depth)] for row in range(start, end)]
            integers[start:end, columns] = _compensated(panel[start:end], steps, matrix, precision)
    return Rounded(integers, np.concatenate(scales, axis=1))


def _feedback(inputs: np.ndarray) -> np.ndarray:
    """Return an upper triangle whose row k says how much of each later row's error row k should make up for."""
    moments = (inputs.T @ inputs).astype(float)
    diagonal = moments.diagonal().copy()
    # With few rows, most of what looks like correlation is chance, and is damped away.
    damping = 0.01 + 0.5 * inputs.shape[1] / len(inputs)
    moments[np.diag_indices_from(moments)] += damping * diagonal + 0.01 * diagonal.mean() + np.finfo(np.float32).tiny
    lower = np.linalg.cholesky(moments)
    return np.ascontiguousarray((lower / lower.diagonal()).T, np.float32)


def _nearest(values: np.ndarray, precision: Precision) -> np.ndarray:
    integers: np.ndarray = np.rint(values, out=values).clip(-precision.highest - 1, precision.highest, out=values)
    if precision.keeps_pairs_small:
        _limit_by_partner(integers[: len(integers) // 2 * 2 : 2], integers[1::2])
    return integers


def _limit_by_partner(integers: np.ndarray, partners: np.ndarray) -> None:
    np.minimum(integers, _PAIR_LIMIT - partners, out=integers)
    np.maximum(integers, -_PAIR_LIMIT - partners, out=integers)


def _compensated(
    weights: np.ndarray, steps: list[np.ndarray], feedback: np.ndarray, precision: Precision
) -> np.ndarray:
    """Round the rows from the last to the first, each after it has taken up its share of the errors so far."""
    depth, highest = len(weights), precision.highest
    integers, errors = np.empty_like(weights), np.empty_like(weights)
    for end in range(depth, 0, -_PANEL_ROWS):
        start = max(end - _PANEL_ROWS, 0)
        targets = weights[start:end] + feedback[start:end, end:] @ errors[end:]
        for row in range(end - 1, start - 1, -1):
            target = targets[row - start] + feedback[row, row + 1 : end] @ errors[row + 1 : end]
            rounded = np.rint(target / steps[row], out=integers[row])
            np.maximum(np.minimum(rounded, highest, out=rounded), -highest - 1, out=rounded)
            if precision.keeps_pairs_small and row % 2 == 0 and row + 1 < depth:
                _limit_by_partner(rounded, integers[row + 1])
            np.subtract(weights[row], rounded * steps[row], out=errors[row])
    return integers
