"""Kernels for strings, which are arrays of `str` objects, and for counting n-grams."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnopt.kernels.table import kernel
from fnopt.model.weights import Array


def to_text(data: Array) -> Array:
    """Write numbers as text, as ONNX Runtime does, with eight digits."""
    if data.dtype.kind in "iub":
        words = [str(int(number)) for number in data.ravel().tolist()]
    else:
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        words = [special.get(word := f"{number:.8g}", word) for number in data.astype(float).ravel().tolist()]
    return np.array(words, object).reshape(data.shape)


def from_text(data: Array, target: np.dtype[Any]) -> Array:
    """Parse text as numbers of the widest type of the target's kind. An integer or a boolean drops the fraction."""
    if target.kind not in "iub":
        return data.astype(float)
    numbers = [int(word) if re.fullmatch(r"\s*[-+]?\d+\s*", word) else int(float(word)) for word in data.flat]
    return np.array([number % 2**64 for number in numbers], np.uint64).reshape(data.shape)


@kernel("StringNormalizer")
def normalize(
    x: Array, case_change_action: str, is_case_sensitive: int, stopwords: Sequence[str] = (), locale: str = ""
) -> Array:
    """Compute StringNormalizer with Unicode's case rules. `refusals` rejects the locales that have others."""
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"it takes one row of strings, and got the shape {list(x.shape)}")
    fold = str if is_case_sensitive else str.lower
    change, unwanted = {"LOWER": str.lower, "UPPER": str.upper}.get(case_change_action), set(map(fold, stopwords))
    words = [change(word) if change else word for word in x.flat if fold(word) not in unwanted]
    return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


@kernel("StringSplit")
def split_strings(x: Array, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    words: list[str] = x.ravel().tolist()
    rows = [(word if delimiter else word.strip()).split(delimiter or None, maxsplit) if word else [] for word in words]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object).reshape(*x.shape, width)
    return parts, np.array(list(map(len, rows)), np.int64).reshape(x.shape)


@kernel("TfIdfVectorizer", "state")
def count_ngrams(
    x: Array,
    *,
    state: dict[str, Any],
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    if "columns" not in state:
        pool = pool_strings or pool_int64s
        spans = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1)
        grams = [tuple(pool[i : i + n]) for n, (start, end) in spans for i in range(start, end, n)]
        state["columns"] = dict(zip(grams, ngram_indexes, strict=True))
    columns = state["columns"]
    counts = np.zeros((math.prod(x.shape[:-1]), max(ngram_indexes) + 1), np.float32)
    for row, tokens in zip(counts, np.atleast_2d(x).tolist(), strict=True):
        for length in range(min_gram_length, max_gram_length + 1):
            for step in range(1, 2 if length == 1 else max_skip_count + 2):
                for gram in zip(*(tokens[place * step :] for place in range(length)), strict=False):
                    if gram in columns:
                        row[columns[gram]] += 1
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and weights:
        counts[:, list(ngram_indexes)] *= np.asarray(weights, np.float32)
    return counts.reshape(*x.shape[:-1], counts.shape[1])
