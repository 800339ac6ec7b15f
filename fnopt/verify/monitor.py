"""What a verification watches and steers while a model runs, also inside branches and loops."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fnopt.errors import summary
from fnopt.graph.nodes import Graph, Node
from fnopt.kernels.table import Kernel
from fnopt.limits import MOST_LOOP_GROWTH_BYTES, MOST_LOOP_RUNS
from fnopt.verify.noise import Noise
from fnopt.verify.tolerance import Tolerance
from fnopt.verify.work import Work


@dataclass(frozen=True)
class Failure:
    """Stands in the place of results that could not be computed."""

    cause: str


@dataclass(frozen=True)
class ForcedBranch:
    """A request that an If or a Loop also run the body that its inputs do not choose."""

    label: str | None
    """The name under which the body's results are compared with the other model's. Without one, the other model has
    no such node, and the body must give the same results as the chosen one."""
    outputs: Sequence[int]


@dataclass
class Record:
    """What was seen in the run of one model on one set of inputs."""

    entered: set[Graph] = field(default_factory=set)
    """The bodies that ran to their end."""
    seen: dict[str, Any] = field(default_factory=dict)
    """Inner values that are compared as the outputs are, by a label."""
    left_the_range: bool = False
    """Whether an operation overflowed or underflowed. Only a run with noise looks for that."""
    loop_runs: int = 0
    least_carried: dict[Graph, float] = field(default_factory=lambda: defaultdict(lambda: math.inf))


@dataclass
class Monitor:
    """The state that one model's kernels read and write. A run sets its fields before each call of a kernel."""

    record: Record = field(default_factory=Record)
    noise: Noise | None = None
    work: Work | None = None
    forced_branches: dict[Node, ForcedBranch] = field(default_factory=dict)

    def end_of(self, body: Graph) -> Kernel:
        """Return a kernel that takes the body's results, notes that it has run, and stops a runaway loop."""
        is_loop = body.owner is not None and body.owner.op_type == "Loop"

        def note(*results: Any) -> Sequence[Any]:
            record = self.record
            record.entered.add(body)
            if is_loop:
                size = sum(getattr(result, "nbytes", 0) for result in results)
                record.least_carried[body] = least = min(record.least_carried[body], size)
                record.loop_runs += 1
                if record.loop_runs > MOST_LOOP_RUNS:
                    raise LimitError(f"it did not end within the limit of {MOST_LOOP_RUNS:,} iterations")
                if size - least > MOST_LOOP_GROWTH_BYTES:
                    raise LimitError(f"what it carries has grown past the limit of {MOST_LOOP_GROWTH_BYTES >> 20} MiB")
            return ()

        return note

    def with_forcing(self, node: Node, kernel: Kernel) -> Kernel:
        """Wrap the kernel of an If or a Loop, so that it also runs its other body when that is forced."""

        def run(*arguments: Any) -> Sequence[Any]:
            results = kernel(*arguments)
            if (forced := self.forced_branches.get(node)) is not None:
                self._run_other_body(forced, node, kernel, arguments, results)
            return results

        return run

    def _run_other_body(
        self, forced: ForcedBranch, node: Node, kernel: Kernel, arguments: Sequence[Any], usual: Sequence[Any]
    ) -> None:
        record, entered = self.record, set(self.record.entered)
        if node.op_type == "If":
            steered = [np.logical_not(arguments[0])[...], *arguments[1:]]
        else:
            steered = [np.array(1), *(np.array(True) for _ in node.inputs[1:2]), *arguments[min(len(node.inputs), 2) :]]
        try:
            results: Any = kernel(*steered)
            results = [results[place] for place in forced.outputs]
        except Exception as error:
            results, record.entered = Failure(summary(error)), entered
        if forced.label is not None:
            record.seen.setdefault(forced.label, results)
        elif Tolerance().difference(results, [usual[place] for place in forced.outputs]):
            record.entered = entered


class LimitError(RuntimeError):
    """Generated inputs, or a wrong rewrite, keep a loop from ending, or make what it carries grow without end."""
