"""Executables: models that are ready to run."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fnopt.errors import RunError, summary
from fnopt.runtime.host import HostKernel
from fnopt.runtime.host_plugins import gather_host_kernels
from fnopt.runtime.interface import NodeArg
from fnopt.runtime.plan import Plan
from fnopt.runtime.profile import Event, Profile, recording, timed

if TYPE_CHECKING:
    from fnopt.model.load import ModelLike


class Executable:
    """A model that is ready to run, with the interface of `onnxruntime.InferenceSession`. Threads may share it."""

    def __init__(self, plan: Plan) -> None:
        self._interface, self._session, self._program = plan.interface, plan.session, plan.program
        self._output_names = [arg.name for arg in plan.interface.outputs]
        self.placement = plan.placement
        """Where each node runs, and why."""

    def get_inputs(self) -> list[NodeArg]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._interface.defaults)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Run the model, and return the named outputs, or all of them if `output_names` is None."""
        if self._session is not None:
            try:
                results: list[Any] = self._session.run(output_names or self._output_names, input_feed)
            except Exception:  # it checks the arguments itself, so the checks here are for a failure only
                return self._run_checked(output_names, input_feed)
            return results
        return self._run_checked(output_names, input_feed)

    async def run_async(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Call `run` on a thread of the event loop's executor."""
        import asyncio

        return await asyncio.to_thread(self.run, output_names, input_feed)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Run once, and time each node on the host and each session."""
        events: list[Event] = []
        token, start = recording.set(events), time.perf_counter()
        try:
            run = functools.partial(self.run, None, input_feed)
            outputs = run() if self._session is None else list(timed(0, run, events))
        finally:
            recording.reset(token)
        return Profile(outputs, events, time.perf_counter() - start)

    def _run_checked(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        places, feed = self._interface.output_places(output_names), self._interface.checked(input_feed)
        if self._program is not None:
            return self._program(places, feed)
        try:
            present = {name: value for name, value in feed.items() if value is not None}
            return list(self._session.run([self._output_names[place] for place in places], present))
        except Exception as error:
            raise RunError(f"ONNX Runtime failed: {summary(error)}") from error


class InterpreterExecutable(Executable):
    """Evaluates a model as it is, node by node on NumPy, with no pass and no ONNX Runtime."""

    def __init__(self, model: ModelLike, host_kernels: Iterable[HostKernel | type[HostKernel]] = ()) -> None:
        # Imported here, as an executable that comes whole from the cache needs no onnx.
        from fnopt.model.load import load
        from fnopt.model.memory import collection_paused
        from fnopt.runtime.interpreter import PlanContext
        from fnopt.runtime.planner import plan

        kernels = gather_host_kernels(host_kernels)
        with collection_paused():
            super().__init__(plan(PlanContext(load(model).to_model(), kernels)))
