"""The places that weights are left in: files, watched for changes, and bytes in memory."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import xxhash
from google.protobuf.message import DecodeError

from fnopt.errors import ModelError
from fnopt.model import framing
from fnopt.model.file_wire import FileWire

if TYPE_CHECKING:
    import numpy as np

COPY_CHUNK = 4 << 20
_BLOCK_BYTES = 512 << 10
"""Small enough to stay in the processor's cache between being read and being used."""
_LARGE_READ = 256 << 10
_HASH_CHUNK, _MOST_HASHING_THREADS = 8 << 20, 8


class SourceFile:
    """A file as it was when a model was loaded. Reading it after it has changed is an error.

    It is opened for each read, as a model may have more data files than a process has descriptors. It is never
    mapped into memory: touching a mapped page of a file that has been truncated kills the process with SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
        with path.open("rb", buffering=0) as file:  # as later checks do: on Windows, stat and fstat can disagree
            status = os.fstat(file.fileno())
        self.size, self._state = status.st_size, _state(status)

    def require_unchanged(self) -> None:
        with self.opened():
            pass

    def digest(self, length: int | None = None) -> bytes:
        """Hash the first `length` bytes, or all. Chunks are hashed separately, so that cores can share the work."""
        end = self.size if length is None else length

        def of_chunk(start: int) -> bytes:
            digest = xxhash.xxh3_128()
            for block in self.blocks(start, min(_HASH_CHUNK, end - start)):
                digest.update(block)  # which lets other threads run
            return digest.digest()

        starts = range(0, end, _HASH_CHUNK)
        if len(starts) < 4:
            return xxhash.xxh3_128_digest(b"".join(map(of_chunk, starts)))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_HASHING_THREADS)) as pool:
            return xxhash.xxh3_128_digest(b"".join(pool.map(of_chunk, starts)))

    def is_at(self, path: Path) -> bool:
        """Return True if replacing `path` would take this file away from its model."""
        entry = path.parent.resolve() / path.name
        return entry in (self.path.parent.resolve() / self.path.name, self.path.resolve())

    @contextlib.contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        """Open the file, and check before and after the block that it has not changed."""
        with self._naming_failures():
            file = self.path.open("rb")
        with file:
            self._check(file)
            try:
                yield file
            except Exception:
                self._check(file)  # what the reader found wrong may be due to the change
                raise
            self._check(file)

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelError(f"{self.path} cannot be read: {error.strerror}") from error

    def _check(self, file: BufferedReader) -> None:
        if _state(os.fstat(file.fileno())) != self._state:
            raise self._changed()

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since the model was loaded")

    def _read_bytes(self, file: BufferedReader, offset: int, length: int) -> bytes:
        with self._naming_failures():
            file.seek(offset)
            content = file.read(length)
        if len(content) != length:
            raise self._changed()
        return content

    def _fill(self, file: BufferedReader, offset: int, buffer: memoryview) -> memoryview:
        with self._naming_failures():
            file.seek(offset)
            count = file.readinto(buffer)
        if count != len(buffer):
            raise self._changed()
        return buffer.toreadonly()

    @contextlib.contextmanager
    def wire(self) -> Iterator[FileWire]:
        """Yield a view of the whole file that reads only the parts that are accessed."""
        with self.opened() as file:
            yield FileWire(functools.partial(self._read_bytes, file), self.size)

    def read(self, offset: int, length: int) -> memoryview:
        with self.opened() as file:
            if length < _LARGE_READ:
                return memoryview(self._read_bytes(file, offset, length))
            import numpy as np  # its large buffers are aligned, and on huge pages

            return self._fill(file, offset, np.empty(length, np.uint8).data)

    def view(self, offset: int, length: int) -> memoryview:
        """Like `read`, for a caller that soon drops the result: it may hold more memory than its length."""
        if length < _LARGE_READ:
            return self.read(offset, length)
        from fnopt.model.buffers import borrow  # needs NumPy, which a cache hit does without

        with self.opened() as file:
            return self._fill(file, offset, borrow(length))

    def blocks(self, offset: int, length: int) -> Iterator[memoryview]:
        """Yield the bytes in blocks. Each is valid until the next is asked for."""
        buffer = memoryview(bytearray(min(length, _BLOCK_BYTES)))
        with self.opened() as file:
            for start in range(0, length, _BLOCK_BYTES):
                yield self._fill(file, offset + start, buffer[: length - start])

    def copy(self, offset: int, length: int, out: BinaryIO) -> None:
        with self.opened() as file:
            copied = _copy_in_kernel(file, offset, length, out)
        if copied < length:
            out.writelines(self.blocks(offset + copied, length - copied))


class HeldFile(SourceFile):
    """A file that is never edited, but may be deleted at any time, as a cache's are. It is kept open."""

    def __init__(self, path: Path) -> None:
        self.path, self._file, self._lock = path, path.open("rb"), threading.RLock()
        weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size

    @contextlib.contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        with self._lock:
            yield self._file
            if os.fstat(self._file.fileno()).st_size != self.size:
                raise self._changed()

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since it was opened")

    def view(self, offset: int, length: int) -> memoryview:
        """Read a part, or map it if it is large, which is safe as the file is never edited."""
        if length < _LARGE_READ:
            return self.read(offset, length)
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with self.opened() as file:
            mapped = mmap.mmap(file.fileno(), skipped + length, offset=offset - skipped, access=mmap.ACCESS_READ)
        return memoryview(mapped)[skipped:]

    def blocks(self, offset: int, length: int) -> Iterator[memoryview]:
        """Yield mapped blocks, so that threads need not take turns at the one descriptor."""
        for start in range(0, length, _HASH_CHUNK):
            yield self.view(offset + start, min(_HASH_CHUNK, length - start))


class SourceBytes:
    """A serialized model in memory."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def read(self, offset: int, length: int) -> memoryview:
        return memoryview(self.content)[offset : offset + length]

    view = read

    def blocks(self, offset: int, length: int) -> Iterator[memoryview]:
        yield self.read(offset, length)

    def copy(self, offset: int, length: int, out: BinaryIO) -> None:
        out.write(self.read(offset, length))


Source: TypeAlias = SourceFile | SourceBytes


@dataclass(frozen=True, slots=True)
class Stored:
    """A range of bytes in a source, encoded as the content of the TensorProto field `field`."""

    source: Source
    offset: int
    length: int
    field: int = framing.RAW_DATA

    def read(self) -> memoryview:
        return self.source.read(self.offset, self.length)


@dataclass(frozen=True, slots=True)
class Transposed:
    """The transpose of a stored matrix. A cache can refer to such a weight rather than copy it."""

    stored: Stored

    def view(self, dtype: Any, dims: Sequence[int]) -> np.ndarray:
        """Return the transposed matrix, to a caller that soon drops it."""
        import numpy as np

        stored = self.stored
        return np.frombuffer(stored.source.view(stored.offset, stored.length), dtype).reshape(dims[::-1]).T


class DataFiles:
    """Finds the external data of one model, and lets no location lead elsewhere."""

    def __init__(self, folder: Path, resolved_folder: Path | None = None) -> None:
        # In the Hugging Face cache a model and its data are both links into another folder.
        self._folders = [folder.resolve(), *([resolved_folder] if resolved_folder else [])]
        self.found: dict[str, SourceFile] = {}

    @classmethod
    def beside(cls, model: Path) -> DataFiles:
        return cls(model.parent, model.resolve().parent)

    def find(self, location: str) -> SourceFile:
        if location not in self.found:
            try:
                self.found[location] = self._open(location)
            except (OSError, RuntimeError, ValueError, ModelError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                raise ModelError(f"its external data {location!r} cannot be used: {cause}") from error
        return self.found[location]

    def _open(self, location: str) -> SourceFile:
        spelled = PureWindowsPath(location)  # splits at either kind of slash
        if spelled.anchor:
            raise ModelError("the location is absolute")
        if ".." in spelled.parts:
            raise ModelError("the location has '..' in it")
        candidates = [folder.joinpath(*spelled.parts) for folder in self._folders]
        path = next(filter(os.path.lexists, candidates), candidates[0])
        if not any(map(path.resolve().is_relative_to, self._folders)):
            raise ModelError("it resolves to a file outside the model's folder")
        return SourceFile(path)


def data_locations(model: Path) -> list[str]:
    """Return the data files that a binary model's dense tensors name. Any other file gives an empty list."""
    found: set[str] = set()

    def note(start: int, end: int) -> list[bytes]:
        if external := framing.split_external(wire, start, end):
            found.add(external[0])
        return []

    try:
        with SourceFile(model).wire() as wire:
            framing.edit_tensors(wire, functools.partial(framing.may_be_external, wire), note)
    except (OSError, ValueError, DecodeError, ModelError):
        return []
    return sorted(found)


def require_unchanged(files: Iterable[SourceFile]) -> None:
    for file in files:
        file.require_unchanged()


@contextlib.contextmanager
def watching(files: Sequence[SourceFile]) -> Iterator[None]:
    """If one of the files has changed by the end of the block, raise that in place of whatever else came of it.

    The error of a read can be caught on its way, and be taken for the failure of a pass, a node or a runtime.
    """
    try:
        yield
    except Exception:
        require_unchanged(files)
        raise
    require_unchanged(files)


def _state(status: os.stat_result) -> tuple[int, ...]:
    # The change time catches an edit after which the modification time was set back.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _copy_in_kernel(file: BinaryIO, offset: int, length: int, out: BinaryIO) -> int:
    """Copy as much as the system will without passing it through this process, and say how much that was."""
    if not hasattr(os, "copy_file_range"):
        return 0
    out.flush()
    position, copied = out.tell(), 0
    # Some file systems refuse. The ordinary copy then does the work, or meets the real error.
    with contextlib.suppress(OSError):
        while copied < length and (
            step := os.copy_file_range(file.fileno(), out.fileno(), length - copied, offset + copied, position + copied)
        ):
            copied += step
    out.seek(position + copied)
    return copied
