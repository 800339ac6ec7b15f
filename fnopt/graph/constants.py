"""The constants of a working graph. Small ones that are equal are one value."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import Value
from fnopt.model.framing import RAW_FIELDS
from fnopt.model.sources import Stored, Transposed
from fnopt.model.weights import LARGE, Array, Computed, Weight, borrow_array, byte_size

MOST_ITEMS = 64
"""Tensors of up to this many elements have them tracked."""
TRACKED = {ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL}

_MOST_STEPS = 16


class Constants:
    def __init__(self) -> None:
        self._known: dict[Hashable, Value] = {}

    def of_tensor(self, tensor: ir.TensorProtocol, origin: ir.Value | None = None, *, shared: bool = True) -> Value:
        if shared and type(tensor) is ir.TensorProtoTensor:  # Exporters repeat a few constants thousands of times.
            proto = tensor.raw
            if (data := proto.raw_data) and (known := self._known.get((proto.data_type, tuple(proto.dims[:]), data))):
                return known
        dtype = tensor.dtype
        # Asking a parsed tensor for its shape builds an object, as does isinstance() on onnx_ir's protocols.
        dims = tuple(tensor.raw.dims if type(tensor) is ir.TensorProtoTensor else tensor.shape.numpy())
        size = tensor.nbytes if dtype == ir.DataType.STRING else byte_size(dtype, dims)
        is_small = dtype != ir.DataType.STRING and size < LARGE
        # By their bytes, as 0.0 and -0.0 compare equal.
        key = (dtype, dims, tensor.tobytes()) if is_small and shared else id(tensor)
        if (value := self._known.get(key)) is None:
            value = self._known[key] = Value(origin=origin)
            value.tensor, value.dtype, value.shape = tensor, dtype, dims
            value.nbytes = size
            if dtype in TRACKED and is_small and math.prod(dims) <= MOST_ITEMS:
                value.items = tuple(map(int, value.array().ravel().tolist()))
        return value

    def of_array(self, array: Any, dtype: ir.DataType | None = None) -> Value:
        array = np.asarray(array, None if dtype is None else dtype.numpy())
        return self.of_tensor(ir.StringTensor(array) if array.dtype.kind in "OS" else ir.Tensor(array))

    def of_ints(self, items: Sequence[int], dtype: ir.DataType = ir.DataType.INT64, dims: Any = None) -> Value:
        key = (dtype, tuple(items), dims)
        if (value := self._known.get(key)) is None:
            value = self._known[key] = self.of_array(np.reshape(items, -1 if dims is None else dims), dtype)
        return value

    def transposed(self, matrix: Value) -> Value | None:
        """Return a matrix transposed without reading it yet, or None unless it is stored raw in a source file."""
        weight = matrix.tensor
        if not (isinstance(weight, Weight) and isinstance(data := weight.data, Stored) and data.field in RAW_FIELDS):
            return None
        is_plain = len(weight.dims) == 2 and weight.size and weight.dtype.bitwidth in (8, 16, 32, 64)
        return self.of_tensor(Weight(Transposed(data), weight.dtype, weight.dims[::-1])) if is_plain else None

    def computed(
        self, compute: Callable[..., Array], operands: Sequence[Value], dtype: ir.DataType, dims: Sequence[int]
    ) -> Value:
        """Return `compute(*arrays)` as a constant. A large one is not computed until it is written."""
        tensors = [operand.tensor for operand in operands]

        def run() -> Array:
            with np.errstate(all="ignore"):
                arrays = (None if tensor is None else borrow_array(tensor) for tensor in tensors)
                return np.asarray(compute(*arrays), dtype.numpy()).reshape(dims)

        deferred = (t.data.steps for t in tensors if isinstance(t, Weight) and isinstance(t.data, Computed))
        steps = 1 + max(deferred, default=0) * min(len(tensors), 2)
        # Operands are computed again for each use, which down a long chain would take exponential time.
        if byte_size(dtype, dims) < LARGE or steps > _MOST_STEPS:
            return self.of_array(run().copy())
        return self.of_tensor(Weight(Computed(run, steps), dtype, dims))
