"""A short timing of a model. Two models are timed in turn, as an idle session's threads slow the other down."""

from __future__ import annotations

import math
import time

import numpy as np

from fnopt.outcome import Estimate
from fnopt.verify.budget.deployed import DeployedModel
from fnopt.verify.budget.samples import Feed, Samples

_SECONDS = 0.75
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 25
_MOST_FEEDS = 4


def affordable_samples(model: DeployedModel, samples: Samples) -> Samples:
    """Return as many of the samples as there is time for, going by the model's latest run."""
    count = int(_SECONDS / _LEAST_ROUNDS / (model.latest_seconds + 1e-9))
    return samples[: min(max(count, 1), _MOST_FEEDS)]


def latency(model: DeployedModel, samples: Samples) -> Estimate:
    """Return the seconds that a run takes."""
    if not model.latest_seconds:
        model.run(samples[0])  # a session's first run is slow
    feeds, rounds, end = list(samples), list[float](), time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < end):
        rounds.append(sum(_seconds(model, feed) for feed in feeds) / len(feeds))
    lower, median, upper = np.quantile(rounds, [0.25, 0.5, 0.75]).tolist()
    return Estimate(median, (upper - lower) / 2)


def combined(first: Estimate, second: Estimate) -> Estimate:
    """Merge two timings of one model. If the machine's load has changed between them, the spread shows that."""
    drift = abs(first.median - second.median) / 2
    return Estimate((first.median + second.median) / 2, math.hypot(drift, max(first.spread, second.spread)))


def speedup(before: Estimate, after: Estimate) -> Estimate:
    ratio = before.median / after.median
    return Estimate(ratio, ratio * math.hypot(before.spread / before.median, after.spread / after.median))


def _seconds(model: DeployedModel, feed: Feed) -> float:
    model.run(feed)
    return max(model.latest_seconds, 1e-9)
