"""The settings that a caller gives for sessions. This module imports no ONNX Runtime, which some jobs do without."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fnopt.errors import UsageError

if TYPE_CHECKING:
    from fnopt.runtime.ort.providers import Provider

LibraryPaths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class SessionSettings:
    sess_options: Any = None
    """The caller's `onnxruntime.SessionOptions`."""
    providers: Sequence[Provider] | None = None
    """The caller's providers that this build has. Unlike a device, one that fails to start is passed over."""
    threads: int | None = None
    custom_ops: Sequence[Path] = ()

    @classmethod
    def of(
        cls,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        threads: int | None = None,
        custom_ops: LibraryPaths = (),
    ) -> SessionSettings:
        """Check the keywords of these names."""
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise UsageError(f"threads must be a whole number from 1 up, not {threads!r}")
        paths = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
        libraries = [Path(each).absolute() for each in paths]
        if sess_options is None and not (providers or provider_options or libraries):
            return cls(threads=threads)
        if sess_options is not None and (threads or libraries):
            raise UsageError("with sess_options, set the threads and register the libraries of operators there")
        from fnopt.runtime.ort import providers as known
        from fnopt.runtime.ort.options import check_libraries, check_session_options

        check_session_options(sess_options)
        check_libraries(libraries)
        return cls(sess_options, known.available(providers, provider_options), threads, libraries)

    @contextlib.contextmanager
    def lending_operators(self) -> Iterator[None]:
        """Within the block, the sessions of the pass and of the verifier know the caller's custom operators too."""
        has_any = self.sess_options is not None or self.custom_ops
        token = operator_sources.set(self if has_any else operator_sources.get())
        try:
            yield
        finally:
            operator_sources.reset(token)


DEFAULT_SETTINGS = SessionSettings()
operator_sources = ContextVar("operator_sources", default=DEFAULT_SETTINGS)
"""The settings of the present job, if they may bring custom operators."""
