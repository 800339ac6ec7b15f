"""Reading a model from wherever the user has it, without reading its weights."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError, Message

from fnopt.errors import ModelError, UsageError, summary
from fnopt.model import extra_fields, formats, framing, textual
from fnopt.model.framing import LARGE, RAW_DATA, RAW_FIELDS
from fnopt.model.nesting import TOO_DEEP
from fnopt.model.skeleton import Skeleton, external_data, make_inline
from fnopt.model.sources import DataFiles, Source, SourceBytes, SourceFile, Stored
from fnopt.model.strings import require_utf8
from fnopt.model.structure import check_structure
from fnopt.model.walk import Parts
from fnopt.model.weights import byte_size

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | ir.Model

_FIELD_NAMES = {field.number: field.name for field in onnx.TensorProto.DESCRIPTOR.fields}
_NUMERIC_FIELDS = {number for number, name in _FIELD_NAMES.items() if name.endswith("_data")} - {
    onnx.TensorProto.STRING_DATA_FIELD_NUMBER,
    onnx.TensorProto.EXTERNAL_DATA_FIELD_NUMBER,
}
# Marks a tensor whose payload was stepped over. It is random, so that no file can hold it.
_STEPPED_OVER = os.urandom(16).hex()
_ONLY_COMMENTS = re.compile(rb"(?:\xef\xbb\xbf)?(?:[\s<a-z_]|#[^\n]*+)*+")
"""Matches comments and the start of a text header. No binary model begins like that."""


@dataclass
class Loaded:
    """A model as it was read."""

    label: str
    """The model's name in messages."""
    skeleton: Skeleton
    file: SourceFile | None = None
    data_files: list[SourceFile] = field(default_factory=list)

    @property
    def files(self) -> list[SourceFile]:
        return [self.file, *self.data_files] if self.file else self.data_files

    def to_model(self) -> ir.Model:
        with _naming_the_model(self.label):
            return self.skeleton.to_model()


def load(model: ModelLike) -> Loaded:
    """Read and check a model. Raises ModelError, naming the file and the cause."""
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview | onnx.ModelProto | ir.Model):
        raise UsageError(f"expected a path, bytes, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")
    label = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
    with _naming_the_model(label):
        if isinstance(model, str | os.PathLike):
            return _load_file(label)
        if isinstance(model, ir.Model):
            skeleton = Skeleton.of(model)
            check_structure(skeleton.proto, Parts(skeleton.proto))
            return Loaded(label, skeleton, data_files=skeleton.files())
        content = serialize(model) if isinstance(model, onnx.ModelProto) else bytes(model)
        return Loaded(label, _skeleton_of(_parse(content), SourceBytes(content), None))


@contextlib.contextmanager
def _naming_the_model(label: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, OSError) as error:
        raise ModelError(f"{label}: {getattr(error, 'strerror', None) or error}") from error
    except (ir.serde.SerdeError, ValueError, TypeError, RecursionError, DecodeError, EncodeError) as error:
        cause: BaseException = error
        while cause.__cause__:  # onnx_ir wraps the cause once for each level of the model
            cause = cause.__cause__
        reason = TOO_DEEP if isinstance(cause, RecursionError) else f"it is not a valid ONNX model: {summary(cause)}"
        raise ModelError(f"{label}: {reason}") from error


def _load_file(name: str) -> Loaded:
    path = Path(name)
    file, data_files = SourceFile(path), DataFiles.beside(path)
    with file.wire() as wire:
        proto = _parse(wire)
    skeleton = _skeleton_of(proto, file, data_files)
    return Loaded(name, skeleton, file, list(data_files.found.values()))


def _parse(wire: framing.Wire) -> onnx.ModelProto:
    """Parse all but the large payloads, in whose place each tensor gets a note of where they lie."""

    def step_over(start: int, end: int) -> list[bytes]:
        payloads = [found for found in framing.fields(wire, start, end) if found[0] in _NUMERIC_FIELDS]
        if len(payloads) == 1:
            number, _, before, content, after = payloads[0]
            if after - content >= LARGE:
                note = onnx.StringStringEntryProto(key=_STEPPED_OVER, value=f"{content} {after - content} {number}")
                return [wire[start:before], wire[after:end], onnx.TensorProto(external_data=[note]).SerializeToString()]
        return [wire[start:end]]

    if not len(wire):
        raise ModelError("it is empty")
    if _is_text(wire):
        return textual.parse(wire[:])
    try:
        rest = b"".join(framing.edit_tensors(wire, lambda start, end: end - start >= LARGE, step_over))
        proto = onnx.ModelProto.FromString(rest)
        if proto.HasField("graph") and proto.ir_version:
            require_utf8(proto, rest)
            return proto
        cause = "it is truncated, or not an ONNX model: it lacks a graph or an IR version"
    except DecodeError as error:
        cause = TOO_DEEP if framing.is_too_deep(wire) else f"it is truncated, damaged or not an ONNX model: {error}"
    other = formats.other_format(wire[: formats.HEAD_BYTES])
    raise ModelError(f"it is not an ONNX model; it is {other}" if other else cause)


def _is_text(wire: framing.Wire) -> bool:
    """Return True for ONNX text. Comments of any length may come first, so it reads on until they end."""
    length = formats.HEAD_BYTES
    while not textual.is_text(head := wire[:length]):
        if length >= len(wire) or not _ONLY_COMMENTS.fullmatch(head):
            return False
        length *= 4
    return True


def _skeleton_of(proto: onnx.ModelProto, source: Source, data_files: DataFiles | None) -> Skeleton:
    if not proto.opset_import:
        raise ModelError("it is truncated, or not a valid ONNX model: it imports no opset")
    for value in proto.graph.input:
        if value.type.HasField("tensor_type") and not value.type.tensor_type.elem_type:
            raise ModelError(f"the input {value.name!r} has no element type")
    for opset in (*proto.opset_import, *(opset for function in proto.functions for opset in function.opset_import)):
        if opset.domain == "ai.onnx":  # onnx_ir gives nodes the other spelling
            opset.domain = ""
    skeleton, parts = Skeleton(proto), Parts(proto)
    for tensor in parts.tensors():
        if stored := _locate(tensor, source, data_files):
            skeleton.set_aside(tensor, stored)
    for tensor in _tensors_in_extra_fields(proto, parts):
        if stored := _locate(tensor, source, data_files):
            make_inline(tensor)
            tensor.raw_data = bytes(stored.read())
    extra_fields.encode(skeleton, parts)
    check_structure(proto, parts)
    return skeleton


def _tensors_in_extra_fields(proto: onnx.ModelProto, parts: Parts) -> list[onnx.TensorProto]:
    holders: list[Message] = [*proto.training_info]
    holders += (sparse for graph in parts.graphs for sparse in graph.sparse_initializer)
    holders += (a.sparse_tensor for a in parts.attributes if a.type == onnx.AttributeProto.SPARSE_TENSOR)
    return [
        inner for holder in holders for inner in extra_fields.messages(holder) if isinstance(inner, onnx.TensorProto)
    ]


def _locate(tensor: onnx.TensorProto, source: Source, data_files: DataFiles | None) -> Stored | None:
    """Return where a tensor's data lies, or None if it is in the proto. Check its size against the shape."""
    dims = tensor.dims[:]
    if tensor.data_type == onnx.TensorProto.STRING:
        if len(tensor.string_data) != math.prod(dims):
            raise ModelError(f"the tensor {tensor.name!r} has {len(tensor.string_data)} strings, and the shape {dims}")
        return None
    if min(dims, default=0) < 0 or tensor.HasField("segment"):
        raise ModelError(f"the tensor {tensor.name!r} has a negative dimension or is a segment")
    needed = byte_size(ir.DataType(tensor.data_type), dims)
    notes = {entry.key: entry.value for entry in tensor.external_data}
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        if data_files is None:
            raise ModelError(f"the data of {tensor.name!r} is in another file: give the model's path instead")
        offset, length = int(notes.get("offset", 0)), int(notes.get("length", 0))
        return external_data(data_files, notes.get("location", ""), offset, length, needed)
    stored = Stored(source, *map(int, notes[_STEPPED_OVER].split())) if notes.get(_STEPPED_OVER) else None
    if stored:
        if len(notes) < len(tensor.external_data) or any(f.number in _NUMERIC_FIELDS for f, _ in tensor.ListFields()):
            raise ModelError(f"the tensor {tensor.name!r} is written twice over")  # protobuf would merge the two
        if stored.field != RAW_DATA and _FIELD_NAMES[stored.field] != onnx.helper.tensor_dtype_to_field(
            tensor.data_type
        ):
            raise ModelError(f"the tensor {tensor.name!r} keeps its data in the field of another type")
        held = stored.length if stored.field in RAW_FIELDS else needed  # counting varints would mean reading them
    elif tensor.HasField("raw_data"):
        held = len(tensor.raw_data)
    else:
        held = len(ir.serde.TensorProtoTensor(tensor).tobytes())
    if held != needed:
        raise ModelError(f"the tensor {tensor.name!r} has {held} bytes of data, but its shape {dims} needs {needed}")
    return stored


def serialize(proto: onnx.ModelProto) -> bytes:
    try:
        return proto.SerializeToString()
    except EncodeError:  # over 2 GB, which is too much for the library but not for the format
        return b"".join(_serialize_in_pieces(proto))


def _serialize_in_pieces(message: Message) -> list[bytes]:
    pieces = []
    for descriptor, content in message.ListFields():
        if descriptor.name == "graph":
            inner = _serialize_in_pieces(content)
            pieces += [framing.header(descriptor.number, sum(map(len, inner))), *inner]
        elif descriptor.name in ("initializer", "node"):
            for item in (element.SerializeToString() for element in content):
                pieces += [framing.header(descriptor.number, len(item)), item]
        else:
            pieces.append(type(message)(**{descriptor.name: content}).SerializeToString())
    return pieces
