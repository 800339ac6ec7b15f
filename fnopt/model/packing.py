"""Converting between an IR model and the packed form in which it is saved and cached."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from fnopt.errors import ModelError, summary
from fnopt.model import extra_fields, framing
from fnopt.model.external import tensors_for_data_file
from fnopt.model.save import Packed
from fnopt.model.skeleton import Skeleton, make_inline
from fnopt.model.stream import Payload
from fnopt.model.walk import Contents, Parts
from fnopt.model.weights import Data, Weight


def pack(model: ir.Model) -> Packed:
    try:
        return pack_skeleton(Skeleton.of(model))
    except ir.serde.SerdeError as error:
        raise ModelError(summary(error.__cause__ or error)) from error


def pack_skeleton(skeleton: Skeleton) -> Packed:
    """Pack a skeleton. This changes it: do not use it afterwards."""
    parts = Parts(skeleton.proto)
    for graph in parts.graphs:
        # onnx_ir repeats each initializer's type and shape in value_info, which only makes the file larger.
        initializers = {tensor.name for tensor in graph.initializer}
        notes = [n for n in graph.value_info if n.name not in initializers or n.doc_string or n.metadata_props]
        graph.ClearField("value_info")
        graph.value_info.extend(notes)
    extra_fields.restore(skeleton, parts)
    weights: list[Payload] = []
    for tensor in parts.tensors():
        if weight := skeleton.weight(tensor):
            tensor.external_data[0].value = str(len(weights))
            weights.append(Payload(weight.data, int(weight.dtype), weight.dims, weight.nbytes))
    outside = [int(tensor.external_data[0].value) for tensor in tensors_for_data_file(parts)]
    return Packed(skeleton.proto.SerializeToString(), weights, outside)


def unpack(packed: Packed) -> ir.Model:
    skeleton = _skeleton(packed)
    extra_fields.encode(skeleton, Parts(skeleton.proto))
    return skeleton.to_model()


def to_proto(packed: Packed) -> onnx.ModelProto:
    """Return the model as a proto with all its weights in memory."""
    skeleton = _skeleton(packed)
    for tensor in Parts(skeleton.proto).tensors():
        if weight := skeleton.weight(tensor):
            payload = packed.weights[int(tensor.external_data[0].value)]
            make_inline(tensor)
            if payload.stored and payload.field != framing.RAW_DATA:
                tensor.MergeFromString(framing.header(payload.field, len(payload)) + payload.stored.read())
            else:
                tensor.raw_data = weight.tobytes()
    return skeleton.proto


def redirect_weights(model: ir.Model, moved: Mapping[int, Data]) -> None:
    """Give the weights of `model` another place to read from, by the `id` of their data."""
    for value in Contents(model).initializers:
        if isinstance(weight := value.const_value, Weight):
            value.const_value = weight = copy.copy(weight)  # the verifier's reference may share the old one
            weight.data = weight.raw = moved.get(id(weight.data), weight.data)


def _skeleton(packed: Packed) -> Skeleton:
    return Skeleton(onnx.ModelProto.FromString(packed.wire), [weight.data for weight in packed.weights])
