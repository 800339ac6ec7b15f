"""Tensors that hold no data: only the way to get it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from fnopt.model import framing
from fnopt.model.sources import Source

Array: TypeAlias = npt.NDArray[Any]

LARGE = 1024
"""From this many bytes on, a tensor's data is kept out of the protobuf messages."""

RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
RAW_FIELDS = {RAW_DATA, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER, onnx.TensorProto.DOUBLE_DATA_FIELD_NUMBER}
"""The fields of TensorProto whose content is the elements' own bytes. The others hold varints."""


@dataclass(frozen=True, slots=True)
class Stored:
    """A stretch of a source, encoded as the content of the TensorProto field `field`."""

    source: Source
    offset: int
    length: int
    field: int = RAW_DATA

    def read(self) -> memoryview:
        return self.source.read(self.offset, self.length)


@dataclass(frozen=True, slots=True)
class Computed:
    """Made anew each time that it is needed, which as a rule is once: when it is written."""

    compute: Callable[[], Array]
    steps: int = 1
    """How many computations that takes, counting those of its operands."""


@dataclass(frozen=True, slots=True)
class Sparse:
    """Dense to a reader, and written as the sparse tensor that it was."""

    proto: onnx.SparseTensorProto

    def compute(self) -> Array:
        values, indices = (ir.serde.deserialize_tensor(t).numpy() for t in (self.proto.values, self.proto.indices))
        dense = np.zeros(tuple(self.proto.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense


Data: TypeAlias = Stored | Computed | Sparse


class Weight(ir.TensorProtocol):
    """A read-only tensor whose data is fetched on demand and never kept. Any number of them can share one `data`."""

    def __init__(self, data: Data, dtype: ir.DataType, dims: Sequence[int], name: str | None = None) -> None:
        self.data = self.raw = data
        self.dtype = dtype
        self.dims = tuple(dims)
        self.shape = ir.Shape(self.dims, frozen=True)
        self.name = name
        self.doc_string = None
        self.metadata_props = {}
        self.meta = {}

    def __repr__(self) -> str:
        return f"Weight<{self.dtype},{self.shape}>(name={self.name!r})"

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.dims)

    def numpy(self) -> Array:
        data = self.data
        if not isinstance(data, Stored):
            array = data.compute().view()
        elif data.field in RAW_FIELDS and self.dtype.bitwidth >= 8:
            array = np.frombuffer(data.read(), self.dtype.numpy()).reshape(self.dims)
        else:
            proto = onnx.TensorProto(data_type=self.dtype, dims=self.dims)
            proto.MergeFromString(framing.header(data.field, data.length) + data.read())
            array = ir.serde.deserialize_tensor(proto).numpy()
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().copy().__dlpack__(stream=stream)  # DLPack's readers may write

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def raw_data(self) -> memoryview:
        """The elements as TensorProto.raw_data holds them."""
        if isinstance(self.data, Stored) and self.data.field in RAW_FIELDS:
            return self.data.read()
        if self.dtype.bitwidth < 8:
            return memoryview(ir.Tensor(self.numpy(), self.dtype).tobytes())
        return contiguous(self.numpy()).reshape(-1).view(np.uint8).data

    def tobytes(self) -> bytes:
        return bytes(self.raw_data())

    def tofile(self, file: BinaryIO) -> None:
        file.write(self.raw_data())


def byte_size(dtype: ir.DataType, dims: Sequence[int]) -> int:
    return -(-math.prod(dims) * dtype.bitwidth // 8)


def contiguous(array: Array) -> Array:
    """The array in row-major order. NumPy's own copy of a large transposed matrix misses the cache at every step."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    result = np.empty(array.shape, array.dtype)
    for column in range(0, array.shape[1], 64):
        result[:, column : column + 64] = array[:, column : column + 64]
    return result
