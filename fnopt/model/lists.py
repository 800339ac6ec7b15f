"""The long lists in which ai.onnx.ml keeps a forest. onnx_ir would convert their millions of items one by one."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

_DOMAIN = "ai.onnx.ml"
_LONG = 1024


class LongList(ir.Attr):
    """An attribute that stays a proto until its value is asked for."""

    def __init__(self, proto: onnx.AttributeProto) -> None:
        super().__init__(proto.name, ir.AttributeType(proto.type), (), doc_string=proto.doc_string or None)
        self.proto = proto

    @functools.cached_property
    def value(self) -> Any:
        return ir.serde.deserialize_attribute(self.proto).value

    @functools.cached_property
    def content(self) -> bytes:
        return self.proto.SerializeToString()


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """Convert a model to IR. This changes `proto`: do not use it afterwards."""
    taken = []
    for place, node in enumerate(proto.graph.node if any(e.domain == _DOMAIN for e in proto.opset_import) else ()):
        for attribute in node.attribute if node.domain == _DOMAIN else ():
            if max(len(attribute.ints), len(attribute.floats), len(attribute.strings)) >= _LONG:
                taken.append((place, LongList(copy.deepcopy(attribute))))
                del attribute.ints[:], attribute.floats[:], attribute.strings[:]
    model = ir.serde.deserialize_model(proto)
    nodes = list(model.graph) if taken else []
    for place, long_list in taken:
        nodes[place].attributes.add(long_list)
    return model


def serialize_into(proto: onnx.ModelProto, model: ir.Model, *, with_long_lists: bool) -> None:
    """Serialize `model` into `proto`. Meanwhile `model` lacks its long lists, so no other thread may read it."""
    found = list(_long_lists(model))
    with contextlib.ExitStack() as undo:
        for _, node, long_list in found:
            undo.callback(node.attributes.add, long_list)
            node.attributes.add(ir.Attr(long_list.name, long_list.type, ()))
        ir.serde.serialize_model_into(proto, model)
    for place, _, long_list in found if with_long_lists else ():
        write_attribute(next(a for a in proto.graph.node[place].attribute if a.name == long_list.name), long_list)


def write_attribute(proto: onnx.AttributeProto, attribute: ir.Attr) -> None:
    if type(attribute) is LongList:
        proto.CopyFrom(attribute.proto)
        proto.name = attribute.name
    else:
        ir.serde.serialize_attribute_into(proto, attribute)


def attribute_key(attribute: ir.Attr) -> Hashable:
    content = attribute.content if type(attribute) is LongList else value_key(attribute.value)
    return attribute.name, attribute.type, content


def value_key(value: Any) -> Hashable:
    """Return a key that is equal only for identical attribute values. It tells 0.0 from -0.0."""
    if isinstance(value, int | str | bytes):
        return value
    if isinstance(value[0] if type(value) is tuple and value else value, int | float | str | bytes | tuple):
        return repr(value)
    if hasattr(value, "tobytes") and value.dtype != ir.DataType.STRING:
        return value.dtype, value.shape.numpy(), value.tobytes()
    return id(value)


def _long_lists(model: ir.Model) -> Iterator[tuple[int, ir.Node, LongList]]:
    for place, node in enumerate(model.graph if _DOMAIN in model.opset_imports else ()):
        yield from ((place, node, each) for each in node.attributes.values() if type(each) is LongList)
