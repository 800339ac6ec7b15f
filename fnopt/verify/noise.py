"""How far rounding alone can move the tensors of a run.

Each result gets noise in its last bits, and carries it on as far as the next tensor that both models have.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import VIEWS
from fnopt.runtime.program import Step
from fnopt.verify.runs import Column, Run
from fnopt.verify.tolerance import epsilon, is_inexact

_ULPS = 4
_EXACT_OPS = {
    *VIEWS,
    *("Identity", "Transpose", "Slice", "Split", "Concat", "Gather", "Expand", "Tile", "Pad", "Where"),
    *("Neg", "Abs", "Relu"),
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    plain: Column
    noisy: Callable[[int], Any]
    """Its value on one feed, with noise. Few are ever asked for."""


def checkpoints(run: Run, names: Collection[str]) -> Iterator[Checkpoint]:
    """Take `run` to its end, and stop at each tensor that has one of `names`."""
    noise, drifted = _Noise(), dict[Value, Column]()
    for step in run.advance():
        is_exact = not isinstance(step.subject, Node) or step.subject.op_type in _EXACT_OPS
        for value, column in zip(step.outputs, _results(run, step, drifted), strict=True):
            plain = run.values[value]
            noisy = column.__getitem__ if is_exact else functools.partial(noise.added, column)
            if value.name and value.name in names:
                yield Checkpoint(value.name, plain, noisy)
            elif column is not plain or not is_exact:
                drifted[value] = list(map(noisy, range(len(column))))
        for value in (*step.inputs, *step.outputs):
            if not run.readers[value]:
                drifted.pop(value, None)


def _results(run: Run, step: Step, drifted: dict[Value, Column]) -> list[Column]:
    """Of the step that has just run, had its inputs been the drifted ones."""
    plain = [run.values[value] for value in step.outputs]
    if drifted.keys().isdisjoint(step.inputs):
        return plain
    arguments = [drifted.get(value, column) for value, column in zip(step.inputs, run.arguments, strict=True)]
    results = list(map(list, plain))
    for index in run.live:
        with contextlib.suppress(Exception):  # it has no kernel, or noise has made a size wrong: nothing is excused
            for column, result in zip(results, step.kernel(*(each[index] for each in arguments)), strict=False):
                column[index] = result
    return results


class _Noise:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._pool = self._rng.uniform(-1, 1, 1 << 16).astype(np.float32)  # drawing anew would take most of the time

    def added(self, column: Column, index: int) -> Any:
        value = column[index]
        if not (isinstance(value, np.ndarray) and is_inexact(value.dtype) and value.dtype.itemsize > 1):
            return value
        reach = epsilon(value.dtype) * (_ULPS if value.dtype.itemsize > 2 else 1)
        start = self._rng.integers(len(self._pool) // 2)
        change = np.resize(self._pool[start : start + value.size] * np.float32(reach), value.shape)
        # Whole numbers, masks and the like are exact however they are computed.
        return np.where(value == np.rint(value), value, (value + value * change).astype(value.dtype, copy=False))
