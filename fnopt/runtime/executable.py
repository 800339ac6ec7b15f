"""What users run."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnopt.errors import RunError, summary
from fnopt.model.load import ModelLike, load
from fnopt.model.memory import collection_paused
from fnopt.runtime.host import HostKernel, gather_host_kernels
from fnopt.runtime.interface import Interface, NodeArg
from fnopt.runtime.interpreter import Interpreter, Setting
from fnopt.runtime.planner import Planner
from fnopt.runtime.profile import Event, Profile
from fnopt.runtime.program import recording, timed
from fnopt.runtime.values import owned


class Executable:
    """A model that is ready to run, with the interface of `onnxruntime.InferenceSession`. Threads may share it."""

    def __init__(self, setting: Setting) -> None:
        with collection_paused():
            planner = Planner(setting) if setting.sessions else Interpreter(setting)
            planner.derive_shapes()
            graph = planner.unit.graph
            self._interface = Interface(graph)
            self._input_names = [value.name or "" for value in graph.inputs]
            self._output_names = [arg.name for arg in self._interface.outputs]
            self._session = planner.whole_session() if isinstance(planner, Planner) else None
            self._defaults: dict[str, Any] = {}
            if self._session is None:
                self._defaults = {v.name or "": setting.weights.array(v) for v in graph.defaults}
                self._program = planner.program(graph)
        self.placement = setting.placement
        """Where each node runs, and why."""

    def get_inputs(self) -> list[NodeArg]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._interface.defaults)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The outputs that are named, or all of them for None."""
        if self._session is not None:
            try:
                results: list[Any] = self._session.run(output_names or self._output_names, input_feed)
            except Exception:  # it checks the arguments itself, so the checks here are for a failure only
                return self._run_checked(output_names, input_feed)
            return results
        return self._run_checked(output_names, input_feed)

    async def run_async(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """`run`, on a thread of the event loop's executor."""
        return await asyncio.to_thread(self.run, output_names, input_feed)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Run once, and time each node on the host and each session."""
        events: list[Event] = []
        token = recording.set(events)
        try:
            if self._session is None:
                return Profile(self.run(None, input_feed), events)
            return Profile(list(timed(0, lambda: self.run(None, input_feed), events)), events)
        finally:
            recording.reset(token)

    def _run_checked(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        places, feed = self._interface.output_places(output_names), self._interface.checked(input_feed)
        if self._session is not None:
            try:
                present = {name: value for name, value in feed.items() if value is not None}
                return list(self._session.run([self._output_names[place] for place in places], present))
            except Exception as error:
                raise RunError(f"ONNX Runtime failed: {summary(error)}") from error
        with np.errstate(all="ignore"):
            results = self._program(*map((self._defaults | feed).get, self._input_names))
        return [owned(results[place]) for place in places]


class InterpreterExecutable(Executable):
    """Evaluates a model as it is, node by node on NumPy, with no pass and no ONNX Runtime."""

    def __init__(self, model: ModelLike, host_kernels: Iterable[HostKernel | type[HostKernel]] = ()) -> None:
        kernels = gather_host_kernels(host_kernels)
        with collection_paused():
            super().__init__(Setting(load(model).to_model(), kernels))
