"""Protobuf gives bytes for a string that is not UTF-8, on which everything after it would fail in its own way."""

from __future__ import annotations

import functools

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from fnopt.errors import ModelError
from fnopt.model.extra_fields import messages


def require_utf8(proto: onnx.ModelProto, wire: bytes) -> None:
    """`wire` is what it was parsed from. Doc strings, where exporters put the paths of their machine, are mended."""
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
    """ModelProto in proto3, whose parser checks each string."""
    file = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(onnx.ModelProto.DESCRIPTOR.full_name))
