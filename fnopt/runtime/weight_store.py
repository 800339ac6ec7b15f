"""The weights of an executable, each in memory once however many sessions and steps read it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import Value
from fnopt.model.transposing import row_major
from fnopt.model.weights import Array, borrow_array
from fnopt.runtime.values import constant_array, read_only


class WeightStore:
    def __init__(self) -> None:
        self._arrays: dict[Value, Array] = {}

    def array(self, value: Value) -> Array:
        """Return the weight as an array in memory, so that the model's files may change or go afterwards."""
        if value not in self._arrays:
            self._arrays[value] = constant_array(_tensor(value))
        return self._arrays[value]


def file_content(value: Value) -> Array:
    """Return a weight's bytes as a data file holds them. They may map the model's file, so do not keep them."""
    tensor = _tensor(value)
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.asarray(read_only(row_major(borrow_array(tensor)).reshape(-1).view(np.uint8)))


def _tensor(value: Value) -> ir.TensorProtocol:
    """Return a constant's data, or an input's default."""
    tensor = value.tensor or (value.origin and value.origin.const_value)
    assert tensor
    return tensor
