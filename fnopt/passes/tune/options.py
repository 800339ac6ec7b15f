"""The options of `tune`. Any others go to the standard pass, with whose work it begins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    goal: Literal["speed", "size"] = "speed"
    precision: Literal["int8", "float16", "float32"] = "int8"
    """The lowest precision that layers may compute in."""
    cpu: Literal["any", "this"] = "any"
    """With "this", the weights use all of int8, which x86 CPUs without VNNI get wrong."""
