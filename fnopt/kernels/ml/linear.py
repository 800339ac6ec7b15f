"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnopt.kernels.ml.scores import as_rows, for_two_classes, labels, matrix, regressed, transformed
from fnopt.kernels.table import kernel
from fnopt.model.weights import Array

_LEAST_PROBABILITY, _MOST_ITERATIONS = 1e-7, 100


@kernel("LinearRegressor")
def linear_regressor(x: Array, coefficients: Any, targets: int, post_transform: str, intercepts: Any = (0,)) -> Array:
    scores = as_rows(x) @ matrix(coefficients, targets).T + np.asarray(intercepts, np.float32)
    return regressed(scores, post_transform)


@kernel("LinearClassifier")
def linear_classifier(
    x: Array,
    coefficients: Any,
    post_transform: str,
    multi_class: int,  # it tells how the model was trained, and changes nothing here
    intercepts: Any = (0,),
    classlabels_strings: Any = (),
    classlabels_ints: Any = (),
) -> tuple[Array, Array]:
    classes, rows = labels(classlabels_strings, classlabels_ints), as_rows(x)
    scores = linear_regressor(rows, coefficients, len(coefficients) // rows.shape[1], "NONE", intercepts)
    if scores.shape[1] == 1:
        return classes[(scores[:, 0] > 0).astype(int)], for_two_classes(scores, post_transform, is_probability=True)
    return classes[scores.argmax(1)], transformed(scores, post_transform)


def _similarities(rows: Array, vectors: Array, kernel_type: str, kernel_params: Sequence[float] = (0, 0, 0)) -> Any:
    gamma, offset, degree = kernel_params
    if kernel_type == "RBF":
        return np.exp(-gamma * np.stack([np.square(rows - vector).sum(1) for vector in vectors], 1))
    products = rows @ vectors.T
    if kernel_type == "LINEAR":
        return products
    return (gamma * products + offset) ** degree if kernel_type == "POLY" else np.tanh(gamma * products + offset)


@kernel("SVMRegressor")
def svm_regressor(
    x: Array,
    coefficients: Any,
    rho: Any,
    n_supports: int,
    one_class: int,
    post_transform: str,
    support_vectors: Any = (),
    **kernel_settings: Any,
) -> Array:
    rows = as_rows(x)
    if n_supports:
        rows = _similarities(rows, matrix(support_vectors, n_supports), **kernel_settings)
    scores = linear_regressor(rows, coefficients, 1, post_transform, rho[:1])
    return np.where(scores > 0, 1, -1).astype(np.float32) if one_class else scores


@kernel("SVMClassifier")
def svm_classifier(
    x: Array,
    coefficients: Any,
    rho: Any,
    post_transform: str,
    vectors_per_class: Any = (),
    support_vectors: Any = (),
    prob_a: Any = (),
    prob_b: Any = (),
    classlabels_strings: Any = (),
    classlabels_ints: Any = (),
    **kernel_settings: Any,
) -> tuple[Array, Array]:
    """Score each pair of classes, and choose the class that wins the most pairs."""
    classes = labels(classlabels_strings, classlabels_ints)
    if not sum(vectors_per_class):
        scores = linear_regressor(x, coefficients, len(classes), "NONE", rho[:1])
        return classes[scores.argmax(1)], transformed(scores, post_transform)
    similarities = _similarities(as_rows(x), matrix(support_vectors, sum(vectors_per_class)), **kernel_settings)
    weights, ends = matrix(coefficients, len(classes) - 1), [0, *itertools.accumulate(vectors_per_class)]
    own = list(itertools.starmap(slice, itertools.pairwise(ends)))
    first, second = np.triu_indices(len(classes), 1)
    sums = [
        similarities[:, own[i]] @ weights[j - 1, own[i]] + similarities[:, own[j]] @ weights[i, own[j]]
        for i, j in zip(first, second, strict=True)
    ]
    scores = np.stack(sums, 1) + np.asarray(rho, np.float32)
    votes = (np.where(scores > 0, first, second)[..., None] == np.arange(len(classes))).sum(1)
    if prob_a:
        wins = np.zeros((len(scores), len(classes), len(classes)))
        chances = (1 / (1 + np.exp(scores * prob_a + prob_b))).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        wins[:, first, second], wins[:, second, first] = chances, 1 - chances
        scores = np.array(list(map(_coupled, wins)), np.float32).reshape(len(wins), len(classes))
    elif len(classes) == 2:
        return classes[votes.argmax(1)], for_two_classes(
            scores, post_transform, is_probability=post_transform != "NONE"
        )
    return classes[votes.argmax(1)], transformed(scores, post_transform)


def _coupled(wins: Array) -> Array:
    """Derive class probabilities from pairwise ones, by Wu, Lin and Weng's second method, stopping as libsvm does."""
    count = len(wins)
    form, shares = np.diag(np.square(wins).sum(0)) - wins * wins.T, np.full(count, 1 / count)
    for _ in range(_MOST_ITERATIONS):
        if np.abs(form @ shares - shares @ form @ shares).max() < 0.005 / count:
            break
        for index in range(count):
            shares[index] += (shares @ form @ shares - form[index] @ shares) / form[index, index]
            shares /= shares.sum()
    return shares
