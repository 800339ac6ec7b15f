"""What only a program that has the process to itself may do, and a library must not."""

from __future__ import annotations

import contextlib
import gc
import importlib.machinery
import importlib.util
import signal
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")
"""onnx_ir imports these for arithmetic on dimensions, which fnopt does not use. They take half of the start-up."""


class _DeferringFinder:
    """Makes the deferred modules load when they are first used, so that a pass that needs them still has them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _DEFERRED else None
        if spec is not None and spec.loader is not None:
            spec.loader = importlib.util.LazyLoader(spec.loader)
        return spec


@contextlib.contextmanager
def own_the_process() -> Iterator[None]:
    sys.meta_path.insert(0, _DeferringFinder())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that half-written files are removed
    gc.set_threshold(2_000_000)  # imports and graphs make many objects, and little garbage
    try:
        yield
    finally:
        gc.freeze()  # spares the last collection, of a graph that the system is about to take back anyway
