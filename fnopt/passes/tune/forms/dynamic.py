"""Products in int8, whose inputs are rounded to a grid that is found anew in each run."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.balancing import Balance, add_balanced, producing_norm
from fnopt.passes.tune.editor import Editor, attributes_of
from fnopt.passes.tune.forms.base import Evidence, Form
from fnopt.passes.tune.forms.stored import Codes, plain_rounding_error
from fnopt.passes.tune.layers import Group, Layer, Weight
from fnopt.passes.tune.rounding import Precision, round_weights

_FIRST_WITH_AXES_AS_INPUT = 18
_TO_THE_END = np.iinfo(np.int64).max
_CORRECTED_COLUMNS = 4096


class IntegerWeights:
    """A group's balanced weights as integers, with the correction of the biases that goes with them."""

    def __init__(
        self,
        group: Group,
        evidence: Evidence,
        balance: Balance,
        precision: Precision,
        least_scales: np.ndarray | None = None,
    ) -> None:
        assert evidence.inputs is not None and evidence.unseen_inputs is not None
        inputs = balance.applied(evidence.inputs)
        # A mean over a few rows is mostly chance, so it is drawn towards zero.
        mean = inputs.mean(axis=0) * np.float32(len(inputs) / (len(inputs) + 4) * group.has_one_input_per_weight)
        is_compensated = precision.block is None and group.has_one_input_per_weight
        self.rounded = rounded = round_weights(
            evidence.weights, balance.scale, precision, inputs - mean if is_compensated else None, least_scales
        )
        self._correction: np.ndarray = (balance.shift + mean * balance.scale) @ evidence.weights
        for start in range(0, group.width, _CORRECTED_COLUMNS):
            columns = slice(start, start + _CORRECTED_COLUMNS)
            self._correction[columns] -= mean @ rounded.values(columns)
        gaps = evidence.some_weights * balance.scale[:, None] - rounded.values(evidence.some_columns)
        self.error = typical(np.square((balance.applied(evidence.unseen_inputs) - mean) @ gaps).mean(axis=1))
        self._group, self._factors, self._precision = group, 1 / balance.scale, precision
        self._codes: dict[Weight, Codes] = {}

    def bias(self, layer: Layer) -> np.ndarray:
        correction = self._correction[self._group.columns(layer.weight)]
        return correction if layer.bias is None else np.asarray(layer.bias + correction)

    def codes(self, weight: Weight) -> Codes:
        """Return the same arrays on each call, so that the file has them once."""
        if weight not in self._codes:
            columns, is_signed = self._group.columns(weight), self._precision.block is None
            self._codes[weight] = Codes.of(self.rounded, columns, self._factors, 8, signed=is_signed)
        return self._codes[weight]


def typical(errors: np.ndarray) -> float:
    """Average the errors of rows. The few huge rows of some models bear huge errors well, so they count less."""
    return float(np.minimum(errors, np.quantile(errors, 0.9) * 4).mean())


class _Product(Form):
    computes_in_integers = True

    def __init__(self, group: Group, balance: Balance, weights: Callable[[], IntegerWeights]) -> None:
        super().__init__(group)
        self._balance, self._weights, self._norm = balance, weights, producing_norm(group)
        self._tables = {layer.weight for layer in group.layers if layer.kind == "table"}
        self.nbytes = group.width * (group.depth + 8) + 8 * group.depth

    def write_layer(self, editor: Editor, layer: Layer, data: ir.Value) -> ir.Value:
        if layer.kind == "table":
            return self._weights().codes(layer.weight).decode(editor, data)
        key = self, editor.graph, data, layer.kind == "window" and layer
        if key not in editor.shared:
            rows = _windows(editor, layer, data) if layer.kind == "window" else data
            is_folded = self._norm is not None and data.is_graph_input()  # as it is when the layer is timed alone
            balanced = rows if is_folded else add_balanced(editor, rows, self._balance, self._norm)
            editor.shared[key] = self._prepare(editor, balanced)
        output = self._multiply(editor, layer, editor.shared[key])
        return editor.add("Transpose", output, perm=[0, 2, 1]) if layer.kind == "window" else output

    def _prepare(self, editor: Editor, rows: ir.Value) -> list[ir.Value]:
        """Add the work on the input that all the layers share."""
        return list(editor.add_node("DynamicQuantizeLinear", [rows], 3, {}).outputs)

    def _multiply(self, editor: Editor, layer: Layer, prepared: list[ir.Value]) -> ir.Value:
        return self._integer_product(editor, layer, prepared, self._weights().bias(layer))

    def _integer_product(self, editor: Editor, layer: Layer, data: list[ir.Value], bias: np.ndarray | None) -> ir.Value:
        weights, key = self._weights(), (self, layer.weight)
        if key not in editor.shared:
            columns = self.group.columns(layer.weight)
            editor.shared[key] = weights.rounded.integers[:, columns], weights.rounded.scales[0, columns]
        matrix, scales = editor.shared[key]
        if layer.weight in self._tables:
            matrix = editor.add("Transpose", weights.codes(layer.weight).codes)  # The file then has it only once.
        operands = data[0], matrix, data[1], scales, data[2], None, bias
        return editor.add("com.microsoft.MatMulIntegerToFloat", *operands)

    def _input_error(self, evidence: Evidence, squared_steps: np.ndarray) -> float:
        """Return the error in an output, from the grid's step at each element of the unseen inputs."""
        assert evidence.unseen_inputs is not None
        powers = np.square(evidence.some_weights).mean(axis=1) * np.square(self._balance.scale)
        # A value well below half a step is rounded to zero, and so errs by no more than itself.
        errors = np.minimum(squared_steps / 12, np.square(self._balance.applied(evidence.unseen_inputs)) * 4)
        return typical(errors @ powers)


class ScalePerTensor(_Product):
    name = "int8"

    def __init__(self, group: Group, evidence: Evidence, balance: Balance, weights: IntegerWeights) -> None:
        super().__init__(group, balance, lambda: weights)
        steps = np.concatenate([np.full((len(rows.values), 1), balance.step(rows)) for rows in evidence.testing])
        self.error = weights.error + self._input_error(evidence, np.square(steps))


class ScalePerRow(_Product):
    """Each row is divided by its largest magnitude first, so that a huge one does not coarsen the others."""

    name = "int8, by row"

    def __init__(self, group: Group, evidence: Evidence, balance: Balance, weights: IntegerWeights) -> None:
        super().__init__(group, balance, lambda: weights)
        steps = []
        for rows in evidence.testing:
            peaks = np.abs(values := balance.applied(rows.values)).max(axis=1, keepdims=True)
            steps.append(peaks * np.ptp(values / np.maximum(peaks, np.finfo(np.float32).tiny)) / 255)
        self.error = weights.error + self._input_error(evidence, np.square(np.concatenate(steps)))

    def _prepare(self, editor: Editor, rows: ir.Value) -> list[ir.Value]:
        magnitudes = editor.add("Abs", rows)
        if editor.opset >= _FIRST_WITH_AXES_AS_INPUT:
            peaks = editor.add("ReduceMax", magnitudes, np.array([-1]))
        else:
            peaks = editor.add("ReduceMax", magnitudes, axes=[-1])
        peaks = editor.add("Max", peaks, np.float32(1e-30))
        return [*super()._prepare(editor, editor.add("Mul", rows, editor.add("Reciprocal", peaks))), peaks]

    def _multiply(self, editor: Editor, layer: Layer, prepared: list[ir.Value]) -> ir.Value:
        product = editor.add("Mul", self._integer_product(editor, layer, prepared, None), prepared[-1])
        return editor.add("Add", product, self._weights().bias(layer))


class ScalePerBlock(_Product):
    """Inputs and weights both get a scale for each block of a sum. It is the most exact, and fast only on few rows."""

    def __init__(self, group: Group, evidence: Evidence, balance: Balance, block: int, reload: Callable[[], Evidence]):
        precision = Precision(8, block)
        super().__init__(group, balance, functools.cache(lambda: IntegerWeights(group, reload(), balance, precision)))
        assert evidence.unseen_inputs is not None
        self.name, self._block = f"int8, blocks of {block}", block
        self.nbytes += 4 * group.width * group.depth / block
        inputs = balance.applied(evidence.unseen_inputs)
        steps = np.abs(inputs).reshape(len(inputs), -1, block).max(axis=2).repeat(block, axis=1) / 127
        self.error = self._input_error(evidence, np.square(steps)) + plain_rounding_error(
            evidence.some_weights * balance.scale[:, None], np.square(inputs).mean(axis=0), precision
        )

    def _prepare(self, editor: Editor, rows: ir.Value) -> list[ir.Value]:
        return [rows]

    def _multiply(self, editor: Editor, layer: Layer, prepared: list[ir.Value]) -> ir.Value:
        weights, (depth, width) = self._weights(), (layer.weight.depth, layer.weight.width)
        codes = weights.codes(layer.weight)
        blocks = editor.add("Reshape", codes.codes, np.array([width, -1, self._block]))
        operands = prepared[0], blocks, codes.scales, None, None, weights.bias(layer)
        settings = {"K": depth, "N": width, "bits": 8, "block_size": self._block, "accuracy_level": 4}
        return editor.add("com.microsoft.MatMulNBits", *operands, **settings)


def _windows(editor: Editor, layer: Layer, data: ir.Value) -> ir.Value:
    """Lay the input of a one-dimensional convolution out as [batch, positions, kernel * channels]."""
    attributes, length = attributes_of(layer.node), layer.weight.shape[2]
    (stride,), (dilation,) = attributes.get("strides", [1]), attributes.get("dilations", [1])
    rows, (before, after) = editor.add("Transpose", data, perm=[0, 2, 1]), attributes.get("pads", [0, 0])
    if before or after:
        rows = editor.add("Pad", rows, np.array([0, before, 0, 0, after, 0]))
    if length == stride == 1:
        return rows
    bounds = [(place * dilation, (place + 1 - length) * dilation or _TO_THE_END, 1, stride) for place in range(length)]
    return editor.add("Concat", *(editor.add("Slice", rows, *np.array(each)[:, None]) for each in bounds), axis=2)
