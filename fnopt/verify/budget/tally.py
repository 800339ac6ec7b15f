"""Adding up scores into a mean and its confidence interval."""

from __future__ import annotations

import math

import numpy as np

_STUDENT_T = {1: 12.71, 2: 4.30, 3: 3.18}
"""The 97.5% quantile by degrees of freedom. From four on, `_student_t` is within 1% of it."""


class Tally:
    """The scores of one output. The rows of one example tend to err together, so only examples count as draws."""

    def __init__(self) -> None:
        self._sums: list[float] = []
        self._counts: list[int] = []

    def add(self, scores: np.ndarray, examples: np.ndarray) -> None:
        """`examples` has, for each score, the index in the batch of the example that it belongs to."""
        counts = np.bincount(examples)
        self._sums += np.bincount(examples, scores)[counts > 0].tolist()
        self._counts += counts[counts > 0].tolist()

    def mean(self) -> float:
        return math.fsum(self._sums) / sum(self._counts) if self._counts else 1.0

    def spread(self) -> float | None:
        """Return half the width of the mean's 95% confidence interval, or None with fewer than two examples."""
        if (count := len(self._counts)) < 2:
            return None
        residuals = np.array(self._sums) - self.mean() * np.array(self._counts)
        standard_error = math.sqrt(count / (count - 1)) * math.hypot(*residuals) / sum(self._counts)
        return _student_t(count - 1) * standard_error


def _student_t(degrees: int) -> float:
    return _STUDENT_T.get(degrees, 1.96 + 2.4 / degrees + 3.2 / degrees**2)
