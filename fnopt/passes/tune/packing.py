"""Skipping padding: the real tokens are packed once, and spread out again only where tokens meet, as in attention."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.editor import Editor, array_of, attributes_of, is_constant

_BY_ELEMENT = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log"),
    *(
        "Max",
        "Min",
        "Mish",
        "Mul",
        "Neg",
        "Pow",
        "Reciprocal",
        "Relu",
        "Sigmoid",
        "Softplus",
        "Sqrt",
        "Sub",
        "Swish",
        "Tanh",
    ),
)
_ALONG_AN_AXIS = ("LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax", "Split")
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceMax")
_LAST_AXIS = (2, -1)


@dataclass(frozen=True)
class Mask:
    """An input of the shape [batch, length] that is zero at the padding."""

    value: ir.Value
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
    nodes: Collection[ir.Node],
    by_token: Collection[ir.Value],
    mask: Mask,
    control_nodes: Collection[str],
) -> ir.Model:
    """Return a copy in which these nodes work on tensors of the shape [1, real tokens, features]."""
    editor, packed, spread = Editor(model), dict[ir.Value, ir.Value](), set[ir.Value]()
    places: Mapping[str, ir.Value] = {}
    for node in model.graph:
        if node not in nodes:
            spread.update(node.outputs if not spread.isdisjoint(node.inputs) else ())
            continue
        editor.move_before(node)
        for value in (
            value for value in node.inputs if value is not None and value in by_token and value not in packed
        ):
            data = editor.value(value)
            places = places or _places(editor, mask, data)
            # A tensor that is computed from the inputs alone may rely on being broadcast against the mask.
            data = data if value in spread else editor.add("Expand", data, places["shape"])
            packed[value] = editor.add("GatherND", data, places["real"])
        operands = [value and (packed.get(value) or editor.value(value)) for value in node.inputs]
        results = editor.add_node(node.op_type, operands, len(node.outputs), attributes_of(node)).outputs
        if node.name:
            results[0].producer().name, editor.node(node).name = node.name, None  # type: ignore[union-attr]
        for output, result in zip(node.outputs, results, strict=True):
            packed[output] = result
            editor.replace(output, editor.add("Gather", editor.add("Squeeze", result, places["first"]), places["all"]))
            spread.add(output)
    return editor.finish(control_nodes)


def _places(editor: Editor, mask: Mask, data: ir.Value) -> dict[str, ir.Value]:
    """Add the nodes that find where the real tokens are, and which of them stands for each position."""
    first, last, zero, one = editor.constant(np.array([0])), np.array([1]), np.array(0), np.array(1)
    lengths = editor.add("Slice", editor.add("Shape", data), first, np.array([2]))
    flags = editor.add("Cast", editor.add("Cast", editor.value(mask.value), to=ir.DataType.BOOL), to=ir.DataType.INT64)
    flags = editor.add("Expand", flags, lengths)
    # A row that is all padding attends to all its positions alike, so it is kept whole.
    keep = editor.add(
        "Or",
        editor.add("Cast", flags, to=ir.DataType.BOOL),
        editor.add("Equal", editor.add("ReduceSum", flags, last), zero),
    )
    shape = editor.add("Shape", flags)
    for position in mask.always_kept:
        length = editor.add("Gather", shape, one)
        wanted = zero if position == 0 else editor.add("Sub", length, one)
        keep = editor.add("Or", keep, editor.add("Equal", editor.add("Range", zero, length, one), wanted))
    counts = editor.add(
        "CumSum", editor.add("Reshape", editor.add("Cast", keep, to=ir.DataType.INT64), np.array([-1])), zero
    )
    # A padded position gets the values of the real token before it. They are finite, and the mask hides them.
    nearest = editor.add("Reshape", editor.add("Sub", counts, one), shape)
    return {
        "first": first,
        "shape": editor.add("Concat", shape, last, axis=0),
        "real": editor.add("Unsqueeze", editor.add("Transpose", editor.add("NonZero", keep)), first),
        "all": nearest,
    }
