"""Turning an IR model into a file, or a proto, with its weights in it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from fnopt.errors import ModelError, SaveError, summary
from fnopt.model import formats, framing, stowage, textual
from fnopt.model.atomic import Transaction
from fnopt.model.load import data_locations
from fnopt.model.skeleton import Skeleton, make_inline
from fnopt.model.sources import SourceFile
from fnopt.model.stream import Payload, Progress, write_pieces
from fnopt.model.walk import Parts
from fnopt.model.weights import belongs_outside

PROTOBUF_LIMIT = 2**31 - 1
_PAGE = 4096


@dataclass(frozen=True)
class Saved:
    """The files that a save wrote."""

    path: Path
    data_path: Path | None
    bytes: int
    """Their size together."""
    superseded: tuple[Path, ...]
    """Data files of the model that was replaced. They are left alone, as other models may read them."""


def save(
    model: ir.Model,
    target: Path,
    *,
    external: bool | None,
    source: SourceFile | None = None,
    source_data: Sequence[SourceFile] = (),
    progress: Progress | None = None,
) -> Saved:
    """Write `model` atomically. With `external=None` its weights go inline unless they are too large."""
    try:
        skeleton, parts = _unpack(model)
        sources = [*([source] if source else []), *source_data]
        if any(file.is_at(target) for file in source_data):
            raise SaveError(f"{target}: it holds the weights of the source model")
        with contextlib.closing(Transaction(target)) as transaction:
            old_data = [target.parent / location for location in data_locations(target)]
            data_path, size = None, 0
            pieces = [] if external else _model_pieces(skeleton)
            if target.suffix.lower() in formats.TEXT_SUFFIXES:
                pieces = [textual.render(to_proto(model))]
            elif external or (external is None and sum(map(len, pieces)) > PROTOBUF_LIMIT):
                data_path = _write_data(skeleton, parts, transaction, sources, progress)
                size = data_path.stat().st_size if data_path else 0
                pieces, progress = _model_pieces(skeleton), None
            if sum(map(len, pieces)) > PROTOBUF_LIMIT:
                raise SaveError(f"{target}: one ONNX file holds at most 2 GB, so this model needs external data")
            draft = transaction.draft(lambda path: write_pieces(pieces, path, progress))
            for file in sources:
                file.require_unchanged()
            transaction.commit(draft)
    except (OSError, ModelError) as error:
        raise SaveError(f"{target}: not written: {getattr(error, 'strerror', None) or error}") from error
    except (ir.serde.SerdeError, ValueError) as error:
        raise SaveError(f"{target}: not written: {summary(error.__cause__ or error)}") from error
    superseded = tuple(path for path in old_data if path != data_path and os.path.lexists(path))
    return Saved(target, data_path, size + sum(map(len, pieces)), superseded)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The whole model in memory."""
    skeleton, parts = _unpack(model)
    for tensor in parts.tensors():
        if weight := skeleton.weight(tensor):
            make_inline(tensor)
            payload = Payload.of(weight, raw=False)
            if payload.stored and payload.field != onnx.TensorProto.RAW_DATA_FIELD_NUMBER:
                tensor.MergeFromString(framing.header(payload.field, len(payload)) + payload.stored.read())
            else:
                tensor.raw_data = weight.tobytes()
    return skeleton.proto


def _unpack(model: ir.Model) -> tuple[Skeleton, Parts]:
    skeleton = Skeleton.of(model)
    parts = Parts(skeleton.proto)
    for graph in parts.graphs:
        # onnx_ir repeats each initializer's type and shape in value_info, which only makes the file larger.
        initializers = {tensor.name for tensor in graph.initializer}
        notes = [n for n in graph.value_info if n.name not in initializers or n.doc_string or n.metadata_props]
        graph.ClearField("value_info")
        graph.value_info.extend(notes)
    stowage.unstow(skeleton, parts)
    return skeleton, parts


def _write_data(
    skeleton: Skeleton, parts: Parts, transaction: Transaction, sources: list[SourceFile], progress: Progress | None
) -> Path | None:
    """Write the data file, and point the tensors that went into it there."""
    # Runtimes look for external data only in initializers and Constant nodes.
    candidates = [tensor for graph in parts.graphs for tensor in graph.initializer]
    candidates += (attribute.t for attribute in parts.attributes if attribute.name == "value")
    pieces: list[bytes | Payload] = []
    placed, end = [], 0
    for tensor in candidates:
        if (weight := skeleton.weight(tensor)) and belongs_outside(weight.dtype, weight.dims):
            padding = -end % (_PAGE if weight.nbytes >= 64 * _PAGE else 64)  # so that runtimes can map it
            pieces += (bytes(padding), Payload.of(weight, raw=True))
            placed.append((tensor, end + padding, weight.nbytes))
            end += padding + weight.nbytes
    if not placed:
        return None
    draft = transaction.draft(lambda path: write_pieces(pieces, path, progress))
    path = transaction.publish_data(draft, lambda path: any(file.is_at(path) for file in sources))
    for tensor, offset, length in placed:
        tensor.external_data[0].value = path.name
        tensor.external_data.add(key="offset", value=str(offset))
        tensor.external_data.add(key="length", value=str(length))
    return path


def _model_pieces(skeleton: Skeleton) -> list[bytes | Payload]:
    """The model file, with every weight inline that has no place in a data file."""
    wire = skeleton.proto.SerializeToString()

    def splice(start: int, end: int) -> list[bytes | Payload]:
        tensor = onnx.TensorProto.FromString(wire[start:end])
        weight = skeleton.weight(tensor) if len(tensor.external_data) == 1 else None
        if weight is None:
            return [wire[start:end]]
        make_inline(tensor)
        payload = Payload.of(weight, raw=False)
        return [tensor.SerializeToString() + framing.header(payload.field, len(payload)), payload]

    # A message that holds a weight has the key of its location in it.
    return framing.edit_tensors(wire, lambda start, end: wire.find(b"location", start, end) >= 0, splice)
