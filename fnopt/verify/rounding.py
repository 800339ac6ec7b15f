"""Measuring whether rounding alone moves a model's outputs as much as they were seen to differ."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fnopt.verify.inputs.values import Feed
from fnopt.verify.monitor import Failure
from fnopt.verify.noise import Noise
from fnopt.verify.pair import Pair
from fnopt.verify.runs import UNKNOWN, Results, Run
from fnopt.verify.tolerance import Difference, Tolerance

Differences = dict[str, Difference]
"""Differences by the name of an output or the label of an inner value. The name "" stands for a failed run."""

MOST_DRAWS = 8
_UNRELATED = 1
_MEAN_MARGIN, _SIZE_MARGIN, _PEAK_MARGIN = 2, 4, 8
"""Two draws of the same noise differ by this much in their mean effect, their effect on a size, and their peak."""


@dataclass(frozen=True)
class ExplainedDifference:
    """A difference in an output, and what noise of rounding's size did to the same output."""

    feed: int
    name: str
    difference: Difference
    noise: Difference


def differences(actual: Results, expected: Results, tolerance: Tolerance) -> Differences:
    """Compare what two runs gave. A value that has become unknown gets a difference without a description."""
    if isinstance(expected, Failure):
        return {}
    if isinstance(actual, Failure):
        return {"": Difference(f"the original runs, but {actual.cause}")}
    found = {}
    for name, value in actual.items():
        if (wanted := expected.get(name, UNKNOWN)) is UNKNOWN or isinstance(wanted, Failure):
            continue
        if isinstance(value, Failure):
            found[name] = Difference(f"it runs in the original, but not in the result: {value.cause}")
        elif difference := Difference("") if value is UNKNOWN else tolerance.difference(value, wanted):
            found[name] = difference
    return found


def moves_as_much(noise: Difference, difference: Difference) -> bool:
    if difference.is_of_shape or noise.is_of_shape:
        return noise.is_of_shape and (
            not difference.is_of_shape or difference.relative <= _SIZE_MARGIN * noise.relative
        )
    if math.isinf(difference.size) and not math.isinf(noise.size):
        return False
    if _UNRELATED <= noise.relative < math.inf:  # Noise leaves nothing of the output, so its details mean nothing.
        return difference.relative <= _MEAN_MARGIN * noise.relative
    means = ((difference.excess, noise.excess), (difference.relative, noise.relative))
    return all(seen <= _MEAN_MARGIN * own for seen, own in means) and difference.peak <= _PEAK_MARGIN * noise.peak


class Rounding:
    """Runs the whole original with noise in the last bits of every result, as often as it takes."""

    def __init__(self, pair: Pair, feeds: Sequence[Feed], reference: Run, tolerance: Tolerance) -> None:
        self._pair, self._feeds, self._reference = pair, feeds, reference
        self._tolerance = dataclasses.replace(tolerance, reports_all=True)
        self._effects: dict[int, list[Differences]] = defaultdict(list)
        self.explained: list[ExplainedDifference] = []
        self.out_of_range: set[int] = set()
        """The feeds on which the original overflows or underflows."""

    def unexplained(self, differing: Mapping[int, Differences], draws: int = MOST_DRAWS) -> dict[int, Differences]:
        """Return, by feed, those of the differences that no draw of the noise matches."""
        left = {index: dict(found) for index, found in differing.items() if found}
        for draw in range(draws):
            if wanted := [index for index in left if len(self._effects[index]) == draw]:
                self._draw(draw, wanted)
            for index, found in left.items():
                effects = self._effects[index][draw]
                for name in [name for name in found if name in effects and moves_as_much(effects[name], found[name])]:
                    self.explained.append(ExplainedDifference(index, name, found.pop(name), effects[name]))
            left = {index: found for index, found in left.items() if found}
        return left

    def largest_effect(self, index: int, name: str) -> float:
        """Return how far the draws so far have moved an output, relative to its norm."""
        return max((effects[name].relative for effects in self._effects[index] if name in effects), default=0)

    def _draw(self, draw: int, live: list[int]) -> None:
        noise = Noise(draw)
        feeds = [
            {name: noise.added(value) for name, value in feed.items()} if index in live else feed
            for index, feed in enumerate(self._feeds)
        ]
        run = Run(self._pair.reference, feeds, live, noise).finish()
        for index in live:
            self._effects[index].append(
                differences(run.results(index), self._reference.results(index), self._tolerance)
            )
            self.out_of_range.update([index] if run.records[index].left_the_range else [])
