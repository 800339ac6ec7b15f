"""The interface of a cache. fnopt itself handles keys, checksums, locks, warnings and metrics."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

WORK_FOLDER = "fnopt-work"


class Cache(ABC):
    """Keeps files by keys of 32 hexadecimal digits. Any thread may call it, and any method may raise."""

    capacity: int | None = None
    """An entry of more bytes than this is not offered to it."""

    @abstractmethod
    def get(self, key: str) -> Path | None:
        """Return a local file with the entry, or None. The file may be deleted or replaced, but never edited."""

    @abstractmethod
    def put(self, key: str, write: Callable[[Path], None]) -> None:
        """Create an empty file, call `write` to fill it, and publish it in one step unless `write` raises."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove the entry, if there is one."""

    @property
    def work_folder(self) -> Path:
        """The folder for locks and scratch files. Processes that share it never compile one key at once."""
        return default_folder() / WORK_FOLDER


def configured_place() -> tuple[str, str | None]:
    """Return FNOPT_CACHE_DIR, and its scheme if it is a URL."""
    place = os.environ.get("FNOPT_CACHE_DIR", "")
    url = re.match(r"([A-Za-z][\w+.-]+)://", place)
    return place, url[1] if url else None


def default_folder() -> Path:
    place, scheme = configured_place()
    if place and not scheme:
        return Path(place).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("fnopt", appauthor=False)


def make_private_folder(work_folder: Path) -> Path:
    """Create the work folder, and its parent if that is new, so that only this user can read them."""
    if not work_folder.is_dir():
        work_folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        work_folder.mkdir(0o700, exist_ok=True)
    return work_folder
