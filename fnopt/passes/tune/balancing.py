"""Shifting and scaling the channels of a product's input so that they suit one grid. The weights make up for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.editor import Editor, attributes_of
from fnopt.passes.tune.layers import Group, only_reader, vector_of
from fnopt.passes.tune.statistics import Rows

_STRENGTHS = (0.5, 0.8)
_LEAST_GAIN = 1.15
"""An extra node must lower the squared error by this factor."""
_MEDIAN_ROWS = 256


@dataclass(frozen=True)
class Balance:
    """The layer sees `(x - shift) / scale`."""

    shift: np.ndarray
    scale: np.ndarray

    def applied(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - self.shift) / self.scale)

    def step(self, rows: Rows) -> float:
        """Return the distance between the values of one grid over the whole of a call's input."""
        return float(max(self.applied(rows.highest).max(), 0) - min(self.applied(rows.lowest).min(), 0)) / 255


def choose_balance(group: Group, weights: np.ndarray, fitting: Sequence[Rows], testing: Sequence[Rows]) -> Balance:
    """Derive a few balances from the `fitting` rows, and return the best on the others. `weights` are some columns."""
    values = np.concatenate([rows.values for rows in fitting])
    values = values[:: len(values) // _MEDIAN_ROWS + 1]
    lowest, highest = np.min([rows.lowest for rows in fitting], 0), np.max([rows.highest for rows in fitting], 0)
    zeros, powers = np.zeros(group.depth, np.float32), np.square(weights).mean(axis=1)
    norm = producing_norm(group)
    unseen = np.concatenate([rows.values for rows in testing])
    variances = unseen.var(axis=0) if len(unseen) > 1 else np.square(unseen[0])

    def error(balance: Balance) -> float:
        of_inputs = np.mean([balance.step(rows) ** 2 for rows in testing]) * (powers @ np.square(balance.scale))
        steps = np.abs(weights * balance.scale[:, None]).max(axis=0) / 127
        return float(of_inputs + np.square(steps).mean() * (variances / np.square(balance.scale)).sum())

    plain = Balance(zeros, zeros + 1)
    options = [(error(plain), plain)]
    for shift in (zeros, np.median(values, axis=0)):
        extents = np.sqrt(np.maximum(highest - shift, shift - lowest) * np.sqrt(np.square(values - shift).mean(axis=0)))
        extra_nodes = (norm is None) + (shift is not zeros and not (norm and norm.can_shift))
        for strength in _STRENGTHS:
            scale = floored(extents) ** strength / floored(np.sqrt(powers)) ** (1 - strength)
            balance = Balance(shift, (scale / np.median(scale)).astype(np.float32))
            options.append((error(balance) * _LEAST_GAIN**extra_nodes, balance))
    return min(options, key=lambda option: option[0])[1]


def floored(magnitudes: np.ndarray) -> np.ndarray:
    """A channel that the samples leave nearly silent must not be amplified, as other inputs may wake it."""
    return np.asarray(np.maximum(magnitudes, max(np.median(magnitudes) / 4, magnitudes.max() * 1e-4) or 1))


@dataclass(frozen=True)
class Norm:
    """A node whose constants can take over a balance at no cost: it computes `f(data) * gain + bias`."""

    node: ir.Node
    data: ir.Value
    gain: np.ndarray
    bias: np.ndarray | None

    @property
    def can_shift(self) -> bool:
        return self.bias is not None or self.node.op_type == "LayerNormalization"


def producing_norm(group: Group) -> Norm | None:
    """Return the norm that computes the group's one input, if nothing else needs its values."""
    (value, *others), layers = {layer.input for layer in group.computing}, {layer.node for layer in group.layers}
    if others or group.kind != "product" or value.is_graph_output() or (node := value.producer()) is None:
        return None
    if any(use.node not in layers and use.node.op_type != "Shape" for use in value.uses()) or node.domain:
        return None
    bias = None
    if node.op_type == "Add" and (found := _with_vector(node, group.depth)) and only_reader(found[0]) is node:
        node, bias = found[0].producer() or node, found[1]
    if node.op_type == "Mul" and not node.domain and (found := _with_vector(node, group.depth)):
        return Norm(node, *found, bias)
    if node.op_type not in ("LayerNormalization", "RMSNormalization") or bias is not None or len(node.outputs) > 1:
        return None
    data, gain, *rest = node.inputs[0], *(vector_of(each, group.depth) for each in node.inputs[1:])
    is_known = data is not None and gain is not None and all(each is not None for each in rest)
    return Norm(node, data, gain, rest[0] if rest else None) if is_known else None  # type: ignore[arg-type]


def add_balanced(editor: Editor, value: ir.Value, balance: Balance, norm: Norm | None) -> ir.Value:
    """Add the nodes that balance a value of the copy, which is the output of `norm` if there is one."""
    shift: np.ndarray | None = balance.shift / -balance.scale if balance.shift.any() else None
    if norm is None:
        value = value if (balance.scale == 1).all() else editor.add("Mul", value, 1 / balance.scale)
        return value if shift is None else editor.add("Add", value, shift)
    if norm.bias is not None:
        shift = balance.applied(norm.bias)
    place = list(norm.node.inputs).index(norm.data)
    operands, own = [editor.node(norm.node).inputs[place], norm.gain / balance.scale], attributes_of(norm.node)
    if norm.node.op_type == "LayerNormalization":
        balanced = editor.add("LayerNormalization", *operands, shift, **own)
    else:
        balanced = editor.add(norm.node.op_type, *operands, **own)
        balanced = balanced if shift is None else editor.add("Add", balanced, shift)
    for reader, index in list(value.uses()):
        # A Shape that reads the old norm would keep it running.
        if reader.op_type == "Shape" and norm.node.op_type != "Mul":
            reader.replace_input_with(index, operands[0])
    return balanced


def _with_vector(node: ir.Node, length: int) -> tuple[ir.Value, np.ndarray] | None:
    for data, other in (node.inputs, node.inputs[::-1]):
        if data is not None and (vector := vector_of(other, length)) is not None:
            return data, vector
    return None
