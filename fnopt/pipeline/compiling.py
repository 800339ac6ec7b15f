"""Optimizing a model and making it ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fnopt.context import PassContext
from fnopt.errors import UsageError, listing
from fnopt.model.load import ModelLike
from fnopt.pipeline.optimizing import optimize
from fnopt.pipeline.report import Report
from fnopt.runtime.executable import Executable
from fnopt.runtime.host import HostKernel, gather_host_kernels
from fnopt.runtime.interpreter import Setting


class CompiledExecutable(Executable):
    def __init__(self, setting: Setting, report: Report) -> None:
        super().__init__(setting)
        self.model = setting.model
        self.report = report
        """What the pass did."""


def compile(
    model: ModelLike,
    *,
    devices: Sequence[str] = ("cpu",),
    jit_level: int = 2,
    host_kernels: Iterable[HostKernel | type[HostKernel]] = (),
    **keywords: Any,
) -> CompiledExecutable:
    """Run the registered pass, then place the nodes. It takes the keywords of `optimize`."""
    devices, kernels = PassContext(devices, jit_level).devices, gather_host_kernels(host_kernels)
    sessions = None
    if jit_level:
        from fnopt.runtime.sessions import Sessions  # level 0 does without ONNX Runtime

        sessions = Sessions(devices, jit_level)
    elif others := [device for device in devices if device not in ("cpu", "cpu:0")]:
        raise UsageError(f"jit_level=0 interprets on the CPU, and cannot use {listing(others)}")
    keywords.setdefault("trust_host_kernels", True)  # as each of their results is checked against what they declare
    result = optimize(model, devices=devices, jit_level=jit_level, host_kernels=kernels.values(), **keywords)
    return CompiledExecutable(Setting(result.model, kernels, sessions, result.control_rets), result.report)
