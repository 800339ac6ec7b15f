"""Hashing plain values into cache keys."""

from __future__ import annotations

import functools
import platform
import sys
from collections.abc import Mapping

import xxhash

from fnopt.cache.code import UnknownIdentityError
from fnopt.cache.entries import VERSION

_CPU_FACTS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")


def key_of(*parts: object) -> str:
    """Hash plain data and arrays into a key. Raise UnknownIdentityError for any other value."""
    return xxhash.xxh3_128_hexdigest(ascii(_plain((VERSION, parts))).encode())


def own_key(plugin: object) -> str:
    """Hash the `cache_key()` of a pass or a host kernel. Raise UnknownIdentityError if it has none."""
    method, name = getattr(plugin, "cache_key", None), getattr(plugin, "name", None)
    what = f"the pass {name!r}" if name else f"the host kernel {getattr(plugin, 'op_type', type(plugin).__name__)!r}"
    key = method() if callable(method) else None
    if key is None:
        raise UnknownIdentityError(f"{what} has no cache_key")
    return key_of_part(f"the cache_key of {what}", key)


def key_of_part(what: str, value: object) -> str:
    """Like `key_of`, with an error that says where the value is from."""
    try:
        return key_of(value)
    except UnknownIdentityError as error:
        raise UnknownIdentityError(f"in {what}, {error}") from None


@functools.cache
def cpu() -> str:
    """Hash the CPU's model and features, by which ONNX Runtime picks kernels. If unknown, hash the host's name."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            first = file.read(1 << 14).partition("\n\n")[0]
    except OSError:
        first = ""
    facts = [line for line in first.splitlines() if line.partition(":")[0].strip() in _CPU_FACTS]
    return key_of(sys.platform, platform.machine(), facts or [platform.node(), platform.processor()])


def _plain(value: object) -> object:
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if type(value) in (list, tuple, range):
        return [type(value).__name__, *map(_plain, value)]  # type: ignore[call-overload]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(ascii(_plain(item)) for item in value)]
    if isinstance(value, Mapping):
        return ["dict", *((_plain(key), _plain(item)) for key, item in value.items())]
    numpy = sys.modules.get("numpy")
    if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        array = numpy.asarray(value)
        content = _plain(array.tolist()) if array.dtype.kind in "OT" else xxhash.xxh3_128_hexdigest(array.tobytes())
        return ["array", str(array.dtype), array.shape, content]
    raise UnknownIdentityError(f"a value of the type {type(value).__name__} cannot be part of a key")
