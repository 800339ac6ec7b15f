"""Optimize ONNX models through one pluggable, timed pass."""

from importlib import import_module
from typing import TYPE_CHECKING

from fnopt.context import Pass, PassContext
from fnopt.errors import (
    AmbiguousPassError,
    Error,
    ModelError,
    PassAlreadyRegisteredError,
    PassError,
    PassSkippedWarning,
    PluginError,
    SaveError,
    UnknownPassError,
    UsageError,
)
from fnopt.hookspecs import hookimpl
from fnopt.registry import PassRegistry, global_registry

if TYPE_CHECKING:
    from fnopt.pipeline.optimizing import optimize
    from fnopt.pipeline.report import Report
    from fnopt.pipeline.result import Result

__all__ = [
    "AmbiguousPassError",
    "Error",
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
    "SaveError",
    "UnknownPassError",
    "UsageError",
    "global_registry",
    "hookimpl",
    "optimize",
]

# These need onnx, which a process that only scrapes metrics or prints help should not pay for.
_LAZY = {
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
