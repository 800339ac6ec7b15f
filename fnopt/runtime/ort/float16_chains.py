"""Chains of float16 arithmetic are computed in float32 and rounded once, as ONNX Runtime does it on a CPU.

Constant folding and the interpreter both follow this, so that they give the runtime's results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import Node
from fnopt.model.weights import Array
from fnopt.runtime.program import Step

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Exp", "Log", "Tanh", "Erf", "Sigmoid"}
_ARITHMETIC |= {"ReduceMean", "ReduceSum"}
"""The operators of a chain that the interpreter widens. Widening a Gather would copy its table in each run."""


def is_in_a_chain(node: Node) -> bool:
    """Tell whether the node takes its float16 operands unrounded, and computes its float16 result in float32."""
    return node.op not in ("Cast", "Range") and node.output.dtype == ir.DataType.FLOAT16


def chain_operand(array: Array) -> Array:
    """Return an operand as a node in a chain takes it."""
    return array.astype(np.float32) if array.dtype == np.float16 else array


def chain_result(array: Array) -> Array:
    """Round the result at the end of a chain."""
    with np.errstate(over="ignore"):
        return array.astype(np.float16)


def in_single_precision(step: Step) -> Step:
    """Wrap a step that is in a chain. All steps of a program must be wrapped, since they pass float32 between them."""
    node, kernel = step.subject, step.kernel
    if not (isinstance(node, Node) and _is_widened(node)):
        return step
    stays_wide = all(_is_widened(reader) for reader, _ in node.output.uses)

    def run(*inputs: Any) -> Sequence[Any]:
        (result,) = kernel(*(value if value is None else chain_operand(value) for value in inputs))
        return (result if stays_wide else chain_result(result),)

    return Step(run, step.inputs, step.outputs, node)


def _is_widened(node: Node) -> bool:
    return node.op in _ARITHMETIC and is_in_a_chain(node)
