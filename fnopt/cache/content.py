"""The model that a job was given: a digest of all its bytes, and a way to refer to its weights."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from fnopt.cache.digests import KnownDigests
from fnopt.errors import ModelError
from fnopt.model.sources import DataFiles, Source, SourceBytes, SourceFile, Stored, data_locations, require_unchanged

if TYPE_CHECKING:
    from fnopt.model.load import Loaded, ModelLike
    from fnopt.model.weights import Data


class Content:
    """A file with its data files, or bytes. It is read without onnx, and loaded only if that proves necessary."""

    def __init__(self, model: str | bytes) -> None:
        self._model = model
        self.label = model if isinstance(model, str) else "the model"
        self.file: SourceFile | None = None
        self.data_files: list[SourceFile] = []
        self._sources: list[Source]
        if isinstance(model, bytes):
            self._sources = [SourceBytes(model)]
        else:
            self.file = SourceFile(Path(model))
            self.data_files = list(map(DataFiles.beside(Path(model)).find, data_locations(Path(model))))
            self._sources = [self.file, *self.data_files]

    @property
    def files(self) -> list[SourceFile]:
        return [self.file, *self.data_files] if self.file else self.data_files

    @staticmethod
    def of(model: ModelLike) -> Content | None:
        """Return the model's content, or None if it cannot be read. Loading it will then report the cause."""
        if isinstance(model, str | os.PathLike):
            try:
                return Content(os.fspath(model))
            except (OSError, ValueError, ModelError):
                return None
        if isinstance(model, bytes | bytearray | memoryview):
            return Content(bytes(model))
        from fnopt.model.load import load, serialize

        return Content(serialize(model)) if hasattr(model, "SerializeToString") else _InMemory(load(model))  # type: ignore[arg-type]

    def digest(self, known: KnownDigests) -> str:
        """Hash the model and its data files. Raise ModelError if one changes while it is read."""
        if isinstance(self._model, bytes):
            return xxhash.xxh3_128_hexdigest(self._model)
        return " ".join(known.of(file).hex() for file in self.files)

    @functools.cached_property
    def loaded(self) -> Loaded:
        from fnopt.model.load import load

        return load(self._model)

    def is_what_was_loaded(self) -> bool:
        """Return True if the digest covers every file that was read. Raise ModelError if one has changed since."""
        require_unchanged(self.files)
        return not self.file or all(_identity(file) in self._places for file in self.loaded.files)

    def reference(self, data: Data) -> list[int] | None:
        """Return the position of `data` in this model, for `resolve` in a later job, or None if it is elsewhere."""
        if isinstance(data, Stored) and (place := self._places.get(_identity(data.source))) is not None:
            return [place, data.offset, data.length, data.field]
        return None

    def resolve(self, reference: list[int]) -> Data:
        return Stored(self._sources[reference[0]], *reference[1:])

    @functools.cached_property
    def _places(self) -> dict[object, int]:
        return {_identity(source): place for place, source in enumerate(self._sources)}


class _InMemory(Content):
    """An onnx_ir model, whose weights are known by their order."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.label, self.file, self.data_files = loaded, loaded.label, None, loaded.data_files

    def digest(self, known: KnownDigests) -> str:
        return self.loaded.skeleton.digest()

    def reference(self, data: Data) -> list[int] | None:
        return None if (place := self._places.get(id(data))) is None else [place]

    def resolve(self, reference: list[int]) -> Data:
        return self.loaded.skeleton.data[reference[0]]

    @functools.cached_property
    def _places(self) -> dict[object, int]:
        return {id(data): place for place, data in enumerate(self.loaded.skeleton.data)}


def _identity(source: Source) -> object:
    return source.path if isinstance(source, SourceFile) else id(source.content)
