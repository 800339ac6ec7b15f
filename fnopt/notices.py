"""fnopt's warnings. A worker collects them for its caller, which `warnings.catch_warnings` cannot do among threads."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_collected: ContextVar[list[Warning] | None] = ContextVar("collected", default=None)


def warn(warning: Warning, stacklevel: int = 1) -> None:
    if (collection := _collected.get()) is None:
        warnings.warn(warning, stacklevel=stacklevel + 1)
    else:
        collection.append(warning)


@contextlib.contextmanager
def collected() -> Iterator[list[Warning]]:
    collection: list[Warning] = []
    token = _collected.set(collection)
    try:
        yield collection
    finally:
        _collected.reset(token)
