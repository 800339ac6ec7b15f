"""Weights that are stored as integers, and turned back into floats by standard operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.editor import FLOAT, Editor
from fnopt.passes.tune.forms.base import Evidence, Form
from fnopt.passes.tune.layers import Group, Layer, Weight
from fnopt.passes.tune.rounding import Precision, Rounded, can_compensate, round_weights

_BYTES_OF_NODES = {8: 400, 4: 900}
_GAIN_OF_COMPENSATION = 0.6
"""The share of the squared error that compensated rounding is expected to leave."""


@dataclass(frozen=True)
class Codes:
    """One weight as [width, depth]. It is `(codes - offset) * scales * factors`, and two 4-bit codes share a byte."""

    codes: np.ndarray
    offset: int
    scales: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, rounded: Rounded, columns: slice, factors: np.ndarray, bits: int, *, signed: bool = False) -> Codes:
        codes, scales = np.ascontiguousarray(rounded.integers[:, columns].T), rounded.scales[:, columns].T.copy()
        if signed:
            return cls(codes, 0, scales, factors)
        codes = codes.view(np.uint8) + np.uint8(offset := 1 << bits - 1)
        if bits == 8:
            return cls(codes, offset, scales, factors)
        (low, high), peak = np.split(codes, 2, axis=1), np.abs(scales).max()
        return cls(low + high * 16, offset, (scales / peak).astype(np.float16), factors * peak)

    def decode(self, editor: Editor, indices: ir.Value | None = None) -> ir.Value:
        """Add the nodes that give the whole weight, which a runtime folds as it loads, or only some of its rows."""
        values, scales = (
            editor.add("Cast", array if indices is None else editor.add("Gather", array, indices), to=FLOAT)
            for array in (self.codes, self.scales)
        )
        depth, blocks = len(self.factors), self.scales.shape[1]
        if self.codes.shape[1] < depth:
            high = editor.add("Floor", editor.add("Div", values, sixteen := np.float32(16)))
            values = editor.add("Concat", editor.add("Sub", values, editor.add("Mul", high, sixteen)), high, axis=-1)
        if self.offset:
            values = editor.add("Sub", values, np.float32(self.offset))
        if blocks > 1:
            key = "blocks", depth, blocks
            places = editor.shared.setdefault(key, np.arange(depth, dtype=np.int32) // (depth // blocks))
            scales = editor.add("Gather", scales, places, axis=-1)
        values = editor.add("Mul", values, scales)
        return values if (self.factors == 1).all() else editor.add("Mul", values, self.factors)


def plain_rounding_error(weights: np.ndarray, powers: np.ndarray, precision: Precision) -> float:
    """Return the squared error in an output, if each weight's error is spread evenly over its step."""
    steps = np.square(precision.scales_for(weights)).mean(axis=1)
    return float(powers.reshape(len(steps), -1).sum(axis=1) @ steps) / 12


class IntegerStorage(Form):
    """It makes the file smaller, and leaves the arithmetic in float32."""

    def __init__(self, group: Group, evidence: Evidence, precision: Precision, reload: Callable[[], Evidence]) -> None:
        """`reload` gives the evidence again, as the weights are rounded only if the form is chosen."""
        super().__init__(group)
        self.name, self._precision, self._reload = f"int{precision.bits} storage", precision, reload
        # The rows of weights that meet large inputs are stretched, so that they keep more digits.
        powers = np.maximum(evidence.powers, np.median(evidence.powers)) + np.finfo(np.float32).tiny
        self._stretch = ((powers / powers.min()) ** 0.25).clip(1, 16).astype(np.float32)
        stretched = evidence.some_weights * self._stretch[:, None]
        self.error = plain_rounding_error(stretched, evidence.powers / np.square(self._stretch), precision)
        self.error *= _GAIN_OF_COMPENSATION if can_compensate(self._inputs(evidence)) else 1
        scale_bytes = 2 * group.depth / precision.block if precision.block else 4
        self.nbytes = group.width * (group.depth * precision.bits / 8 + scale_bytes) + 4 * group.depth
        self.nbytes += _BYTES_OF_NODES[precision.bits] * len(group.weights)

    def write_weights(self, editor: Editor) -> None:
        for weight in dict.fromkeys(layer.weight for layer in self.group.computing):
            editor.move_after(editor.value(weight.value))
            values, (width, channels, *kernel) = self._codes[weight].decode(editor), weight.shape
            if kernel:
                values = editor.add("Reshape", values, np.array([width, *kernel, channels]))
                values = editor.add("Transpose", values, perm=[0, len(kernel) + 1, *range(1, len(kernel) + 1)])
            editor.replace(weight.value, values if weight.has_outputs_first else editor.add("Transpose", values))

    def write_layer(self, editor: Editor, layer: Layer, data: ir.Value) -> ir.Value | None:
        return self._codes[layer.weight].decode(editor, data) if layer.kind == "table" else None

    def _inputs(self, evidence: Evidence) -> np.ndarray | None:
        return evidence.inputs if self.group.has_one_input_per_weight else None

    @functools.cached_property
    def _codes(self) -> dict[Weight, Codes]:
        inputs = self._inputs(evidence := self._reload())
        inputs = None if inputs is None else inputs / self._stretch
        rounded = round_weights(evidence.weights, self._stretch, self._precision, inputs)
        factors, bits = 1 / self._stretch, self._precision.bits
        return {weight: Codes.of(rounded, self.group.columns(weight), factors, bits) for weight in self.group.weights}
