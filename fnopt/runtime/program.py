"""A graph as a list of steps over numbered slots, planned once and run many times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fnopt.errors import RunError, summary
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.kernels.table import Kernel
from fnopt.runtime.profile import recording, timed


@dataclass
class Step:
    kernel: Kernel
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    subject: Node | int
    """A node, or the number of a session of ONNX Runtime."""

    def describe(self) -> str:
        return f"session {self.subject} of ONNX Runtime" if isinstance(self.subject, int) else self.subject.describe()


class Program:
    """Holds no state of a run, so any number of threads can call it."""

    def __init__(
        self, inputs: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value], constant: Callable[[Value], Any]
    ) -> None:
        slots = {value: index for index, value in enumerate(inputs)}
        self._blank: list[Any] = [None] * len(inputs)

        def slot(value: Value) -> int:
            if value not in slots:
                slots[value] = len(self._blank)
                self._blank.append(None if value.tensor is None else constant(value))
            return slots[value]

        last_use = {value: index for index, step in enumerate(steps) for value in (*step.inputs, *step.outputs)}
        kept = {*outputs, ABSENT}
        dying: list[list[int]] = [[] for _ in steps]
        for value, index in last_use.items():
            if value not in kept and value.tensor is None:
                dying[index].append(slot(value))
        self._steps = [
            (step.kernel, tuple(map(slot, step.inputs)), tuple(map(slot, step.outputs)), freed, step)
            for step, freed in zip(steps, dying, strict=True)
        ]
        self._outputs = tuple(map(slot, outputs))

    def __call__(self, *arguments: Any) -> list[Any]:
        values, events = self._blank.copy(), recording.get()
        values[: len(arguments)] = arguments
        for kernel, inputs, outputs, freed, step in self._steps:
            operands = map(values.__getitem__, inputs)
            try:
                results = (
                    kernel(*operands)
                    if events is None
                    else timed(step.subject, functools.partial(kernel, *operands), events)
                )
                for place, slot in enumerate(outputs):
                    values[slot] = results[place]
            except RunError:
                raise
            except Exception as error:
                raise RunError(f"{step.describe()} failed: {summary(error)}") from error
            del results
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._outputs]
