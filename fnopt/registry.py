"""The one slot for an optimization pass."""

from __future__ import annotations

import os
import threading
import time
from typing import TYPE_CHECKING

from fnopt import metrics
from fnopt.context import Pass, PassContext
from fnopt.errors import PassAlreadyRegisteredError, PassError, UsageError, listing, summary
from fnopt.plugins import NO_PASS, load_pass, require_pass

if TYPE_CHECKING:
    import onnx_ir as ir

DEFAULT_PASS = "standard"


class PassRegistry:
    """Holds at most one pass, and times its runs. Safe to share between threads."""

    def __init__(self) -> None:
        self._pass: Pass | None = None
        self._chosen = False
        self._lock = threading.RLock()

    @property
    def pass_name(self) -> str | None:
        """The name of the pass in the slot, or None while it is empty."""
        return None if self._pass is None else self._pass.name

    def init(self, a_pass: Pass) -> None:
        """Fill the slot."""
        require_pass(a_pass, "the argument of init()")
        with self._lock:
            self._require_empty(a_pass.name)
            self._pass = a_pass
            self._chosen = True

    def load(self, name: str) -> None:
        """Fill the slot from the entry point `name`. The name `none` chooses to leave it empty."""
        with self._lock:
            self._require_empty(name)
            if name != NO_PASS:
                self.init(load_pass(name))
            self._chosen = True

    def load_default(self) -> None:
        """Load the pass that FNOPT_PASS names, or else `standard`, unless somebody has chosen already."""
        with self._lock:
            if not self._chosen:
                self.load(os.environ.get("FNOPT_PASS") or DEFAULT_PASS)

    def run(self, model: ir.Model, context: PassContext) -> ir.Model:
        """Run the pass, which may edit `model`, and return the result. An empty registry returns `model` as it is."""
        a_pass = self._pass
        if a_pass is None:
            return model
        start = time.perf_counter()
        try:
            result = a_pass.run(model, context)
        except UsageError:
            raise
        except Exception as error:
            raise PassError(f"the pass {a_pass.name!r} failed: {summary(error)}") from error
        finally:
            metrics.PASS_SECONDS.labels(a_pass.name).inc(time.perf_counter() - start)
        if result is None:
            result = model
        elif not isinstance(result, type(model)):
            kind = type(result).__name__
            raise PassError(f"the pass {a_pass.name!r} returned a {kind}: run() must return an onnx_ir.Model or None")
        if lost := missing_control_nodes(result, context):
            raise PassError(f"the pass {a_pass.name!r} lost the control nodes {listing(lost)}")
        return result

    def _require_empty(self, newcomer: str) -> None:
        if self._pass is not None:
            raise PassAlreadyRegisteredError(
                f"cannot register the pass {newcomer!r}: the registry already holds {self._pass.name!r}"
            )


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
