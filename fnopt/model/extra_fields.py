"""Encoding the parts of a model that onnx_ir would drop, so that saving can restore them.

| In the file | In the IR |
|---|---|
| Fields of a newer ONNX, and training info | An entry in the metadata of the same object |
| A map type | An opaque type |
| A sparse tensor | A dense `Weight` over `Sparse` data |
| An initializer that is listed twice | One initializer, which is saved once |
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
import xxhash
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from fnopt.errors import ModelError
from fnopt.model.skeleton import Skeleton
from fnopt.model.walk import Parts
from fnopt.model.weights import Sparse

EXTRA_FIELDS = "fnopt.extra_fields"


def encode(skeleton: Skeleton, parts: Parts) -> None:
    proto = skeleton.proto
    if proto.training_info:
        proto.metadata_props.add(key=EXTRA_FIELDS, value=_hex(onnx.ModelProto(training_info=proto.training_info)))
        proto.ClearField("training_info")
    for graph in parts.graphs:
        for sparse in graph.sparse_initializer:
            _encode_sparse(skeleton, sparse, graph.initializer.add())
        graph.ClearField("sparse_initializer")
        _drop_repeated_initializers(skeleton, graph)
        for value in (*graph.input, *graph.output, *graph.value_info):
            _encode_map(value.type)
    for function in parts.functions:
        for value in function.value_info:
            _encode_map(value.type)
    for attribute in parts.attributes:
        _encode_attribute(skeleton, attribute)
    known = skeleton.copy().proto
    known.DiscardUnknownFields()
    if known.ByteSize() != proto.ByteSize():
        for message in list(messages(proto)):
            _encode_unknown_fields(message)


def restore(skeleton: Skeleton, parts: Parts) -> None:
    if EXTRA_FIELDS.encode() in skeleton.proto.SerializeToString():
        for message in list(messages(skeleton.proto)):
            _restore_message(message)
    for graph in parts.graphs:
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if sparse := _sparse_behind(skeleton, tensor):
                graph.sparse_initializer.insert(0, sparse)
                graph.sparse_initializer[0].values.name = tensor.name
                del graph.initializer[index]
    for attribute in parts.attributes:
        if attribute.name == "sparse_value" and (sparse := _sparse_behind(skeleton, attribute.t)):
            attribute.ClearField("t")
            attribute.type = onnx.AttributeProto.SPARSE_TENSOR
            attribute.sparse_tensor.CopyFrom(sparse)


def declared_type(value: ir.Value) -> onnx.TypeProto:
    """Return a value's type as the file declares it, including a map type."""
    type_proto = ir.serde.serialize_value(value).type
    for message in list(messages(type_proto)) if EXTRA_FIELDS.encode() in type_proto.SerializeToString() else ():
        _restore_message(message)
    return type_proto


def innermost_type(type_proto: onnx.TypeProto) -> onnx.TypeProto:
    """Return the type of what a sequence or an optional holds, at any depth, or else the type itself."""
    while (kind := type_proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_proto = getattr(type_proto, kind).elem_type
    return type_proto


def names_used_in_training(model: ir.Model) -> set[str]:
    """Return the names that the training info mentions. Those of the main graph must stay, and are not constants."""
    encoded = onnx.ModelProto.FromString(bytes.fromhex(model.metadata_props.get(EXTRA_FIELDS, "")))
    names: set[str] = set()
    for info in encoded.training_info:
        names.update(binding.key for binding in (*info.initialization_binding, *info.update_binding))
        for message in messages(info):
            if isinstance(message, onnx.NodeProto):
                names.update(message.input)
                names.update(text.decode(errors="replace") for a in message.attribute for text in (a.s, *a.strings))
    return names


def messages(message: Message) -> Iterator[Any]:
    """Yield `message` and all the messages in it."""
    yield message
    for descriptor, content in message.ListFields():
        if descriptor.message_type:
            for inner in [content] if isinstance(content, Message) else content:
                yield from messages(inner)


def _drop_repeated_initializers(skeleton: Skeleton, graph: onnx.GraphProto) -> None:
    """Remove the second copy of an initializer that some tools list twice. Raise ModelError if the two differ."""
    first: dict[str, onnx.TensorProto] = {}
    repeated = [
        (index, tensor)
        for index, tensor in enumerate(graph.initializer)
        if first.setdefault(tensor.name, tensor) is not tensor
    ]
    for index, tensor in reversed(repeated):
        if _content(skeleton, tensor) != _content(skeleton, first[tensor.name]):
            raise ModelError(f"the initializer {tensor.name!r} is listed twice, with different contents")
        del graph.initializer[index]


def _content(skeleton: Skeleton, tensor: onnx.TensorProto) -> tuple[object, ...]:
    """Return a key that is equal for tensors of one type, shape and data, wherever the data is stored."""
    digest = xxhash.xxh3_128()
    if weight := skeleton.weight(tensor):
        for block in weight.blocks():
            digest.update(block)
    elif tensor.data_type != onnx.TensorProto.STRING:
        digest.update(ir.serde.TensorProtoTensor(tensor).tobytes())
    return tensor.data_type, tensor.dims[:], tensor.string_data[:], digest.digest()


def _encode_attribute(skeleton: Skeleton, attribute: onnx.AttributeProto) -> None:
    kind = attribute.type
    if kind == onnx.AttributeProto.TENSOR or attribute.ref_attr_name:
        return
    if kind == onnx.AttributeProto.SPARSE_TENSOR and attribute.name == "sparse_value":
        attribute.type = onnx.AttributeProto.TENSOR
        _encode_sparse(skeleton, attribute.sparse_tensor, attribute.t)
        attribute.ClearField("sparse_tensor")
    elif kind in (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS):
        raise ModelError(f"the attribute {attribute.name!r} is sparse, which fnopt supports only in Constant")
    elif kind == onnx.AttributeProto.UNDEFINED:
        raise ModelError(f"the attribute {attribute.name!r} has no type")
    for type_proto in (attribute.tp, *attribute.type_protos):
        _encode_map(type_proto)


def _encode_sparse(skeleton: Skeleton, sparse: onnx.SparseTensorProto, dense: onnx.TensorProto) -> None:
    dense.MergeFrom(onnx.TensorProto(name=sparse.values.name, data_type=sparse.values.data_type, dims=sparse.dims))
    skeleton.set_aside(dense, Sparse(sparse))


def _sparse_behind(skeleton: Skeleton, tensor: onnx.TensorProto) -> onnx.SparseTensorProto | None:
    weight = skeleton.weight(tensor)
    return weight.data.proto if weight and isinstance(weight.data, Sparse) else None


def _encode_map(type_proto: onnx.TypeProto) -> None:
    if (type_proto := innermost_type(type_proto)).HasField("map_type"):
        type_proto.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=EXTRA_FIELDS, name=_hex(type_proto.map_type)))


def _encode_unknown_fields(message: Any) -> None:
    if not len(unknown := UnknownFieldSet(message)):
        return
    if not hasattr(message, "metadata_props"):
        raise ModelError(
            f"a {message.DESCRIPTOR.name} in it has the field number {unknown[0].field_number}, "
            f"which onnx {onnx.__version__} does not know: upgrade onnx"
        )
    rest = type(message)()
    rest.CopyFrom(message)
    for descriptor, _ in message.ListFields():
        rest.ClearField(descriptor.name)
    entry = next((e for e in message.metadata_props if e.key == EXTRA_FIELDS), None) or message.metadata_props.add(
        key=EXTRA_FIELDS
    )
    entry.value += _hex(rest)  # serialized messages merge by concatenation


def _restore_message(message: Any) -> None:
    if isinstance(message, onnx.TypeProto) and message.opaque_type.domain == EXTRA_FIELDS:
        message.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(message.opaque_type.name)))
    for entry in list(getattr(message, "metadata_props", ())):
        if entry.key == EXTRA_FIELDS:
            message.MergeFromString(bytes.fromhex(entry.value))
            message.metadata_props.remove(entry)


def _hex(message: Message) -> str:
    return message.SerializeToString().hex()
