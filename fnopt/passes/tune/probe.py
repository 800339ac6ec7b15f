"""The exact model with a tap on some of its tensors, through which they can be watched or disturbed as it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.editor import Editor
from fnopt.passes.tune.running import Feed, Runner

Listener = Callable[[ir.Value, np.ndarray], np.ndarray | None]
"""Gets a tensor of the exact model and its value. It may return another value for the model to go on with."""

TAP = "ai.fnopt.tune.Tap"


class Tap(fnopt.HostKernel):
    """Passes its first input on, after showing all its inputs to a function, which may change the first.

    Unlike an extra output, it works inside If and Loop bodies, and does not keep every tensor until the run ends.
    """

    domain, _, op_type = TAP.rpartition(".")

    def __init__(self, listen: Callable[..., np.ndarray | None]) -> None:
        self._listen = listen

    def run(self, *inputs: Any, **attributes: Any) -> Any:
        changed = self._listen(attributes["place"], *inputs)
        return inputs[0] if changed is None else changed


class Probe:
    def __init__(self, model: ir.Model, values: Iterable[ir.Value], context: fnopt.PassContext) -> None:
        tapped, editor = list(dict.fromkeys(values)), Editor(model)
        for place, value in enumerate(tapped):
            editor.move_after(copy := editor.value(value))
            editor.replace(value, editor.add(TAP, copy, place=place))
        # The kernel must not refer to the probe, or the sessions would outlive it until the next garbage collection.
        self._listeners = listeners = list[Listener]()
        self._runner = Runner(editor.model, context, Tap(lambda place, array: listeners[0](tapped[place], array)))

    @property
    def latest_seconds(self) -> float:
        return self._runner.latest_seconds

    def run(self, feed: Feed, listener: Listener = lambda value, array: None) -> dict[str, Any]:
        self._listeners[:] = [listener]
        try:
            return self._runner.run(feed)
        finally:
            self._listeners.clear()
