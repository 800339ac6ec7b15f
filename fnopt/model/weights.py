"""Tensors whose data is read or computed only when it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from fnopt.errors import ModelError
from fnopt.model import framing
from fnopt.model.framing import RAW_FIELDS
from fnopt.model.sources import Stored, Transposed
from fnopt.model.transposing import is_transposed, row_major, row_major_blocks

Array: TypeAlias = npt.NDArray[Any]

LARGE = framing.LARGE


@dataclass(frozen=True, slots=True)
class Computed:
    """Data that is computed each time that it is needed, which is usually once, when it is written."""

    compute: Callable[[], Array]
    steps: int = 1
    """How many computations that takes, counting those of its operands."""


@dataclass(frozen=True, slots=True)
class Sparse:
    """A sparse tensor, which is read as a dense one and written back as it was."""

    proto: onnx.SparseTensorProto

    def compute(self) -> Array:
        values, indices = (ir.serde.deserialize_tensor(t).numpy() for t in (self.proto.values, self.proto.indices))
        dense = np.zeros(tuple(self.proto.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense


Data: TypeAlias = Stored | Transposed | Computed | Sparse


class Weight:
    """A read-only tensor whose data is fetched on demand and never kept. Any number of them can share one `data`."""

    def __init__(self, data: Data, dtype: ir.DataType, dims: Sequence[int], name: str | None = None) -> None:
        self.data = data
        self.raw: Any = data
        self.dtype = dtype
        self.dims = tuple(dims)
        self.shape: ir.ShapeProtocol = ir.Shape(self.dims, frozen=True)
        self.name = name
        self.doc_string: str | None = None
        self.metadata_props: MutableMapping[str, str] = {}
        self.meta: MutableMapping[str, Any] = {}

    def __repr__(self) -> str:
        return f"Weight<{self.dtype},{self.shape}>(name={self.name!r})"

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.dims)

    def numpy(self) -> Array:
        array = self._array(keep=True)
        if isinstance(self.data, Computed | Transposed) and not array.flags.owndata:  # it may view a larger buffer
            array = row_major(array) if is_transposed(array) else np.array(array, order="C")
        array = array.view()
        array.flags.writeable = False
        return array

    def _array(self, *, keep: bool) -> Array:
        data = self.data
        if isinstance(data, Transposed):
            return data.view(self.dtype.numpy(), self.dims)
        if not isinstance(data, Stored):
            return data.compute()
        if data.field in RAW_FIELDS and self.dtype.bitwidth >= 8:
            content = data.read() if keep else data.source.view(data.offset, data.length)
            return np.frombuffer(content, self.dtype.numpy()).reshape(self.dims)
        proto = onnx.TensorProto(data_type=self.dtype, dims=self.dims)
        proto.MergeFromString(framing.header(data.field, data.length) + data.read())
        try:
            return ir.serde.deserialize_tensor(proto).numpy()
        except ValueError as error:  # to count varints when it was loaded would have been to read them
            raise ModelError(f"the data of a tensor does not fit its shape {list(self.dims)}") from error

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().copy().__dlpack__(stream=stream)  # DLPack's readers may write

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def blocks(self) -> Iterator[memoryview]:
        """Yield the elements as TensorProto.raw_data holds them. Each block is valid until the next is asked for."""
        data = self.data
        if isinstance(data, Stored) and data.field in RAW_FIELDS and self.dtype.bitwidth >= 8:
            yield from data.source.blocks(data.offset, data.length)
            return
        array = self._array(keep=False)
        if self.dtype.bitwidth < 8:
            yield memoryview(ir.Tensor(array, self.dtype).tobytes())
        else:
            yield from row_major_blocks(array)

    def tobytes(self) -> bytes:
        return b"".join(map(bytes, self.blocks()))

    def tofile(self, file: BinaryIO) -> None:
        file.writelines(self.blocks())


def borrow_array(tensor: ir.TensorProtocol) -> Array:
    """Return a tensor's data with the least copying, to a caller that neither changes nor keeps it."""
    return tensor._array(keep=False) if isinstance(tensor, Weight) else tensor.numpy()


def byte_size(dtype: ir.DataType, dims: Sequence[int]) -> int:
    return -(-math.prod(dims) * dtype.bitwidth // 8)
