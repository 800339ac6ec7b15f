"""Finding the runtimes that the installed extensions supply."""

from __future__ import annotations

from fnopt import plugins
from fnopt.errors import PluginError, UsageError, listing
from fnopt.runtime.vendor import AUTO, DEFAULT_RUNTIME, Runtime


def installed_runtimes() -> dict[str, Runtime]:
    found: dict[str, Runtime] = {}
    for extension in plugins.extensions():
        for runtime in plugins.offers(extension, "fnopt_runtimes"):
            name = getattr(runtime, "name", None)
            if not (isinstance(runtime, Runtime) and isinstance(name, str)):
                raise plugins.broken(extension, PluginError(f"{runtime!r} is no fnopt.Runtime with a name"))
            if name in (DEFAULT_RUNTIME, AUTO, *found):
                raise plugins.broken(extension, PluginError(f"the name {name!r} of its runtime is taken"))
            found[name] = runtime
    return found


def find_runtime(choice: str | Runtime) -> Runtime | None:
    """Return the runtime that the keyword names, or None for ONNX Runtime and for `auto`."""
    if isinstance(choice, Runtime):
        return choice
    if choice in (DEFAULT_RUNTIME, AUTO):
        return None
    if not isinstance(choice, str) or choice not in installed_runtimes():
        names = listing((DEFAULT_RUNTIME, *installed_runtimes(), AUTO))
        raise UsageError(f"the runtime {choice!r} is not installed; the choices are {names}")
    return installed_runtimes()[choice]
