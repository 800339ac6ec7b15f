"""One model's way through its nodes on several feeds at once, so that each weight is fetched once."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.model.transposing import row_major
from fnopt.model.weights import LARGE, borrow_array
from fnopt.runtime.ort.messages import cause_of, is_unsupported
from fnopt.runtime.program import Step
from fnopt.runtime.values import constant_array, read_only
from fnopt.verify.inputs.values import Feed
from fnopt.verify.monitor import Failure, Record
from fnopt.verify.nodewise import Nodewise, NoKernelError, UnsafeOperandError
from fnopt.verify.noise import Noise
from fnopt.verify.products import LargeProducts
from fnopt.verify.work import Work


class _Unknown:
    def __repr__(self) -> str:
        return "UNKNOWN"


UNKNOWN = _Unknown()
"""The value of whatever depends on a node that has no kernel."""

Column = list[Any]
"""One value on each feed."""
Results = Mapping[str, Any] | Failure
"""What a model gave on one feed: its outputs by name, and the inner values that are watched, by a label."""


@dataclass
class Runnable:
    """A model that is planned to run one node at a time."""

    plan: Nodewise
    steps: list[Step]
    is_reference: bool
    watched: Mapping[Node, str]
    """The nodes whose operands are compared as outputs are, each with a label."""
    stand_in: Callable[[Node, Sequence[Any]], Sequence[Any] | None]
    """Makes up the outputs of a node that has no kernel."""
    products: LargeProducts


class Run:
    def __init__(
        self,
        model: Runnable,
        feeds: Sequence[Feed],
        live: Sequence[int],
        noise: Noise | None = None,
        work: Work | None = None,
    ) -> None:
        self._model, self._noise, self._work = model, noise, work
        self.graph, self.monitor = model.plan.unit.graph, model.plan.setting.monitor
        self._count, self.live = len(feeds), list(live)
        """The feeds that have not failed."""
        self.failures: dict[int, str] = {}
        self.unsafe: set[int] = set()
        """The failed feeds that were only kept from ONNX Runtime, as it might crash on them."""
        self.missing: dict[Node, None] = {}
        """The nodes that have no kernel."""
        self.records = [Record() for _ in feeds]
        self._outputs: list[Column] = []
        self.values: dict[Value, Column] = {ABSENT: [None] * len(feeds)}
        for value in self.graph.inputs:
            default = value.origin and value.origin.const_value
            fallback = constant_array(default) if default else None
            self.values[value] = [feed.get(value.name or "", fallback) for feed in feeds]
        self.arguments: list[Column] = []
        """The arguments of the step that has just run."""
        self.readers = Counter(value for step in model.steps for value in step.inputs)
        """How often each value has yet to be read."""
        self.readers.update([*self.graph.outputs, ABSENT])

    def advance(self) -> Iterator[Step]:
        """Yield each step once it has run. Until the next is asked for, its outputs in `values` may be replaced."""
        values, readers, watched = self.values, self.readers, self._model.watched
        for step in self._model.steps:
            if not self.live:
                return
            self.monitor.noise, self.monitor.work = self._noise, self._work
            self.arguments = [values.get(value) or self._constant(value) for value in step.inputs]
            if step.subject in watched:
                for index in self.live:
                    self._note_arguments(watched[step.subject], index)  # type: ignore[index]
            self._execute(step, self.arguments)
            for value in step.inputs:
                readers[value] -= 1
            yield step
            self.arguments = []
            for value in (*step.inputs, *step.outputs):
                if not readers[value]:
                    values.pop(value, None)
        self._outputs = [values.get(value) or self._constant(value) for value in self.graph.outputs]

    def finish(self) -> Run:
        for _ in self.advance():
            pass
        return self

    def results(self, index: int) -> Results:
        if index in self.failures:
            return Failure(self.failures[index])
        assert self.graph.origin is not None
        outputs = zip(self.graph.origin.outputs, self._outputs, strict=True)
        return {output.name or "": column[index] for output, column in outputs} | self.records[index].seen

    def _constant(self, value: Value) -> Column:
        assert value.tensor is not None
        if value.nbytes >= LARGE and value.dtype != ir.DataType.STRING:
            array = borrow_array(value.tensor)
            return [
                read_only(array if self._model.products.takes_transposed(value) else row_major(array))
            ] * self._count
        return self.values.setdefault(value, [constant_array(value.tensor)] * self._count)

    def _note_arguments(self, label: str, index: int) -> None:
        if not any(column[index] is UNKNOWN for column in self.arguments):
            self.records[index].seen[label] = [column[index] for column in self.arguments]

    def _execute(self, step: Step, columns: list[Column]) -> None:
        rows: list[Sequence[Any]] = [(UNKNOWN,) * len(step.outputs)] * self._count
        errors: dict[int, Exception] = {}
        previous, done, monitor, records = None, 0, self.monitor, self.records
        is_pure = isinstance(step.subject, Node) and not step.subject.bodies and bool(step.subject.signature)
        at_once = self._model.products.at_once(step, columns, self.live)
        for index, result in zip(self.live, at_once, strict=True) if at_once else ():
            rows[index] = (result,)
        for index in () if at_once else self.live:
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
        if errors and self._turn_to_the_interpreter(step, errors):
            self._execute(step, columns)
            return
        for index, failure in errors.items():
            self.live.remove(index)
            self.unsafe.update([index] if _caused_by(failure, UnsafeOperandError) else [])
            rows[index] = (UNKNOWN,) * len(step.outputs)
            self.failures[index] = f"{step.describe()} failed: {cause_of(failure)}"
        for place, value in enumerate(step.outputs):
            self.values[value] = [row[place] for row in rows]

    def _without_kernel(self, node: Node, step: Step, arguments: list[Any], index: int) -> Sequence[Any] | None:
        self.missing[node] = None
        results = self._model.stand_in(node, arguments) if node is step.subject else None
        if results is not None:
            self._note_arguments(f"the inputs of the {node.op_type} node for {node.output.name}", index)
        return results

    def _turn_to_the_interpreter(self, step: Step, errors: dict[int, Exception]) -> bool:
        """ONNX Runtime has kernels that refuse some attributes only when they run."""
        op = step.subject.op_type if isinstance(step.subject, Node) else ""
        refused = len(errors) == len(self.live) and all(map(is_unsupported, errors.values()))
        shared = self._model.plan.setting.shared
        if not (self._model.is_reference and refused) or op in shared.interpreted or shared.is_settled:
            return False
        shared.interpreted.add(op)
        return True


def _caused_by(error: BaseException | None, kind: type[Any]) -> Any:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__
    return error
