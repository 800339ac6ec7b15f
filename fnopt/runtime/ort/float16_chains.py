"""Chains of float16 arithmetic are computed in float32 and rounded once, as ONNX Runtime does it on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import Node
from fnopt.kernels.table import widened
from fnopt.runtime.program import Step

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Exp", "Log", "Tanh", "Erf", "Sigmoid"}
_ARITHMETIC |= {"ReduceMean", "ReduceSum"}


def in_single_precision(step: Step) -> Step:
    """Only for a program in which every step gets this treatment."""
    node, kernel = step.subject, step.kernel
    if not (isinstance(node, Node) and _is_half_arithmetic(node)):
        return step
    stays_wide = all(_is_half_arithmetic(reader) for reader, _ in node.output.uses)

    def run(*inputs: Any) -> Sequence[Any]:
        (result,) = kernel(*(value if value is None else widened(value) for value in inputs))
        return (result if stays_wide else result.astype(np.float16),)

    return Step(run, step.inputs, step.outputs, node)


def _is_half_arithmetic(node: Node) -> bool:
    return node.op in _ARITHMETIC and node.output.dtype == ir.DataType.FLOAT16
