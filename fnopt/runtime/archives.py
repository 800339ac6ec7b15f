"""Inputs and outputs in NumPy's .npz and .npy files, never with pickle."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from fnopt.errors import InputError, summary
from fnopt.model.weights import Array


def read_arrays(path: Path) -> dict[str, Array] | Array:
    """By name from an .npz file, or the one array of an .npy file."""
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or summary(error)}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: it is not an .npz or .npy file of plain arrays") from error


def write_arrays(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    # `np.savez` takes names as keywords, so it cannot write a tensor called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, array.astype(str) if array.dtype == object else array, allow_pickle=False
                )
