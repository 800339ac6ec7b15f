"""Optimize ONNX models through one pluggable, timed pass."""

from importlib import import_module
from typing import TYPE_CHECKING

from fnopt.context import Pass, PassContext
from fnopt.errors import (
    AmbiguousPassError,
    CompileError,
    Error,
    InputError,
    ModelError,
    PassAlreadyRegisteredError,
    PassError,
    PassSkippedWarning,
    PluginError,
    RunError,
    SaveError,
    UnknownPassError,
    UsageError,
    VerificationError,
)
from fnopt.hookspecs import hookimpl
from fnopt.registry import PassRegistry, global_registry

if TYPE_CHECKING:
    from fnopt.pipeline.compiling import compile
    from fnopt.pipeline.optimizing import optimize
    from fnopt.pipeline.report import Report
    from fnopt.pipeline.result import Result
    from fnopt.pipeline.verifying import verify_models
    from fnopt.runtime.executable import Executable, InterpreterExecutable
    from fnopt.runtime.host import HostKernel, TensorSpec, host_kernel
    from fnopt.runtime.values import shape_size_bytes
    from fnopt.verify.outcome import Verification

__all__ = [
    "AmbiguousPassError",
    "CompileError",
    "Error",
    "Executable",
    "HostKernel",
    "InputError",
    "InterpreterExecutable",
    "ModelError",
    "Pass",
    "PassAlreadyRegisteredError",
    "PassContext",
    "PassError",
    "PassRegistry",
    "PassSkippedWarning",
    "PluginError",
    "Report",
    "Result",
    "RunError",
    "SaveError",
    "TensorSpec",
    "UnknownPassError",
    "UsageError",
    "Verification",
    "VerificationError",
    "compile",
    "global_registry",
    "hookimpl",
    "host_kernel",
    "optimize",
    "shape_size_bytes",
    "verify_models",
]

# These need onnx, which a process that only scrapes metrics or prints help should not pay for.
_LAZY = {
    "verify_models": "fnopt.pipeline.verifying",
    "Verification": "fnopt.verify.outcome",
    "compile": "fnopt.pipeline.compiling",
    "Executable": "fnopt.runtime.executable",
    "InterpreterExecutable": "fnopt.runtime.executable",
    "HostKernel": "fnopt.runtime.host",
    "TensorSpec": "fnopt.runtime.host",
    "host_kernel": "fnopt.runtime.host",
    "shape_size_bytes": "fnopt.runtime.values",
    "optimize": "fnopt.pipeline.optimizing",
    "Report": "fnopt.pipeline.report",
    "Result": "fnopt.pipeline.result",
}

if not TYPE_CHECKING:  # a visible __getattr__ would make type checkers accept misspelled names

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'fnopt' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
