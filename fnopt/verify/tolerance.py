"""When two values count as the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fnopt.model.weights import Array

_DEFAULT_RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_DEFAULT_RTOL |= {"complex128": 1e-9, "complex64": 1e-4}
_MOST_SAMPLES = 4096


@dataclass(frozen=True)
class Difference:
    description: str
    size: float = np.inf
    """The largest gap between two numbers. Infinite where more than numbers differ."""
    share: float = 1
    """Of the elements that differ."""
    scale: float = 0


@dataclass(frozen=True)
class Tolerance:
    """Floats agree where `|actual - expected| <= atol + rtol * |expected|`. All else must be equal."""

    rtol: float | None = None
    """By default it suits the type."""
    atol: float | None = None
    """By default it is `rtol` times the size of the tensor's larger elements."""
    tightness: float = 1
    """What the default `rtol` is multiplied by."""

    def difference(self, actual: Any, expected: Any) -> Difference | None:
        if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
            return None if actual is expected else self._between_arrays(actual, expected)
        if type(actual) is not type(expected) and not (np.isscalar(actual) and np.isscalar(expected)):
            return Difference(f"it is a {type(actual).__name__}, not a {type(expected).__name__}")
        if isinstance(expected, dict):
            if actual.keys() != expected.keys():
                return Difference("it has other keys")
            return self._between_arrays(
                *(np.array([side[key] for key in expected], np.float32) for side in (actual, expected))
            )
        if isinstance(expected, list):
            if len(actual) != len(expected):
                return Difference(f"it has {len(actual)} elements, not {len(expected)}")
            return next(filter(None, map(self.difference, actual, expected)), None)
        return None if actual == expected else Difference(f"it is {actual!r}, not {expected!r}")

    def _between_arrays(self, actual: Array, expected: Array) -> Difference | None:
        if actual.dtype != expected.dtype and not {actual.dtype.kind, expected.dtype.kind} <= {"O", "U"}:
            return Difference(f"its type is {actual.dtype}, not {expected.dtype}")
        if actual.shape != expected.shape:
            return Difference(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
        if np.array_equal(actual, expected):
            return None
        if expected.dtype.kind in "OU":
            return _describe(actual, expected, actual != expected, np.inf, 0)
        wide = np.result_type(np.float32, expected.dtype if expected.dtype.kind in "fciu" else np.float32)
        a, e = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
        with np.errstate(all="ignore"):
            gap, scale = np.abs(a - e), _scale(e)
            if is_inexact(expected.dtype):
                rtol = self.tightness * default_rtol(expected.dtype) if self.rtol is None else self.rtol
                allowed = rtol * np.abs(e) + (rtol * scale if self.atol is None else self.atol)
                same = np.where(np.isfinite(e), gap <= allowed, (a == e) | (np.isnan(a) & np.isnan(e)))
            else:
                same = actual == expected
        if same.all():
            return None
        return _describe(actual, expected, ~same, np.where(np.isnan(gap), np.inf, gap), scale)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def default_rtol(dtype: np.dtype[Any]) -> float:
    return _DEFAULT_RTOL.get(dtype.name) or epsilon(dtype)


def epsilon(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def _scale(expected: Array) -> float:
    """Not the largest magnitude, which a mask's -3e38 or one outlier would make all-forgiving."""
    sample = np.abs(expected.reshape(-1)[:: expected.size // _MOST_SAMPLES | 1])
    ordinary = sample[(sample > 0) & (sample < 1e30)]
    return float(np.quantile(ordinary, 0.9, method="higher")) if ordinary.size else 0


def _describe(actual: Array, expected: Array, differs: Array, gaps: Any, scale: float) -> Difference:
    ranked = np.where(differs, gaps, -1)
    place = tuple(map(int, np.unravel_index(ranked.argmax(), ranked.shape)))
    count, size = int(differs.sum()), float(ranked[place])
    by = f" by up to {size:.3g}" if np.isfinite(size) else ""
    worst = f"at {list(place)} it is {actual[place]!s}, not {expected[place]!s}"
    text = f"{count:,} of its {expected.size:,} elements differ{by}; {worst}"
    return Difference(text, size, count / expected.size, scale)
