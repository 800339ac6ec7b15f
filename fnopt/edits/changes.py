"""The edits that a caller asks for. This module imports no onnx, since the cache may have the answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

InputShape: TypeAlias = Sequence[int | str | None]
"""None or -1 leaves a dimension as it is, and a string names a dynamic one."""


@dataclass(frozen=True)
class Changes:
    """The user's edits, which apply before any pass."""

    input_shapes: Mapping[str, InputShape] = field(default_factory=dict)
    """By input. The name "" stands for the only input."""
    dims: Mapping[str, int] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    freeze_defaults: bool = False
    opset: int | None = None
    exact_opset: bool = False
