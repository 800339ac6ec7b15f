"""Stepping over protobuf's framing, to take large payloads out of a serialized model or put them into one.

This is the only code that reads the wire format. Whatever it does not enter goes to the protobuf library untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from typing import TypeAlias, TypeVar

from google.protobuf.message import DecodeError

from fnopt.limits import MOST_NESTED_GRAPHS
from fnopt.model.file_wire import FileWire

Wire: TypeAlias = bytes | FileWire
Piece = TypeVar("Piece", bound=Sized)

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5
_DEEPEST = 3 * (MOST_NESTED_GRAPHS + 1)
"""The deepest nesting of messages: a graph, a node and an attribute for each level of graphs."""

LARGE = 1024
"""From this many bytes on, a tensor's data is kept out of the protobuf messages."""

# Fields of TensorProto. Their numbers are here so that a cached model can be saved without importing onnx.
_FLOAT_DATA, RAW_DATA, _DOUBLE_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 4, 9, 10, 13, 14
RAW_FIELDS = {RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA}
"""The fields that hold the elements' own bytes. The others hold varints."""
_IS_EXTERNAL = bytes([_DATA_LOCATION << 3 | VARINT, 1])

# The fields of onnx.proto that lead to dense tensors: message -> field number -> message.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_LIST_FIELDS = (7, 8, 9)
"""An attribute with one of these fields holds no tensor, so its list, which can be huge, is not scanned."""


class TooDeepError(DecodeError):
    pass


def fields(wire: Wire, position: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield each field of a message: its number, wire type, start, start of content, and end."""
    # Plain bytes are several times quicker to index, so a file is looked at through a window, which ends at `limit`.
    offset, window, limit = (0, b"", 0) if isinstance(wire, FileWire) else (0, wire, end)
    while position < end:
        if position + 2 >= limit and isinstance(wire, FileWire):
            offset, window = wire.window(position)
            limit = min(offset + len(window), end)
        start, key = position, window[at := position - offset]
        if key & 0x87 == DELIMITED and key > 7 and position + 2 < limit and window[at + 2] & window[at + 1] < 0x80:
            # Nearly every field of a graph: a key of one byte, and a length of one or two.
            length, content = window[at + 1], position + 2
            if length >= 0x80:
                length, content = length & 0x7F | window[at + 2] << 7, content + 1
            if (position := content + length) <= end:
                yield key >> 3, DELIMITED, start, content, position
                continue
        key, position = _read_varint(wire, start, end)
        content, wire_type = position, key & 7
        if wire_type == DELIMITED:
            length, content = _read_varint(wire, position, end)
            position = content + length
        elif wire_type == VARINT:
            position = _read_varint(wire, position, end)[1]
        elif wire_type in (FIXED_32, FIXED_64):
            position += 4 if wire_type == FIXED_32 else 8
        else:
            raise DecodeError(f"byte {start} starts no field")
        if key < 8:
            raise DecodeError(f"byte {start} starts no field")
        if position > end:
            raise DecodeError(f"the field at byte {start} is {position - end} bytes short")
        yield key >> 3, wire_type, start, content, position


def header(number: int, length: int) -> bytes:
    """Return the key and the length that precede `length` bytes of content in the field `number`."""
    return _varint(number << 3 | DELIMITED) + _varint(length)


def edit_tensors(
    wire: Wire, worth_entering: Callable[[int, int], bool], edit: Callable[[int, int], list[bytes | Piece]]
) -> list[bytes | Piece]:
    """Return the pieces of a serialized model in which each tensor is replaced by `edit(start, end)`.

    A message is skipped, with all the tensors in it, unless `worth_entering(start, end)`.
    """

    def edit_message(kind: str, copied: int, end: int, depth: int) -> list[bytes | Piece]:
        if kind == "tensor":
            return edit(copied, end)
        if depth > _DEEPEST:
            raise TooDeepError
        routes = _ROUTES[kind]
        pieces: list[bytes | Piece] = []
        for number, wire_type, start, content, stop in fields(wire, copied, end):
            if number in routes and wire_type == DELIMITED and worth_entering(content, stop):
                inner = edit_message(routes[number], content, stop, depth + 1)
                pieces += (wire[copied:start] + header(number, sum(map(len, inner))), *inner)
                copied = stop
            elif kind == "attribute" and number in _LIST_FIELDS:
                break
        pieces.append(wire[copied:end])
        return pieces

    return edit_message("model", 0, len(wire), 0)


def is_too_deep(wire: Wire) -> bool:
    """Return True if the model is nested too deep. Not every version of protobuf says so when it refuses one."""
    try:
        edit_tensors(wire, lambda start, end: True, lambda start, end: [b""])
    except DecodeError as error:
        return isinstance(error, TooDeepError)
    return False


def split_external(wire: Wire, start: int, end: int) -> tuple[str, bytes] | None:
    """Return an external tensor's location and its other fields, or None if the tensor is inline."""
    found = list(fields(wire, start, end))
    if not any(number == _DATA_LOCATION and wire[at:stop] == _IS_EXTERNAL for number, _, at, _, stop in found):
        return None
    entries = dict(_entry(wire, content, stop) for number, _, _, content, stop in found if number == _EXTERNAL_DATA)
    rest = (wire[at:stop] for number, _, at, _, stop in found if number not in (_EXTERNAL_DATA, _DATA_LOCATION))
    return entries.get(b"location", b"").decode(errors="replace"), b"".join(rest)


def may_be_external(wire: Wire, start: int, end: int) -> bool:
    """Return True if a message may hold an external tensor. A large one is not searched, as that reads weights."""
    return end - start >= 16 * LARGE or wire.find(b"location", start, end) >= 0


def external_fields(**entries: object) -> bytes:
    """Return the serialized fields that make a tensor external when they are appended to it."""
    pairs = (_field(1, key.encode()) + _field(2, str(value).encode()) for key, value in entries.items())
    return b"".join(_field(_EXTERNAL_DATA, pair) for pair in pairs) + _IS_EXTERNAL


def _entry(wire: Wire, start: int, end: int) -> tuple[bytes, bytes]:
    parts = {number: wire[content:stop] for number, _, _, content, stop in fields(wire, start, end)}
    return parts.get(1, b""), parts.get(2, b"")


def _field(number: int, content: bytes) -> bytes:
    return header(number, len(content)) + content


def _read_varint(wire: Wire, start: int, end: int) -> tuple[int, int]:
    if start < end and (value := wire[start]) < 0x80:
        return value, start + 1
    value = 0
    for position in range(start, min(start + 10, end)):
        byte = wire[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise DecodeError(f"the number at byte {start} does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
