"""Finding the stage and the rules that cause a mismatch, by running the pass again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fnopt.context import PassContext
from fnopt.errors import Error
from fnopt.jobs.report import StageReport
from fnopt.outcome import Verification
from fnopt.passes.sequence import PassSequence, skipped_rules


@dataclass(frozen=True)
class Blame:
    sequence: PassSequence
    new_model: Callable[[], ir.Model]
    """Returns the model as the first stage gets it."""
    new_context: Callable[[], PassContext]
    is_wrong: Callable[[ir.Model], bool]

    def assign(self, verification: Verification, reports: Sequence[StageReport]) -> None:
        """Set the stage and the rules of a mismatch, as far as they can be found."""
        stages = self.sequence.stages
        try:
            earlier = itertools.islice(self._models(self.new_context()), len(stages) - 1)
            index = next((index for index, model in enumerate(earlier) if self.is_wrong(model)), len(stages) - 1)
        except Error:  # a pass need not do the same twice
            return
        verification.stage = stages[index].name if len(stages) > 1 else None
        if not any(stage.lossy for stage in stages[: index + 1]):  # each trial would repeat a lossy pass's search
            fired = list(reports[index].rule_hits)
            verification.rules = rules_to_blame(fired, lambda rules: self._is_mended_without(index, rules))

    def _models(self, context: PassContext) -> Iterator[ir.Model]:
        return (result.model for result in self.sequence.run_stages(self.new_model(), context))

    def _is_mended_without(self, index: int, rules: Sequence[str]) -> bool:
        context = self.new_context()
        try:
            skipped = skipped_rules(self.sequence.split_options(context.options)[index])
            context.options = {**context.options, f"{self.sequence.stages[index].name}.skip": [*skipped, *rules]}
            model = next(itertools.islice(self._models(context), index, None))
        except Error:  # such as from a pass that has no option `skip`
            return False
        return not self.is_wrong(model)


def rules_to_blame(fired: Sequence[str], is_mended_without: Callable[[Sequence[str]], bool]) -> list[str]:
    """Return a small set of rules without which the result is right. `fired` is in the order of their first hits.

    Skipping a rule that only cleared the way would mend it too, so the later ones are suspected first.
    """
    blamed: list[str] = []
    suspects = list(fired)
    if not suspects or not is_mended_without(suspects):
        return []
    while not (blamed and is_mended_without(blamed)):
        low, high = 0, len(suspects)  # skipping suspects[low:] mends it, and skipping suspects[high:] does not
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_mended_without(blamed + suspects[middle:]) else (low, middle)
        blamed.append(suspects[low])
        suspects = suspects[low + 1 :]
        if not suspects:
            break
    return blamed
