"""Finding the code that a pass or a host kernel can run: its own, and that of everything that it holds."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import xxhash

from fnopt.cache.code import UnknownIdentityError
from fnopt.cache.hashing import own_key
from fnopt.cache.libraries import LIBRARIES

_Members: TypeAlias = Iterable[tuple[object, object]]
"""What an object holds, each with the attribute name, the key or the index that it is held under."""

_ANYWHERE = 1
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_CONTAINER_MODULES = {"builtins", "collections", "functools", "itertools", "queue", "types", "weakref", "_weakrefset"}
"""Other objects of the standard library, such as a logger, lead to the whole program and are not looked into."""


class HeldCode:
    """The code that a plugin object refers to. Code in no file, or an inner pass without a key, is an error."""

    def __init__(self, plugin: object) -> None:
        self.modules: set[str] = set()
        """The modules that define the passes, the functions and the other callables."""
        self.data_modules: set[str] = set()
        """The modules that define the other objects. An installed library among these counts by its version."""
        self._placed: list[tuple[object, ...]] = []
        self._seen: dict[int, tuple[object, int]] = {}
        self._pending: deque[tuple[object, int, bool]] = deque([(plugin, 0, False)])
        while self._pending:
            self._visit(*self._pending.popleft())

    def identity(self) -> object:
        """Return which code is held in which place, since the same passes in another order give another result."""
        return self._placed

    def _visit(self, thing: object, place: int, is_within_data: bool) -> None:
        """Record the code of `thing`, and queue its members. `place` is a hash of the path from the plugin to it."""
        kind, is_plugin = type(thing), _is_plugin(thing)
        if id(thing) in self._seen:
            if place != _ANYWHERE and (is_plugin or callable(thing)):
                self._placed.append((place, self._seen[id(thing)][1]))
            return
        self._seen[id(thing)] = thing, place
        if is_plugin:
            is_within_data = False
            if place:  # the caller asks for the outermost one's key, which an extension's kernel need not have
                self._placed.append((place, own_key(thing)))
        members: _Members = ()
        if issubclass(kind, types.ModuleType):
            self._note(place, thing.__name__, "", is_data=not is_plugin)  # type: ignore[attr-defined]
        elif isinstance(thing, types.FunctionType):
            self._note(place, _module_of(thing), (thing.__qualname__, thing.__code__.co_firstlineno), is_within_data)
            self._hold(_global_data(thing), place, is_within_data=True)
            members = _function_members(thing)
        elif isinstance(thing, type):
            self._note(place, thing.__module__, thing.__qualname__, is_within_data)
            # A class of the calling script may be a copy that was sent to a worker, which only its methods reveal.
            if not _is_standard(thing.__module__) and (not is_within_data or thing.__module__ == "__main__"):
                members = _class_members(thing)
        elif is_plugin or callable(thing):
            if isinstance(name := getattr(thing, "__name__", None), str):  # all that tells compiled functions apart
                self._placed.append((place, name))
            members = [("class", kind), *_object_members(thing)]
        elif _package(kind.__module__) not in LIBRARIES:  # whose data, such as a model, is large and holds no code
            # These classes count wherever they are held, so that a pass that collects records keeps its key.
            classes = [base for base in kind.__mro__ if not _is_standard(base.__module__)]
            self._pending.extend((base, _ANYWHERE, True) for base in classes)
            members, is_within_data = _object_members(thing), is_within_data or bool(classes)
        self._hold(members, place, is_within_data=is_within_data)

    def _note(self, place: int, module: str, name: object, is_data: bool) -> None:
        self._placed.append((place, module, name))
        (self.data_modules if is_data else self.modules).add(module)

    def _hold(self, members: _Members, place: int, *, is_within_data: bool) -> None:
        for label, member in members:
            if type(member) not in _SCALARS:
                self._pending.append((member, xxhash.xxh3_64_intdigest(ascii(label).encode(), place), is_within_data))


def _is_plugin(thing: object) -> bool:
    """Return True for a pass or a host kernel, without running any of the object's code."""
    if isinstance(thing, type) or (_is_standard(type(thing).__module__) and not _is_namespace(thing)):
        return False
    run, name, key = (inspect.getattr_static(thing, each, None) for each in ("run", "name", "cache_key"))
    return run is not None and (name is not None or key is not None)


def _is_namespace(thing: object) -> bool:
    return type(thing) in (types.SimpleNamespace, types.ModuleType)


def _module_of(function: types.FunctionType) -> str:
    name: str = function.__globals__.get("__name__", "")
    # Code from exec(), or a copy that was pickled to a worker, has globals that are no module's.
    if getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__:
        raise UnknownIdentityError(f"the code of {function.__qualname__} is in no file that this process has imported")
    return name


def _function_members(function: types.FunctionType) -> _Members:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not set yet
            yield name, cell.cell_contents
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    yield from vars(function).items()


def _global_data(function: types.FunctionType) -> _Members:
    """Yield the global data that a function reads, such as a list of passes. Global code is found by its imports."""
    module = _module_of(function)
    if _is_standard(module) or _package(module) in ("fnopt", *LIBRARIES):
        return
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        if not issubclass(type(value), type | types.FunctionType | types.ModuleType):
            yield f"global {name}", value


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _class_members(kind: type) -> _Members:
    yield from enumerate(kind.__bases__)
    yield from ((name, value) for name, value in list(vars(kind).items()) if callable(value) or name[:2] != "__")


def _object_members(thing: Any) -> _Members:
    kind = type(thing)
    if issubclass(kind, dict | types.MappingProxyType):
        for index, (key, value) in enumerate(list(thing.items())):
            yield from (((index, "key"), key), (key if type(key) in _SCALARS else index, value))
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        yield from enumerate(list(thing))
    elif issubclass(kind, weakref.ref):
        yield "target", thing()
    elif _is_standard(kind.__module__) and kind is not types.SimpleNamespace:
        yield from enumerate(_standard_members(thing))
        return
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(thing, "__dict__").items())
    for base in kind.__mro__:
        for name, slot in list(vars(base).items()):
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    yield name, slot.__get__(thing)


def _standard_members(thing: Any) -> list[object]:
    """Return what a method, partial, property or iterator refers to, which `vars` does not show."""
    if hasattr(thing, "cache_info"):  # what functools.cache has stored changes from call to call
        return [thing.__wrapped__]
    if isinstance(thing, types.FrameType | types.TracebackType):
        return []
    return gc.get_referents(thing) if callable(thing) or type(thing).__module__ in _CONTAINER_MODULES else []


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_standard(module: str) -> bool:
    return _package(module) in sys.stdlib_module_names
