"""What the classifiers and regressors share: rows of features, class labels, and the transforms of scores."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnopt.kernels.activations import sigmoid, softmax
from fnopt.model.weights import Array

_NEGLIGIBLE = 1e-7


def as_rows(x: Array, dtype: Any = np.float32) -> Array:
    return np.atleast_2d(x).astype(dtype, copy=False)


def matrix(numbers: Sequence[float], rows: int) -> Array:
    return np.asarray(numbers, np.float32).reshape(rows, -1)


def labels(strings: Sequence[str], integers: Sequence[int]) -> Array:
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def transformed(scores: Array, transform: str) -> Array:
    match transform:
        case "LOGISTIC":
            return sigmoid(scores)
        case "PROBIT":
            return np.asarray(np.vectorize(_probit, [scores.dtype])(scores))
        case "SOFTMAX":
            return softmax(scores, -1)
        case "SOFTMAX_ZERO":  # a score of zero stays zero
            return softmax(np.where(np.abs(scores) > _NEGLIGIBLE, scores, -np.inf), -1)
    return scores


def regressed(scores: Array, transform: str) -> Array:
    """Transform a regressor's scores. For a single target, only the probit transform applies."""
    return transformed(scores, transform) if scores.shape[1] > 1 or transform == "PROBIT" else scores


def for_two_classes(score: Array, transform: str, *, is_probability: bool) -> Array:
    """Return both classes' scores, given a column with the second class's. Only the logistic transform applies."""
    if transform == "LOGISTIC":
        return sigmoid(np.hstack([-score, score]))
    return np.hstack([1 - score if is_probability else -score, score])


def _probit(probability: float) -> float:
    if 0 < probability < 1:
        return statistics.NormalDist().inv_cdf(probability)
    return {0.0: -np.inf, 1.0: np.inf}.get(probability, np.nan)
