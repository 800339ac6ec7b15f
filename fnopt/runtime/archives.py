"""Inputs and outputs in NumPy's .npz and .npy files, never with pickle."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from fnopt.errors import InputError, summary

if TYPE_CHECKING:
    from fnopt.model.weights import Array

_ESCAPED = re.compile("%(00|25|2E|5C)")
_UNSAFE = re.compile(rf"\0|\\|\.(?=\./)|(?={_ESCAPED.pattern})%")
"""Matches what would cut a member's name short, or lead out of the folder that the archive is unpacked in."""


def read_arrays(path: Path) -> dict[str, Array] | Array:
    """Return the arrays of an .npz file by name, or the one array of an .npy file."""
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            members = loaded.zip.namelist()  # by its key, NumPy would give the array "y" for "y.npy"
            return {_ESCAPED.sub(_unescape, member.removesuffix(".npy")): loaded[member] for member in members}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or summary(error)}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: it is not an .npz or .npy file of plain arrays") from error


def write_arrays(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    # `np.savez` takes names as keywords, so it cannot write a tensor called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{_UNSAFE.sub(_escape, name)}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, array.astype(str) if array.dtype == object else array, allow_pickle=False
                )


def _escape(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def _unescape(match: re.Match[str]) -> str:
    return chr(int(match[1], 16))
