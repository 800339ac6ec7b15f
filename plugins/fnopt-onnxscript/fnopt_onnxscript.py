"""ONNX Script's optimizer as an fnopt pass."""

from __future__ import annotations

import inspect
import threading
from typing import TYPE_CHECKING, Any

import fnopt

if TYPE_CHECKING:
    import onnx_ir as ir

_one_at_a_time = threading.Lock()  # ONNX Script's rules are global, and hold the state of a match


def optimize(model: ir.Model, **options: Any) -> None:
    import onnxscript.optimizer  # not needed when the result is in the cache

    _, *known = inspect.signature(onnxscript.optimizer.optimize).parameters
    fnopt.check_options(options, known)
    with _one_at_a_time:
        onnxscript.optimizer.optimize(model, **options)


@fnopt.hookimpl
def fnopt_pass() -> fnopt.Pass:
    return fnopt.ir_pass("onnxscript", optimize, cache_key="")
