"""What `exact=true` must hold back, beyond the rules that regroup arithmetic.

A runtime computes Sin or Exp with vector instructions, and the last few elements of a tensor with other code that
rounds differently. So the bits of a result can depend on an element's place, on whether an operand is a scalar, and of
course on the library. Only what IEEE 754 defines is safe to move or to fold.
"""

from __future__ import annotations

import onnx_ir as ir

from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import COMPARISONS, VIEWS

_ONE_RIGHT_RESULT = {
    *COMPARISONS,
    *VIEWS,
    *("Abs", "Add", "Cast", "Ceil", "Clip", "Div", "Floor", "IsInf", "IsNaN", "LeakyRelu", "Max", "Min", "Mul", "Neg"),
    *("PRelu", "Relu", "Round", "Sign", "Sub", "ArgMax", "ArgMin", "MaxPool", "NonZero", "OneHot"),
    *("Concat", "ConstantOfShape", "DepthToSpace", "Expand", "EyeLike", "Gather", "GatherElements", "GatherND", "Pad"),
    *("ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split", "Tile", "Transpose", "Trilu"),
}
"""Where is not among them: ONNX Runtime's turns some -0.0 into 0.0."""

_WEIGHTS = {"ConvTranspose": (1,), "Gemm": (1,), "MatMul": (1,), "GRU": (1, 2), "LSTM": (1, 2)}
"""The inputs that ONNX Runtime packs if they are constants."""


def has_one_right_result(node: Node) -> bool:
    """Whether the bits of each element of the result are the same however and wherever it is computed."""
    if node.op in _ONE_RIGHT_RESULT:
        return True
    return all(value.dtype and not value.dtype.is_floating_point() for value in (*node.inputs[:1], *node.outputs))


def changes_kernels(old: Value, new: Value) -> bool:
    """Whether ONNX Runtime might compute the nodes around `old` in another way once the equal `new` replaces it."""
    if old.tensor is not None:
        return False
    # On a CPU it runs most float16 nodes in float32, and rounds only where such a chain meets another kind of node.
    if old.dtype == ir.DataType.FLOAT16:
        before, after = old.producer, new.producer
        return not (before and after and before.op == after.op and before.inputs[:1] == after.inputs[:1])
    # It sums in another order with weights that it has packed.
    return new.tensor is not None and any(index in _WEIGHTS.get(reader.op, ()) for reader, index in old.uses)
