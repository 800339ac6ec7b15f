"""The result of planning, from which an executable is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fnopt.runtime.interface import Interface


@dataclass(frozen=True)
class Placement:
    """Where one node runs, and why."""

    node: str
    op: str
    where: Literal["onnxruntime", "host kernel", "interpreter"]
    reason: str
    session: int | None = None
    """The number of its session of ONNX Runtime."""


@dataclass(frozen=True)
class Plan:
    """How a model runs: as one session of ONNX Runtime, or else as a program of steps."""

    interface: Interface
    placement: list[Placement]
    session: Any = None
    program: Callable[[Sequence[int], Mapping[str, Any]], list[Any]] | None = None
    """Runs the model, given the indices of the wanted outputs and a checked feed."""
