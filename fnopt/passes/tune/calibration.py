"""Running the exact model on the samples once, and keeping what the choice of forms needs to know."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.editor import attributes_of
from fnopt.passes.tune.layers import Group, Layer
from fnopt.passes.tune.probe import Probe
from fnopt.passes.tune.running import Feed, element_count
from fnopt.passes.tune.statistics import Grid, Histogram, Rows, Spill

_MOST_SAMPLES = 48
"""Of more samples than this, an evenly spaced choice is used."""
_FITTING_ROWS, _TESTING_ROWS = 2048, 256
_MOST_SPILLED_BYTES = 2 << 30
_MOST_FULL_INPUTS = 4
"""A group's rows are all in memory at once. With more inputs than this, as in an unrolled loop, each gives fewer."""


class Calibration:
    """Two samples in three are fitted to. The third shows how a choice does on inputs that it has not seen."""

    def __init__(
        self, model: ir.Model, groups: Sequence[Group], ranged: Collection[ir.Value], context: fnopt.PassContext
    ) -> None:
        """`ranged` has the tensors that may be rounded to a fixed grid."""
        count, self._all_samples = min(len(context.samples), _MOST_SAMPLES), context.samples
        self._chosen = [index * len(context.samples) // count for index in range(count)]
        self.is_fitted_to = [index % 3 != 1 for index in range(count)]
        self.sizes: list[int] = []
        """The number of elements in each sample."""
        self.calls: Counter[ir.Value] = Counter()
        """How often each tapped tensor was computed, over all the samples."""
        self._shapes: dict[ir.Value, list[tuple[int, ...]]] = defaultdict(list)
        self._histograms = {value: Histogram() for value in ranged}
        self._readers: dict[ir.Value, dict[Group, Layer]] = defaultdict(dict)
        for group in groups:
            for layer in group.computing:
                self._readers[layer.input][group] = layer
        self._input_counts = Counter(group for readers in self._readers.values() for group in readers)
        row_bytes = 4 * sum(group.depth for readers in self._readers.values() for group in readers)
        self._row_share = min(1.0, _MOST_SPILLED_BYTES / max(row_bytes * (_FITTING_ROWS + _TESTING_ROWS), 1))
        self._spill, self._rng = Spill(), np.random.default_rng(0)
        results = (layer.output for group in groups for layer in group.layers)
        self._model, self._context, self._tapped = model, context, [*self._readers, *results, *ranged]
        output_bytes = 0
        for index in range(count):
            context.progress("Calibrating", index, count)
            feed, seen = self.sample(index), Counter[ir.Value]()
            self.sizes.append(element_count(feed))
            listener = functools.partial(self._watch, self.is_fitted_to[index], seen)
            outputs = self.probe.run(feed, listener)
            if (output_bytes := output_bytes + 4 * element_count(outputs)) <= _MOST_SPILLED_BYTES:
                self._spill.append(index, outputs)
            self.calls += seen

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self._model, self._tapped, self._context)

    def release_probe(self) -> None:
        """Free its copy of the weights. It is opened again if it is needed."""
        vars(self).pop("probe", None)

    def sample(self, index: int) -> Feed:
        return self._all_samples[self._chosen[index]]

    def expected(self, index: int) -> dict[str, Any]:
        """Return the exact model's outputs on a sample. Those that were too large to keep are computed again."""
        return next(self._spill.read(index), None) or self.probe.run(self.sample(index))

    def rows(self, group: Group, *, fitted_to: bool) -> list[Rows]:
        """Return the group's input rows from the samples that are fitted to, or from the rest.

        If there are none, as with a single sample, return the other kind.
        """
        return list(self._spill.read((group, fitted_to))) or list(self._spill.read((group, not fitted_to)))

    def typical_shape(self, value: ir.Value) -> tuple[int, ...]:
        shapes = sorted(self._shapes[value], key=math.prod)
        return shapes[len(shapes) // 2]

    def grid(self, value: ir.Value, *, may_clip: bool = True) -> Grid | None:
        return self._histograms[value].grid(may_clip=may_clip)

    def close(self) -> None:
        self.release_probe()
        self._spill.close()

    def _watch(self, is_fitted_to: bool, seen: Counter[ir.Value], value: ir.Value, array: np.ndarray) -> None:
        if not array.size or array.dtype != np.float32:
            return
        seen[value] += 1
        if is_fitted_to and value in self._histograms:
            self._histograms[value].add(array)
        if seen[value].bit_count() == 1:  # Of a loop's many calls, ever fewer are kept.
            self._shapes[value].append(array.shape)
            wanted = self._row_share * (_FITTING_ROWS if is_fitted_to else _TESTING_ROWS)
            wanted = wanted / self.is_fitted_to.count(is_fitted_to) / seen[value]
            for group, layer in self._readers.get(value, {}).items():
                count = math.ceil(wanted * min(1, _MOST_FULL_INPUTS / self._input_counts[group]))
                self._spill.append((group, is_fitted_to), _rows_of(layer, array, count, self._rng))


def _rows_of(layer: Layer, array: np.ndarray, count: int, rng: np.random.Generator) -> Rows:
    if layer.kind == "product":
        flat = array.reshape(-1, array.shape[-1])
        chosen = flat if len(flat) <= count else flat[rng.choice(len(flat), count, replace=False)]
        return Rows(chosen, flat.min(axis=0), flat.max(axis=0))
    # A row of a convolution is one window of one group of channels, with zeros where it hangs over an edge.
    _, channels, *kernel = layer.weight.shape
    count, sides = min(count, array.size // channels), array.shape[2:]
    offsets = np.indices(kernel).reshape(len(kernel), -1) - np.array(kernel)[:, None] // 2
    offsets *= np.reshape(attributes_of(layer.node).get("dilations", 1), (-1, 1))
    places = [rng.integers(side, size=(count, 1)) + offset for side, offset in zip(sides, offsets, strict=True)]
    inside = [place.clip(0, side - 1) for place, side in zip(places, sides, strict=True)]
    grouped = array.reshape(-1, channels, *sides)
    index: tuple[Any, ...] = rng.integers(len(grouped), size=(count, 1)), slice(None), *inside
    windows = grouped[index] * np.expand_dims(np.equal(places, inside).all(axis=0), -1)
    by_channel = grouped.reshape(len(grouped), channels, -1)
    extremes = (np.tile(extreme(by_channel, axis=(0, 2)), math.prod(kernel)) for extreme in (np.min, np.max))
    return Rows(windows.reshape(count, -1), *extremes)
