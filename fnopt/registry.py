"""The one slot for an optimization pass."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeAlias

from fnopt import metrics, plugins
from fnopt.context import Pass, PassContext
from fnopt.errors import PassAlreadyRegisteredError
from fnopt.passes.sequence import PassSequence

if TYPE_CHECKING:
    import onnx_ir as ir

DEFAULT_PASS = "standard"

PassChoice: TypeAlias = str | Pass | Iterable[str | Pass]
"""A pass object, the name of an installed pass, or several of either, which run in turn."""


class PassRegistry:
    """Holds at most one pass, and times its runs. Safe to share between threads."""

    def __init__(self) -> None:
        self._pass: Pass | None = None
        self.sequence = PassSequence()
        """The pass in the slot as a sequence, which has one stage for an ordinary pass."""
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
        """Fill the slot with a pass object."""
        plugins.require_pass(a_pass, "the argument of init()")
        self._fill(a_pass.name, a_pass)

    def load(self, name: str) -> None:
        """Fill the slot with an installed pass, or with a sequence such as `a,b`. The name `none` leaves it empty."""
        self._fill(name, name)

    def load_default(self) -> None:
        """Load the pass that FNOPT_PASS names, or else the default pass, unless a choice has been made already."""
        with self._lock:
            if not self._chosen:
                self.load(default_pass_name())

    def run(self, model: ir.Model, context: PassContext) -> ir.Model:
        """Run the pass, which may edit `model`, and return the result. An empty registry returns `model` as it is."""
        return self.sequence.run(model, context)

    def _fill(self, name: str, choice: str | Pass) -> None:
        with self._lock:
            if self._pass is not None:
                raise PassAlreadyRegisteredError(
                    f"cannot register the pass {name!r}: the registry already holds {self._pass.name!r}; "
                    "fnopt.PassSequence makes one pass of several"
                )
            self.sequence = sequence = choice if isinstance(choice, PassSequence) else PassSequence(choice)
            if sequence.stages:
                self._pass = sequence if len(sequence.stages) > 1 or sequence is choice else sequence.stages[0].held
            for stage in sequence.stages:
                metrics.start_pass(stage.name)
            self._chosen = True


def registry_of(choice: PassChoice) -> PassRegistry:
    """Return a private registry that holds the chosen pass."""
    registry = PassRegistry()
    if isinstance(choice, str):
        registry.load(choice)
    else:
        registry.init(PassSequence(*choice) if isinstance(choice, Iterable) and not hasattr(choice, "run") else choice)  # type: ignore[arg-type]
    return registry


def default_pass_name() -> str:
    return os.environ.get("FNOPT_PASS") or DEFAULT_PASS


_global_registry = PassRegistry()


def global_registry() -> PassRegistry:
    """Return the process's registry, which a job uses unless it is given `passes` or another registry."""
    return _global_registry


@contextlib.contextmanager
def as_global(registry: PassRegistry) -> Iterator[None]:
    """Replace the global registry for a while. Only the pytest fixture does that."""
    global _global_registry
    previous, _global_registry = _global_registry, registry
    try:
        yield
    finally:
        _global_registry = previous
