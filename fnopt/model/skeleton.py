"""A model as a small proto, with its weights set aside. Every model enters and leaves fnopt in this form."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir
import xxhash

from fnopt.errors import ModelError
from fnopt.model import lists
from fnopt.model.sources import DataFiles, SourceFile, Stored
from fnopt.model.walk import Contents, Parts
from fnopt.model.weights import LARGE, Computed, Data, Sparse, Weight

_Tensor = ir.TensorProtocol

# Serializing swaps a model's tensors for a moment, so two threads must not do it to one model at once.
_swapping = threading.Lock()


@dataclass
class Skeleton:
    """In `proto`, a weight is an external tensor whose location is its index in `data`."""

    proto: onnx.ModelProto
    data: list[Data] = field(default_factory=list)

    @classmethod
    def of(cls, model: ir.Model, *, with_long_lists: bool = True) -> Skeleton:
        """Serialize `model` without reading a weight, and leave it as it was."""
        skeleton = cls(onnx.ModelProto())
        folders: dict[str, DataFiles] = {}

        def set_aside(tensor: _Tensor) -> _Tensor:
            data: Data
            if isinstance(tensor, Weight):
                data = tensor.data
            elif isinstance(tensor, ir.ExternalTensor):
                files = folders.setdefault(str(tensor.base_dir), DataFiles(Path(tensor.base_dir)))
                data = external_data(files, str(tensor.location), tensor.offset, tensor.length, tensor.nbytes)
            # onnx_ir would write a parsed tensor's metadata twice.
            elif tensor.dtype != ir.DataType.STRING and (tensor.nbytes >= LARGE or tensor.metadata_props):
                data = Computed(tensor.numpy)
            else:
                return tensor
            skeleton.data.append(data)
            location, shape = str(len(skeleton.data) - 1), ir.Shape(tensor.shape.numpy())
            return _described_as(tensor, ir.ExternalTensor(location, None, None, tensor.dtype, shape=shape, name=""))

        with _swapping, contextlib.ExitStack() as undo:
            _swap_tensors(model, set_aside, undo)
            lists.serialize_into(skeleton.proto, model, with_long_lists=with_long_lists)
        return skeleton

    def to_model(self) -> ir.Model:
        """Return a new IR model, which shares no mutable state with any other."""

        def weight(tensor: _Tensor) -> _Tensor:
            if type(tensor) is not ir.ExternalTensor:
                return tensor
            return _described_as(
                tensor, Weight(self.data[int(str(tensor.location))], tensor.dtype, tensor.shape.numpy())
            )

        model = lists.deserialize(self.copy().proto)  # small tensors go on living in the proto
        _swap_tensors(model, weight, contextlib.ExitStack())
        return model

    def copy(self) -> Skeleton:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return Skeleton(proto, list(self.data))

    def set_aside(self, tensor: onnx.TensorProto, data: Data) -> None:
        """Make `tensor` stand for `data`."""
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(self.data)))
        self.data.append(data)

    def weight(self, tensor: onnx.TensorProto) -> Weight | None:
        """Return the weight that `tensor` stands for, or None if it holds its own data."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return None
        data = self.data[int(tensor.external_data[0].value)]
        return Weight(data, ir.DataType(tensor.data_type), tensor.dims, tensor.name)

    def digest(self) -> str:
        """Hash the graph and every weight."""
        digest = xxhash.xxh3_128(self.proto.SerializeToString(deterministic=True))
        for weight in filter(None, map(self.weight, Parts(self.proto).tensors())):
            data = weight.data
            digest.update(f"{type(data).__name__}{getattr(data, 'field', '')}".encode())
            for block in [data.proto.SerializeToString()] if isinstance(data, Sparse) else weight.blocks():
                digest.update(block)
        return digest.hexdigest()

    def files(self) -> list[SourceFile]:
        """Return the files that weights are read from directly."""
        sources = dict.fromkeys(data.source for data in self.data if isinstance(data, Stored))
        return [source for source in sources if isinstance(source, SourceFile)]


def external_data(files: DataFiles, location: str, offset: int | None, length: int | None, needed: int) -> Stored:
    """Locate a tensor's `needed` bytes in its data file, and raise ModelError if they are not there."""
    file, offset = files.find(location), offset or 0
    if offset < 0 or (length and length < needed):
        raise ModelError(f"a tensor of {needed} bytes has offset {offset} and length {length} in {location!r}")
    if offset + needed > file.size:
        raise ModelError(
            f"its external data {location!r} is too short: {file.size} bytes, of at least {offset + needed}"
        )
    return Stored(file, offset, needed)


def make_inline(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _described_as(original: _Tensor, tensor: _Tensor) -> _Tensor:
    tensor.name, tensor.doc_string = original.name, original.doc_string
    tensor.metadata_props.update(original.metadata_props)
    return tensor


def _swap_tensors(model: ir.Model, swap: Callable[[_Tensor], _Tensor], undo: contextlib.ExitStack) -> None:
    contents = Contents(model)
    for value in contents.initializers:
        if (tensor := value.const_value) is None:
            raise ModelError(f"the initializer {value.name!r} has no data")
        if (swapped := swap(tensor)) is not tensor:
            undo.callback(setattr, value, "const_value", tensor)
            value.const_value = swapped
    for owner, attribute in contents.tensor_attributes:
        held = attribute.value
        replacement = swap(held) if attribute.type == ir.AttributeType.TENSOR else [swap(t) for t in held]
        if replacement is not held:
            undo.callback(owner.attributes.add, attribute)
            owner.attributes.add(ir.Attr(attribute.name, attribute.type, replacement, doc_string=attribute.doc_string))
