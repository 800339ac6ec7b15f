"""What an optimization did."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fnopt.context import NearMiss
from fnopt.model.save import Saved
from fnopt.outcome import Verification

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class NodeCounts:
    """The nodes of a model with its subgraphs and functions. Constant nodes count as weights, not as nodes."""

    nodes: int
    operators: dict[str, int]
    opset: int | None

    @classmethod
    def of(cls, model: ir.Model) -> NodeCounts:
        from fnopt.model.walk import Contents  # a report from the cache needs no onnx

        counts = Counter(f"{n.domain}.{n.op_type}" if n.domain else n.op_type for n in Contents(model).nodes)
        del counts["Constant"]
        return cls(counts.total(), dict(counts.most_common()), model.opset_imports.get(""))


@dataclass(frozen=True)
class StageReport:
    """What one pass of a sequence did, or the only pass."""

    name: str
    seconds: float
    nodes_before: int
    nodes_after: int
    rule_hits: dict[str, int]
    is_lossy: bool = False
    """Whether the pass may have changed results."""


@dataclass(frozen=True)
class RuntimeTrial:
    """What `runtime="auto"` has found of one runtime."""

    name: str
    precision: str | None
    seconds: float | None
    """The time of one run, or None if the runtime cannot be used."""
    problem: str | None = None


@dataclass
class Report:
    source: str
    source_bytes: int | None
    """The size of the source's files, if it came from a file."""
    pass_name: str | None
    before: NodeCounts
    after: NodeCounts
    control_rets: list[str]
    control_rets_updated: bool = False
    """Whether the pass changed the list of control nodes."""
    rule_hits: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    verification: Verification | None = None
    """The verdict, or None if verification was turned off."""
    cached: bool = False
    """Whether the graph came from the cache, so that the pass did not run."""
    pass_seconds: float = 0
    seconds: float = 0
    """The time of the whole job, including saving."""
    pass_error: str | None = None
    """Why the model is not optimized, under `on_error="keep"`."""
    saved: Saved | None = None
    """The files of the latest save."""
    cache_notes: list[str] = field(default_factory=list)
    """Why the job, or a part of it, went without the cache. It is empty if the cache was used throughout."""
    stages: list[StageReport] = field(default_factory=list)
    details: list[dict[str, str | float]] = field(default_factory=list)
    """The rows that the pass has reported, such as one for each layer."""
    near_misses: list[NearMiss] = field(default_factory=list)
    """The patterns that rules have left as they are, and why."""
    runtime: str = "onnxruntime"
    """After `compile`, the runtime that runs the model."""
    precision: str = "float32"
    """The mode of that runtime. Only a quality budget allows another."""
    runtime_check: Verification | None = None
    """For a plugin's runtime, how its results compare with the original's."""
    runtime_trials: list[RuntimeTrial] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in the types that JSON has."""
        return dataclasses.asdict(
            self, dict_factory=lambda pairs: {key: _plain(value) for key, value in pairs if key != "feed"}
        )

    def to_entry(self) -> dict[str, Any]:
        """Return the report for a cache entry, without this job's times, and without paths as a cache may be shared."""
        verification = self.verification and dataclasses.replace(self.verification, seconds=0, cached=True)
        timeless = dataclasses.replace(self, source="", pass_seconds=0, seconds=0, saved=None, cached=True)
        stages = [dataclasses.replace(stage, seconds=0) for stage in self.stages]
        return dataclasses.replace(timeless, verification=verification, cache_notes=[], stages=stages).to_dict()

    @classmethod
    def from_entry(cls, plain: dict[str, Any], source: str, source_bytes: int | None) -> Report:
        parts: dict[str, Any] = {name: NodeCounts(**plain[name]) for name in ("before", "after")}
        parts["verification"] = plain["verification"] and Verification.from_dict(plain["verification"])
        parts["stages"] = [StageReport(**stage) for stage in plain["stages"]]
        parts["near_misses"] = [NearMiss(**each) for each in plain["near_misses"]]
        return dataclasses.replace(cls(**plain | parts), source=source, source_bytes=source_bytes)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
