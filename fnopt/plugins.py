"""Finding passes and extensions among the installed packages."""

import functools
import os
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from fnopt import hookspecs
from fnopt.context import Pass
from fnopt.errors import AmbiguousPassError, PluginError, UnknownPassError, listing, summary

PASS_GROUP = "fnopt.passes"
EXTENSION_GROUP = "fnopt.extensions"
NO_PASS = "none"
SKIP_EXTENSIONS = "FNOPT_SKIP_EXTENSIONS"


def load_pass(name: str) -> Pass:
    """Import the one entry point called `name`, and ask it for its pass."""
    entry_point = _find(name)
    origin = f"the pass {name!r} of the package {_package(entry_point)!r}"
    try:
        offered = _hooks_of(entry_point).fnopt_pass()
    except Exception as error:
        raise PluginError(f"{origin} failed to load: {summary(error)}") from error
    if not offered:
        raise PluginError(
            f"{origin} is missing: {entry_point.value} needs an @fnopt.hookimpl fnopt_pass() to return it"
        )
    found = require_pass(offered[0], origin)
    if found.name != name:
        raise PluginError(f"{origin} calls itself {found.name!r}: give the pass and its entry point the same name")
    return found


def require_pass(candidate: Pass, origin: str) -> Pass:
    """Check at once what would otherwise fail in the middle of a job."""
    if isinstance(candidate, type):
        raise PluginError(f"{origin} is the class {candidate.__name__}: give an instance of it")
    name = getattr(candidate, "name", None)
    if not (isinstance(name, str) and name and callable(getattr(candidate, "run", None))):
        raise PluginError(f"{origin} is not a pass: it needs a `name` string and a `run(model, context)` method")
    return candidate


def extension_results(hook: str) -> list[tuple[str, Any]]:
    """Each item that the installed extensions return from `hook`, with the name of its extension."""
    skipped = os.environ.get(SKIP_EXTENSIONS, "").replace(",", " ").split()
    installed = () if "all" in skipped else _extensions()
    return [(each.name, item) for each in installed if each.name not in skipped for item in _ask(each, hook)]


@functools.cache
def _extensions() -> list[EntryPoint]:
    return sorted(entry_points(group=EXTENSION_GROUP), key=lambda entry_point: entry_point.name)


@functools.cache
def _ask(extension: EntryPoint, hook: str) -> list[Any]:
    try:
        return [item for items in getattr(_hooks_of(extension), hook)() for item in items]
    except Exception as error:
        raise PluginError(
            f"the extension {extension.name!r} of the package {_package(extension)!r} failed to load: "
            f"{summary(error)}; {SKIP_EXTENSIONS}={extension.name} skips it"
        ) from error


def _hooks_of(entry_point: EntryPoint) -> pluggy.HookRelay:
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    manager.register(entry_point.load(), entry_point.name)
    manager.check_pending()
    return manager.hook


def _find(name: str) -> EntryPoint:
    # pluggy's own scan would silently take the first of two packages that claim a name.
    installed = entry_points(group=PASS_GROUP)
    claims = list(installed.select(name=name))
    if not claims:
        raise UnknownPassError(
            f"no pass is called {name!r}; choose from {listing(sorted({*installed.names, NO_PASS}))}"
        )
    if len(claims) > 1:
        packages = listing(sorted(map(_package, claims)))
        raise AmbiguousPassError(f"the packages {packages} each have a pass called {name!r}: keep only one installed")
    return claims[0]


def _package(entry_point: EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.module
