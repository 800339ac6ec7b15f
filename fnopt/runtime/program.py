"""A graph as a list of steps over numbered slots, planned once and run many times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fnopt.errors import RunError, summary
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.kernels.table import Kernel
from fnopt.runtime.profile import Event, recording, timed


@dataclass(eq=False)
class Step:
    """One call of a kernel, with the values that it reads and writes."""

    kernel: Kernel
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    subject: Node | int | str
    """A node, the number of a session of ONNX Runtime, or the label of a part that another runtime runs."""

    def describe(self) -> str:
        if isinstance(self.subject, str):
            return self.subject
        return f"session {self.subject} of ONNX Runtime" if isinstance(self.subject, int) else self.subject.describe()


Caller = Callable[[Step, list[Any]], Sequence[Any]]
"""Runs a step on its arguments, in place of a plain call of the step's kernel."""


class Program:
    """Runs steps in order, and frees each value after its last use. Any number of threads can use it at once."""

    def __init__(
        self, inputs: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value], constant: Callable[[Value], Any]
    ) -> None:
        """`constant` returns what the steps are to get for a constant."""
        slots = {value: index for index, value in enumerate(inputs)}
        self._blank: list[Any] = [None] * len(inputs)

        def slot(value: Value) -> int:
            if value not in slots:
                slots[value] = len(self._blank)
                self._blank.append(None if value.tensor is None else constant(value))
            return slots[value]

        last_use = {value: step for step in steps for value in (*step.inputs, *step.outputs) if value.tensor is None}
        kept = {*outputs, ABSENT}
        self.freed_by = {value: step for value, step in last_use.items() if value not in kept}
        """The step after which each value is no longer needed. Constants and outputs have none."""
        freed: dict[Step, list[int]] = {step: [] for step in steps}
        for value, step in self.freed_by.items():
            freed[step].append(slot(value))
        self._steps = [
            (step, tuple(map(slot, step.inputs)), tuple(map(slot, step.outputs)), freed[step]) for step in steps
        ]
        self._outputs = tuple(map(slot, outputs))

    def __call__(self, *arguments: Any) -> list[Any]:
        """Return the outputs, or raise a RunError that names the step that has failed."""
        events, outputs, done = recording.get(), list[Any](), 0
        caller = None if events is None else functools.partial(_timed_call, events)
        try:
            for _ in self.advance(arguments, outputs, caller):
                done += 1
        except RunError:
            raise
        except Exception as error:
            raise RunError(f"{self._steps[done][0].describe()} failed: {summary(error)}") from error
        return outputs

    def advance(self, arguments: Sequence[Any], outputs: list[Any], caller: Caller | None) -> Iterator[Step]:
        """Yield each step once it has run. After the last, add the program's outputs to the list `outputs`."""
        values = self._blank.copy()
        values[: len(arguments)] = arguments
        for step, sources, targets, freed in self._steps:
            operands = map(values.__getitem__, sources)
            results = step.kernel(*operands) if caller is None else caller(step, list(operands))
            for place, slot in enumerate(targets):
                values[slot] = results[place]
            del results
            for slot in freed:
                values[slot] = None
            yield step
        outputs += map(values.__getitem__, self._outputs)


def _timed_call(events: list[Event], step: Step, arguments: list[Any]) -> Sequence[Any]:
    return timed(step.subject, lambda: step.kernel(*arguments), events)
