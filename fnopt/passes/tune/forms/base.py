"""What every form has, and the two that keep a layer's arithmetic as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.calibration import Calibration
from fnopt.passes.tune.editor import FLOAT, Editor, array_of, attributes_of
from fnopt.passes.tune.layers import Group, Layer

_SAMPLED_COLUMNS = 192
_LARGEST = 1e15
"""Rounding sums the squares of inputs and weights in float32, which larger numbers could overflow."""
_HALF = np.finfo(np.float16)


class Evidence:
    """A group's weights, and rows of its inputs on the samples. It is large, so only one exists at a time."""

    def __init__(self, group: Group, calibration: Calibration) -> None:
        self.weights = group.matrix()
        self.some_columns = slice(None, None, group.width // _SAMPLED_COLUMNS + 1)
        self.some_weights = np.ascontiguousarray(self.weights[:, self.some_columns])
        """Errors are estimated on these."""
        self.fitting, self.testing = (calibration.rows(group, fitted_to=flag) for flag in (True, False))
        self.inputs = np.concatenate([rows.values for rows in self.fitting]) if self.fitting else None
        self.unseen_inputs = np.concatenate([rows.values for rows in self.testing]) if self.testing else None
        extremes = (end for rows in (*self.fitting, *self.testing) for end in (rows.lowest, rows.highest))
        self.is_in_range = all(each.min() > -_LARGEST and each.max() < _LARGEST for each in (self.weights, *extremes))
        """False if there is a NaN, an infinity or a huge number."""

    @functools.cached_property
    def powers(self) -> np.ndarray:
        """How much the squared error of each row of weights counts in an output."""
        if self.unseen_inputs is None:
            return np.full(len(self.weights), 1 / len(self.weights))
        return np.asarray(np.square(self.unseen_inputs).mean(axis=0))


class Form:
    """One way to store and compute a group's layers. This base class is the exact form, which changes nothing."""

    name = "float32"
    computes_in_integers = False

    def __init__(self, group: Group) -> None:
        self.group = group
        self.error = 0.0
        """The mean squared error that the form causes in the layers' outputs."""
        self.nbytes = 4.0 * group.depth * group.width
        self.seconds = 0.0
        """The time that the layers take on an average sample."""

    def write_weights(self, editor: Editor) -> None:
        """Replace the weights themselves, if the form leaves the layers as they are."""

    def write_layer(self, editor: Editor, layer: Layer, data: ir.Value) -> ir.Value | None:
        """Add the nodes that compute the layer's output from `data`, or return None if it stays as it is."""
        return None

    def write_alone(self, editor: Editor, layer: Layer, data: ir.Value) -> ir.Value | None:
        """Write the layer into a model of its own, to be timed."""
        if self.computes_in_integers:
            return self.write_layer(editor, layer, data)
        if layer.kind != "product":
            return editor.add("Conv", data, array_of(layer.weight.value), layer.bias, **attributes_of(layer.node))
        product = editor.add("MatMul", data, layer.weight.matrix())
        return product if layer.bias is None else editor.add("Add", product, layer.bias)


class Float16Storage(Form):
    name = "float16 storage"

    def __init__(self, group: Group, evidence: Evidence) -> None:
        super().__init__(group)
        weights = evidence.some_weights
        self.error = float(evidence.powers @ np.square(weights.astype(np.float16) - weights).mean(axis=1))
        self.nbytes /= 2

    def write_weights(self, editor: Editor) -> None:
        for weight in self.group.weights:
            store_as_float16(editor, weight.value)


def fits_float16(array: np.ndarray) -> bool:
    """Tell whether the largest magnitude is a normal float16, so that the whole keeps three digits."""
    return bool(_HALF.smallest_normal <= max(array.max(initial=0), -array.min(initial=0)) <= _HALF.max)


def lazily_as_float16(value: ir.Value) -> ir.LazyTensor:
    tensor = value.const_value
    assert tensor is not None
    convert: Callable[[], ir.TensorProtocol] = lambda: ir.Tensor(tensor.numpy().astype(np.float16))  # noqa: E731
    return ir.LazyTensor(convert, ir.DataType.FLOAT16, ir.Shape(tensor.shape.numpy()))


def store_as_float16(editor: Editor, value: ir.Value) -> None:
    """A runtime folds the Cast while it loads the model, so the layers run as before."""
    editor.move_after(editor.value(value))
    editor.replace(value, editor.add("Cast", lazily_as_float16(value), to=FLOAT))
