"""Recognizing the arithmetic on shapes that a model repeats in each layer, so that a run does it only once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import RANDOM
from fnopt.model.lists import attribute_key
from fnopt.runtime.program import Step

_STRING = ir.DataType.STRING
_SMALL = 128
"""In bytes. Only tensors up to this size are remembered."""


class Repeats:
    """Makes keys for the steps of one model that compute from nothing but shapes and small constants."""

    def __init__(self, steps: Iterable[Step]) -> None:
        numbers: dict[Hashable, int] = {}
        self.constants: dict[Value, int] = {ABSENT: -1}
        """A number for each small constant. Equal constants have the same one."""
        self._operations: dict[Step, int] = {}
        eligible = {ABSENT}
        for step in steps:
            node = step.subject
            if not (isinstance(node, Node) and node.is_standard and node.op) or node.bodies or node.op in RANDOM:
                continue
            for value in step.inputs:
                if (
                    value not in eligible
                    and value.tensor is not None
                    and value.nbytes <= _SMALL
                    and value.dtype != _STRING
                ):
                    array = value.array()
                    self.constants[value] = numbers.setdefault(
                        (array.dtype, array.shape, array.tobytes()), len(numbers)
                    )
                    eligible.add(value)
            if node.op == "Shape" or eligible.issuperset(step.inputs):
                operation = node.op, *map(attribute_key, node.attributes), *(v.name != "" for v in node.outputs)
                self._operations[step] = numbers.setdefault(operation, len(numbers))
                eligible.update(step.outputs)

    def key(self, step: Step, known: dict[Value, Hashable], first: Sequence[Any] | None) -> Hashable:
        """Return what decides the step's results, or None if that is not known.

        `known` identifies the contents of values, and `first` has the step's first operand on each feed.
        """
        if (operation := self._operations.get(step)) is None:
            return None
        key = operation, *map(known.get, step.inputs)
        if None not in key:
            return key
        if first is not None and isinstance(step.subject, Node) and step.subject.op == "Shape":
            return operation, "shapes", *[getattr(operand, "shape", None) for operand in first]
        return None


def is_small(result: Any) -> bool:
    return type(result) is np.ndarray and result.nbytes <= _SMALL
