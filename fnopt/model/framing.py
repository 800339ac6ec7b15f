"""Stepping over protobuf's framing, to take large payloads out of a serialized model or put them into one.

This is the only code that reads the wire format. Whatever it does not enter goes to the protobuf library untouched.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Sized
from typing import TypeAlias, TypeVar

from google.protobuf.message import DecodeError

Wire: TypeAlias = bytes | mmap.mmap
Piece = TypeVar("Piece", bound=Sized)

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5
MAX_DEPTH = 100
"""The protobuf library refuses deeper messages too."""

# The fields of onnx.proto that lead to dense tensors: message -> field number -> message.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


def fields(wire: Wire, position: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Each field of a message: its number, its wire type, its start, the start of its content, and its end."""
    while position < end:
        start = position
        key, position = _read_varint(wire, position, end)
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
    """What stands before `length` bytes of content in the field `number`."""
    return _varint(number << 3 | DELIMITED) + _varint(length)


def edit_tensors(
    wire: Wire, worth_entering: Callable[[int, int], bool], edit: Callable[[int, int], list[bytes | Piece]]
) -> list[bytes | Piece]:
    """The pieces of a serialized model in which tensors are replaced by `edit(start, end)`.

    A message is skipped, with all the tensors in it, unless `worth_entering(start, end)`.
    """

    def edit_message(kind: str, copied: int, end: int, depth: int) -> list[bytes | Piece]:
        if kind == "tensor":
            return edit(copied, end)
        if depth > MAX_DEPTH:
            raise DecodeError(f"its messages are nested more than {MAX_DEPTH} deep")
        routes = _ROUTES[kind]
        pieces: list[bytes | Piece] = []
        for number, wire_type, start, content, stop in fields(wire, copied, end):
            if number in routes and wire_type == DELIMITED and worth_entering(content, stop):
                inner = edit_message(routes[number], content, stop, depth + 1)
                pieces += (wire[copied:start] + header(number, sum(map(len, inner))), *inner)
                copied = stop
        pieces.append(wire[copied:end])
        return pieces

    return edit_message("model", 0, len(wire), 0)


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
