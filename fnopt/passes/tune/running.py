"""Running and timing candidates."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import fnopt

Feed = Mapping[str, Any]

LEAST_SPEED_UP = 1.03
"""A smaller gain could be noise."""
_TURNS, _TURN_SECONDS = 2, 0.3
"""A turn must outlast the other session's threads, which spin for a while after their last run."""
_MOST_RUNS, _SURVEYED_SAMPLES = 200, 16
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


class Runner:
    """Runs a model as it is, with the user's host kernels and those given.

    It uses the runtime that the model is meant for, except for the probes, whose host kernels cut a model into pieces.
    """

    def __init__(self, model: ir.Model, context: fnopt.PassContext, *host_kernels: fnopt.HostKernel) -> None:
        self._names = [value.name or "" for value in model.graph.outputs]
        kernels = [*context.trusted_kernels.values(), *host_kernels]
        runtime = "onnxruntime" if host_kernels else context.runtime
        self._executable = fnopt.compile(
            _seeded(model), runtime=runtime, passes=(), verify=False, cache=False, host_kernels=kernels
        )
        self.latest_seconds = 0.0

    def run(self, feed: Feed) -> dict[str, Any]:
        start = time.perf_counter()
        outputs = self._executable.run(None, feed)
        self.latest_seconds = time.perf_counter() - start
        return dict(zip(self._names, outputs, strict=True))


def _seeded(model: ir.Model) -> ir.Model:
    """Give each random node a seed, so that two models draw the same numbers on the same series of inputs."""
    if not any(node.op_type in _RANDOM for node in model.graph.all_nodes()):
        return model
    model = model.clone()
    for number, node in enumerate(node for node in model.graph.all_nodes() if node.op_type in _RANDOM):
        if not node.domain:
            node.attributes["seed"] = ir.AttrFloat32("seed", number + 1.0)
    return model


def speed_up(before: ir.Model, after: ir.Model, context: fnopt.PassContext, feed: Feed | None = None) -> float:
    """Time two models on `feed` or a typical sample. They take turns, so that the machine's load affects both."""
    feed = feed or _typical(context.samples)
    runners = Runner(before, context), Runner(after, context)
    turns = [[best_seconds(runner, feed, _TURN_SECONDS) for runner in runners] for _ in range(_TURNS)]
    slow, fast = map(min, zip(*turns, strict=True))
    return float(slow / fast)


def _typical(samples: Sequence[Feed]) -> Feed:
    places = range(0, len(samples), len(samples) // _SURVEYED_SAMPLES + 1)
    return samples[sorted(places, key=lambda place: element_count(samples[place]))[len(places) // 2]]


def element_count(value: Any) -> int:
    """Count the numbers in a feed, a sequence or an array."""
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    return int(np.size(value)) if parts is None else sum(map(element_count, parts))


def best_seconds(runner: Runner, feed: Feed, budget_seconds: float) -> float:
    """Return the time of the quickest run. Other work on the machine only ever adds time."""
    times: list[float] = []
    while len(times) < 2 or (sum(times) < budget_seconds and len(times) < _MOST_RUNS):
        runner.run(feed)
        times.append(runner.latest_seconds)
    return min(times)
