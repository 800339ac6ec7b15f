"""Which models a batch has, and where each one goes."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from fnopt.errors import ModelError, UsageError, listing


def targets_of(sources: Iterable[Path], folder: Path) -> dict[Path, Path]:
    """Map each model to its target, keeping a folder's layout. Raise UsageError if one would overwrite another."""
    sources = list(sources)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder, which the results of a batch need")
    found: dict[Path, tuple[Path, Path]] = {}
    for source in sources:
        for model in _models_in(source, folder.resolve()) if source.is_dir() else [source]:
            found.setdefault(
                _entry(model), (model, folder / (model.relative_to(source) if model != source else model.name))
            )
    if not found:
        raise UsageError(f"there is no .onnx file in {listing(map(str, sources))}")
    # Names that differ only in case or in the encoding of accents are one name on many file systems.
    taken = {_folded(path): model for model, _ in found.values() for path in (_entry(model), model.resolve())}
    owners: dict[str, Path] = {}
    for model, target in found.values():
        name = _folded(_entry(target))
        if name in taken:
            raise UsageError(f"the result of {model} would replace the source {taken[name]}: choose another folder")
        if owners.setdefault(name, model) != model:
            raise UsageError(
                f"{owners[name]} and {model} would both be written to {target}: give a folder that holds both"
            )
    return dict(found.values())


def _models_in(source: Path, results: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise ModelError(f"{error.filename}: {error.strerror}") from error

    for folder, inner, names in os.walk(source, onerror=refuse):
        inner[:] = sorted(name for name in inner if name[0] != "." and Path(folder, name).resolve() != results)
        yield from (Path(folder, name) for name in sorted(names) if name[0] != "." and name.lower().endswith(".onnx"))


def _entry(path: Path) -> Path:
    """Resolve the folder but not the file, since writing to a link replaces the link itself."""
    return path.parent.resolve() / path.name


def _folded(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()
