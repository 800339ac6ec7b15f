"""Running one pass: timed, and held to its contract."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fnopt import metrics, plugins
from fnopt.context import Pass, PassContext
from fnopt.errors import PassError, UsageError, listing, summary

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    import onnx_ir as ir


@dataclass(frozen=True)
class PassStage:
    """A pass that runs alone or as a part of a sequence."""

    held: Pass
    entry_point: EntryPoint | None = None
    """Where the pass was loaded from. It is None for a pass that was given as an object."""

    @classmethod
    def load(cls, name: str) -> PassStage:
        entry_point = plugins.find_pass(name)
        return cls(plugins.load_pass(entry_point), entry_point)

    @property
    def name(self) -> str:
        return self.held.name

    @property
    def lossy(self) -> bool:
        return bool(getattr(self.held, "lossy", False))

    @property
    def is_made_of_rules(self) -> bool:
        """True for a pass that only runs the rule engine. Such a pass has the method `rule_names()`."""
        return hasattr(self.held, "rule_names")

    @property
    def shares_working_graph(self) -> bool:
        """True for a pass that changes the model only through the rule engine. A subclass might not, so it is False."""
        return bool(vars(type(self.held)).get("shares_working_graph"))

    def cache_key(self) -> object:
        method = getattr(self.held, "cache_key", None)
        return method() if callable(method) else None

    def run(self, model: ir.Model, context: PassContext) -> ir.Model:
        """Run the pass, add its time to the metrics, and return the model. Its failure becomes a PassError."""
        start, outcome = time.perf_counter(), "error"
        try:
            result, outcome = self._checked_run(model, context), "success"
        finally:
            seconds, name = time.perf_counter() - start, self.held.name
            metrics.PASS_SECONDS.add(seconds, name)
            metrics.PASS_DURATION.add(seconds, name)
            metrics.PASS_RUNS.add(1, name, outcome)
        return result

    def _checked_run(self, model: ir.Model, context: PassContext) -> ir.Model:
        try:
            with metrics.inside_pass():
                result = self.held.run(model, context)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise PassError(f"{self._describe()} failed: {summary(error)}") from error
        if result is None:
            result = model
        elif not isinstance(result, type(model)):
            kind = type(result).__name__
            raise PassError(f"{self._describe()} returned a {kind}: run() must return an onnx_ir.Model or None")
        if lost := missing_control_nodes(result, context):
            raise PassError(f"{self._describe()} lost the control nodes {listing(lost)}")
        return result

    def _describe(self) -> str:
        return plugins.describe(self.entry_point) if self.entry_point else f"the pass {self.name!r}"


def missing_control_nodes(model: ir.Model, context: PassContext) -> list[str]:
    """Return the names in `context.control_rets` that no node of the main graph has."""
    if not context.control_rets:
        return []
    present = {node.name for node in model.graph}
    return [name for name in context.control_rets if name not in present]
