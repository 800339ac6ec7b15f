"""The hooks that plugin packages implement."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

from fnopt.context import Pass

if TYPE_CHECKING:
    from fnopt.runtime.host import HostKernel

PROJECT = "fnopt"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def fnopt_pass() -> Pass:  # type: ignore[empty-body]
    """Return the pass that this entry point of the group `fnopt.passes` stands for."""


@hookspec
def fnopt_host_kernels() -> Iterable[HostKernel]:  # type: ignore[empty-body]
    """Return the host kernels that this entry point of the group `fnopt.extensions` adds."""
