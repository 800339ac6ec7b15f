"""Checks on the spelling of a path, which `pathlib.Path` loses when it drops a final slash."""

from __future__ import annotations

import os


def names_a_folder(path: str | os.PathLike[str]) -> bool:
    """Return True if the path is spelled as only a folder can be, like `new/`. The folder need not exist."""
    return os.path.basename(path) in ("", ".", "..")
