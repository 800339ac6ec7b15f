"""Planning a model for a plugin's runtime. The nodes that it lacks go to ONNX Runtime or the host."""

from __future__ import annotations

import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fnopt.errors import summary
from fnopt.graph.nodes import Graph, Node, Value
from fnopt.graph.operators import RANDOM
from fnopt.model.save import failing_to_write
from fnopt.runtime.fragments import Fragment, free_values
from fnopt.runtime.interpreter import PlanContext
from fnopt.runtime.ort.node_sessions import kind_of
from fnopt.runtime.ort.support import PASSABLE_TYPES
from fnopt.runtime.placement import in_rounds
from fnopt.runtime.plan import Placement
from fnopt.runtime.planner import Planner, results_of
from fnopt.runtime.program import Step
from fnopt.runtime.vendor import RunFunction, Runtime

_NUMBERS = PASSABLE_TYPES - {ir.DataType.STRING}


class VendorPlanner(Planner):
    """Offers the runtime as many nodes at once as it can, and tries them one by one only if it refuses those."""

    def __init__(self, context: PlanContext, runtime: Runtime, precision: str, threads: int | None) -> None:
        super().__init__(context)
        self._runtime, self._precision, self._threads = runtime, precision, threads
        self._refusals: dict[Hashable, str | None] = {}
        self._parts = 0

    def whole_session(self) -> None:
        """ONNX Runtime gets only what the runtime refuses."""

    def steps(self, graph: Graph) -> list[Step]:
        return self._in_turns({node: self._obstacle(node) for node in graph.sort()}, may_split=True)

    def _in_turns(self, objections: dict[Node, str | None], *, may_split: bool) -> list[Step]:
        steps: list[Step] = []
        for others, offered in in_rounds(objections):
            steps += self.steps_of(others)
            if offered and (step := self._step(offered)):
                steps.append(step)
            elif offered and may_split:
                steps += self._in_turns({node: self._refusal(node) for node in offered}, may_split=False)
            else:
                steps += self.steps_of(offered)
        return steps

    def _obstacle(self, node: Node) -> str | None:
        """Return why the node is not offered at all, if that is so."""
        nodes = [node, *(each for body in node.subgraphs() for each in body.walk())]
        if any((each.domain, each.op_type) in self.context.host_kernels or each.op in RANDOM for each in nodes):
            return "it needs a host kernel or random numbers"
        is_numeric = all(value.dtype in _NUMBERS for value in (*free_values([node]), *node.named_outputs))
        return None if is_numeric else "it works on more than arrays of numbers"

    def _refusal(self, node: Node) -> str | None:
        if (kind := kind_of(node, node.inputs)) not in self._refusals or node.bodies:
            opened = self._opened([node], free_values([node]), node.named_outputs)
            self._refusals[kind] = opened if isinstance(opened, str) else None
        return self._refusals[kind]

    def _step(self, nodes: list[Node]) -> Step | None:
        inputs, outputs, name = free_values(nodes), results_of(nodes), self._runtime.name
        run = self._opened(nodes, inputs, outputs)
        if isinstance(run, str):
            return None
        inner = [each for node in nodes for body in node.subgraphs() for each in body.walk()]
        self.context.placement += (Placement(n.label, n.op_type, name, "it has a kernel") for n in (*nodes, *inner))
        self._parts += 1

        def kernel(*arguments: Any) -> Any:
            return run(arguments)

        return Step(kernel, inputs, outputs, f"part {self._parts - 1} in {name}")

    def _opened(self, nodes: list[Node], inputs: list[Value], outputs: list[Value]) -> RunFunction | str:
        """Return the runtime's function for these nodes, or else why it refuses them."""
        fragment = Fragment(nodes, inputs, outputs, self.working_graph.opset_imports)
        with tempfile.TemporaryDirectory(prefix="fnopt-runtime-", ignore_cleanup_errors=True) as folder:
            with failing_to_write(Path(folder)):
                path = fragment.save(Path(folder))
            try:
                return self._runtime.open(path, self._precision, self._threads)
            except Exception as error:
                return summary(error)
