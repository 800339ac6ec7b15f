"""What ONNX Runtime's optimizer and CPU kernels make of a graph, as far as a rewrite must allow for it."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.graph.nodes import Value

LARGEST_MERGED_WEIGHT = 2 << 20
"""In bytes. Up to this size, one wide product and a Split are faster than several products of one input."""

LOSE_SMALL_RESULTS = ("Sigmoid", "ParametricSoftplus")
"""Their kernels add a small result to a large number on the way."""
SIGMOID_OFFSET = 0.125
"""A sigmoid is computed as one half plus a fraction, so its small results are only as exact as a number this large."""

_PACKED_INPUTS = {"ConvTranspose": (1,), "Gemm": (1,), "MatMul": (1,), "GRU": (1, 2), "LSTM": (1, 2)}
"""The inputs that ONNX Runtime repacks when it opens a session, if they are constants."""


def changes_kernels(old: Value, new: Value) -> bool:
    """Tell whether ONNX Runtime might round the nodes around `old` differently once the equal `new` replaces it."""
    if old.tensor is not None:
        return False
    # On a CPU it runs most float16 nodes in float32, and rounds only where such a chain meets another kind of node.
    if old.dtype == ir.DataType.FLOAT16:
        before, after = old.producer, new.producer
        return not (before and after and before.op == after.op and before.inputs[:1] == after.inputs[:1])
    # It sums in another order with weights that it has packed.
    return new.tensor is not None and any(index in _PACKED_INPUTS.get(reader.op, ()) for reader, index in old.uses)
