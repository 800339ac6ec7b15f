"""One model's way through its nodes on several feeds at once, so that each weight is fetched once."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.errors import summary
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.model.transposing import row_major
from fnopt.model.weights import LARGE, glimpse
from fnopt.runtime.program import Step
from fnopt.runtime.values import constant_array, read_only
from fnopt.verify.inputs import Feed
from fnopt.verify.nodewise import Nodewise, NoKernelError

_WORTH_SHARING = 1 << 20


class _Unknown:
    def __repr__(self) -> str:
        return "UNKNOWN"


UNKNOWN = _Unknown()
"""The value of whatever depends on a node that has no kernel."""

Column = list[Any]
"""One value on each feed."""


StandIn = Callable[[Node, Sequence[Any]], Sequence[Any] | None]


class Run:
    def __init__(
        self, plan: Nodewise, feeds: Sequence[Feed], live: Sequence[int], stand_in: StandIn, *, is_reference: bool
    ) -> None:
        self.graph, self._shared = plan.unit.graph, plan.setting.shared
        self._steps, self._stand_in, self._is_reference = plan.steps(self.graph), stand_in, is_reference
        self._count, self.live = len(feeds), list(live)
        """The feeds that have not failed."""
        self.failures: dict[int, str] = {}
        self.missing: dict[Node, None] = {}
        """The nodes that have no kernel."""
        self.handed: dict[tuple[str, int], list[Any]] = {}
        """The arguments of those for which there was a stand-in, by node and feed."""
        self.results: list[Column] = []
        self.values: dict[Value, Column] = {ABSENT: [None] * len(feeds)}
        for value in self.graph.inputs:
            default = value.origin and value.origin.const_value
            fallback = constant_array(default) if default else None
            self.values[value] = [feed.get(value.name or "", fallback) for feed in feeds]
        self.arguments: list[Column] = []
        """Those of the step that has just run."""
        self.readers = Counter(value for step in self._steps for value in step.inputs)
        """How often each value has yet to be read."""
        self.readers.update([*self.graph.outputs, ABSENT])

    def advance(self) -> Iterator[Step]:
        """Yields each step once it has run. Until the next is asked for, its outputs in `values` may be replaced."""
        values, readers = self.values, self.readers
        for step in self._steps:
            if not self.live:
                return
            self.arguments = [values.get(value) or self._constant(value) for value in step.inputs]
            self._execute(step, self.arguments)
            for value in step.inputs:
                readers[value] -= 1
            yield step
            self.arguments = []
            for value in (*step.inputs, *step.outputs):
                if not readers[value]:
                    values.pop(value, None)
        self.results = [values.get(value) or self._constant(value) for value in self.graph.outputs]

    def finish(self) -> Run:
        for _ in self.advance():
            pass
        return self

    def _constant(self, value: Value) -> Column:
        assert value.tensor is not None
        if value.nbytes >= LARGE and value.dtype != ir.DataType.STRING:
            return [read_only(row_major(glimpse(value.tensor)))] * self._count
        return self.values.setdefault(value, [constant_array(value.tensor)] * self._count)

    def _execute(self, step: Step, columns: list[Column]) -> None:
        rows: list[Sequence[Any]] = [(UNKNOWN,) * len(step.outputs)] * self._count
        errors: dict[int, Exception] = {}
        previous, done = None, 0
        for index in () if self._multiply_at_once(step, columns, rows) else self.live:
            arguments = [column[index] for column in columns]
            try:
                # What does not depend on the feed, such as a transposed weight, is computed once.
                if previous is not None and all(map(operator.is_, arguments, previous)):
                    rows[index] = rows[done]
                elif not self.missing or not any(argument is UNKNOWN for argument in arguments):
                    rows[index] = step.kernel(*arguments)
                    if len(rows[index]) < len(step.outputs):
                        raise ValueError(f"it gave {len(rows[index])} of {len(step.outputs)} outputs")
                    previous, done = arguments, index
            except Exception as error:
                if (absent := _no_kernel(error)) is not None:
                    rows[index] = self._without_kernel(absent.node, step, arguments, index) or rows[index]
                elif not self.missing:  # or else it may be a stand-in's fault, and the result is just unknown
                    errors[index] = error
        if errors and self._turn_to_the_interpreter(step, errors):
            self._execute(step, columns)
            return
        for index, failure in errors.items():
            self.live.remove(index)
            rows[index] = (UNKNOWN,) * len(step.outputs)
            self.failures[index] = f"{step.describe()} failed: {_cause(failure)}"
        for place, value in enumerate(step.outputs):
            self.values[value] = [row[place] for row in rows]

    def _multiply_at_once(self, step: Step, columns: list[Column], rows: list[Sequence[Any]]) -> bool:
        """With a few rows, a product costs what reading its weight does. So one product serves all the feeds."""
        weight = step.inputs[-1] if isinstance(step.subject, Node) and step.subject.op == "MatMul" else ABSENT
        if weight.tensor is None or len(weight.tensor.shape) != 2 or weight.nbytes < _WORTH_SHARING:
            return False
        matrix, operands = columns[1][0], [columns[0][index] for index in self.live]
        if not all(
            isinstance(a, np.ndarray) and (a.dtype, a.shape[-1:]) == (matrix.dtype, matrix.shape[:1]) for a in operands
        ):
            return False
        flat = [operand.reshape(-1, len(matrix)) for operand in operands]
        (product,) = step.kernel(np.concatenate(flat), matrix)
        parts = np.split(product, np.cumsum([len(each) for each in flat[:-1]], dtype=int))
        for index, operand, part in zip(self.live, operands, parts, strict=True):
            rows[index] = (part.reshape(*operand.shape[:-1], matrix.shape[1]),)
        return True

    def _without_kernel(self, node: Node, step: Step, arguments: list[Any], index: int) -> Sequence[Any] | None:
        self.missing[node] = None
        results = self._stand_in(node, arguments) if node is step.subject else None
        if results is not None:
            self.handed[f"the {node.op_type} node for {node.output.name}", index] = arguments
        return results

    def _turn_to_the_interpreter(self, step: Step, errors: dict[int, Exception]) -> bool:
        """ONNX Runtime has kernels that refuse some attributes only when they run."""
        op = step.subject.op_type if isinstance(step.subject, Node) else ""
        refused = all(
            re.search("not.(implemented|supported)|unsupported", str(e), re.IGNORECASE) for e in errors.values()
        )
        if not (self._is_reference and refused) or op in self._shared.interpreted:
            return False
        self._shared.interpreted.add(op)
        return True


def _no_kernel(error: BaseException | None) -> NoKernelError | None:
    while error is not None and not isinstance(error, NoKernelError):
        error = error.__cause__
    return error


def _cause(error: BaseException) -> str:
    """Without the C++ signatures that ONNX Runtime puts first."""
    return summary(error).rpartition("Status Message: ")[2].rpartition("was false. ")[2][-300:]
