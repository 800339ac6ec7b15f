"""Having a one-node session write a large result into an array of NumPy's.

NumPy asks the system for huge pages and ONNX Runtime does not, so faulting in the runtime's own output can take longer
than computing it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from fnopt.runtime.ort.sessions import Session

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Erf", "Gelu", "Relu", "Sigmoid", "Tanh", "Softmax", "Where")
_LEAST_RESULT = 1 << 20
"""In elements of float32. NumPy uses huge pages from this size on."""
_LEAST_OPERAND = 1 << 16


def on_huge_pages(op: str, session: Session, kernel: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Wrap the session's `kernel`, if it is of an operator whose result's shape is easy to foresee."""
    if op not in (*_ELEMENTWISE, "MatMul") or session.get_outputs()[0].type != "tensor(float)":
        return kernel

    def run(*arguments: Any) -> list[Any]:
        if arguments[0].size + arguments[-1].size < _LEAST_OPERAND:
            return kernel(*arguments)
        shape = _result_shape(op, [argument.shape for argument in arguments])
        if math.prod(shape) < _LEAST_RESULT or not all(argument.size for argument in arguments):
            return kernel(*arguments)
        result, binding = np.empty(shape, np.float32), session.io_binding()
        operands = [np.require(argument, requirements=["C", "A"]) for argument in arguments]
        for declared, operand in zip(session.get_inputs(), operands, strict=True):
            binding.bind_cpu_input(declared.name, operand)
        binding.bind_output(session.get_outputs()[0].name, "cpu", 0, np.float32, shape, result.ctypes.data)
        session.run_with_iobinding(binding)  # It checks the shape before it writes.
        return [result]

    return run


def _result_shape(op: str, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the result's shape, or () if the operands do not broadcast or one of a product's is a vector."""
    try:
        if op != "MatMul":
            return np.broadcast_shapes(*shapes)
        (*left, rows, _), (*right, _, columns) = shapes
        return *np.broadcast_shapes(left, right), rows, columns
    except ValueError:
        return ()
