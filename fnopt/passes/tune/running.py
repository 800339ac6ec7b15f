"""Running and timing candidates."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir

import fnopt

Feed = Mapping[str, Any]

LEAST_SPEED_UP = 1.03
"""A smaller gain could be noise."""
_TURNS, _TURN_SECONDS = 2, 0.3
"""A turn must outlast the other session's threads, which spin for a while after their last run."""
_MOST_RUNS = 200


class Runner:
    def __init__(self, model: ir.Model, host_kernels: Iterable[fnopt.HostKernel] = ()) -> None:
        self._names = [value.name or "" for value in model.graph.outputs]
        self._executable = fnopt.compile(model, passes=(), verify=False, cache=False, host_kernels=host_kernels)
        self.latest_seconds = 0.0

    def run(self, feed: Feed) -> dict[str, Any]:
        start = time.perf_counter()
        outputs = self._executable.run(None, feed)
        self.latest_seconds = time.perf_counter() - start
        return dict(zip(self._names, outputs, strict=True))


def speed_up(before: ir.Model, after: ir.Model, feed: Feed) -> float:
    """Time two models by turns, so that a change in the machine's load affects both."""
    runners = Runner(before), Runner(after)
    turns = [[best_seconds(runner, feed, _TURN_SECONDS) for runner in runners] for _ in range(_TURNS)]
    slow, fast = map(min, zip(*turns, strict=True))
    return float(slow / fast)


def best_seconds(runner: Runner, feed: Feed, budget_seconds: float) -> float:
    """Return the time of the quickest run. Other work on the machine only ever adds time."""
    times: list[float] = []
    while len(times) < 2 or (sum(times) < budget_seconds and len(times) < _MOST_RUNS):
        runner.run(feed)
        times.append(runner.latest_seconds)
    return min(times)
