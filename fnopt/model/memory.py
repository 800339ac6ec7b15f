"""Keeping Python's cycle collector out of the way of large graphs."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pause garbage collection. Building a graph makes many objects and little garbage, so it would find none."""
    if not gc.isenabled():  # by the program, or by another thread that will turn it on again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
