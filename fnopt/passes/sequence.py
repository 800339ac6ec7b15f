"""Several passes as one. The registry uses this module, so it imports only the core."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, final

from fnopt import plugins
from fnopt.context import Pass, PassContext
from fnopt.errors import UsageError, listing
from fnopt.options import as_keywords, parse_option
from fnopt.stage import PassStage

if TYPE_CHECKING:
    import onnx_ir as ir

_SHARED_OPTIONS = ("skip", "keep_functions", "nonempty", "trust_names", "trust_value_info", "max_growth", "value_info")
"""These need no stage's name before them. They go to every stage that is made of rules."""


@dataclass(frozen=True)
class StageResult:
    """What one stage has done. The next stage may edit `model`."""

    stage: PassStage
    model: ir.Model
    seconds: float
    rule_hits: Counter[str]
    is_lossy: bool


@final
class PassSequence:
    """A pass that runs other passes in turn, as in `PassSequence("standard", MyPass())`.

    Each is a pass object, the name of an installed pass, or several names with commas between them.
    """

    def __init__(self, *passes: str | Pass) -> None:
        self.stages: tuple[PassStage, ...] = tuple(stage for each in passes for stage in _stages_of(each))

    @property
    def name(self) -> str:
        return ",".join(stage.name for stage in self.stages) or plugins.NO_PASS

    @property
    def lossy(self) -> bool:
        return any(stage.lossy for stage in self.stages)

    @property
    def choices(self) -> tuple[str | Pass, ...]:
        """The arguments from which another process can build the same sequence."""
        return tuple(stage.name if stage.entry_point else stage.held for stage in self.stages)

    def __reduce__(self) -> tuple[object, ...]:
        return PassSequence, self.choices

    def cache_key(self) -> list[object] | None:
        keys = [stage.cache_key() for stage in self.stages]
        return None if any(key is None for key in keys) else keys

    def run(self, model: ir.Model, context: PassContext) -> ir.Model:
        if len(self.stages) == 1 and not context.options:
            return self.stages[0].run(model, context)
        for result in self.run_stages(model, context):
            model = result.model
        return model

    def run_stages(self, model: ir.Model, context: PassContext) -> Iterator[StageResult]:
        """Run each stage with its own options, add what it reports to `context`, and yield its result."""
        graphs: dict[object, Any] = {}
        for stage, options in zip(self.stages, self._with_own_rules(self.split_options(context.options)), strict=True):
            own = dataclasses.replace(
                context, options=options, rule_hits=Counter(), notes=[], details=[], near_misses=[]
            )
            if not stage.shares_working_graph:
                graphs.clear()
            own.shared_graphs = graphs if stage.shares_working_graph and len(self.stages) > 1 else None
            start = time.perf_counter()
            try:
                model = stage.run(model, own)
            except UsageError as error:
                if len(self.stages) > 1:
                    error.args = (f"in the stage {stage.name!r}, {error}",)
                raise
            seconds = time.perf_counter() - start
            context.control_rets[:] = own.control_rets
            context.rule_hits.update(own.rule_hits)
            context.notes += [note for note in own.notes if note not in context.notes]
            context.details += own.details
            context.near_misses += own.near_misses
            yield StageResult(stage, model, seconds, own.rule_hits, stage.lossy and not own.is_exact)

    def split_options(self, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return each stage's options. A key starts with its stage's name and a dot, which a lone pass may omit."""
        by_stage: dict[str, dict[str, Any]] = {stage.name: {} for stage in self.stages}
        unnamed = {}
        for key, value in options.items():
            if name := max((name for name in by_stage if key.startswith(f"{name}.")), key=len, default=None):
                by_stage[name][key.removeprefix(f"{name}.")] = value
            else:
                unnamed[key] = value
        if len(by_stage) <= 1:
            return [unnamed | by_stage[stage.name] for stage in self.stages]
        unnamed = as_keywords(unnamed)
        allowed = _SHARED_OPTIONS if any(stage.is_made_of_rules for stage in self.stages) else ()
        if key := next((key for key in unnamed if key not in allowed), ""):
            example = f"{self.stages[-1].name}.{key.rpartition('.')[2]}"
            raise UsageError(f"say which of the stages {listing(by_stage)} the option {key!r} is for, as in {example}")
        return [
            _merged(unnamed, by_stage[stage.name]) if stage.is_made_of_rules else by_stage[stage.name]
            for stage in self.stages
        ]

    def _with_own_rules(self, options: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Remove from each stage's `skip` the rules that belong to other stages."""
        if len(self.stages) == 1 or not any("skip" in each for each in options):
            return options
        rules = [set(getattr(stage.held, "rule_names", list)()) for stage in self.stages]
        return [
            each | {"skip": skipped_rules(each) - (set().union(*rules) - own)} if own and "skip" in each else each
            for each, own in zip(options, rules, strict=True)
        ]


def skipped_rules(options: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(parse_option("skip", options.get("skip", ()), frozenset[str]))


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    both = {"skip": skipped_rules(shared) | skipped_rules(own)} if "skip" in shared else {}
    return shared | as_keywords(own) | both


def _stages_of(choice: str | Pass) -> tuple[PassStage, ...]:
    if isinstance(choice, PassSequence):
        return choice.stages
    if isinstance(choice, str):
        return tuple(PassStage.load(name) for name in map(str.strip, choice.split(",")) if name != plugins.NO_PASS)
    return (PassStage(plugins.require_pass(choice, "a stage of the sequence")),)
