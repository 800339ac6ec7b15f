"""Multiplying by a large weight for all feeds in one call, since reading the weight is most of the cost."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fnopt.graph.nodes import Node, Value
from fnopt.model.transposing import is_transposed, row_major
from fnopt.model.weights import Array
from fnopt.runtime.ort.sessions import Session, Sessions
from fnopt.runtime.program import Step
from fnopt.verify.monitor import Monitor

_LARGE_WEIGHT = 1 << 20
_TRANSPOSED_PRODUCT = """<ir_version: 8, opset_import: ["" : 13]>
    product (float[] a, float[] b) => (float[] y) { y = Gemm<transB = 1>(a, b) }"""


class LargeProducts:
    def __init__(self, sessions: Sessions, monitor: Monitor, threads: int, *, is_bitwise: bool) -> None:
        """With `is_bitwise` there are no shortcuts, since the order of a sum can depend on the shapes."""
        self._sessions, self._monitor, self._threads, self._is_bitwise = sessions, monitor, threads, is_bitwise

    def takes_transposed(self, value: Value) -> bool:
        """Tell whether all the readers of a matrix can take it in columns, which saves laying it out in rows."""
        return not self._is_bitwise and all(
            node.op == "MatMul" and place == 1 and node.graph.parent is None for node, place in value.uses
        )

    def for_all_feeds(self, step: Step, columns: list[list[Any]], live: Sequence[int]) -> list[Array] | None:
        """Return the step's result on each live feed, if it is such a product, or transposes a weight for one."""
        node = step.subject
        if not isinstance(node, Node) or node.op not in ("MatMul", "Transpose") or self._is_bitwise:
            return None
        matrix = columns[-1][live[0]]
        if not (isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.nbytes >= _LARGE_WEIGHT):
            return None
        if any(columns[-1][index] is not matrix for index in live):
            return None
        if node.op == "Transpose":
            is_swap = node.attrs.get("perm", (1, 0)) == (1, 0) and node.inputs[0].tensor is not None
            return [matrix.T] * len(live) if is_swap and self.takes_transposed(node.output) else None
        operands = [columns[0][index] for index in live]
        if not all(
            isinstance(a, np.ndarray) and (a.dtype, a.shape[-1:]) == (matrix.dtype, matrix.shape[:1]) for a in operands
        ):
            return None
        flat = [operand.reshape(-1, len(matrix)) for operand in operands]
        product = self._product(step, flat[0] if len(flat) == 1 else np.concatenate(flat), matrix)
        parts = np.split(product, np.cumsum([len(each) for each in flat[:-1]], dtype=int))
        return [part.reshape(*a.shape[:-1], matrix.shape[1]) for a, part in zip(operands, parts, strict=True)]

    def _product(self, step: Step, rows: Array, matrix: Array) -> Any:
        if not is_transposed(matrix) or matrix.dtype != ir.DataType.FLOAT.numpy() or not len(rows):
            return step.kernel(rows, row_major(matrix))[0]
        (product,) = self._transposed_product.run(None, {"a": rows, "b": matrix.T})
        if self._monitor.work is not None:
            self._monitor.work.count("MatMul", [rows], product, is_in_a_loop=False)
        return product if self._monitor.noise is None else self._monitor.noise.added(product)

    @functools.cached_property
    def _transposed_product(self) -> Session:
        return self._sessions.open_lightly(onnx.parser.parse_model(_TRANSPOSED_PRODUCT), self._threads)
