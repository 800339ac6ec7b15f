"""Telling a wrong rewrite from rounding that the model amplifies, and finding the first tensor that differs.

The two models run in step. Wherever they compute a tensor of one name and agree on it, the candidate goes on from the
reference's value, so rounding cannot build up. Where they disagree the candidate keeps its own, as a pass may give an
old name a new meaning; that is a fault only if the difference reaches an output, or a rounding.

Noise in the last bits of the reference's results shows how far rounding alone can move a tensor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fnopt.graph.nodes import Node, Value
from fnopt.runtime.program import Step
from fnopt.verify.inputs import Feed
from fnopt.verify.noise import Checkpoint, checkpoints
from fnopt.verify.pair import Pair
from fnopt.verify.runs import UNKNOWN
from fnopt.verify.tolerance import Difference, Tolerance

_MARGIN = 8
_BLIND = 0.05
"""Rounding that moves this share of a tensor's elements, by this share of its scale, could hide any fault."""
_EXACT = Tolerance(0, 0)


@dataclass(frozen=True)
class Finding:
    tensor: str
    node: str
    difference: Difference
    order: int = 0


class Lockstep:
    def __init__(self, pair: Pair, feeds: Sequence[Feed], tolerance: Tolerance) -> None:
        self._names, self._tolerance = pair.names, tolerance
        self.reference, self.candidate = pair.run(feeds, of_reference=True), pair.run(feeds, of_reference=False)
        self.blind_at: str | None = None
        """A tensor that rounding alone moves so far that nothing can be said of it."""
        self.rounded_away: dict[int, Finding] = {}
        """By feed, a difference that a rounding happened to hide, and would not on other inputs."""
        self._origins: dict[tuple[Value, int], Finding] = {}
        """For each of the candidate's values that differs on a feed, the first difference that it comes from."""
        self._checkpoints = checkpoints(self.reference, pair.names)
        self._held: dict[str, Checkpoint] = {}

    def run(self) -> None:
        for order, step in enumerate(self.candidate.advance()):
            for value in step.outputs:
                self._meet(value, step, order)
        self._advance_reference(None)

    def origin_of(self, output: str, index: int) -> Finding | None:
        """The first difference behind that in an output or, for any other name, the first of all."""
        graph = self.candidate.graph
        assert graph.origin is not None
        for declared, value in zip(graph.origin.outputs, graph.outputs, strict=True):
            if declared.name == output:
                return self._origins.get((value, index))
        return next((finding for (_, feed), finding in self._origins.items() if feed == index), None)

    def _meet(self, value: Value, step: Step, order: int) -> None:
        own = self.candidate.values[value]
        held = self._advance_reference(value.name) if value.name in self._names else None
        for index in set(self.candidate.live) & set(self.reference.live):
            inherited = [found for source in step.inputs if (found := self._origins.get((source, index)))]
            origin = min(inherited, key=lambda found: found.order, default=None)
            if held is not None and (expected := held.plain[index]) is not UNKNOWN:
                difference = self._unexplained(own[index], held, index, is_suspect=bool(origin))
                if difference is None:
                    if origin is not None and self._only_rounds_it_away(step):
                        self.rounded_away.setdefault(index, origin)
                    own[index], origin = expected, None
                elif origin is None:
                    origin = Finding(value.name or "", step.describe(), difference, order)
            if origin is not None:
                self._origins[value, index] = origin

    def _only_rounds_it_away(self, step: Step) -> bool:
        is_rounding = isinstance(step.subject, Node) and step.subject.op_type in ("Ceil", "Floor", "Round")
        return is_rounding and step.inputs[0].name in self._names

    def _unexplained(self, actual: Any, held: Checkpoint, index: int, is_suspect: bool) -> Difference | None:
        # Downstream of a difference, being near is not enough: a fault may have been diluted on the way.
        tolerance = dataclasses.replace(self._tolerance, tightness=0.1 if is_suspect else 1)
        if actual is UNKNOWN or (difference := tolerance.difference(actual, held.plain[index])) is None:
            return None
        spread = _EXACT.difference(held.noisy(index), held.plain[index])
        if not spread or difference.size > _MARGIN * spread.size or difference.share > _MARGIN * spread.share:
            return difference
        if difference.share > _BLIND and difference.size > _BLIND * difference.scale:
            self.blind_at = self.blind_at or held.name
        return None

    def _advance_reference(self, name: str | None) -> Checkpoint | None:
        """Go on until the reference has computed `name`."""
        while name not in self._held and (checkpoint := next(self._checkpoints, None)):
            self._held[checkpoint.name] = checkpoint
        return self._held.pop(name, None) if name else None
