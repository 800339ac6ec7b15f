"""What each kind of entry depends on. Whatever is left out here is a stale hit, and so a wrong result."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable

from fnopt import plugins
from fnopt.cache.code import UnknownIdentityError, code_digest, definitions_behind
from fnopt.cache.content import Content
from fnopt.cache.keys import cpu, key_of, own_key
from fnopt.pipeline.request import Request
from fnopt.runtime.host import HostKernel, host_kernels_of


class Keys:
    """A key is None where the identity of something that it must cover cannot be established."""

    def __init__(self, request: Request) -> None:
        """Raises UnknownIdentityError if nothing of this request can be cached."""
        self._request, registry, context = request, request.registry, request.context()
        entry_points = [*plugins.extensions(), *filter(None, [registry.entry_point])]
        definitions = definitions_behind(registry.held)
        self._modules = {*(each.module for each in entry_points), *(module for module, _ in definitions)}
        self._settings = key_of(
            registry.held and (registry.pass_name, own_key(registry.held), definitions),
            [(each.name, each.value) for each in entry_points],
            vars(request.changes),
            sorted(context.options.items()),
            (context.devices, context.jit_level, context.control_rets, context.host_ops),
            self._kernels(context.trusted_kernels.values()),
            code_digest(self._modules),
        )

    def graph(self, content: Content) -> str:
        return key_of("graph", content.digest, self._settings)

    def verdict(self, graph: str, checksum: str) -> str | None:
        """A pass need not give the same graph each time, so a verdict is about the one with this checksum."""
        return self._checks and key_of("verdict", graph, checksum, self._checks)

    def executable(self, graph: str) -> str | None:
        is_known = self._request.checks is None or self._checks
        return key_of("executable", graph, self._checks, cpu()) if is_known else None

    def sessions(self, graph: str, checksum: str) -> str:
        """The part that all the sessions of one graph share. The graph's key has the devices and the JIT level."""
        return key_of("sessions", graph, checksum, cpu())

    def is_current(self) -> bool:
        """Whether the code is still as it was. A pass may have imported some of it only as it ran."""
        with contextlib.suppress(UnknownIdentityError):
            return bool(code_digest(self._modules))
        return False

    @functools.cached_property
    def _checks(self) -> str | None:
        checks = self._request.checks
        with contextlib.suppress(UnknownIdentityError):
            return key_of(vars(checks), self._kernels(self._request.kernels.values())) if checks else None
        return None

    def _kernels(self, kernels: Iterable[HostKernel]) -> list[object]:
        """An extension's kernels are made by its code alone. The caller's may hold anything, and need a key."""
        installed = {id(kernel) for each in plugins.extensions() for kernel in host_kernels_of(each)}
        return [
            (kernel.domain, kernel.op_type, kernel.cache_key())
            if id(kernel) in installed
            else (kernel.domain, kernel.op_type, own_key(kernel), *_code(kernel))
            for kernel in kernels
        ]


def _code(kernel: HostKernel) -> tuple[object, str]:
    definitions = definitions_behind(kernel)
    return definitions, code_digest(module for module, _ in definitions)
