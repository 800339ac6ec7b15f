"""A job's quality budget: the measure and the floor of each output, and the samples to measure them on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.errors import CompileError, RunError, UsageError, summary
from fnopt.model.extra_fields import declared_type
from fnopt.outcome import OutputQuality, Quality
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.interface import Interface, NodeArg
from fnopt.verify.budget.deployed import RunsFeeds
from fnopt.verify.budget.goals import CUSTOM, DEFAULT_FLOORS, Goals, QualityFunction
from fnopt.verify.budget.kinds import measure_for
from fnopt.verify.budget.measures import Measure, as_array
from fnopt.verify.budget.original import Original, outputs_of_original
from fnopt.verify.budget.padding import masks_in, positions_that_count
from fnopt.verify.budget.samples import Feed, Samples
from fnopt.verify.budget.tally import Tally

_MOST_QUESTIONS = 3
"""A pass that could ask about the inputs kept back without end would in effect see them."""
_SURVEYED_SAMPLES = 3
"""The kinds and the scales of columns come from the original's outputs on this many samples."""

Outputs = Mapping[str, Any]


class Budget:
    """The `context.quality` of a lossy pass. `fnopt.QualityBudget` describes its public part."""

    def __init__(
        self,
        original: ir.Model,
        goals: Goals,
        samples: Samples,
        kept_back: Samples,
        host_kernels: Mapping[Operator, HostKernel],
    ) -> None:
        """Raise InputError for a sample that does not fit the model, and UsageError for a goal that does not."""
        outputs = {value.name or "": value for value in original.graph.outputs}
        self._goals, self.ignore_padding = goals.for_outputs(list(outputs)), goals.ignore_padding
        check = _interface_of(original).checked
        self.samples, self.kept_back = samples.checked_by(check), kept_back.checked_by(check)
        for each in (self.samples, self.kept_back):
            for _ in each:  # reading a sample checks it
                pass
        self.original = Original(original, host_kernels)
        surveyed = (self.samples or self.kept_back)[:_SURVEYED_SAMPLES]
        survey = list(outputs_of_original(self.original.open(), surveyed))
        with np.errstate(all="ignore"):
            self._measures = {
                name: measure_for(original, outputs[name], goal.kind, [as_array(each[name]) for each in survey])
                for name, goal in self._goals.items()
                if goal.kind != CUSTOM
            }
        self.kinds = {name: self._measures.get(name, goal).kind for name, goal in self._goals.items()}
        self.floors = {
            name: DEFAULT_FLOORS[self.kinds[name]] if goal.floor is None else goal.floor
            for name, goal in self._goals.items()
        }
        self._questions_left = _MOST_QUESTIONS
        self._bounds = {name: (self.kinds[name], self.floors[name]) for name in self._goals}
        """A copy for the verdict, which a pass cannot move by editing the public ones."""

    def scores(self, feed: Feed, expected: Outputs, actual: Outputs) -> dict[str, np.ndarray]:
        return {name: scores for name, (scores, _) in self._scores_and_examples(feed, expected, actual).items()}

    def score(self, model: ir.Model) -> Quality:
        expected = self.original.outputs(self.samples)  # first, so that its session closes before the next opens
        return self.quality_of(self.original.open_candidate(model).run, self.samples, expected)

    def accepts(self, model: ir.Model) -> bool:
        self._questions_left -= 1
        if self._questions_left < 0:
            return False
        expected = self.original.outputs(self.kept_back)
        try:
            return self.quality_of(self.original.open_candidate(model).run, self.kept_back, expected).holds
        except (CompileError, RunError):
            return False

    def quality_of(self, run: RunsFeeds, samples: Samples, expected: Iterable[Outputs]) -> Quality:
        """Run the candidate on the samples. Raise RunError, which names the sample, if it fails on one."""
        tallies = {name: Tally() for name in self._goals}
        for outputs, label, feed in zip(expected, samples.labels, samples, strict=True):
            try:
                actual = run(feed)
            except RunError as error:
                raise RunError(f"the result fails on {label}: {error}") from error
            if missing := [name for name in tallies if name not in actual]:
                raise RunError(f"the result has no output {missing[0]!r}")
            for name, found in self._scores_and_examples(feed, outputs, actual).items():
                tallies[name].add(*found)
        qualities = {name: OutputQuality(*self._bounds[name], t.mean(), t.spread()) for name, t in tallies.items()}
        return Quality(qualities, len(samples))

    def _scores_and_examples(
        self, feed: Feed, expected: Outputs, actual: Outputs
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Score each output that both models have given. Each score comes with the index of its example."""
        masks = masks_in(feed) if self.ignore_padding else []
        batch_sizes = {value.shape[0] for value in feed.values() if getattr(value, "ndim", 0) > 1}
        functions = {id(goal.function): goal.function for goal in self._goals.values() if goal.function}
        custom = {key: _custom_scores(function, feed, expected, actual) for key, function in functions.items()}
        found = {}
        for name in (name for name in self._goals if name in expected and name in actual):
            if measure := self._measures.get(name):
                array = as_array(expected[name])
                counts = positions_that_count(masks, array.shape)
                scores = measure.scores(array, as_array(actual[name]), counts)
                found[name] = scores, _examples(measure, counts, batch_sizes, len(scores))
            else:
                scores = custom[id(self._goals[name].function)]
                found[name] = scores, np.zeros(len(scores), int)
        return found


def _examples(measure: Measure, counts: np.ndarray, batch_sizes: set[int], length: int) -> np.ndarray:
    """Return the index in the batch of each row that counts. An output without a batch axis is one example."""
    is_row = np.asarray(measure.rows(counts).any(axis=1))
    has_batch = counts.ndim > (measure.axis is not None) and len(counts) in batch_sizes
    if not has_batch or is_row.sum() != length:
        return np.zeros(length, int)
    return np.asarray(np.flatnonzero(is_row) * len(counts) // max(len(is_row), 1))


def _custom_scores(function: QualityFunction, feed: Feed, expected: Outputs, actual: Outputs) -> np.ndarray:
    try:
        result = function(feed, expected, actual)
        scores = np.asarray(result, float).ravel()
    except Exception as error:
        raise UsageError(f"the quality function(feed, expected, actual) failed: {summary(error)}") from error
    if result is None:
        raise UsageError("the quality function returned None, where a score is wanted")
    return np.asarray(np.nan_to_num(scores, posinf=1, neginf=0))


def _interface_of(model: ir.Model) -> Interface:
    inputs = model.graph.inputs
    required = [NodeArg.of(value) for value in inputs if not value.is_initializer()]
    return Interface(required, [], [], {value.name or "": declared_type(value).SerializeToString() for value in inputs})
