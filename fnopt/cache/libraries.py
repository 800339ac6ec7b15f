"""Identifying an installed library by its metadata, as its own files can take gigabytes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

LIBRARIES = {"google": "protobuf", **{name: name for name in ("ml_dtypes", "numpy", "onnx", "onnx_ir", "onnxruntime")}}
"""The libraries that fnopt's results depend on: the name of each module, and the name of its distribution."""


def installations_of(module: str, locations: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Find the `.dist-info` folders of the distributions that installed a module. An editable install has none there.

    The value for each folder is its name, which has the version, and a digest of the checksums of the module's files.
    """
    found = {}
    for location in locations:
        site, entry = os.path.split(location)
        folders = [name for name in os.listdir(site) if name.endswith(".dist-info")]
        namesakes = [name for name in folders if name.lower().startswith(f"{LIBRARIES.get(module, module).lower()}-")]
        for name in namesakes or folders:  # a distribution may have another name, as onnxruntime-gpu has
            path = os.path.join(site, name)
            if (checksums := _checksums(path, entry)) or namesakes:
                found[path] = name, xxhash.xxh3_128_hexdigest(checksums)
    return found


def _checksums(dist_info: str, entry: str) -> bytes:
    """Return the installer's lines `path,checksum,size` for a file or folder. They tell builds of one version apart.

    Bytecode, which has no checksum, and the scripts outside the folder differ between machines, and are left out.
    """
    try:
        lines = Path(dist_info, "RECORD").read_bytes().splitlines()
    except FileNotFoundError:  # a system's package manager may remove it
        return b""
    starts = os.fsencode(f"{entry}/"), os.fsencode(f"{entry},")
    return b"".join(sorted(line for line in lines if line.startswith(starts) and not line.endswith(b",,")))
