"""Telling a wrong step from rounding that the model amplifies, and finding the first tensor that differs.

The two models run in step. Wherever they compute a tensor of one name and agree on it, the candidate goes on from the
reference's value, so rounding cannot build up. Where they disagree the candidate keeps its own, as a pass may give an
old name a new meaning; that is a fault only if the difference reaches an output.

Between two such tensors the reference also runs with noise, which shows how far rounding alone can move the second.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fnopt.graph.nodes import Node, Value
from fnopt.runtime.program import Step
from fnopt.verify.inputs.values import Feed
from fnopt.verify.monitor import Record
from fnopt.verify.noise import EXACT_OPS, Noise
from fnopt.verify.pair import Pair
from fnopt.verify.runs import UNKNOWN, Column, Run
from fnopt.verify.tolerance import Difference, Tolerance

_MARGIN = 8
_DRAWS = 3
_SUMMING = ("Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization", "ReduceSum", "ReduceMean", "Einsum")
"""Operators that sum terms which may cancel, so that the result's error exceeds its own last bits."""
_TOO_NOISY = 0.05
"""Rounding that moves this share of a tensor's elements, by this share of its norm, could hide any fault."""


@dataclass(frozen=True)
class Finding:
    """A tensor that differs between the models, and the node that computes it."""

    tensor: str
    node: str
    difference: Difference
    order: int = 0


@dataclass(frozen=True)
class _Checkpoint:
    """A tensor of the reference that the candidate has too."""

    name: str
    plain: Column
    noisy: Callable[[int], Any]
    """Computes the tensor on one feed with noise. It is a function because it is seldom needed."""


class Lockstep:
    """Runs both models side by side, and compares each tensor that they compute under one name."""

    def __init__(self, pair: Pair, feeds: Sequence[Feed], live: Sequence[int], tolerance: Tolerance) -> None:
        self._names, self._tolerance = pair.names, tolerance
        self.reference, self.candidate = Run(pair.reference, feeds, live), Run(pair.candidate, feeds, live)
        self.too_noisy: dict[int, str] = {}
        """By feed, a tensor that rounding alone moves so far that nothing can be said of it."""
        self._origins: dict[tuple[Value, int], Finding] = {}
        """For each of the candidate's values that differs on a feed, the first difference that it comes from."""
        self._checkpoints = _checkpoints(self.reference, pair.names)
        self._waiting: dict[str, _Checkpoint] = {}

    def run(self) -> Lockstep:
        for order, step in enumerate(self.candidate.advance()):
            for value, column in zip(step.outputs, self.candidate.produced, strict=True):
                self._compare(value, column, step, order)
        self._advance_reference(None)
        return self

    def origin_of(self, output: str, index: int) -> Finding | None:
        """Return the first differing tensor that `output` depends on. If it is no output, return the first of all."""
        graph = self.candidate.model.graph
        assert graph.origin is not None
        for declared, value in zip(graph.origin.outputs, graph.outputs, strict=True):
            if declared.name == output:
                return self._origins.get((value, index))
        return next((finding for (_, feed), finding in self._origins.items() if feed == index), None)

    def _compare(self, value: Value, own: Column, step: Step, order: int) -> None:
        held = self._advance_reference(value.name) if value.name in self._names else None
        for index in set(self.candidate.live) & set(self.reference.live):
            inherited = [found for source in step.inputs if (found := self._origins.get((source, index)))]
            origin = min(inherited, key=lambda found: found.order, default=None)
            if held is not None and (expected := held.plain[index]) is not UNKNOWN:
                difference = self._unexplained(own[index], held, index, is_suspect=bool(origin))
                if difference is None:
                    own[index], origin = expected, None
                elif origin is None:
                    origin = Finding(value.name or "", step.describe(), difference, order)
            if origin is not None:
                self._origins[value, index] = origin

    def _unexplained(self, actual: Any, held: _Checkpoint, index: int, is_suspect: bool) -> Difference | None:
        # Downstream of a difference, being near is not enough: a fault may have been diluted on the way.
        tolerance = dataclasses.replace(self._tolerance, tightness=0.1 if is_suspect else 1)
        if actual is UNKNOWN or (difference := tolerance.difference(actual, held.plain[index])) is None:
            return None
        measuring = dataclasses.replace(tolerance, reports_all=True)
        spreads = filter(None, (measuring.difference(held.noisy(index), held.plain[index]) for _ in range(_DRAWS)))
        if not any(difference.peak <= _MARGIN * s.peak and difference.excess <= _MARGIN * s.excess for s in spreads):
            return difference
        if difference.share > _TOO_NOISY and difference.relative > _TOO_NOISY:
            self.too_noisy.setdefault(index, held.name)
        return None

    def _advance_reference(self, name: str | None) -> _Checkpoint | None:
        """Run the reference until it has computed the tensor `name`, and return that tensor."""
        while name not in self._waiting and (checkpoint := next(self._checkpoints, None)):
            self._waiting[checkpoint.name] = checkpoint
        return self._waiting.pop(name, None) if name else None


def _checkpoints(run: Run, names: Collection[str]) -> Iterator[_Checkpoint]:
    """Take `run` to its end, and stop at each tensor that has one of `names`."""
    noise, with_noise, freed_by = Noise(), dict[Value, Column](), run.model.program.freed_by
    for step in run.advance():
        arguments = [with_noise.get(value, column) for value, column in zip(step.inputs, run.arguments, strict=True)]
        is_exact = (
            isinstance(step.subject, Node)
            and step.subject.op in EXACT_OPS
            and with_noise.keys().isdisjoint(step.inputs)
        )
        for place, value in enumerate(step.outputs):
            plain = run.produced[place]
            noisy = plain.__getitem__ if is_exact else _with_noise(run, step, arguments, place, noise)
            if value.name and value.name in names:
                yield _Checkpoint(value.name, plain, noisy)
            elif not is_exact and freed_by.get(value) is not step:
                with_noise[value] = [noisy(index) if index in run.live else each for index, each in enumerate(plain)]
        for value in step.inputs:
            if freed_by.get(value) is step:
                with_noise.pop(value, None)


def _with_noise(run: Run, step: Step, arguments: list[Column], place: int, noise: Noise) -> Callable[[int], Any]:
    """Return a function that runs the step again on one feed, with noise in its first operand and in its results."""
    plain, op = run.produced[place], step.subject.op_type if isinstance(step.subject, Node) else ""

    def again(index: int) -> Any:
        run.monitor.noise, run.monitor.record = noise, Record()
        operands = [column[index] for column in arguments]
        if op in _SUMMING:
            operands[0] = noise.added(operands[0])
        elif op in ("Add", "Sub"):
            operands = list(map(noise.added, operands))
        try:
            return step.kernel(*operands)[place]
        except Exception:  # It has no kernel, or noise has made a size wrong: rounding explains nothing.
            return plain[index]

    return again
