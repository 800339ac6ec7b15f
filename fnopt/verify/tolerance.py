"""Deciding whether two values count as the same, and describing how they differ."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fnopt.model.weights import Array
from fnopt.verify.scales import element_scales

_DEFAULT_RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_DEFAULT_RTOL |= {"complex128": 1e-9, "complex64": 1e-4}
_OUTLIER_SHARE, _OUTLIER_PEAK = 0.01, 8
_MOST_EXCESS = 1e6
"""An element counts as at most this many times past its tolerance, which may be zero."""


@dataclass(frozen=True)
class Difference:
    """How a value differs from the expected one, in words and in figures."""

    description: str
    size: float = math.inf
    """The largest gap between two numbers. It is infinite where more than numbers differ."""
    share: float = 1
    """The share of the elements that differ."""
    relative: float = math.inf
    """The norm of the difference over the norm of the expected value, or the relative change in the element count."""
    excess: float = math.inf
    """The mean over the elements of the gap, in units of each element's tolerance."""
    peak: float = math.inf
    """The largest gap in those units."""
    is_of_shape: bool = False
    is_slight: bool = False
    """Whether the tensor as a whole is within the tolerance, and only a few of its elements are not."""


@dataclass(frozen=True)
class Tolerance:
    """Floats agree where `|actual - expected| <= atol + rtol * |expected|`. All else must be equal."""

    rtol: float | None = None
    """The relative tolerance. Its default depends on the element type."""
    atol: float | None = None
    """The absolute tolerance. Its default is `rtol` times the scale of the tensor around the element."""
    tightness: float = 1
    """A factor for the default `rtol`."""
    reports_all: bool = False
    """Whether to return even a difference that is within the tolerance, for a caller who wants its figures."""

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
                return _of_shape(f"it has {len(actual)} elements, not {len(expected)}", len(actual), len(expected))
            return next(filter(None, map(self.difference, actual, expected)), None)
        return None if actual == expected else Difference(f"it is {actual!r}, not {expected!r}")

    def _between_arrays(self, actual: Array, expected: Array) -> Difference | None:
        if actual.dtype != expected.dtype and not {actual.dtype.kind, expected.dtype.kind} <= {"O", "U"}:
            return Difference(f"its type is {actual.dtype}, not {expected.dtype}")
        if actual.shape != expected.shape:
            text = f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
            return _of_shape(text, actual.size, expected.size)
        if np.array_equal(actual, expected):
            return None
        if expected.dtype.kind in "OU":
            return _describe(actual, expected, actual != expected, np.where(actual != expected, np.inf, 0), 1, math.inf)
        wide = np.result_type(np.float32, expected.dtype if expected.dtype.kind in "fciu" else np.float32)
        a, e = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
        with np.errstate(all="ignore"):
            gap, magnitude, allowed = np.abs(a - e), np.abs(e), 1
            if not (is_finite := np.isfinite(magnitude)).all():
                gap = np.where((a == e) | (np.isnan(a) & np.isnan(e)), 0, np.where(is_finite, gap, np.inf))
                magnitude = np.where(is_finite, magnitude, 0)
            if is_inexact(expected.dtype):
                allowed = self._allowed(magnitude, expected.dtype)
                same = gap <= allowed
            else:
                same = actual == expected
            if self.reports_all:
                same = gap == 0 if is_inexact(expected.dtype) else same
            if same.all():
                return None
            gap = np.where(np.isnan(gap), np.inf, gap)
            relative = _norm(gap) / (_norm(magnitude) or math.nan)
            found = _describe(actual, expected, ~same, gap, allowed, math.inf if math.isnan(relative) else relative)
        if self._are_outliers(found, expected.dtype):
            return None
        is_slight = is_inexact(expected.dtype) and found.excess < 1 and relative < default_rtol(expected.dtype)
        return dataclasses.replace(found, is_slight=is_slight)

    def _are_outliers(self, found: Difference, dtype: np.dtype[Any]) -> bool:
        """Tell whether only a few elements of a wide type are just past the tolerance, as happens by chance."""
        is_default = self == Tolerance() and dtype in (np.float32, np.float64)
        return is_default and found.share <= _OUTLIER_SHARE and found.peak <= _OUTLIER_PEAK

    def _allowed(self, magnitude: Array, dtype: np.dtype[Any]) -> Any:
        rtol = self.tightness * default_rtol(dtype) if self.rtol is None else self.rtol
        if self.atol is not None:
            return rtol * magnitude + self.atol
        # Below the smallest normal number a type has few digits, and some kernels flush it to zero.
        least = float(ml_dtypes.finfo(dtype).smallest_normal) if dtype.itemsize > 1 else 0  # type: ignore[no-untyped-call]
        floor = least * (rtol if dtype == np.float16 else rtol > 0)
        return rtol * magnitude + (rtol * element_scales(magnitude) + floor)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or (dtype.kind == "V" and "float" in dtype.name)


def default_rtol(dtype: np.dtype[Any]) -> float:
    return _DEFAULT_RTOL.get(dtype.name) or epsilon(dtype)


def epsilon(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def _norm(values: Array) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum())


def _of_shape(text: str, count: int, expected_count: int) -> Difference:
    return Difference(text, relative=abs(count - expected_count) / max(expected_count, 1), is_of_shape=True)


def _describe(actual: Array, expected: Array, differs: Array, gaps: Array, allowed: Any, relative: float) -> Difference:
    ranked = np.where(differs, gaps, -1)
    place = tuple(map(int, np.unravel_index(ranked.argmax(), ranked.shape)))
    count, size = int(differs.sum()), float(ranked[place])
    by = f" by up to {size:.3g}" if np.isfinite(size) else ""
    worst = f"at {list(place)} it is {actual[place]!s}, not {expected[place]!s}"
    text = f"{count:,} of its {expected.size:,} elements differ{by}; {worst}"
    excess = np.where(gaps > 0, np.minimum(gaps / allowed, _MOST_EXCESS), 0)
    return Difference(text, size, count / expected.size, relative, float(excess.mean(dtype=float)), float(excess.max()))
