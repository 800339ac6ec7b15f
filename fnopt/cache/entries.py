"""The format of an entry: its body, then JSON, then a footer with the version, the key and a checksum of all before."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fnopt.cache.digests import KnownDigests
from fnopt.model.sources import HeldFile, Source, SourceBytes, SourceFile
from fnopt.model.stream import Payload, write_pieces

VERSION = 1

_MAGIC = b"fnopt\r\n\0"
_FOOTER = struct.Struct("<Q16s16sI8s")
_MOST_IN_MEMORY = 1 << 20
"""A larger entry stays on disk, and takes a file descriptor for as long as it is in use."""


class DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Draft:
    """A cache entry that is not written yet."""

    facts: dict[str, Any]
    pieces: Sequence[bytes | Payload] = ()

    @property
    def body_size(self) -> int:
        return sum(map(len, self.pieces))

    def write(self, key: str, path: Path) -> None:
        facts = json.dumps(self.facts, separators=(",", ":")).encode()
        write_pieces([*self.pieces, facts], path, None)
        checksum = SourceFile(path).digest()
        with path.open("ab") as file:
            file.write(_FOOTER.pack(len(facts), bytes.fromhex(key), checksum, VERSION, _MAGIC))


@dataclass(frozen=True)
class Entry:
    """A cache entry that has passed its checksum. It stays readable if it is evicted."""

    facts: dict[str, Any]
    body: Source
    checksum: str
    size: int

    @classmethod
    def read(cls, key: str, path: Path, digests: KnownDigests | None) -> Entry | None:
        """Read an entry, or return None for another format version. Without `digests` it is new, and is not checked."""
        held = HeldFile(path)
        end = held.size - _FOOTER.size
        if end < 0:
            raise DamagedError("it is truncated")
        length, own_key, checksum, version, magic = _FOOTER.unpack(held.read(end, _FOOTER.size))
        if magic == _MAGIC and version != VERSION:
            return None
        if magic != _MAGIC or own_key.hex() != key or length > end:
            raise DamagedError("it is truncated, or not this key's")
        if digests and digests.of(held, end) != checksum:
            raise DamagedError("its checksum is wrong")
        try:
            facts = json.loads(bytes(held.view(end - length, length)))
        except ValueError as error:
            raise DamagedError("its footer is wrong") from error
        body = held if held.size > _MOST_IN_MEMORY else SourceBytes(bytes(held.view(0, end - length)))
        return cls(facts, body, checksum.hex(), held.size)

    def remember_checksum(self, digests: KnownDigests) -> None:
        """Spare the next reader of a new entry the check."""
        if isinstance(self.body, HeldFile):
            digests.learn(self.body, self.size - _FOOTER.size, bytes.fromhex(self.checksum))
