"""The user's real inputs. A file is read each time that it is used, so that many take no more memory than few."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, overload

from fnopt.errors import InputError, ModelError
from fnopt.model.sources import SourceFile

Feed: TypeAlias = Mapping[str, Any]
Feeds: TypeAlias = Feed | str | os.PathLike[str] | Iterable[Feed | str | os.PathLike[str]]
"""One set of inputs by name, an .npz or .npy file, a folder of such files, or several of these."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Samples(Sequence[Feed]):
    def __init__(self, sources: Sequence[tuple[str, Feed | SourceFile]], check: Callable[[Feed], Feed] = dict) -> None:
        """Each source comes with a label for messages. `check` is applied to each feed as it is read."""
        self._sources, self._check = sources, check

    @classmethod
    def of(cls, feeds: Feeds | None) -> Samples:
        if isinstance(feeds, Samples):
            return feeds
        given = [feeds] if isinstance(feeds, Mapping | str | os.PathLike) else () if feeds is None else feeds
        sources: list[tuple[str, Feed | SourceFile]] = []
        for number, each in enumerate(given):
            if isinstance(each, str | os.PathLike):
                sources += _files_at(Path(each))
            else:
                sources.append((f"feeds[{number}]", each))
        return cls(sources)

    def __len__(self) -> int:
        return len(self._sources)

    @overload
    def __getitem__(self, index: int) -> Feed: ...
    @overload
    def __getitem__(self, index: slice) -> Samples: ...
    def __getitem__(self, index: int | slice) -> Feed | Samples:
        if isinstance(index, slice):
            return Samples(self._sources[index], self._check)
        label, source = self._sources[index]
        feed = _read(source, label) if isinstance(source, SourceFile) else source
        try:
            return feed if self._check is dict else self._check(feed)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None

    @property
    def labels(self) -> list[str]:
        return [label for label, _ in self._sources]

    def as_feeds(self) -> list[Feed | Path]:
        """Return an argument from which another process can build the same samples."""
        return [source.path if isinstance(source, SourceFile) else source for _, source in self._sources]

    def identity(self) -> list[object]:
        """Return what a cache key must cover: a digest of each file, and the other feeds themselves."""
        return [source.digest() if isinstance(source, SourceFile) else source for _, source in self._sources]

    def checked_by(self, check: Callable[[Feed], Feed]) -> Samples:
        return Samples(self._sources, check)

    def split(self) -> tuple[Samples, Samples]:
        """Return the samples for the pass, and those that are kept back: about a quarter, and always the same."""
        count = min(len(self), 1) if len(self) < 4 else max(2, round(len(self) / 4))
        # These places are spread evenly, and unlike every fourth one, follow no pattern that the files may have.
        kept_back = set(sorted(range(len(self)), key=lambda index: (index + 1) * _GOLDEN_RATIO % 1)[:count])
        for_pass = [source for index, source in enumerate(self._sources) if index not in kept_back]
        return Samples(for_pass, self._check), Samples([self._sources[i] for i in sorted(kept_back)], self._check)


def _files_at(path: Path) -> Iterator[tuple[str, SourceFile]]:
    try:
        files = sorted(filter(_is_sample, path.iterdir())) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: the folder has no .npz or .npy file")
        for path in files:
            yield str(path), SourceFile(path)
    except (OSError, ModelError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _is_sample(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and not path.name.startswith(".")


def _read(file: SourceFile, label: str) -> Feed:
    """The array of an .npy file gets the name "", which stands for the model's only input."""
    from fnopt.runtime.archives import read_arrays  # a cache hit does without NumPy

    arrays = read_arrays(file.path)
    try:
        file.require_unchanged()
    except ModelError:
        raise InputError(f"{label}: it has changed since the job began") from None
    return arrays if isinstance(arrays, dict) else {"": arrays}
