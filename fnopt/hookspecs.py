"""The hooks that plugin packages implement. docs/hooks.md has an example of each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from fnopt.cache.interface import Cache
    from fnopt.context import Pass
    from fnopt.rewrite.rule import Rule
    from fnopt.runtime.host import HostKernel
    from fnopt.runtime.vendor import Runtime

PROJECT = "fnopt"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def fnopt_pass() -> Pass:  # type: ignore[empty-body]
    """Return the pass that this entry point of the group `fnopt.passes` stands for."""


@hookspec
def fnopt_rules() -> Iterable[Rule]:  # type: ignore[empty-body]
    """Return the rules that this extension adds to the standard pass."""


@hookspec
def fnopt_host_kernels() -> Iterable[HostKernel]:  # type: ignore[empty-body]
    """Return the host kernels that this extension adds."""


@hookspec
def fnopt_cache_factory(url: str) -> Cache | None:
    """Return a cache for the URL in FNOPT_CACHE_DIR, or None if its scheme is not this extension's."""


@hookspec
def fnopt_runtimes() -> Iterable[Runtime]:  # type: ignore[empty-body]
    """Return the runtimes that this extension adds."""


HOOKS = tuple(name for name in dir() if name.startswith("fnopt_"))
