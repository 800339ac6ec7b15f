"""The identity of running code: its files' content, what they import, and the versions of the libraries among that."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

import fnopt
from fnopt.errors import summary

LIBRARIES = {"google": "protobuf", **{name: name for name in ("ml_dtypes", "numpy", "onnx", "onnx_ir", "onnxruntime")}}
"""Those that fnopt's results depend on, by module, with their distributions' names."""
_CODE_SUFFIXES = (".py", ".so", ".pyd", ".dylib", ".dll")
_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import|import[ \t]+([\w., \t]+))", re.MULTILINE)


class UnknownIdentityError(Exception):
    """Nothing that rests on this may be cached. The message is the reason that the report gives."""


def code_digest(modules: Iterable[str], imported: Iterable[str] = ()) -> str:
    """Of the packages that hold these modules, and of fnopt. It is for the code as this process has it.

    The modules in `imported` count as if that code imported them.
    """
    survey = _survey(_packages(["fnopt", *modules]), _packages(imported))
    if survey.failure:
        raise UnknownIdentityError(survey.failure)
    for path, state in survey.states.items():
        if _state(path) != state:
            raise _changed(path)
    return survey.digest


def _packages(modules: Iterable[str]) -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in modules) - sys.stdlib_module_names


def _changed(path: str) -> UnknownIdentityError:
    return UnknownIdentityError(f"{path} has changed since this process began, which may be running the older code")


class _Survey:
    def __init__(self, roots: frozenset[str], imported: frozenset[str]) -> None:
        self.states: dict[str, tuple[int, ...] | None] = {}
        self._roots, self._required, self._facts = roots, roots | imported, dict[str, object]()
        self.digest = self.failure = ""
        try:
            pending = sorted(self._required)
            for name in pending:  # grows as imports turn up
                if name not in self._facts and name not in sys.stdlib_module_names:
                    pending += self._examine(name)
            self.digest = xxhash.xxh3_128_hexdigest(ascii((sys.version_info[:2], sorted(self._facts.items()))).encode())
        except UnknownIdentityError as error:
            self.failure = str(error)
        except (OSError, ImportError, ValueError) as error:
            self.failure = f"some of the code cannot be read: {summary(error)}"

    def _examine(self, name: str) -> list[str]:
        """Note what the top-level module `name` is, and return what it imports."""
        places = _places(name)
        if name in self._required and not places:
            raise UnknownIdentityError(f"the code of the module {name!r} is in no file")
        if name not in self._roots and (records := [found for p in places for found in _distributions(name, p)]):
            self._watch(name, records)
            self._facts[name] = sorted((os.path.basename(each), _recorded(each, places)) for each in records)
            return []
        files = {os.path.relpath(file, place): file for place in places for file in _code_files(place)}
        self._watch(name, files.values())
        contents = {relative.replace(os.sep, "/"): Path(file).read_bytes() for relative, file in files.items()}
        self._facts[name] = sorted((relative, xxhash.xxh3_128_hexdigest(code)) for relative, code in contents.items())
        if name == "fnopt":
            return list(LIBRARIES)
        return [
            each
            for relative, code in contents.items()
            if relative == "." or relative.endswith(".py")
            for each in _imports(code)
        ]

    def _watch(self, name: str, paths: Iterable[str]) -> None:
        for path in paths:
            state = self.states[path] = _state(path)
            if state is None or (name in sys.modules and state[0] > _earliest_import(name)):
                raise _changed(path)  # what was imported may be older than what is on disk


_survey = functools.cache(_Survey)


def _places(name: str) -> list[str]:
    """The folders of a package, or the file of a module."""
    if (module := sys.modules.get(name)) is not None and getattr(module, "__spec__", None) is None:
        return [os.path.abspath(file)] if (file := getattr(module, "__file__", None)) else []
    spec = importlib.util.find_spec(name)
    if spec is None:
        return []
    return list(spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else []))


def _code_files(place: str) -> Iterator[str]:
    if not os.path.isdir(place):
        yield place
    for folder, inner, names in os.walk(place, followlinks=True):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in names if name.endswith(_CODE_SUFFIXES))


def _imports(code: bytes) -> Iterator[str]:
    """Also those inside functions, which may not have run yet. A match in a string does no harm."""
    for single, several in _IMPORT.findall(code):
        for clause in (single or several).decode().split(","):
            yield from re.findall(r"^\s*([A-Za-z_]\w*)", clause)


def _distributions(name: str, place: str) -> list[str]:
    """The metadata folders of the libraries that installed `place`. One that is being edited has none beside it."""
    site = os.path.dirname(place)
    records = _metadata_folders(site)
    if exact := [path for known, path in records if known == LIBRARIES.get(name, name).lower()]:
        return exact
    return [path for _, path in records if _recorded(path, [place])]


def _recorded(metadata_folder: str, places: list[str]) -> str | None:
    """A digest of the checksums that the installer listed, as two builds of a library can have one version."""
    starts = tuple(os.path.basename(place).encode() + end for place in places for end in (b"/", b","))
    try:
        lines = Path(metadata_folder, "RECORD").read_bytes().splitlines()
    except FileNotFoundError:
        return None
    own = sorted(line for line in lines if line.startswith(starts) and not line.endswith(b",,"))  # bytecode has none
    return xxhash.xxh3_128_hexdigest(b"".join(own)) if own else None


@functools.cache
def _metadata_folders(site: str) -> list[tuple[str, str]]:
    names = (name for name in os.listdir(site) if name.endswith(".dist-info"))
    return [(name.partition("-")[0].lower(), os.path.join(site, name)) for name in names]


def _state(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns if os.name == "posix" else status.st_mtime_ns, status.st_size, status.st_ino


def _earliest_import(name: str) -> int:
    """The start of the process can be much too early: it may have been a shell that installed all this first."""
    earlier = vars(fnopt)["_IMPORTED_EARLIER"]
    is_earlier = (__name__ if name == "fnopt" else name) in earlier  # for fnopt, only if it was reloaded
    return _process_start() if is_earlier else int(vars(fnopt)["_IMPORTED_AT"])


@functools.cache
def _process_start() -> int:
    """Where the system does not tell, the import of fnopt stands for it. In a forked child, that is the earlier."""
    imported: int = vars(fnopt)["_IMPORTED_AT"]
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return imported
    return min(imported, time.time_ns() - int(age * 1e9))
