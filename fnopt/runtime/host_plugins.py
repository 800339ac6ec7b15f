"""Collecting a job's host kernels from its caller and from the installed extensions."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from importlib.metadata import EntryPoint

from fnopt import plugins
from fnopt.errors import PluginError, UsageError
from fnopt.runtime.host import HostKernel, Operator


def gather_host_kernels(given: Iterable[HostKernel | type[HostKernel]]) -> dict[Operator, HostKernel]:
    """Return the host kernels of the installed extensions, overridden by those given."""
    own: dict[Operator, HostKernel] = {}
    for kernel in map(_instance, [given] if isinstance(given, HostKernel | type) else given):
        if own.setdefault(_operator(kernel), kernel) is not kernel:
            raise UsageError(f"two host kernels are given for {_operator(kernel)}")
    installed: dict[Operator, HostKernel] = {}
    owners: dict[Operator, str] = {}
    for extension in plugins.extensions():
        for kernel in host_kernels_of(extension):
            operator = _operator(kernel)
            if operator in owners and operator not in own:
                raise plugins.broken(extension, PluginError(f"{owners[operator]!r} has a kernel for {operator} too"))
            installed[operator], owners[operator] = kernel, extension.name
    return installed | own


@functools.cache
def host_kernels_of(extension: EntryPoint) -> list[HostKernel]:
    offered = plugins.offers(extension, "fnopt_host_kernels")
    with plugins.blaming(extension):
        return [_instance(kernel) for kernel in offered]


def _instance(given: object) -> HostKernel:
    kernel = given() if isinstance(given, type) and issubclass(given, HostKernel) else given
    if not isinstance(kernel, HostKernel) or not kernel.op_type or type(kernel).run is HostKernel.run:
        raise UsageError(f"{given!r} is no host kernel: use @fnopt.host_kernel, or a HostKernel with op_type and run")
    return kernel


def _operator(kernel: HostKernel) -> Operator:
    return "" if kernel.domain == "ai.onnx" else kernel.domain, kernel.op_type
