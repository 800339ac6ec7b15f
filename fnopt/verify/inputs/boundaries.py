"""Turning the thresholds of two models into sizes and values of the inputs, and telling which the pass has changed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import at_least
from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.nodes import Value
from fnopt.model.weights import Weight, borrow_array
from fnopt.verify.inputs.analysis import Analysis
from fnopt.verify.inputs.dimensions import Choice, Dimensions
from fnopt.verify.inputs.ordinary import Generator
from fnopt.verify.inputs.thresholds import Threshold, thresholds_of

_MOST_NOTABLE_ROWS = 4
_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Boundary:
    """A size of a dimension, or a value of an input, at which one of the models may change its behaviour."""

    name: str
    value: float
    threshold: Threshold
    is_changed: bool
    """Whether the other model lacks this threshold, or has other contents in its table."""
    is_new: bool
    """Whether the other model lacks even the constant."""


class Boundaries:
    """The boundaries of both models, in the sizes of dimensions and in the values of inputs."""

    def __init__(self, generator: Generator, candidate: WorkingGraph, choice: Choice) -> None:
        """Sizes are worked out with the other dimensions as in `choice`. The inputs' roles learn the new constants."""
        self._generator, self._choice = generator, choice
        self.of_sizes: list[Boundary] = []
        self.of_values: list[Boundary] = []
        analysis = generator.dimensions.analysis
        other = Dimensions(Analysis(candidate, analysis.ranks, analysis.settings))
        first, second = generator.thresholds, thresholds_of(other.analysis)
        self._row_cache: dict[frozenset[Value], list[int]] = {}
        for dimensions, own, others in ((generator.dimensions, first, second), (other, second, first)):
            keys, constants = {each.key for each in others}, {abs(each.constant) for each in others}
            for threshold in own:
                is_changed = threshold.key not in keys or self._has_other_table(threshold, others)
                flags = is_changed, abs(threshold.constant) not in constants
                if threshold.source in generator.roles and threshold.op != "table":
                    generator.note_constant(str(threshold.source), threshold.constant)
                    self.of_values.append(Boundary(str(threshold.source), threshold.constant, threshold, *flags))
                elif threshold.source not in generator.roles:
                    self.of_sizes += self._size_boundaries(threshold, dimensions, *flags)

    def _size_boundaries(
        self, threshold: Threshold, dimensions: Dimensions, is_changed: bool, is_new: bool
    ) -> Iterator[Boundary]:
        """Yield a boundary for each dimension of the original that can take the threshold's size to its constant."""
        wanted, source = math.ceil(abs(threshold.constant)), threshold.source
        if wanted < 2 or (not isinstance(source, str) and at_least(source, wanted)):  # No input is on the near side.
            return
        formula = None if isinstance(source, str) else dimensions.formula([source])
        if formula is None or not formula.variables:  # Shapes do not tell which dimension it follows.
            yield from (Boundary(name, wanted, threshold, is_changed, is_new=False) for name in self._choice)
            return
        choice = {name: self._choice.get(name, 2) for name in dimensions.members}
        for name in dimensions.names_in(formula):
            if name in self._choice and (size := dimensions.size_for(formula, wanted, name, choice)):
                yield Boundary(name, size, threshold, is_changed, is_new)
                # Behind a stride, it takes more than one more element to pass the constant.
                beyond = threshold.is_comparison and dimensions.size_for(formula, wanted + 1, name, choice)
                if beyond and beyond > size + 1:
                    yield Boundary(name, beyond, threshold, is_changed, is_new)

    def _has_other_table(self, threshold: Threshold, others: list[Threshold]) -> bool:
        table = threshold.table
        if table is None or _is_uniform(table):
            return False
        twins = [
            each.table
            for each in others
            if each.table and (each.table.shape, each.table.dtype) == (table.shape, table.dtype)
        ]
        twins.sort(key=lambda twin: twin.name != table.name)
        if any(not self._differing_rows(table, twin) for twin in twins):
            return False
        if twins and isinstance(threshold.source, str) and threshold.source in self._generator.roles:
            rows = self._generator.roles[threshold.source].notable_rows
            rows += (row for row in self._differing_rows(table, twins[0]) if row not in rows)
        return True

    def _differing_rows(self, table: Value, twin: Value) -> list[int]:
        key = frozenset((table, twin))
        if key not in self._row_cache:
            assert table.tensor is not None and twin.tensor is not None
            self._row_cache[key] = _most_different_rows(table.tensor, twin.tensor)
        return self._row_cache[key]


def _is_uniform(table: Value) -> bool:
    """Tell whether a table is a buffer of equal integers, as exporters make for the default token types."""
    return table.dtype == ir.DataType.INT64 and bool(((array := table.array()) == array.flat[:1]).all())


def _most_different_rows(first: ir.TensorProtocol, second: ir.TensorProtocol) -> list[int]:
    if not first.size or (isinstance(first, Weight) and isinstance(second, Weight) and first.data == second.data):
        return []
    a, b = (borrow_array(tensor).reshape(tensor.shape.numpy()[0], -1) for tensor in (first, second))
    gaps, step = np.zeros(len(a)), max(_BLOCK_ELEMENTS // a.shape[1], 1)
    for start in range(0, len(a), step):
        x, y = a[start : start + step], b[start : start + step]
        if not np.array_equal(x, y):
            gap = x != y if x.dtype.kind in "Obc" else np.abs(x.astype(float) - y.astype(float))
            gaps[start : start + step] = np.nan_to_num(gap).max(1)
    return [int(row) for row in np.argsort(-gaps, kind="stable")[:_MOST_NOTABLE_ROWS] if gaps[row]]
