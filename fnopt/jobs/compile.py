"""Optimizing a model and making it ready to run. One that is whole in the cache needs ONNX Runtime, but no onnx."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from fnopt import metrics
from fnopt.cache.entries import Draft
from fnopt.errors import UsageError, listing
from fnopt.jobs.compiled import CompiledExecutable
from fnopt.jobs.optimize import CachedOptimization, Optimization, optimization
from fnopt.jobs.request import Request, with_keywords_of
from fnopt.model.sources import watching
from fnopt.runtime.interface import Interface, ModelMeta
from fnopt.runtime.plan import Placement, Plan

if TYPE_CHECKING:
    from fnopt.model.load import ModelLike
    from fnopt.runtime.ort.sessions import Sessions


@with_keywords_of(Request)
def compile(model: ModelLike, request: Request) -> CompiledExecutable:
    """Run the registered pass, then place the nodes. It takes the arguments of `optimize` and of a session."""
    start, outcome = time.perf_counter(), "error"
    request.will_run = True
    if request.trust_host_kernels is None:
        request.trust_host_kernels = True  # as each of their results is checked against what they declare
    try:
        if request.chooses_runtime:
            from fnopt.jobs.auto import fastest

            executable = fastest(model, request, _compiled)
        else:
            executable = _compiled(model, request)
        outcome = "cached" if executable.report.cached else "built"
        return executable
    finally:
        metrics.COMPILE_DURATION.add(time.perf_counter() - start, outcome)


def _compiled(model: ModelLike, request: Request) -> CompiledExecutable:
    sessions, job = _sessions(request), optimization(model, request)
    if request.runtime and sessions:
        from fnopt.jobs.vendor import compile_for_runtime

        return compile_for_runtime(job, request, sessions)
    obstacle = sessions and _why_sessions_are_not_kept(sessions, request)
    if sessions and not obstacle and isinstance(job, CachedOptimization):
        return _through_the_cache(job, request)
    if obstacle and isinstance(job, CachedOptimization):
        job.store.note(obstacle)
    return _planned(job, request, lambda: sessions)[0]


def _sessions(request: Request) -> Sessions | None:
    context = request.context()
    if context.jit_level:
        from fnopt.runtime.ort.sessions import Sessions  # level 0 does without ONNX Runtime

        return Sessions(context.devices, context.jit_level, request.settings)
    if others := [device for device in context.devices if device not in ("cpu", "cpu:0")]:
        raise UsageError(f"jit_level=0 interprets on the CPU, and cannot use {listing(others)}")
    return None


def _why_sessions_are_not_kept(sessions: Sessions, request: Request) -> str | None:
    from fnopt.runtime.ort.options import setting_that_needs_the_source

    if not sessions.on_cpu_only:
        return "sessions are kept only for the CPU"
    setting = request.settings.sess_options and setting_that_needs_the_source(request.settings.sess_options)
    return f"sessions are not kept, as sess_options has {setting}" if setting else None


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
    sessions = CachedSessions(context.devices, context.jit_level, request.settings, job.store)
    key = job.keys.executable(job.key)
    entry = job.store.find("executable", key) if key else None
    if entry and (session := sessions.find(entry.facts["session"])):
        placement = [Placement(*row) for row in entry.facts["placement"]]
        report = job.report_in(entry.facts["report"])
        report.seconds = time.perf_counter() - start
        plan = Plan(
            Interface.from_plain(entry.facts["interface"]), ModelMeta(**entry.facts["meta"]), placement, [session]
        )
        return CompiledExecutable(plan, report, lambda: job.result().model, request)

    def for_this_graph() -> Sessions:
        sessions.prefix = job.checksum and job.keys.sessions(job.key, job.checksum)
        return sessions

    executable, plan = _planned(job, request, for_this_graph)
    if key and plan.session and sessions.latest_key and job.may_store():
        facts = {"session": sessions.latest_key, "report": executable.report.to_entry(), "meta": vars(plan.meta)}
        rows = [list(vars(place).values()) for place in plan.placement]
        job.store.put(key, Draft(facts | {"interface": plan.interface.to_plain(), "placement": rows}))
    return executable
