"""The protocol of a pass, and the context that it runs in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from fnopt.errors import UsageError

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir

    from fnopt.outcome import Quality
    from fnopt.runtime.host import HostKernel
    from fnopt.runtime.vendor import Runtime

JIT_LEVELS = (0, 1, 2)


class QualityBudget(Protocol):
    """How far a lossy pass may change the results, and the measure that the job will judge it by."""

    ignore_padding: bool
    """True if the user has promised that results at masked positions are never read."""
    kinds: dict[str, str]
    """`classes`, `features`, `values` or `custom`, for each output that is not ignored."""
    floors: dict[str, float]
    """The lowest mean score that is acceptable, for the same outputs."""

    def scores(
        self, feed: Mapping[str, Any], expected: Mapping[str, Any], actual: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        """Compare two models' outputs on one input. Each output gets a score, at most 1, for each row that counts."""

    def accepts(self, model: ir.Model) -> bool:
        """Tell whether `model` keeps the floors on the inputs that are kept back. After three calls it is False."""

    def score(self, model: ir.Model) -> Quality:
        """Run `model` as one session on `context.samples`, and compare its outputs with the original's."""


@dataclass(frozen=True)
class NearMiss:
    """Nodes that a rule has left as they are, for one reason."""

    rule: str
    reason: str
    remedy: str | None
    """The flag or option that would allow the rewrite, if there is one."""
    count: int
    node: str
    """The name of the first of the nodes."""


def ignore_progress(text: str, done: int = 0, total: int = 0) -> None:
    """Show nothing. It is the default wherever a function is told of progress."""


@dataclass
class PassContext:
    """The circumstances of one run of a pass, and the place for what it has to report."""

    devices: Sequence[str] = ("cpu",)
    """Where the model will run: a kind with an optional index, such as `cpu` or `gpu:1`."""
    jit_level: int = 2
    options: Mapping[str, Any] = field(default_factory=dict)
    """The pass's own settings."""
    control_rets: list[str] = field(default_factory=list)
    """Names of nodes that must survive although no output needs them. A pass that renames one edits this list."""
    host_ops: frozenset[tuple[str, str]] = frozenset()
    """The operators, by domain and type, that host kernels override. They need not mean what ONNX says."""
    trusted_kernels: Mapping[tuple[str, str], HostKernel] = field(default_factory=dict)
    """Those of the host kernels whose declared types and shapes the pass may rely on."""
    rule_hits: Counter[str] = field(default_factory=Counter)
    """Filled by the pass: how often each of its rewrites fired."""
    notes: list[str] = field(default_factory=list)
    """Filled by the pass: advice for the user."""
    details: list[dict[str, str | float]] = field(default_factory=list)
    """Filled by the pass: rows for the report, which `--explain` prints as a table."""
    near_misses: list[NearMiss] = field(default_factory=list)
    """Filled by the pass: the patterns that it found and did not rewrite, which `--explain` lists."""
    samples: Sequence[Mapping[str, np.ndarray]] = ()
    """For a lossy pass, the user's real inputs that the job has not kept back. Each access reads one from its file."""
    quality: QualityBudget | None = None
    """For a lossy pass, the budget that its result must keep. It is None if there are no samples."""
    progress: Callable[[str, int, int], None] = ignore_progress
    """Call it with the present step, the work done and the total, to show them on a terminal."""
    keeps_opset: bool = False
    """True if the user has named an opset, which the pass must then not change."""
    runtime: str | Runtime = "onnxruntime"
    """What will run the model. A pass that times candidates gives this to `fnopt.compile`."""
    is_exact: bool = False
    """Set by a lossy pass that has changed no result in this run. The job then verifies that, as for any other pass."""
    shared_graphs: dict[object, Any] | None = field(default=None, repr=False)
    """For the rule engine only: where one stage of a sequence leaves its working graph for the next."""

    def __post_init__(self) -> None:
        if self.jit_level not in JIT_LEVELS:
            raise UsageError(f"jit_level must be 0, 1 or 2, not {self.jit_level!r}")
        self.devices = tuple(names(self.devices))
        for device in self.devices:
            if not re.fullmatch(r"[A-Za-z]\w*(:\d+)?", device):
                raise UsageError(f"{device!r} is not a device: write a kind and an optional index, as in 'gpu:1'")
        self.options = dict(self.options)
        self.control_rets = names(self.control_rets)


class Pass(Protocol):
    """An optimization pass: a name and a run method."""

    @property
    def name(self) -> str: ...

    def run(self, model: ir.Model, context: PassContext) -> ir.Model | None:
        """Return the new model, or None after editing `model` in place."""


def names(given: str | Iterable[str]) -> list[str]:
    """Return the names as a list. A single string is one name, not a sequence of letters."""
    return [given] if isinstance(given, str) else list(given)
