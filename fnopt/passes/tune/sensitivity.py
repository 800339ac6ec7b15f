"""Measuring how much an error in each layer matters, by adding noise to one at a time and watching the outputs."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.calibration import Calibration
from fnopt.passes.tune.choices import Choice
from fnopt.passes.tune.probe import Listener
from fnopt.passes.tune.running import Feed
from fnopt.passes.tune.trials import Trial, relative_error

_BUDGET_SECONDS = 10
_LEAST_RUNS = 24
"""If the time does not allow a run for each layer, neighbours share one, but there are at least this many."""
_MOST_FEEDS, _MOST_OUTPUTS = 8, 3
_CONSTANT_SHARE = 0.2
_DOUBT = 0.1
"""One draw of noise can miss by luck, so each layer is charged this share of the median effect on top of its own."""


def measure_sensitivities(
    errors: Mapping[Choice, float], trial: Trial, calibration: Calibration, context: fnopt.PassContext
) -> None:
    """Set each choice's `sensitivity`. The noise is as large as `errors`, which together gave the `trial`."""
    assert context.quality is not None
    worst = sorted(trial.usage, key=trial.usage.__getitem__, reverse=True)[:_MOST_OUTPUTS]
    weights = {name: trial.usage[name] / (trial.errors[name] or 1) for name in worst}
    choices, probe, rng = list(errors), calibration.probe, np.random.default_rng(0)
    effects, parts, rounds = np.zeros(len(choices)), list[np.ndarray](), 1
    for round_number, feed in enumerate(_small_feeds(calibration)):
        expected = probe.run(feed)
        if not parts:
            affordable = int(_BUDGET_SECONDS / probe.latest_seconds)
            runs = len(choices) if affordable * 2 >= len(choices) else max(affordable * 2, _LEAST_RUNS)
            parts = np.array_split(np.arange(len(choices)), min(runs, len(choices)))
            rounds = min(max(affordable // len(parts), 1), _MOST_FEEDS)
        for done, part in enumerate(parts):
            context.progress("Finding the sensitive layers", round_number * len(parts) + done, rounds * len(parts))
            try:
                actual = probe.run(feed, _noise({choices[index]: errors[choices[index]] for index in part}, rng))
            except fnopt.RunError:  # The noise has changed a size or an index beyond what the model bears.
                effects[part] += trial.worst
                continue
            moved = (relative_error(expected[name], actual[name], context.quality.kinds[name]) for name in weights)
            effects[part] += np.dot(list(moved), list(weights.values())) / len(part)
        if round_number + 1 == rounds:
            break
    effects += _DOUBT * (np.median(effects) or effects.mean() or 1)
    for choice, effect in zip(choices, effects / effects.sum(), strict=True):
        choice.sensitivity = effect / errors[choice] if errors[choice] else 0


def _small_feeds(calibration: Calibration) -> Iterator[Feed]:
    """Yield the smallest samples first, each cut to the first row of its batch if the model takes that."""
    for index in itertools.cycle(np.argsort(calibration.sizes, kind="stable")):
        feed = calibration.sample(int(index))
        arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
        batches = {len(array) for array in arrays.values() if array.ndim > 1}
        if len(batches) == 1 and (batch := batches.pop()) > 1:
            row = {**feed, **{name: array[:1] for name, array in arrays.items() if array.shape[:1] == (batch,)}}
            with contextlib.suppress(fnopt.Error):
                calibration.probe.run(row)
                feed = row
        yield feed


def _noise(errors: Mapping[Choice, float], rng: np.random.Generator) -> Listener:
    layers = {
        layer.output: (layer, math.sqrt(error) * choice.column_sizes[choice.group.columns(layer.weight)])
        for choice, error in errors.items()
        for layer in choice.group.computing or choice.group.layers
    }

    def listen(value: ir.Value, array: np.ndarray) -> np.ndarray | None:
        if value not in layers:
            return None
        layer, sizes = layers[value]
        # Rounding errs alike wherever the data is alike, and no pooling averages that part away.
        by_channel = (-1, *[1] * (array.ndim - 2)) if layer.kind in ("window", "convolution") else (-1,)
        if layer.kind in ("convolution", "table"):
            sizes = np.full(array.shape[-len(by_channel)], np.sqrt(np.square(sizes).mean()))
        constant = rng.standard_normal(len(sizes), np.float32).reshape(by_channel) * math.sqrt(_CONSTANT_SHARE)
        varying = (rng.random(array.shape, np.float32) - 0.5) * math.sqrt(12 * (1 - _CONSTANT_SHARE))
        noise = (constant + varying) * sizes.reshape(by_channel)
        return np.asarray(array + noise * (array != 0), np.float32)  # What a Relu has cut off stays cut off.

    return listen
