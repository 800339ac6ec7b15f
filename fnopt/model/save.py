"""Writing a packed model to a file, with its weights inline or in a data file. It needs no onnx."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fnopt.errors import ModelError, SaveError, summary
from fnopt.model import formats, framing
from fnopt.model.atomic import Transaction
from fnopt.model.sources import SourceFile, data_locations, require_unchanged
from fnopt.model.stream import Payload, Progress, write_pieces

PROTOBUF_LIMIT = 2**31 - 1
_PAGE = 4096


@dataclass(frozen=True)
class Saved:
    """The files that a save wrote."""

    path: Path
    data_path: Path | None
    bytes: int
    """The size of both files together."""
    superseded: tuple[Path, ...]
    """Data files of the model that was replaced. They are left alone, as other models may read them."""


@dataclass(frozen=True)
class Packed:
    """A model that is serialized but for its weights. Each is an external tensor whose location is its index."""

    wire: bytes
    weights: Sequence[Payload]
    outside: Sequence[int]
    """The weights that go into a data file, if there is one."""


def save(
    model: Packed,
    target: Path,
    *,
    external: bool | None,
    source: SourceFile | None = None,
    source_data: Sequence[SourceFile] = (),
    progress: Progress | None = None,
) -> Saved:
    """Write `model` atomically. With `external=None` its weights go inline unless they are too large."""
    sources = [*([source] if source else []), *source_data]
    if any(file.is_at(target) for file in source_data):
        raise SaveError(f"{target}: it holds the weights of the source model")
    with failing_to_write(target), contextlib.closing(Transaction(target)) as transaction:
        old_data = [target.parent / location for location in data_locations(target)]
        data_path, size = None, 0
        is_text = target.suffix.lower() in formats.TEXT_SUFFIXES
        pieces = [] if external and not is_text else _model_pieces(model, {})
        if not is_text and (external or (external is None and sum(map(len, pieces)) > PROTOBUF_LIMIT)):
            data_path, places = _write_data(model, transaction, sources, progress)
            size = data_path.stat().st_size if data_path else 0
            pieces, progress = _model_pieces(model, places), None
        if sum(map(len, pieces)) > PROTOBUF_LIMIT:
            raise SaveError(f"{target}: one ONNX file holds at most 2 GB, so this model needs external data")
        draft = transaction.draft(lambda path: (_write_text if is_text else write_pieces)(pieces, path, progress))
        size += draft.stat().st_size
        require_unchanged(sources)
        transaction.commit(draft)
    superseded = tuple(path for path in old_data if path != data_path and os.path.lexists(path))
    return Saved(target, data_path, size, superseded)


def save_without_weights(model: Packed, target: Path) -> None:
    """Write the model file as with external data, but beside a data file of zeros that takes no room on the disk."""
    data_path, sizes = target.with_name(f"{target.name}.data"), {i: model.weights[i].nbytes for i in model.outside}
    with data_path.open("wb") as file:
        file.truncate(max(sizes.values(), default=0))
    places = {i: framing.external_fields(location=data_path.name, offset=0, length=size) for i, size in sizes.items()}
    target.touch()
    write_pieces(_model_pieces(model, places), target, None)


@contextlib.contextmanager
def failing_to_write(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ModelError, ValueError) as error:
        raise SaveError(f"{target}: not written: {getattr(error, 'strerror', None) or summary(error)}") from error


def _write_text(pieces: Sequence[bytes | Payload], path: Path, progress: Progress | None) -> None:
    import onnx

    from fnopt.model import textual

    write_pieces(pieces, path, progress)
    path.write_bytes(textual.render(onnx.ModelProto.FromString(path.read_bytes())))


def _write_data(
    model: Packed, transaction: Transaction, sources: list[SourceFile], progress: Progress | None
) -> tuple[Path | None, dict[int, bytes]]:
    """Write the data file. Return its path, and for each weight in it the fields that point there."""
    pieces: list[bytes | Payload] = []
    offsets, end = {}, 0
    for index in model.outside:
        weight = model.weights[index]
        padding = -end % (_PAGE if weight.nbytes >= 64 * _PAGE else 64)  # so that runtimes can map it
        pieces += (bytes(padding), dataclasses.replace(weight, is_external=True))
        offsets[index] = end + padding
        end += padding + weight.nbytes
    if not offsets:
        return None, {}
    draft = transaction.draft(lambda path: write_pieces(pieces, path, progress))
    path = transaction.publish_data(draft, lambda path: any(file.is_at(path) for file in sources))
    return path, {
        index: framing.external_fields(location=path.name, offset=offset, length=model.weights[index].nbytes)
        for index, offset in offsets.items()
    }


def _model_pieces(model: Packed, places: Mapping[int, bytes]) -> list[bytes | Payload]:
    """Return the pieces of the model file. A weight that has no place in a data file goes inline."""
    wire = model.wire

    def splice(start: int, end: int) -> list[bytes | Payload]:
        if (external := framing.split_external(wire, start, end)) is None:
            return [wire[start:end]]
        index, description = int(external[0]), external[1]
        if index in places:
            return [description + places[index]]
        weight = model.weights[index]
        return [description + framing.header(weight.field, len(weight)), weight]

    return framing.edit_tensors(wire, functools.partial(framing.may_be_external, wire), splice)
