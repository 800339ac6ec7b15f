"""Running a model node by node on several feeds at once, so that each weight is read only once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from fnopt.graph.analysis import working_graph
from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.model.transposing import row_major
from fnopt.model.weights import LARGE, borrow_array
from fnopt.runtime.ort.messages import cause_of, is_unsupported
from fnopt.runtime.program import Caller, Program, Step
from fnopt.runtime.values import constant_array, read_only
from fnopt.verify.inputs.values import Feed
from fnopt.verify.monitor import Failure, Record
from fnopt.verify.nodewise import NodewisePlanner, NoKernelError, UnsafeOperandError
from fnopt.verify.noise import Noise
from fnopt.verify.products import LargeProducts
from fnopt.verify.repeats import Repeats, is_small
from fnopt.verify.tolerance import is_inexact
from fnopt.verify.work import Work


class _Unknown:
    def __repr__(self) -> str:
        return "UNKNOWN"


UNKNOWN = _Unknown()
"""The value of whatever depends on a node that has no kernel."""

Column = list[Any]
"""A list with one tensor's value on each feed."""
Results = Mapping[str, Any] | Failure
"""A model's results on one feed: its outputs by name, and its watched inner values by label."""


class PlannedModel:
    """A model that is planned to run one node at a time."""

    def __init__(
        self,
        planner: NodewisePlanner,
        watched: Mapping[Node | int | str, str],
        stand_in: Callable[[Node, Sequence[Any]], Sequence[Any] | None],
        products: LargeProducts,
        *,
        is_reference: bool,
    ) -> None:
        """The operands of the `watched` nodes are compared as outputs are, each under its label.

        `stand_in` makes up the outputs of a node that has no kernel.
        """
        self.context, self.is_reference = planner.context, is_reference
        self.working, self.graph = planner.working_graph, planner.working_graph.graph
        self.watched, self.stand_in, self.products = watched, stand_in, products
        steps = planner.steps(self.graph)
        self.program = Program(self.graph.inputs, steps, self.graph.outputs, lambda _: None)
        self.repeats = Repeats(step for step in steps if step.subject not in watched)

    @functools.cached_property
    def graph_to_analyze(self) -> WorkingGraph:
        """The graph to choose inputs by, which is nearly always the one that runs.

        In that one, host kernels would hide shapes, and deriving shapes might make a huge sparse tensor dense.
        """
        if self.context.uses_host_kernel or self.working.has_sparse_tensors:
            return working_graph(self.context.model, "inspect")
        return self.working


class Run:
    """One run of a model on the feeds whose indices are in `live`. A feed that fails drops out, and the rest go on."""

    def __init__(
        self,
        model: PlannedModel,
        feeds: Sequence[Feed],
        live: Sequence[int],
        noise: Noise | None = None,
        work: Work | None = None,
    ) -> None:
        self.model, self._noise, self._work = model, noise, work
        self._known: dict[Value, Hashable] = dict(model.repeats.constants)
        """For the values that follow from shapes and small constants, a label that only equal values share."""
        self._remembered: dict[Hashable, tuple[list[Column], Work]] = {}
        """The small results of earlier steps, and the work that they took, by the step's key."""
        self.monitor = model.context.monitor
        self._count, self.live = len(feeds), list(live)
        """The feeds that have not failed."""
        self.failures: dict[int, str] = {}
        self.unsafe: set[int] = set()
        """The feeds that count as failed only because ONNX Runtime might crash on them."""
        self.missing: dict[Node, None] = {}
        """The nodes that have no kernel."""
        self.records = [Record() for _ in feeds]
        self._inputs = [self._input(value, feeds) for value in model.graph.inputs]
        self._outputs: list[Any] = []
        self.arguments: list[Column] = []
        """The arguments of the step that has just run."""
        self.produced: list[Column] = []
        """The results of that step. If a caller of `advance` replaces an entry, later steps read the new one."""

    def advance(self) -> Iterator[Step]:
        """Yield each step once it has run. This stops early if every feed has failed."""
        return self._advance(self._run_step)

    def finish(self) -> Run:
        """Run all the steps, apart from those that repeat an earlier one."""
        for _ in self._advance(self._run_unless_repeated):
            pass
        return self

    def _advance(self, caller: Caller) -> Iterator[Step]:
        steps = self.model.program.advance(self._inputs, self._outputs, caller)
        while self.live and (step := next(steps, None)):
            yield step
            self.arguments = self.produced = []
        self._outputs = list(map(self._column, self._outputs, self.model.graph.outputs))
        self._known, self._remembered = {}, {}

    def results(self, index: int) -> Results:
        if index in self.failures:
            return Failure(self.failures[index])
        assert self.model.graph.origin is not None
        outputs = zip(self.model.graph.origin.outputs, self._outputs, strict=True)
        return {output.name or "": column[index] for output, column in outputs} | self.records[index].seen

    def _input(self, value: Value, feeds: Sequence[Feed]) -> Column:
        default = value.origin and value.origin.const_value
        fallback = constant_array(default) if default else None
        return [feed.get(value.name or "", fallback) for feed in feeds]

    def _column(self, computed: Column | None, value: Value) -> Column:
        """Return `computed`, unless `value` is a constant. A large constant is in memory only while its step runs."""
        if computed is not None or value is ABSENT:
            return computed or [None] * self._count
        assert value.tensor is not None
        if value.nbytes < LARGE or value.dtype == ir.DataType.STRING:
            return [self.model.context.weights.array(value)] * self._count
        array = borrow_array(value.tensor)
        return [read_only(array if self.model.products.takes_transposed(value) else row_major(array))] * self._count

    def _run_unless_repeated(self, step: Step, operands: list[Column | None]) -> list[Column]:
        if (key := self.model.repeats.key(step, self._known, operands[0] if operands else None)) is None:
            return self._run_step(step, operands)
        work = self._work
        if found := self._remembered.get(key):
            columns, cost = found
        else:
            self._work = cost = Work()
            columns, self._work = self._run_step(step, operands), work
            results = [column[index] for column in columns for index in self.live]
            # With noise, each node must round in its own way.
            if all(is_small(x) and not (self._noise and is_inexact(x.dtype)) for x in results) and not self.missing:
                found = self._remembered[key] = columns, cost
        if found:
            self._known.update((value, (id(found), place)) for place, value in enumerate(step.outputs))
        if work is not None:  # The choice of probes must not depend on what is remembered.
            work.overhead += cost.overhead
            work.arithmetic += cost.arithmetic
        return columns

    def _run_step(self, step: Step, operands: list[Column | None]) -> list[Column]:
        self.monitor.noise, self.monitor.work = self._noise, self._work
        self.arguments = list(map(self._column, operands, step.inputs))
        if label := self.model.watched.get(step.subject):
            for index in self.live:
                self._note_arguments(label, index)
        rows = self._on_each_feed(step, self.arguments)
        self.produced = [[row[place] for row in rows] for place in range(len(step.outputs))]
        return self.produced

    def _note_arguments(self, label: str, index: int) -> None:
        if not any(column[index] is UNKNOWN for column in self.arguments):
            self.records[index].seen[label] = [column[index] for column in self.arguments]

    def _on_each_feed(self, step: Step, columns: list[Column]) -> list[Sequence[Any]]:
        rows: list[Sequence[Any]] = [(UNKNOWN,) * len(step.outputs)] * self._count
        errors: dict[int, Exception] = {}
        previous, done, monitor, records = None, 0, self.monitor, self.records
        is_pure = isinstance(step.subject, Node) and not step.subject.bodies and bool(step.subject.signature)
        for_all_feeds = self.model.products.for_all_feeds(step, columns, self.live)
        for index, result in zip(self.live, for_all_feeds, strict=True) if for_all_feeds else ():
            rows[index] = (result,)
        for index in () if for_all_feeds else self.live:
            arguments = [column[index] for column in columns]
            try:
                # What does not depend on the feed, such as a scaled weight, is computed once.
                if previous is not None and is_pure and all(map(operator.is_, arguments, previous)):
                    rows[index] = rows[done]
                elif not self.missing or not any(argument is UNKNOWN for argument in arguments):
                    monitor.record = records[index]
                    rows[index] = step.kernel(*arguments)
                    if len(rows[index]) < len(step.outputs):
                        raise ValueError(f"it gave {len(rows[index])} of {len(step.outputs)} outputs")
                    previous, done = arguments, index
            except Exception as error:
                if (absent := _caused_by(error, NoKernelError)) is not None:
                    rows[index] = self._without_kernel(absent.node, step, arguments, index) or rows[index]
                elif not self.missing:  # Otherwise a stand-in may be at fault, and the result is just unknown.
                    errors[index] = error
        if errors and self._fall_back_on_the_interpreter(step, errors):
            return self._on_each_feed(step, columns)
        for index, failure in errors.items():
            self.live.remove(index)
            self.unsafe.update([index] if _caused_by(failure, UnsafeOperandError) else [])
            rows[index] = (UNKNOWN,) * len(step.outputs)
            self.failures[index] = f"{step.describe()} failed: {cause_of(failure)}"
        return rows

    def _without_kernel(self, node: Node, step: Step, arguments: list[Any], index: int) -> Sequence[Any] | None:
        self.missing[node] = None
        results = self.model.stand_in(node, arguments) if node is step.subject else None
        if results is not None:
            self._note_arguments(f"the inputs of the {node.op_type} node for {node.output.name}", index)
        return results

    def _fall_back_on_the_interpreter(self, step: Step, errors: dict[int, Exception]) -> bool:
        """If the errors say that ONNX Runtime lacks a feature, interpret this operator from now on and return True."""
        op = step.subject.op_type if isinstance(step.subject, Node) else ""
        refused = len(errors) == len(self.live) and all(map(is_unsupported, errors.values()))
        shared = self.model.context.shared
        if not (self.model.is_reference and refused) or op in shared.interpreted or shared.has_run_once:
            return False
        shared.interpreted.add(op)
        return True


def _caused_by(error: BaseException | None, kind: type[Any]) -> Any:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__
    return error
