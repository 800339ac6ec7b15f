"""What `exact=true` must hold back, beyond the rules that regroup arithmetic.

A runtime computes Sin or Exp with vector instructions, and the last few elements of a tensor with other code that
rounds differently. So the bits of a result can depend on an element's place, on whether an operand is a scalar, and of
course on the library. Only what IEEE 754 defines is safe to move or to fold.
"""

from __future__ import annotations

from fnopt.graph.nodes import Node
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


def has_one_right_result(node: Node) -> bool:
    """Whether the bits of each element of the result are the same however and wherever it is computed."""
    if node.op in _ONE_RIGHT_RESULT:
        return True
    return all(value.dtype and not value.dtype.is_floating_point() for value in (*node.inputs[:1], *node.outputs))
