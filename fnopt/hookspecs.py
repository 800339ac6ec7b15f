"""The hooks that plugin packages implement."""

import pluggy

from fnopt.context import Pass

PROJECT = "fnopt"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def fnopt_pass() -> Pass:  # type: ignore[empty-body]
    """Return the pass that this entry point of the group `fnopt.passes` stands for."""
