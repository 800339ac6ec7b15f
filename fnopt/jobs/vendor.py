"""Compiling for a plugin's runtime, in the fastest of its modes whose results pass the check."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from fnopt.cache.entries import Draft
from fnopt.errors import VerificationError
from fnopt.jobs.compiled import CompiledExecutable
from fnopt.jobs.optimize import CachedOptimization, Optimization
from fnopt.jobs.request import Request
from fnopt.jobs.result import Result
from fnopt.model.sources import watching
from fnopt.outcome import Verification
from fnopt.runtime.interpreter import PlanContext
from fnopt.runtime.ort.sessions import Sessions
from fnopt.runtime.planner import plan
from fnopt.runtime.vendor import FULL_PRECISION
from fnopt.runtime.vendor_planner import VendorPlanner


@dataclasses.dataclass(frozen=True)
class _Mode:
    precision: str
    is_optimized: bool = True
    """False if the runtime gets the model without the pass, as the lossy result misses its budget there."""


def compile_for_runtime(job: Optimization, request: Request, sessions: Sessions) -> CompiledExecutable:
    """Raise VerificationError unless the runtime's results were seen to be right, or the check is turned off."""
    assert request.runtime is not None
    result, modes = job.result(), [_Mode(FULL_PRECISION)]
    build = functools.partial(_built, job, result, request, sessions)
    if request.checks is None:
        return build(modes[0])
    cached = job if isinstance(job, CachedOptimization) else None
    key = cached and cached.checksum and cached.keys.runtime_check(cached.key, cached.checksum)
    if cached and key and (entry := cached.store.find("verdict", key)):
        executable = build(_Mode(**entry.facts["mode"]))
        executable.report.runtime_check = dataclasses.replace(Verification.from_dict(entry.facts["check"]), cached=True)
        return executable
    if request.has_budget:
        modes = [*map(_Mode, request.runtime.lower_precisions()), *modes, _Mode(FULL_PRECISION, is_optimized=False)]
    for mode in modes:
        executable = build(mode)
        with watching(job.files), request.settings.lending_operators():
            check = executable.report.runtime_check = job.job.check_served(functools.partial(_by_name, executable))
        if check.outcome in ("verified", "within_budget"):
            if cached and key and cached.may_store():
                cached.store.put(key, Draft({"mode": vars(mode), "check": check.to_dict()}))
            return executable
    verb = "gives other results than the original" if check.outcome == "mismatch" else "cannot be checked"
    raise VerificationError(
        f"{result.report.source}: the runtime {request.runtime.name!r} {verb}: {check.reason}", check
    )


def _built(job: Optimization, result: Result, request: Request, sessions: Sessions, mode: _Mode) -> CompiledExecutable:
    assert request.runtime is not None
    runtime, report = request.runtime, result.report
    report.runtime, report.precision = runtime.name, mode.precision
    if not mode.is_optimized:
        report.notes.append(f"The result of the pass misses its budget in {runtime.name}, which runs the original.")
    with watching(job.files):
        model = result.read_only_model() if mode.is_optimized else job.job.unoptimized()
        controls = result.control_rets if mode.is_optimized else request.context().control_rets
        context = PlanContext(model, request.kernels, sessions, controls)
        made = plan(context, lambda own: VendorPlanner(own, runtime, mode.precision, request.settings.threads))
    return CompiledExecutable(made, report, lambda: model, request)


def _by_name(executable: CompiledExecutable, feed: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in executable.get_outputs()), executable.run(None, feed), strict=True))
