"""Comparing a candidate with its reference, and coming to a verdict."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.errors import CompileError, listing
from fnopt.outcome import Verification
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.interface import Interface
from fnopt.verify import form
from fnopt.verify.inputs import Feed, sample_feeds
from fnopt.verify.lockstep import Finding, Lockstep
from fnopt.verify.pair import Pair
from fnopt.verify.runs import UNKNOWN, Run
from fnopt.verify.sizes import TOO_LARGE
from fnopt.verify.tolerance import Difference, Tolerance, is_inexact

_MORE_TRIES = 3
"""How many more groups of inputs are tried once one has been of some use."""
_GIVE_INPUTS = "give real inputs with --inputs FILE.npz, or feeds="


def compare(
    reference: ir.Model,
    candidate: ir.Model,
    feeds: Sequence[Mapping[str, Any]] | None,
    tolerance: Tolerance,
    host_kernels: Mapping[Operator, HostKernel],
) -> Verification:
    """Without `feeds`, it makes some up."""
    if change := form.interface_change(candidate, reference):
        return Verification("mismatch", f"the interface has changed: {change}")
    if fault := form.malformation(candidate, reference):
        return Verification("mismatch", f"the result is not well formed: {fault}")
    try:
        pair = Pair(reference, candidate, host_kernels)
    except CompileError as error:
        return Verification("not_verifiable", str(error))
    interface = Interface.of(pair.reference.unit.graph)
    comparison, tries = _Comparison(pair, tolerance, is_made_up=not feeds), 0
    with np.errstate(all="ignore"):
        for group in [feeds] if feeds else sample_feeds(reference):
            if mismatch := comparison.on([interface.checked(feed) for feed in group]):
                return mismatch
            tries += bool(comparison.compared)
            if comparison.is_enough or tries > _MORE_TRIES:
                break
    return comparison.verdict()


class _Comparison:
    def __init__(self, pair: Pair, tolerance: Tolerance, is_made_up: bool) -> None:
        self._pair, self._tolerance, self._is_made_up = pair, tolerance, is_made_up
        self.compared = 0
        self._substance = 0.0
        """The most that any feed showed of the outputs: the share of finite numbers in them."""
        self._refusal: str | None = None
        self._missing: dict[str, None] = {}
        self._blind_at: str | None = None
        self._was_amplified = False
        self._took_all = False
        """Of the latest feeds. If not, the others barely fit its windows, and leave too few steps to show a fault."""

    @property
    def is_enough(self) -> bool:
        return self.compared >= 2 and self._took_all and (self._substance > 0.6 or bool(self._missing))

    def on(self, feeds: list[Feed]) -> Verification | None:
        """A mismatch, if there is one on these feeds."""
        reference = self._pair.run(feeds, of_reference=True).finish()
        self._refusal = self._refusal or next(iter(reference.failures.values()), None)
        self._took_all = not reference.failures
        if not reference.live:
            return None
        candidate = self._pair.run(feeds, of_reference=False, only=reference.live).finish()
        self.compared += len(reference.live)
        self._missing |= {
            f"{n.domain}.{n.op_type}".lstrip("."): None for run in (reference, candidate) for n in run.missing
        }
        for index in reference.live:
            self._substance = max(self._substance, _substance([column[index] for column in reference.results]))
            if mismatch := self._false_declaration(candidate, index, feeds[index]):
                return mismatch
        doubts = {index: found for index in reference.live if (found := self._first_doubt(reference, candidate, index))}
        return self._look_closer([feeds[index] for index in doubts], list(doubts.values())) if doubts else None

    def verdict(self) -> Verification:
        count = self.compared
        kind = "generated" if self._is_made_up else "given"
        inputs = f"{count} {kind} input{'s' * (count != 1)}"
        if not count:
            reason = f"the original runs on no {kind} input: {self._refusal or TOO_LARGE}; {_GIVE_INPUTS}"
        elif self._missing:
            reason = (
                f"nothing implements {listing(self._missing)}, though the rest agrees on {inputs}; give a host kernel"
            )
        elif self._blind_at:
            reason = (
                f"rounding alone changes {self._blind_at!r} too much to judge the rewriting by; "
                "keep more of the tensors' names, or use a pass that keeps rounding as it is"
            )
        elif not self._substance and self._is_made_up:
            reason = f"the outputs are empty or not finite on each of {inputs}; {_GIVE_INPUTS}"
        else:
            how = ", step by step, as the model amplifies rounding" if self._was_amplified else ""
            return Verification("verified", f"the results agree on {inputs}{how}", count)
        return Verification("not_verifiable", reason, count)

    def _first_doubt(self, reference: Run, candidate: Run, index: int) -> tuple[str, Difference] | None:
        if index in candidate.failures:
            return "", Difference(f"the original runs, but {candidate.failures[index]}")
        for name, actual, expected in _observed(reference, candidate, index):
            if expected is not UNKNOWN:
                difference = Difference("") if actual is UNKNOWN else self._tolerance.difference(actual, expected)
                if difference:
                    return name, difference
        return None

    def _look_closer(self, feeds: list[Feed], doubts: list[tuple[str, Difference]]) -> Verification | None:
        lockstep = Lockstep(self._pair, feeds, self._tolerance)
        lockstep.run()
        reference, candidate = lockstep.reference, lockstep.candidate
        is_by_default = self._tolerance == Tolerance()
        for index in reference.live:
            remaining = self._first_doubt(reference, candidate, index)
            # A tolerance of the user's own is about the outputs, however the difference came about.
            name, difference = remaining or (doubts[index] if not is_by_default else ("", Difference("")))
            if difference.description:
                origin = lockstep.origin_of(name, index)
                return self._mismatch(name, difference, origin, feeds[index])
            if hidden := lockstep.rounded_away.get(index):
                return self._mismatch(hidden.tensor, hidden.difference, None, feeds[index])
            self._was_amplified |= bool(doubts[index][1].description)
        self._blind_at = self._blind_at or lockstep.blind_at
        return None

    def _mismatch(self, name: str, difference: Difference, origin: Finding | None, feed: Feed) -> Verification:
        reason = f"{name!r} differs: {difference.description}" if name else difference.description
        if origin is not None and origin.tensor != name:
            first = f"{origin.tensor!r}, from {origin.node}: {origin.difference.description}"
            reason = f"the first tensor that differs is {first}; then {reason}"
            name, difference = origin.tensor, origin.difference
        size = difference.size if math.isfinite(difference.size) else None
        return Verification("mismatch", reason, self.compared, name or None, size, feed=feed)

    def _false_declaration(self, candidate: Run, index: int, feed: Feed) -> Verification | None:
        """An output whose size was dynamic, and is now declared to be what it was on some other input."""
        graphs = (plan.unit.graph.origin for plan in (self._pair.reference, self._pair.candidate))
        old, new = (graph.outputs if graph is not None else () for graph in graphs)
        for before, after, column in zip(old, new, candidate.results if index in candidate.live else (), strict=False):
            if isinstance(array := column[index], np.ndarray) and _fits(array, before) and not _fits(array, after):
                reason = f"the output {after.name!r} is declared as {after.shape}, but comes out as {list(array.shape)}"
                return Verification("mismatch", reason, self.compared, after.name, feed=feed)
        return None


def _observed(reference: Run, candidate: Run, index: int) -> Iterator[tuple[str, Any, Any]]:
    """The outputs, and what the nodes without a kernel were given."""
    assert reference.graph.origin is not None
    for output, actual, expected in zip(
        reference.graph.origin.outputs, candidate.results, reference.results, strict=True
    ):
        yield output.name or "", actual[index], expected[index]
    for (label, seen), arguments in reference.handed.items():
        if seen == index and (label, index) in candidate.handed:
            yield f"the inputs of {label}", candidate.handed[label, index], arguments


def _fits(array: np.ndarray, declared: ir.Value) -> bool:
    if declared.shape is None:
        return True
    fixed = (
        (dim, size) for dim, size in zip(declared.shape, array.shape, strict=False) if isinstance(dim, int) and dim >= 0
    )
    return len(declared.shape) == array.ndim and all(dim == size for dim, size in fixed)


def _substance(outputs: list[Any]) -> float:
    shares = [
        (float(np.isfinite(value).mean()) if is_inexact(value.dtype) else 1) if value.size else 0
        for value in outputs
        if isinstance(value, np.ndarray)
    ]
    return sum(shares) / len(shares) if shares else 1
