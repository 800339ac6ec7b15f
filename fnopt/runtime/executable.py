"""Executables: models that are ready to run."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fnopt.errors import RunError, UsageError, summary
from fnopt.runtime.host import HostKernel
from fnopt.runtime.host_plugins import gather_host_kernels
from fnopt.runtime.interface import ModelMeta, NodeArg
from fnopt.runtime.plan import Plan, present_run_options
from fnopt.runtime.profile import Event, Profile, recording, timed

if TYPE_CHECKING:
    from fnopt.model.load import ModelLike


class Executable:
    """A model that is ready to run, with the interface of `onnxruntime.InferenceSession`. Threads may share it."""

    def __init__(self, plan: Plan) -> None:
        self._interface, self._session, self._program = plan.interface, plan.session, plan.program
        self._output_names = [arg.name for arg in plan.interface.outputs]
        self._meta, self._sessions = plan.meta, plan.sessions
        self.placement = plan.placement
        """Where each node runs, and why."""

    def get_inputs(self) -> list[NodeArg]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._interface.defaults)

    def get_modelmeta(self) -> ModelMeta:
        return self._meta

    def get_providers(self) -> list[str]:
        """Return the execution providers that have started, in order of preference."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if not self._sessions:  # The interpreter runs on the CPU too.
            return {"CPUExecutionProvider": {}}
        last = self._sessions[-1]  # No later session has tried a provider that an earlier one lost.
        return {name: last.get_provider_options().get(name, {}) for name in last.get_providers()}

    def get_session_options(self) -> Any:
        return self._any_session("get_session_options").get_session_options()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Run the model, and return the named outputs, or all of them if `output_names` is None."""
        if self._session is not None:
            try:
                results: list[Any] = self._session.run(output_names or self._output_names, input_feed, run_options)
            except Exception:  # it checks the arguments itself, so the checks here are for a failure only
                return self._run_checked(output_names, input_feed, run_options)
            return results
        return self._run_checked(output_names, input_feed, run_options)

    async def run_async(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Call `run` on a thread of the event loop's executor."""
        import asyncio

        return await asyncio.to_thread(self.run, output_names, input_feed, run_options)

    def io_binding(self) -> Any:
        """Return an `onnxruntime.IOBinding`. It needs a model that runs as one session."""
        return self._only_session("I/O binding").io_binding()

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        session = self._only_session("I/O binding")
        with _as_run_error():
            session.run_with_iobinding(iobinding, run_options)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        session, names = self._only_session("run_with_ort_values"), output_names or self._output_names
        with _as_run_error():
            return list(session.run_with_ort_values(names, input_dict_ort_values, run_options))

    def end_profiling(self) -> str:
        """Return the file with the profile that `sess_options.enable_profiling` has asked for."""
        return str(self._only_session("end_profiling").end_profiling())

    def set_providers(self, *_: Any, **__: Any) -> None:
        raise UsageError(
            "an executable's providers cannot change, as they decide where its nodes run; compile it again"
        )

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

    def _run_checked(self, names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        places, feed = self._interface.output_places(names), self._interface.checked(input_feed)
        if self._program is None:
            with _as_run_error():
                present = {name: value for name, value in feed.items() if value is not None}
                return list(self._session.run([self._output_names[place] for place in places], present, run_options))
        if run_options is not None and run_options.terminate:
            raise RunError("the run was stopped, as its run options say to terminate")
        token = present_run_options.set(run_options)
        try:
            return self._program(places, feed)
        finally:
            present_run_options.reset(token)

    def _only_session(self, feature: str) -> Any:
        if self._session is None:
            elsewhere = next((each for each in self.placement if each.where != "onnxruntime"), None)
            cause = f"the {elsewhere.op} node {elsewhere.node!r} runs elsewhere" if elsewhere else "this one is not"
            raise UsageError(f"{feature} needs a model that is one session of ONNX Runtime, and {cause}; use run")
        return self._session

    def _any_session(self, feature: str) -> Any:
        return self._sessions[0] if self._sessions else self._only_session(feature)


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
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
