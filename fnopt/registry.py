"""The one slot for an optimization pass."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fnopt import metrics, plugins
from fnopt.context import Pass, PassContext
from fnopt.errors import PassAlreadyRegisteredError, PassError, UsageError, listing, summary

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    import onnx_ir as ir

DEFAULT_PASS = "standard"


class PassRegistry:
    """Holds at most one pass, and times its runs. Safe to share between threads."""

    def __init__(self) -> None:
        self._pass: Pass | None = None
        self.entry_point: EntryPoint | None = None
        """Where the pass was loaded from."""
        self._chosen = False
        self._lock = threading.RLock()

    @property
    def held(self) -> Pass | None:
        """The pass in the slot."""
        return self._pass

    @property
    def pass_name(self) -> str | None:
        """The name of the pass in the slot, or None while it is empty."""
        return None if self._pass is None else self._pass.name

    def init(self, a_pass: Pass) -> None:
        """Fill the slot."""
        plugins.require_pass(a_pass, "the argument of init()")
        with self._lock:
            self._require_empty(a_pass.name)
            self._pass = a_pass
            metrics.start_pass(a_pass.name)
            self._chosen = True

    def load(self, name: str) -> None:
        """Fill the slot from the entry point `name`. The name `none` chooses to leave it empty."""
        with self._lock:
            self._require_empty(name)
            if name != plugins.NO_PASS:
                entry_point = plugins.find_pass(name)
                a_pass, self.entry_point = plugins.load_pass(entry_point), entry_point
                self.init(a_pass)
            self._chosen = True

    def load_default(self) -> None:
        """Load the pass that FNOPT_PASS names, or else `standard`, unless somebody has chosen already."""
        with self._lock:
            if not self._chosen:
                self.load(default_pass_name())

    def run(self, model: ir.Model, context: PassContext) -> ir.Model:
        """Run the pass, which may edit `model`, and return the result. An empty registry returns `model` as it is."""
        a_pass = self._pass
        if a_pass is None:
            return model
        start, outcome = time.perf_counter(), "error"
        try:
            result, outcome = self._checked_run(a_pass, model, context), "success"
        finally:
            seconds, name = time.perf_counter() - start, a_pass.name
            metrics.PASS_SECONDS.add(seconds, name)
            metrics.PASS_DURATION.add(seconds, name)
            metrics.PASS_RUNS.add(1, name, outcome)
        return result

    def _checked_run(self, a_pass: Pass, model: ir.Model, context: PassContext) -> ir.Model:
        try:
            result = a_pass.run(model, context)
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
        return plugins.describe(self.entry_point) if self.entry_point else f"the pass {self.pass_name!r}"

    def _require_empty(self, newcomer: str) -> None:
        if self._pass is not None:
            raise PassAlreadyRegisteredError(
                f"cannot register the pass {newcomer!r}: the registry already holds {self._pass.name!r}"
            )


def registry_of(choice: str | Pass) -> PassRegistry:
    """A private registry with an installed pass, by name, or with a pass object."""
    registry = PassRegistry()
    if isinstance(choice, str):
        registry.load(choice)
    else:
        registry.init(choice)
    return registry


def default_pass_name() -> str:
    return os.environ.get("FNOPT_PASS") or DEFAULT_PASS


def missing_control_nodes(model: ir.Model, context: PassContext) -> list[str]:
    """The names in `context.control_rets` that no node of the main graph has."""
    if not context.control_rets:
        return []
    present = {node.name for node in model.graph}
    return [name for name in context.control_rets if name not in present]


_global_registry = PassRegistry()


def global_registry() -> PassRegistry:
    """The process's registry, which `optimize` uses unless it is given another."""
    return _global_registry


@contextlib.contextmanager
def as_global(registry: PassRegistry) -> Iterator[None]:
    """For the pytest fixture alone: a program's global pass never changes."""
    global _global_registry
    previous, _global_registry = _global_registry, registry
    try:
        yield
    finally:
        _global_registry = previous
