"""The losses of classifiers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fnopt.kernels.activations import log_softmax
from fnopt.kernels.table import kernel, widened
from fnopt.model.weights import Array


@kernel("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    scores: Array, labels: Array, weights: Array | None = None, *, reduction: str, ignore_index: int | None = None
) -> Array:
    counts = labels != ignore_index
    classes, wide = np.where(counts, labels, 0), widened(scores)
    factors = (counts if weights is None else widened(weights)[classes] * counts).astype(wide.dtype)
    losses = np.where(counts, -np.take_along_axis(wide, classes[:, None], 1)[:, 0], 0) * factors
    if reduction != "none":
        losses = losses.sum() / (factors.sum() if reduction == "mean" else 1)
    return np.asarray(losses, scores.dtype)


@kernel("SoftmaxCrossEntropyLoss")
def cross_entropy(scores: Array, *targets: Any, **attributes: Any) -> tuple[Array, ...]:
    logarithms = log_softmax(scores, 1)
    loss = negative_log_likelihood(logarithms, *targets, **attributes)
    return loss.astype(scores.dtype), logarithms.astype(scores.dtype, copy=False)
