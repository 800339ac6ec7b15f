"""Trying a whole candidate on the samples, to tell whether it will keep the budget on inputs that nobody has seen."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.calibration import Calibration
from fnopt.passes.tune.running import Runner

_STANDARD_ERRORS = 2
_LEAST_MARGIN = 1.1
"""The loss is taken to be this many standard errors above its mean, and at least this many times the mean."""
_MANY_ROWS = 64
"""With so many rows, the samples that were not fitted to can speak for themselves."""
_MOST_OPTIMISM = 4
_LEAST_ALLOWED_LOSS = 1e-9


@dataclass(frozen=True)
class Trial:
    usage: dict[str, float]
    """The share of each output's budget that is used, with a margin. It grows in step with the squared error."""
    errors: dict[str, float]
    """Each output's relative squared error."""

    @property
    def worst(self) -> float:
        return max(self.usage.values(), default=0)


def try_model(model: ir.Model, calibration: Calibration, context: fnopt.PassContext, title: str) -> Trial:
    budget, count = context.quality, len(calibration.sizes)
    assert budget is not None
    losses, errors = defaultdict[str, list[np.ndarray]](list), defaultdict[str, list[float]](list)
    runner = Runner(model, context)
    for index in range(count):
        context.progress(title, index, count)
        feed, expected = calibration.sample(index), calibration.expected(index)
        actual = runner.run(feed)
        for name, scores in budget.scores(feed, expected, actual).items():
            losses[name].append(1 - scores)
            errors[name].append(relative_error(expected[name], actual[name], budget.kinds[name]))
    usage, is_seen = {}, np.array(calibration.is_fitted_to)
    for name in losses:
        # One minus a cosine grows with the square of an error, and the other measures with the error itself.
        power = 1 if budget.kinds[name] == "features" else 2
        optimism = _optimism(np.array(errors[name]), is_seen) ** (1 / power)
        bound = _upper_bound(
            [each * (optimism if seen else 1) for each, seen in zip(losses[name], is_seen, strict=True)]
        )
        unseen = np.concatenate(
            [each for each, seen in zip(losses[name], is_seen, strict=True) if not seen] or [np.zeros(0)]
        )
        bound = max(bound, _LEAST_MARGIN * unseen.mean() if len(unseen) >= _MANY_ROWS else 0)
        usage[name] = (max(bound, 0) / max(1 - budget.floors[name], _LEAST_ALLOWED_LOSS)) ** power
    return Trial(usage, {name: float(np.median(each)) for name, each in errors.items()})


def relative_error(expected: Any, actual: Any, kind: str) -> float:
    """Return a smooth measure of how far an output has moved, which a few samples pin down better than its score."""
    if isinstance(expected, dict):
        expected, actual = np.array(list(expected.values())), np.array(list(actual.values()))
    if isinstance(expected, list):
        parts = [relative_error(*pair, kind) for pair in zip(expected, actual, strict=False)]
        return float(np.mean(parts or [0])) if len(expected) == len(actual) else 1
    if expected is None or np.shape(expected) != np.shape(actual):
        return float(expected is not None)
    if expected.dtype.kind != "f" or not expected.size:
        return np.count_nonzero(expected != actual) / max(expected.size, 1)
    with np.errstate(all="ignore"):
        values, gaps = expected.astype(np.float32), np.subtract(actual, expected, dtype=np.float32)
        if not np.isfinite(gaps).all():
            values, gaps = (np.nan_to_num(each, posinf=0, neginf=0) for each in (values, gaps))
        if kind == "classes" and values.ndim and values.shape[-1] > 1:  # A shift of all the logits changes nothing.
            values, gaps = (each - each.mean(axis=-1, keepdims=True) for each in (values, gaps))
        return min(float(np.nan_to_num(np.vdot(gaps, gaps) / np.vdot(values, values))), 1)


def _optimism(errors: np.ndarray, is_seen: np.ndarray) -> float:
    """Return how many times larger the squared error is on the samples that the weights were not fitted to."""
    if is_seen.all():
        return _MOST_OPTIMISM
    seen, unseen = np.median(errors[is_seen]), np.median(errors[~is_seen])
    return float(np.clip(unseen / seen, 1, _MOST_OPTIMISM)) if seen else 1


def _upper_bound(losses: list[np.ndarray]) -> float:
    """Bound the mean of the rows' losses. The rows of a sample may err together, or each on its own."""
    rows = np.concatenate(losses)
    if len(rows) < 2:
        return float(rows.sum()) * _MOST_OPTIMISM
    mean = float(rows.mean())
    by_sample = math.hypot(*((each - mean).sum() for each in losses)) / len(rows)
    by_sample *= math.sqrt(len(losses) / max(len(losses) - 1, 1))
    standard_error = max(by_sample, float(rows.std(ddof=1)) / math.sqrt(len(rows)))
    return max(mean + _STANDARD_ERRORS * standard_error, mean * _LEAST_MARGIN)
