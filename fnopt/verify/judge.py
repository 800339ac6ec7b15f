"""Comparing the two models on some inputs: one node at a time, and as one session."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.shape_notes import fixed_sizes
from fnopt.outcome import Verification
from fnopt.verify import wording
from fnopt.verify.inputs.values import Feed
from fnopt.verify.lockstep import Finding, Lockstep
from fnopt.verify.monitor import Failure
from fnopt.verify.pair import Pair
from fnopt.verify.rounding import Differences, ExplainedDifference, Rounding, differences, moves_as_much
from fnopt.verify.runs import Run
from fnopt.verify.tolerance import Difference, Tolerance
from fnopt.verify.whole_session import WholeSession
from fnopt.verify.work import Work

_COST_OF_EXPLAINING = 3
"""An input takes this many times as long if the models must also run in step, and the original with noise."""


class MismatchError(Exception):
    """Ends a comparison at the first difference that rounding does not explain."""

    def __init__(self, verification: Verification) -> None:
        self.verification = verification


@dataclass
class FeedGroup:
    """Some feeds that are compared together, and the runs on them."""

    feeds: Sequence[Feed]
    extreme: Sequence[bool]
    """For each feed, whether its values are far from ordinary ones."""
    reference: Run
    rounding: Rounding
    candidate: Run | None = None


class Judge:
    """Compares the two models on groups of feeds, and collects the facts that the verdict needs."""

    def __init__(self, pair: Pair, tolerance: Tolerance, whole: WholeSession) -> None:
        """`whole` is the result as one session."""
        self._pair, self._tolerance, self._whole = pair, tolerance, whole
        self.compared = 0
        self.ran_as_session = False
        self.missing: dict[str, None] = {}
        """The operators that nothing implements."""
        self.too_noisy: str | None = None
        """A tensor that rounding alone moves so far that it could hide a fault."""
        self.explained: dict[bool, list[ExplainedDifference]] = {False: [], True: []}
        """The differences that rounding explains, by whether they came on extreme inputs."""
        self._has_run_stepwise = False

    def compare(
        self, feeds: Sequence[Feed], extreme: Sequence[bool], *, work: Work | None = None, is_forced: bool = False
    ) -> FeedGroup:
        """Raise MismatchError if the models differ on a feed that the original accepts."""
        pair = self._pair
        reference = Run(pair.reference, feeds, range(len(feeds)), work=work).finish()
        current = FeedGroup(feeds, extreme, reference, Rounding(pair, feeds, reference, self._tolerance))
        if not reference.live:
            return current
        pair.shared.has_run_once = True
        self.compared += 0 if is_forced else len(reference.live)
        if is_forced or not self._whole.can_run:
            self._compare_stepwise(current, reference.live)
        elif self._needs_every_step():
            self._compare_stepwise(current, reference.live)
            self._explain_session_differences(current, self._session_differences(current))
        else:
            # One session is much quicker. A run by steps must then only show that the runtime hides no fault.
            differing = self._session_differences(current)
            first = [] if self._has_run_stepwise else [min(reference.live, key=lambda index: _size(feeds[index]))]
            self._compare_stepwise(current, sorted({*first, *differing}))
            self._explain_session_differences(current, differing)
        for entry in current.rounding.explained:
            self.explained[extreme[entry.feed]].append(entry)
        if work is not None and any(not entry.difference.is_slight for entry in current.rounding.explained):
            work.arithmetic *= _COST_OF_EXPLAINING
        return current

    def _needs_every_step(self) -> bool:
        """Tell whether one session would leave something unseen, or might crash or loop for ever."""
        contexts = [model.context for model in (self._pair.reference, self._pair.candidate)]
        has_other_domains = any(node.domain for node in self._pair.candidate.graph.walk())
        is_hidden = has_other_domains or any(
            each.control_nodes or each.seeds or each.uses_host_kernel for each in contexts
        )
        return is_hidden or bool(self._pair.reference.watched or self.missing) or self._tolerance != Tolerance()

    def _compare_stepwise(self, current: FeedGroup, live: Sequence[int]) -> None:
        if not live:
            return
        reference, self._has_run_stepwise = current.reference, True
        candidate = current.candidate = Run(self._pair.candidate, current.feeds, live).finish()
        live = [index for index in live if index not in candidate.unsafe]
        reference.live = [index for index in reference.live if index not in candidate.unsafe]
        for node in (*reference.missing, *candidate.missing):
            self.missing[node.full_op_type] = None
        for index in candidate.live:
            if not isinstance(results := candidate.results(index), Failure):
                self._check_shapes(results, current.feeds[index])
        found = {i: differences(candidate.results(i), reference.results(i), self._tolerance) for i in live}
        if differing := {index: each for index, each in found.items() if each}:
            self._explain_or_raise(current, differing)

    def _explain_or_raise(self, current: FeedGroup, differing: dict[int, Differences]) -> None:
        """Raise MismatchError unless every step agrees, and noise in the original moves the outputs as much."""
        rounding, has_own_tolerance = current.rounding, self._tolerance != Tolerance()
        # A tolerance of the user's own is about the outputs, however the difference came about.
        strict = {index for index in differing if has_own_tolerance and not current.extreme[index]}
        slight = {
            i: found for i, found in differing.items() if i not in strict and all(d.is_slight for d in found.values())
        }
        left = rounding.unexplained(slight)  # Such a difference is too small to hide a wrong step.
        differing = {index: found for index, found in differing.items() if index in left or index not in slight}
        if not differing:
            return
        lockstep = Lockstep(self._pair, current.feeds, list(differing), self._tolerance).run()
        for index in list(differing):
            in_step = differences(lockstep.candidate.results(index), lockstep.reference.results(index), self._tolerance)
            differing[index] = _described(differing[index])
            if wrong := _described(in_step) or (differing[index] if index in strict else {}):
                name, difference = next(iter(wrong.items()))
                if not self._is_out_of_range(current, index, differing.pop(index)):
                    raise self._mismatch(name, difference, lockstep.origin_of(name, index), current.feeds[index])
        for index, found in rounding.unexplained(differing).items():
            if not self._is_out_of_range(current, index, found):
                name, difference = next(iter(found.items()))
                figures = wording.beyond_rounding(difference, rounding.largest_effect(index, name))
                remark = f"; no single step is wrong, but {figures}"
                raise self._mismatch(name, difference, None, current.feeds[index], remark)
        # One unlucky input hides nothing, as long as most of the others would show a fault.
        noisy = [name for index, name in lockstep.too_noisy.items() if not current.extreme[index]]
        if 2 * len(noisy) > sum(not current.extreme[index] for index in current.reference.live):
            self.too_noisy = self.too_noisy or noisy[0]

    def _is_out_of_range(self, current: FeedGroup, index: int, found: Differences) -> bool:
        """Tell whether the original overflows or underflows on an extreme feed, where regrouped sums may differ."""
        if not current.extreme[index] or "" in found:
            return False
        current.rounding.unexplained({index: found or {"": Difference("")}}, draws=1)
        return index in current.rounding.out_of_range

    def _session_differences(self, current: FeedGroup) -> dict[int, Differences]:
        differing = {}
        for index in current.reference.live:
            actual, expected = self._whole.run(current.feeds[index]), current.reference.results(index)
            self.ran_as_session |= not isinstance(actual, Failure)
            found = differences(actual, expected, self._tolerance)
            if found and self._tolerance != Tolerance():  # The runtime's own optimizer changes the last bits.
                found = {name: d for name, d in differences(actual, expected, Tolerance()).items() if name in found}
            if found:
                differing[index] = found
            elif not isinstance(actual, Failure):
                self._check_shapes(actual, current.feeds[index])
        return differing

    def _explain_session_differences(self, current: FeedGroup, differing: dict[int, Differences]) -> None:
        """Raise MismatchError unless the runtime's optimizer, or rounding, changes the original's outputs as much."""
        rounding, measuring = current.rounding, Tolerance(reports_all=True)
        left = rounding.unexplained({i: found for i, found in differing.items() if "" not in found}, draws=1)
        left |= {index: found for index, found in differing.items() if "" in found}
        for index, found in left.items():
            original = self._original.run(current.feeds[index])
            effects = differences(original, current.reference.results(index), measuring)
            left[index] = (
                {}
                if "" in effects
                else {
                    name: each
                    for name, each in found.items()
                    if not (name in effects and moves_as_much(effects[name], each))
                }
            )
        for index, found in rounding.unexplained(left).items():
            if not self._is_out_of_range(current, index, found):
                name, difference = next(iter(found.items()))
                where = "; this shows only when ONNX Runtime runs the result as one session, with its default settings"
                raise self._mismatch(name, difference, None, current.feeds[index], where if name else "")

    @functools.cached_property
    def _original(self) -> WholeSession:
        context = self._pair.reference.context
        return WholeSession(context.model, context.seeds)

    def close(self) -> None:
        if "_original" in vars(self):
            self._original.close()

    def _mismatch(
        self, name: str, difference: Difference, origin: Finding | None, feed: Feed, remark: str = ""
    ) -> MismatchError:
        reason = wording.differs(name, difference) + remark
        if origin is not None and origin.tensor != name:
            first = f"{origin.tensor!r}, from {origin.node}: {origin.difference.description}"
            reason = f"the first tensor that differs is {first}; then {reason}"
            name, difference = origin.tensor, origin.difference
        size = difference.size if math.isfinite(difference.size) else None
        return MismatchError(Verification("mismatch", reason, self.compared, name or None, size, feed=feed))

    def _check_shapes(self, results: Mapping[str, Any], feed: Feed) -> None:
        """Raise MismatchError if an output fits the shape that the original declares, but not the declared new one."""
        old, new = (model.context.model.graph.outputs for model in (self._pair.reference, self._pair.candidate))
        for before, after in zip(old, new, strict=True):
            array = results.get(after.name or "")
            if isinstance(array, np.ndarray) and _fits(array, before) and not _fits(array, after):
                reason = f"the output {after.name!r} is declared as {after.shape}, but comes out as {list(array.shape)}"
                raise MismatchError(Verification("mismatch", reason, self.compared, after.name, feed=feed))


def _described(found: Differences) -> Differences:
    """Return the real differences, without the values that could not be computed."""
    return {name: difference for name, difference in found.items() if difference.description}


def _size(feed: Feed) -> int:
    return sum(getattr(value, "size", 0) for value in feed.values())


def _fits(array: np.ndarray, declared: ir.Value) -> bool:
    if declared.shape is None:
        return True
    wanted = fixed_sizes(declared.shape)
    return len(wanted) == array.ndim and all(dim in (None, size) for dim, size in zip(wanted, array.shape, strict=True))
