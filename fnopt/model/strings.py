"""Checking that a model's strings are UTF-8. Protobuf returns any other as bytes, which breaks later code."""

from __future__ import annotations

import functools

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from fnopt.errors import ModelError
from fnopt.model.extra_fields import messages


def require_utf8(proto: onnx.ModelProto, wire: bytes) -> None:
    """Raise ModelError for a string that is not UTF-8, but repair doc strings. `wire` is `proto` serialized."""
    try:
        _checking_type().FromString(wire)
    except DecodeError:
        for message in messages(proto):
            for field, content in message.ListFields():
                for text in content if field.is_repeated else [content]:
                    if field.type == field.TYPE_STRING and isinstance(text, bytes):
                        if field.name != "doc_string":
                            raise ModelError(f"the {field.name} {text!r} in it is not UTF-8, as ONNX demands") from None
                        message.doc_string = text.decode(errors="backslashreplace")


@functools.cache
def _checking_type() -> type[Message]:
    """Return a proto3 version of ModelProto, whose parser checks each string."""
    file = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(onnx.ModelProto.DESCRIPTOR.full_name))
