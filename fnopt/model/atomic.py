"""Putting a model and its data file in place in one step, without harming any other model."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from fnopt.errors import SaveError
from fnopt.model.sources import SourceFile


class Transaction:
    """Files written for `target`. Renaming the model file commits; closing before that removes them all."""

    def __init__(self, target: Path) -> None:
        self._undo = contextlib.ExitStack()
        self.target = target
        self._old = target.stat() if target.exists() else None
        if self._old and not stat.S_ISREG(self._old.st_mode):
            raise SaveError(f"{target}: it exists, and is not a regular file")

    def close(self) -> None:
        self._undo.close()

    def draft(self, write: Callable[[Path], None]) -> Path:
        """Write a new hidden file beside the target, with the permissions of the file that it will replace."""
        path = self.target.with_name(f".fnopt-{os.urandom(8).hex()}.tmp")
        self._undo.callback(_remove, path)
        path.touch(0o600 if self._old else 0o666, exist_ok=False)
        write(path)
        if self._old:
            with path.open("r+b") as file:  # only when a model is replaced can a power cut lose anything
                os.fsync(file.fileno())
            path.chmod(stat.S_IMODE(self._old.st_mode))
        return path

    def publish_data(self, draft: Path, is_source: Callable[[Path], bool]) -> Path:
        """Give the data file a name that no other content has, and return it."""
        for attempt, path in enumerate(self._data_names(draft)):
            try:
                _rename_if_free(draft, path)
            except FileExistsError:
                if attempt and not is_source(path) and filecmp.cmp(draft, path, shallow=False):
                    draft.unlink()
                    return path
            else:
                self._undo.callback(_remove, path)
                return path
        raise AssertionError("the names do not end")

    def commit(self, draft: Path) -> None:
        # The clean-up is called off first: an interrupt just after the rename must not delete the new model's data.
        undo = self._undo.pop_all()
        try:
            draft.replace(self.target)
        except OSError:
            undo.close()
            raise

    def _data_names(self, draft: Path) -> Iterator[Path]:
        name = os.fsencode(self.target.name).decode(errors="replace")  # the model names it in UTF-8
        yield self.target.with_name(f"{name}.data")
        digest = SourceFile(draft).digest()[:8].hex()
        for count in itertools.count():
            yield self.target.with_name(f"{name}.{digest}{f'-{count}' if count else ''}.data")


def _rename_if_free(draft: Path, path: Path) -> None:
    """Rename `draft` to `path`, or raise FileExistsError if that is taken, even by a concurrent save."""
    try:
        path.hardlink_to(draft)  # a rename over a placeholder would make ext4 write the whole file out first
    except FileExistsError:
        raise
    except (OSError, NotImplementedError):  # the file system has no links
        path.open("xb").close()
        draft.replace(path)
    else:
        draft.unlink()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
