"""Optimizing a model and making it ready to run. One that is whole in the cache needs ONNX Runtime, but no onnx."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fnopt import metrics
from fnopt.cache.entries import Draft
from fnopt.errors import UsageError, listing
from fnopt.jobs.optimize import CachedOptimization, Optimization, optimization
from fnopt.jobs.report import Report
from fnopt.jobs.request import Request, with_keywords_of
from fnopt.model.sources import watching
from fnopt.runtime.executable import Executable
from fnopt.runtime.interface import Interface
from fnopt.runtime.plan import Placement, Plan
from fnopt.runtime.profile import Profile

if TYPE_CHECKING:
    import onnx_ir as ir

    from fnopt.model.load import ModelLike
    from fnopt.runtime.ort.sessions import Sessions


class CompiledExecutable(Executable):
    def __init__(self, plan: Plan, report: Report, get_model: Callable[[], ir.Model], request: Request) -> None:
        super().__init__(plan)
        self._get_model, self._context, self._kernels = get_model, request.context(), request.kernels
        self.report = report
        """What the pass did."""

    @functools.cached_property
    def model(self) -> ir.Model:
        """The optimized model."""
        return self._get_model()

    def profile_nodes(self, input_feed: Mapping[str, Any]) -> Profile:
        """Like `profile`, but also time each node inside ONNX Runtime. This opens the sessions anew, and runs twice."""
        if not self._context.jit_level:
            return self.profile(input_feed)
        from fnopt.runtime.interpreter import PlanContext
        from fnopt.runtime.ort.profiling import ProfiledSessions
        from fnopt.runtime.planner import plan

        with tempfile.TemporaryDirectory(prefix="fnopt-profile-") as folder:
            sessions = ProfiledSessions(self._context.devices, self._context.jit_level, folder)
            executable = Executable(plan(PlanContext(self.model, self._kernels, sessions, self.report.control_rets)))
            executable.run(None, input_feed)  # A session's first run is slow.
            profile = executable.profile(input_feed)
            profile.events.extend(sorted(sessions.events_within(profile.events), key=lambda event: event.start))
        return profile


@with_keywords_of(Request)
def compile(model: ModelLike, request: Request) -> CompiledExecutable:
    """Run the registered pass, then place the nodes. It takes the keywords of `optimize`."""
    start, outcome = time.perf_counter(), "error"
    request.will_run = True
    if request.trust_host_kernels is None:
        request.trust_host_kernels = True  # as each of their results is checked against what they declare
    try:
        sessions, job = _sessions(request), optimization(model, request)
        if sessions and sessions.on_cpu_only and isinstance(job, CachedOptimization):
            executable = _through_the_cache(job, request)
        else:
            if sessions and isinstance(job, CachedOptimization):
                job.store.note("sessions are kept only for the CPU")
            executable = _planned(job, request, lambda: sessions)[0]
        outcome = "cached" if executable.report.cached else "built"
        return executable
    finally:
        metrics.COMPILE_DURATION.add(time.perf_counter() - start, outcome)


def _sessions(request: Request) -> Sessions | None:
    context = request.context()
    if context.jit_level:
        from fnopt.runtime.ort.sessions import Sessions  # level 0 does without ONNX Runtime

        return Sessions(context.devices, context.jit_level)
    if others := [device for device in context.devices if device not in ("cpu", "cpu:0")]:
        raise UsageError(f"jit_level=0 interprets on the CPU, and cannot use {listing(others)}")
    return None


def _planned(
    job: Optimization, request: Request, sessions: Callable[[], Sessions | None]
) -> tuple[CompiledExecutable, Plan]:
    from fnopt.runtime.interpreter import PlanContext
    from fnopt.runtime.planner import plan

    result = job.result()
    with watching(job.files):
        made = plan(PlanContext(result.read_only_model(), request.kernels, sessions(), result.control_rets))
    return CompiledExecutable(made, result.report, result.read_only_model, request), made


def _through_the_cache(job: CachedOptimization, request: Request) -> CompiledExecutable:
    """Compile with cached sessions. A model that is one session gets a second entry, which skips the planning."""
    from fnopt.cache.sessions import CachedSessions

    start, context = time.perf_counter(), request.context()
    sessions, key = CachedSessions(context.devices, context.jit_level, job.store), job.keys.executable(job.key)
    entry = job.store.find("executable", key) if key else None
    if entry and (session := sessions.find(entry.facts["session"])):
        placement = [Placement(*row) for row in entry.facts["placement"]]
        report = job.report_in(entry.facts["report"])
        report.seconds = time.perf_counter() - start
        plan = Plan(Interface.from_plain(entry.facts["interface"]), placement, session)
        return CompiledExecutable(plan, report, lambda: job.result().model, request)

    def for_this_graph() -> Sessions:
        sessions.prefix = job.checksum and job.keys.sessions(job.key, job.checksum)
        return sessions

    executable, plan = _planned(job, request, for_this_graph)
    if key and plan.session and sessions.latest_key and job.may_store():
        facts = {"session": sessions.latest_key, "report": executable.report.to_entry()}
        rows = [list(vars(place).values()) for place in plan.placement]
        job.store.put(key, Draft(facts | {"interface": plan.interface.to_plain(), "placement": rows}))
    return executable
