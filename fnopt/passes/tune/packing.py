"""Skipping padding: the real tokens are packed once, and spread out again only where tokens meet, as in attention."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.editor import Editor, array_of, attributes_of, is_constant

_BY_ELEMENT = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log"),
    *("Max", "Min", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Swish"),
    "Tanh",
)
_ALONG_AN_AXIS = ("LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax", "Split")
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceMax")
_LAST_AXIS = (2, -1)
_INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class Mask:
    """An input of the shape [batch, length] that is zero at the padding."""

    value: ir.Value
    tokens: tuple[ir.Value, ...]
    """The other inputs whose first two sizes are the same."""
    always_kept: tuple[int, ...] = ()
    """Positions that the model reads even where they are masked: 0 for the first, and -1 for the last."""


def row_wise_nodes(model: ir.Model, by_token: Mapping[ir.Value, int], control_nodes: Collection[str]) -> list[ir.Node]:
    """Return the products with a weight, and the nodes after them, that treat each token on its own.

    `by_token` has the tensors of the shape [batch, length, features], each with its number of features.
    """
    found, packed = [], set[ir.Value]()
    for node in model.graph:
        if node.domain or node.name in control_nodes or not all(value in by_token for value in node.outputs):
            continue
        operands = list(filter(None, node.inputs))
        if node.op_type == "MatMul":
            is_row_wise = operands[0] in by_token and _constant_rank(operands[1]) == 2
        else:
            # One number for each token, from outside, is the mask itself, which must zero the padded positions.
            fit = all(each in packed or by_token.get(each, 1) > 1 or _is_the_same_for_all(each) for each in operands)
            is_row_wise = fit and not packed.isdisjoint(operands) and _keeps_tokens_apart(node)
        if is_row_wise:
            found.append(node)
            packed.update(node.outputs)
    return found


def _constant_rank(value: ir.Value) -> int | None:
    return len(value.const_value.shape.numpy()) if value.const_value and is_constant(value) else None


def _is_the_same_for_all(value: ir.Value) -> bool:
    return is_constant(value) and value.const_value is not None and set(value.const_value.shape.numpy()[:-1]) <= {1}


def _keeps_tokens_apart(node: ir.Node) -> bool:
    attributes = attributes_of(node)
    if node.op_type in _ALONG_AN_AXIS:
        return attributes.get("axis", 0 if node.op_type == "Split" else -1) in _LAST_AXIS
    if node.op_type in _REDUCTIONS:
        given = node.inputs[1] if len(node.inputs) > 1 else None
        axes = array_of(given).tolist() if is_constant(given) else list(attributes.get("axes", ()))
        return len(axes) == 1 and axes[0] in _LAST_AXIS
    return node.op_type in _BY_ELEMENT


def pack_tokens(
    model: ir.Model,
    nodes: set[ir.Node],
    by_token: Collection[ir.Value],
    mask: Mask,
    control_nodes: Collection[str],
) -> ir.Model:
    """Return a copy in which these nodes work on tensors of the shape [1, real tokens, features].

    In a run without padding, or whose mask is broadcast, they work on the tensors as they are.
    """
    editor, packed = Editor(model), dict[ir.Value, ir.Value]()
    places = _Places(editor, mask)
    for node in (node for node in model.graph if node in nodes):
        editor.move_before(node)
        for value in dict.fromkeys(node.inputs):
            if value is not None and value in by_token and value not in packed:
                packed[value] = places.pack(editor.value(value))
        results = editor.add_like(node, [value and (packed.get(value) or editor.value(value)) for value in node.inputs])
        if node.name:
            results[0].producer().name, editor.node(node).name = node.name, None  # type: ignore[union-attr]
        packed.update(zip(node.outputs, results, strict=True))
        read = [value for value in node.outputs if value.is_graph_output() or not nodes.issuperset(value.consumers())]
        for value, result in zip(read, places.spread([packed[value] for value in read]), strict=True):
            editor.replace(value, result)
    return editor.finish(control_nodes)


class _Places:
    """Adds the nodes that find where the real tokens are, and which of them stands for each position."""

    def __init__(self, editor: Editor, mask: Mask) -> None:
        self._editor, add = editor, editor.add
        self._first, last, zero, one = editor.constant(np.array([0])), np.array([1]), np.array(0), np.array(1)
        is_real = add("Cast", editor.value(mask.value), to=ir.DataType.BOOL)
        shape = add("Shape", is_real)
        # A row that is all padding attends to all its positions alike, so it is kept whole.
        keep = add("Or", is_real, add("Equal", add("ReduceSum", add("Cast", is_real, to=_INT64), last), zero))
        for position in mask.always_kept:
            length = add("Gather", shape, one)
            wanted = zero if position == 0 else add("Sub", length, one)
            keep = add("Or", keep, add("Equal", add("Range", zero, length, one), wanted))
        flags = add("Cast", keep, to=_INT64)
        counts = add("ReduceSum", flags, last)
        self._real = add("Unsqueeze", add("Transpose", add("NonZero", keep)), self._first)
        # A padded position gets the values of the real token before it. They are finite, and the mask hides them.
        before = add("Sub", add("CumSum", counts, zero, exclusive=1), one)
        self._nearest = add("Add", add("CumSum", flags, one), before)
        self._is_packed = add("Less", add("ReduceSum", counts, keepdims=0), add("Size", flags))
        for value in mask.tokens:
            lengths = add("Slice", add("Shape", editor.value(value)), self._first, np.array([2]))
            self._is_packed = add("And", self._is_packed, editor.add_all_equal(lengths, shape))

    def pack(self, value: ir.Value) -> ir.Value:
        editor = self._editor
        return editor.add_if(self._is_packed, lambda: [editor.add("GatherND", value, self._real)], lambda: [value])[0]

    def spread(self, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
        add = self._editor.add

        def gathered() -> list[ir.Value]:
            return [add("Gather", add("Squeeze", value, self._first), self._nearest) for value in values]

        return self._editor.add_if(self._is_packed, gathered, lambda: values) if values else ()
