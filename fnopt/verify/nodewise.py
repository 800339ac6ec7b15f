"""Running a model one node at a time, each in ONNX Runtime if it has a kernel and else on the host.

No optimizer can touch a lone node, every tensor can be seen, and a weight is in memory only while its node runs.
"""

from __future__ import annotations

import functools
import itertools
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.errors import CompileError
from fnopt.graph.nodes import ABSENT, CONTROL_FLOW, Graph, Node, Value
from fnopt.graph.operators import RANDOM
from fnopt.kernels.table import Kernel
from fnopt.model.walk import uses_operator
from fnopt.runtime.fragments import Fragment, free_values
from fnopt.runtime.host_call import HostCall
from fnopt.runtime.interpreter import Interpreter, PlanContext
from fnopt.runtime.ort.empty_operands import hazard_of
from fnopt.runtime.ort.node_sessions import NodeSessions
from fnopt.runtime.ort.support import LAST_RUNNABLE_OPSET, PASSABLE_TYPES, is_too_new, runtime_opsets
from fnopt.runtime.program import Step
from fnopt.verify.monitor import Monitor
from fnopt.verify.noise import leaves_the_range

THREADS = min(os.cpu_count() or 1, 4)
_MANY_ELEMENTS = 1 << 17
"""A node gets several threads only if its operands have more elements than this, as waking the threads takes time."""


class NoKernelError(Exception):
    """Neither ONNX Runtime nor the host can run this node."""

    def __init__(self, node: Node) -> None:
        self.node = node


class UnsafeOperandError(Exception):
    """ONNX Runtime might crash on this input, so neither model is compared on it."""

    def __str__(self) -> str:
        return "ONNX Runtime cannot safely be given this empty operand"


@dataclass
class SharedState:
    """The one-node sessions and other state that the runs of both models use."""

    kernels: NodeSessions[Kernel | None]
    interpreted: set[str] = field(default_factory=set)
    """The operators whose sessions opened, but then refused to run in the original."""
    has_run_once: bool = False
    """Whether the original has run to its end. After that, a failure is blamed on the inputs, not on the runtime."""
    names: frozenset[str] = frozenset()
    """The names of the tensors that both models compute."""


@dataclass(kw_only=True)
class NodewiseContext(PlanContext):
    """The planning context of one model, with the state through which a verification watches and steers its runs."""

    shared: SharedState
    monitor: Monitor = field(default_factory=Monitor)
    control_nodes: list[Node] = field(default_factory=list)
    """The nodes with subgraphs, each after those inside it."""
    seeds: dict[str, int] = field(default_factory=dict)
    """The seed of each node that draws random numbers, by the name of its output."""
    unnamed_draws: itertools.count[int] = field(default_factory=itertools.count)

    @functools.cached_property
    def uses_host_kernel(self) -> bool:
        return uses_operator(self.model, self.host_kernels)


class NodewisePlanner(Interpreter):
    """Plans a step for each node, which finds its kernel when it first runs."""

    context: NodewiseContext

    def derive_shapes(self) -> None:
        """Skip shape inference: each node sees the types of its arguments when it runs."""

    def steps(self, graph: Graph) -> list[Step]:
        steps = [self._step(node) for node in graph.sort()]
        if graph.owner is not None:
            steps.append(Step(self.context.monitor.end_of(graph), graph.outputs, (), graph.owner))
        return steps

    def host_call(self, node: Node) -> Kernel:
        """Take the kernel's constant inputs from each call, since they may not be folded yet in this model."""
        kernel = self.context.host_kernels[node.domain, node.op_type]
        return lambda *inputs: HostCall(
            kernel, node, {i: inputs[i] for i in kernel.constant_inputs if i < len(inputs)}
        )(*inputs)

    def _step(self, node: Node) -> Step:
        if _is_random(node):
            self._seed(node)
        is_call = node.origin is not None and node.origin.op_identifier() in self.context.model.functions
        if is_call or (node.domain, node.op_type) in self.context.host_kernels:
            return self._on_host(node)
        if not node.bodies:
            return Step(_Dispatcher(self, node), node.inputs, node.outputs, node)
        step = self._on_host(node)
        self.context.control_nodes.append(node)
        if node.domain or node.op_type not in CONTROL_FLOW:
            return self._with_its_subgraphs(node, step)
        if node.op_type in ("If", "Loop"):
            step.kernel = self.context.monitor.with_forcing(node, step.kernel)
        return step

    def _with_its_subgraphs(self, node: Node, on_host: Step) -> Step:
        """Return a step that hands an operator such as BeamSearch to ONNX Runtime whole, if it has that operator."""
        inputs, sessions, opened = free_values([node]), self.context.sessions, list[Any]()
        hazard = hazard_of(node)

        def kernel(*arguments: Any) -> Sequence[Any]:
            assert sessions is not None
            given = dict(zip(inputs, arguments, strict=True))
            if not opened:
                for value, argument in zip(inputs, arguments, strict=True):
                    value.dtype = _ELEMENT_TYPES.get(_kind(argument))
                try:
                    fragment = Fragment([node], inputs, node.outputs, runtime_opsets(self.working_graph.opset_imports))
                    opened.append((sessions.open(fragment, is_alone=False), fragment.input_names))
                except Exception:
                    opened.append(None)
            if opened[0] is None:
                results = on_host.kernel(*map(given.get, on_host.inputs))
            elif hazard is not None and hazard([given.get(value) for value in node.inputs]):
                raise UnsafeOperandError
            else:
                results = opened[0][0].run(None, dict(zip(opened[0][1], arguments, strict=True)))
            self.context.monitor.record.entered.update(node.subgraphs())
            return results

        return Step(kernel, inputs, node.outputs, node)

    def _on_host(self, node: Node) -> Step:
        try:
            return self.host_step(node, "")
        except CompileError:

            def refuse(*_: Any) -> Sequence[Any]:
                raise NoKernelError(node) from None

            return Step(refuse, node.inputs, node.outputs, node)

    def _seed(self, node: Node) -> None:
        """Give a random node a seed that it shares with its twin in the other model, and with no other node."""
        name = node.output.name or ""
        identity = name if name in self.context.shared.names else f"#{next(self.context.unnamed_draws)}"
        seed = self.context.seeds[name] = zlib.crc32(identity.encode()) % (1 << 23) + 1
        if node.signature and "seed" in node.signature.attributes and all(a.name != "seed" for a in node.attributes):
            node.attributes = [*node.attributes, ir.Attr("seed", node.signature.attributes["seed"], seed)]


class _Dispatcher:
    """Finds the kernel for a node once its arguments' types are known."""

    __slots__ = ("_interpreted", "_is_in_a_loop", "_is_random", "_kernels", "_monitor", "_node", "_op", "_planner")

    def __init__(self, planner: NodewisePlanner, node: Node) -> None:
        self._planner, self._node, self._op, self._is_random = planner, node, node.op_type, _is_random(node)
        self._monitor, self._interpreted = planner.context.monitor, planner.context.shared.interpreted
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        owner = node.graph.owner
        while owner is not None and owner.op_type == "If":
            owner = owner.graph.owner
        self._is_in_a_loop = owner is not None

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        types, size = [], 0
        for argument in arguments:
            if type(argument) is np.ndarray:
                types.append(argument.dtype)
                size += argument.size
            else:
                types.append(_kind(argument))
        key = (threads := THREADS if size > _MANY_ELEMENTS else 1), *types
        kernel = self._host_kernel() if self._op in self._interpreted else self._kernels.get(key)
        if kernel is None:
            kernel = self._session_kernel(types, threads) or self._host_kernel()
            if not self._is_random:  # A session's generator would go on from its last draw.
                self._kernels[key] = kernel
        results, monitor = kernel(*arguments), self._monitor
        if self._op == "Concat" and results[0].size > sum([part.size for part in arguments]):
            raise ValueError("an empty operand does not fit the others, and a part of the result is uninitialized")
        if monitor.work is not None and results:
            monitor.work.count(self._op, arguments, results[0], self._is_in_a_loop)
        if monitor.noise is None or not results:
            return results
        monitor.record.left_the_range |= leaves_the_range(self._op, arguments, results[0])
        return [monitor.noise.added(result, self._op) for result in results]

    def _host_kernel(self) -> Kernel:
        node = self._node
        step = self._planner._on_host(node)
        places = [node.inputs.index(value) for value in step.inputs]
        return lambda *arguments: step.kernel(*(arguments[place] for place in places))

    def _session_kernel(self, types: Sequence[Any], threads: int) -> Kernel | None:
        node, planner = self._node, self._planner
        # Each operand is an input of any shape, so that one session serves all the nodes that are alike.
        operands = [ABSENT if value is ABSENT else Value() for value in node.inputs]
        for value, kind in zip(operands, types, strict=True):
            if value is not ABSENT:
                value.dtype = _ELEMENT_TYPES.get(kind)
                if value.dtype is None:  # Sequences, and the types that NumPy lacks, are for the interpreter.
                    return None
        if is_too_new(node, planner.working_graph.opset):
            return None
        opsets = runtime_opsets(planner.working_graph.opset_imports)
        if self._op in RANDOM:  # At any opset it must be the same generator that draws.
            opsets[""] = min(opsets[""], LAST_RUNNABLE_OPSET.get(self._op, opsets[""]))
        hazard = hazard_of(node)
        kernel = planner.context.shared.kernels.get(node, operands, opsets, threads, reuse=not self._is_random)
        if not callable(kernel):
            return None

        def guarded(*arguments: Any) -> Sequence[Any]:
            if hazard and hazard(arguments):
                raise UnsafeOperandError
            return kernel(*arguments)

        return guarded if hazard else kernel


_ELEMENT_TYPES = {dtype.numpy(): dtype for dtype in PASSABLE_TYPES}


def _kind(argument: Any) -> Any:
    return getattr(argument, "dtype", type(argument))


def _is_random(node: Node) -> bool:
    """Tell whether the node draws random numbers. Dropout does so only in training."""
    return node.op_type in RANDOM and not node.domain and (node.op_type != "Dropout" or node.input(2) is not ABSENT)
