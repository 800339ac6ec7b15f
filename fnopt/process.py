"""Process-wide settings for the command and its workers. Calls of the library never change these."""

from __future__ import annotations

import atexit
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


class _Terminated(BaseException):
    """Raised on SIGTERM. It is not a SystemExit, which inside a pass would count as that pass's failure."""


def own_the_process() -> None:
    sys.meta_path.insert(0, _DeferringFinder())
    gc.set_threshold(2_000_000)  # imports and graphs make many objects, and little garbage
    atexit.register(_skip_the_last_collection)


def expect_finalizers() -> None:
    """Keep the garbage collection at exit, which a plugin may need to close its files or free native objects."""
    atexit.unregister(_skip_the_last_collection)


def _skip_the_last_collection() -> None:
    """Skip the garbage collection at exit, which would walk a large graph just before the process ends."""
    gc.freeze()


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that half-written files are removed."""

    def unwind(*_: object) -> None:
        raise _Terminated

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    except _Terminated:
        sys.exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
