"""What planning leaves for an executable."""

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
    """It has one session of ONNX Runtime for the whole model, or else a program."""

    interface: Interface
    placement: list[Placement]
    session: Any = None
    program: Callable[[Sequence[int], Mapping[str, Any]], list[Any]] | None = None
    """Takes the places of the outputs that are wanted, and checked arguments."""
