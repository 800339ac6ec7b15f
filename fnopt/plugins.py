"""Finding a pass among the installed packages."""

from importlib.metadata import EntryPoint, entry_points

import pluggy

from fnopt import hookspecs
from fnopt.context import Pass
from fnopt.errors import AmbiguousPassError, PluginError, UnknownPassError, listing, summary

PASS_GROUP = "fnopt.passes"
NO_PASS = "none"


def load_pass(name: str) -> Pass:
    """Import the one entry point called `name`, and ask it for its pass."""
    entry_point = _find(name)
    origin = f"the pass {name!r} of the package {_package(entry_point)!r}"
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(entry_point.load(), name)
        manager.check_pending()
        offered = manager.hook.fnopt_pass()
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
