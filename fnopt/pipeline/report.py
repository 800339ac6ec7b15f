"""What an optimization did."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fnopt.model.save import Saved
from fnopt.model.walk import Contents
from fnopt.verify.outcome import Verification


@dataclass(frozen=True)
class Census:
    """A model in numbers, with its subgraphs and functions. Constant nodes count as weights, not as nodes."""

    nodes: int
    operators: dict[str, int]
    opset: int | None

    @classmethod
    def of(cls, model: ir.Model) -> Census:
        counts = Counter(f"{n.domain}.{n.op_type}" if n.domain else n.op_type for n in Contents(model).nodes)
        del counts["Constant"]
        return cls(counts.total(), dict(counts.most_common()), model.opset_imports.get(""))


@dataclass
class Report:
    source: str
    source_bytes: int | None
    """The size of the source's files, if it came from a file."""
    pass_name: str | None
    before: Census
    after: Census
    pass_seconds: float
    rule_hits: dict[str, int]
    notes: list[str]
    control_rets: list[str]
    control_rets_updated: bool
    """Whether the pass changed the list of control nodes."""
    verification: Verification | None
    """None if it was turned off."""
    seconds: float = 0
    """The whole job, and then saving."""
    pass_error: str | None = None
    """Why the model is not optimized, under `on_error="keep"`."""
    saved: Saved | None = None
    """The files of the latest save."""

    def to_dict(self) -> dict[str, Any]:
        """In the types that JSON has."""
        return dataclasses.asdict(
            self, dict_factory=lambda pairs: {key: _plain(value) for key, value in pairs if key != "feed"}
        )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
