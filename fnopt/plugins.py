"""Finding passes and extensions among the installed packages."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Any

import pluggy

from fnopt import hookspecs
from fnopt.context import Pass
from fnopt.errors import AmbiguousPassError, PluginError, UnknownPassError, listing, summary
from fnopt.process import expect_finalizers

PASS_GROUP = "fnopt.passes"
EXTENSION_GROUP = "fnopt.extensions"
NO_PASS = "none"
SKIP_EXTENSIONS = "FNOPT_SKIP_EXTENSIONS"


def installed(group: str) -> list[EntryPoint]:
    """Return a group's entry points, sorted by name, without importing them."""
    return _scan(group, tuple(sys.path))


def find_pass(name: str) -> EntryPoint:
    # pluggy's own scan would silently take the first of two packages that claim a name.
    if not any(each.name == name for each in installed(PASS_GROUP)):
        _scan.cache_clear()  # it may have been installed since
        _entry_points.cache_clear()
    claims = [each for each in installed(PASS_GROUP) if each.name == name]
    if not claims:
        known = sorted({NO_PASS, *(each.name for each in installed(PASS_GROUP))})
        raise UnknownPassError(f"no pass is called {name!r}; choose from {listing(known)}")
    if len(claims) > 1:
        packages = listing(sorted(map(package_of, claims)))
        raise AmbiguousPassError(f"the packages {packages} each have a pass called {name!r}: keep only one installed")
    return claims[0]


def load_pass(entry_point: EntryPoint) -> Pass:
    """Import this one entry point, and ask it for its pass."""
    with blaming(entry_point):
        offered = hooks_of(entry_point).fnopt_pass()
        if not offered:
            raise PluginError(f"{entry_point.value} needs an @fnopt.hookimpl fnopt_pass() that returns the pass")
        found = require_pass(offered[0], "what fnopt_pass() returns")
        if found.name != entry_point.name:
            raise PluginError(f"it calls itself {found.name!r}: give the pass and its entry point the same name")
    return found


def require_pass(candidate: Pass, origin: str) -> Pass:
    """Raise PluginError unless `candidate` is a pass, so that it does not fail in the middle of a job."""
    if isinstance(candidate, type):
        raise PluginError(f"{origin} is the class {candidate.__name__}: give an instance of it")
    name = getattr(candidate, "name", None)
    if not (isinstance(name, str) and name and callable(getattr(candidate, "run", None))):
        raise PluginError(
            f"{origin} is a {type(candidate).__name__}, not a pass: give it a `name` string and a "
            "`run(model, context)` method, or wrap it with fnopt.ir_pass or fnopt.proto_pass"
        )
    return candidate


def extensions() -> list[EntryPoint]:
    """Return the extensions that are installed and not switched off."""
    skipped = os.environ.get(SKIP_EXTENSIONS, "").replace(",", " ").split()
    return [] if "all" in skipped else [each for each in installed(EXTENSION_GROUP) if each.name not in skipped]


@functools.cache
def offers(extension: EntryPoint, hook: str) -> list[Any]:
    """Call an extension's hook that returns a list, and return the items."""
    with blaming(extension):
        results = getattr(hooks_of(extension), hook)()
        if not all(isinstance(result, Iterable) for result in results):
            raise PluginError(f"{hook}() must return a list")
        return [item for result in results for item in result]


@functools.cache
def hooks_of(entry_point: EntryPoint) -> pluggy.HookRelay:
    if entry_point.module.partition(".")[0] != "fnopt":
        expect_finalizers()
    plugin, manager = entry_point.load(), pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    marked = [caller.name for caller in manager.get_hookcallers(plugin) or ()]
    if unknown := [name for name in marked if name not in hookspecs.HOOKS]:
        raise PluginError(f"it has the unknown hook {listing(unknown)}: rename it to one of {listing(hookspecs.HOOKS)}")
    if unmarked := [name for name in hookspecs.HOOKS if hasattr(plugin, name) and name not in marked]:
        raise PluginError(f"its hook {listing(unmarked)} needs the decorator @fnopt.hookimpl")
    if entry_point.group == EXTENSION_GROUP and set(marked) <= {"fnopt_pass"}:
        raise PluginError(f"{entry_point.value} has no hook for an extension; list a pass in the group {PASS_GROUP}")
    return manager.hook


@contextlib.contextmanager
def blaming(entry_point: EntryPoint) -> Iterator[None]:
    """Turn any failure of a plugin's code into a PluginError that names its package and a remedy."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise broken(entry_point, error) from error


def broken(entry_point: EntryPoint, error: BaseException) -> PluginError:
    parts = [summary(error)]
    if isinstance(error, ImportError):
        parts.append(f"reinstall {package_of(entry_point)} with its dependencies")
    if entry_point.group == EXTENSION_GROUP:
        parts.append(f"{SKIP_EXTENSIONS}={entry_point.name} skips it")
    elif not isinstance(error, PluginError):
        parts.append("--pass or FNOPT_PASS chooses another pass")
    return PluginError(f"{describe(entry_point)} is broken: {'; '.join(parts)}")


def describe(entry_point: EntryPoint) -> str:
    kind = "extension" if entry_point.group == EXTENSION_GROUP else "pass"
    return f"the {kind} {entry_point.name!r} of the package {package_of(entry_point)!r}"


def package_of(entry_point: EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.module


@functools.cache
def _scan(group: str, path: tuple[str, ...]) -> list[EntryPoint]:
    return sorted(_entry_points(path).select(group=group), key=lambda entry_point: entry_point.name)


@functools.cache
def _entry_points(_path: tuple[str, ...]) -> EntryPoints:
    """Reading every package's metadata is slow, so it is done once for all groups."""
    return entry_points()  # type: ignore[return-value]
