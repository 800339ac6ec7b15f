"""What a path says before it becomes a `pathlib.Path`, which drops a final slash."""

from __future__ import annotations

import os


def names_a_folder(path: str | os.PathLike[str]) -> bool:
    """Whether it is spelled as only a folder can be, as `new/` and `new/.` are. The folder need not exist."""
    return os.path.basename(path) in ("", ".", "..")
