"""The result of planning, from which an executable is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from fnopt.runtime.interface import Interface, ModelMeta

present_run_options: ContextVar[Any] = ContextVar("present_run_options", default=None)
"""The caller's `onnxruntime.RunOptions`, for each session of the present run."""


@dataclass(frozen=True)
class Placement:
    """Where one node runs, and why."""

    node: str
    op: str
    where: str
    """It is "onnxruntime", "host kernel", "interpreter", or the name of a plugin's runtime."""
    reason: str
    session: int | None = None
    """The number of its session of ONNX Runtime."""


@dataclass(frozen=True)
class Plan:
    """How a model runs: as one session of ONNX Runtime, or else as a program of steps."""

    interface: Interface
    meta: ModelMeta
    placement: list[Placement]
    sessions: list[Any]
    program: Callable[[Sequence[int], Mapping[str, Any]], list[Any]] | None = None
    """Runs the model, given the indices of the wanted outputs and a checked feed."""

    @property
    def session(self) -> Any:
        """The session that runs the whole model, or None."""
        return None if self.program else self.sessions[0]
