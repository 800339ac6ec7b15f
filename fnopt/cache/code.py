"""A digest of the code that a job can run.

The unit is a top-level package or module. It is identified in one of two ways:

- A library that was installed counts by its version and its installer's checksums, so its files are not read.
- Any other package counts by the content of its files, and so does each package that those files import.

A digest is refused if a file on disk may be newer than the code that this process has loaded from it.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import xxhash

from fnopt.cache.file_watch import FileWatch
from fnopt.cache.imports import imported_by
from fnopt.cache.libraries import LIBRARIES, installations_of
from fnopt.errors import summary

_CODE_SUFFIXES = (".py", ".so", ".pyd", ".dylib", ".dll")


class UnknownIdentityError(Exception):
    """Something that a key must cover cannot be identified, so the job is not cached. The message says why."""


@dataclass(frozen=True)
class _Package:
    digest: str
    imports: frozenset[str]
    files: FileWatch


def code_digest(modules: Iterable[str], imported: Iterable[str] = ()) -> str:
    """Return a digest of fnopt, of the packages that hold `modules`, and of what they import.

    Those packages are read even if they were installed. The modules in `imported` count as if they imported them.
    """
    own = _top_level(["fnopt", *modules]) - LIBRARIES.keys()
    required = own | _top_level(imported)
    digests, pending = dict[str, str](), set(required)
    while pending:
        name = pending.pop()
        try:
            locations = _locations(name)
            package = _identify(name, locations, must_read=name in own)
        except (OSError, ImportError, ValueError) as error:
            raise UnknownIdentityError(f"some of the code cannot be read: {summary(error)}") from error
        if name in required and not locations:
            raise UnknownIdentityError(f"the code of the module {name!r} is in no file")
        if path := package.files.first_changed():
            raise UnknownIdentityError(
                f"{path} has changed since this process began, which may be running the older code"
            )
        digests[name] = package.digest
        pending |= package.imports - digests.keys()
    return _digest_of((sys.version_info[:2], sorted(digests.items())))


@functools.cache
def _identify(name: str, locations: tuple[str, ...], *, must_read: bool) -> _Package:
    if not must_read and (installations := installations_of(name, locations)):
        return _Package(_digest_of(sorted(installations.values())), frozenset(), FileWatch(name, installations))
    files = sorted(file for location in locations for file in _code_files(location))
    watch = FileWatch(name, (path for _, path in files))  # before they are read, so that no edit goes unnoticed
    digest = _digest_of([(relative, _digest_of_file(path)) for relative, path in files])
    imports = LIBRARIES if name == "fnopt" else (module for _, path in files for module in imported_by(name, path))
    return _Package(digest, _top_level(imports), watch)


def _top_level(modules: Iterable[str]) -> frozenset[str]:
    """Return the modules' top-level packages, except the standard library, which Python's version identifies."""
    return frozenset(name.partition(".")[0] for name in modules) - sys.stdlib_module_names


def _locations(name: str) -> tuple[str, ...]:
    """Return the folders of a package or the file of a module, without importing it. An absent one has none."""
    if (module := sys.modules.get(name)) is not None and getattr(module, "__spec__", None) is None:  # a script
        return (os.path.abspath(file),) if (file := getattr(module, "__file__", None)) else ()
    if (spec := importlib.util.find_spec(name)) is None:
        return ()
    return tuple(spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else []))


def _code_files(location: str) -> Iterator[tuple[str, str]]:
    """Yield each file's path within `location`, which is the same on every machine, and its full path."""
    if not os.path.isdir(location):
        yield "", location
    for folder, subfolders, names in os.walk(location, followlinks=True):
        subfolders[:] = [name for name in subfolders if name != "__pycache__" and not name.startswith(".")]
        for path in (os.path.join(folder, name) for name in names if name.endswith(_CODE_SUFFIXES)):
            yield path.removeprefix(location).replace(os.sep, "/"), path


def _digest_of_file(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return xxhash.xxh3_128_hexdigest(file.read())


def _digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
