"""Choosing the runtime that runs a model fastest on the user's inputs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fnopt.cache.code import UnknownIdentityError
from fnopt.cache.entries import Draft
from fnopt.errors import CompileError, InputError, RunError, VerificationError
from fnopt.jobs.compiled import CompiledExecutable
from fnopt.jobs.optimize import CachedOptimization, optimization
from fnopt.jobs.report import RuntimeTrial
from fnopt.jobs.request import Request
from fnopt.jobs.run_files import accepted_feed
from fnopt.runtime.vendor import DEFAULT_RUNTIME
from fnopt.runtime.vendor_plugins import installed_runtimes

if TYPE_CHECKING:
    from fnopt.model.load import ModelLike

_TIMED_FEEDS, _LEAST_PASSES, _TIMING_SECONDS = 4, 3, 0.5
_LEAST_GAIN = 1.05
"""For less, the default runtime stays: the gain could be noise, and that one starts sooner from the cache."""

Compile = Callable[["ModelLike", Request], CompiledExecutable]


def fastest(model: ModelLike, request: Request, compile_: Compile) -> CompiledExecutable:
    runtimes, job, key = installed_runtimes(), optimization(model, request.with_runtime(None)), None
    if isinstance(job, CachedOptimization):
        with contextlib.suppress(UnknownIdentityError):
            offered = [(name, runtime.cache_key()) for name, runtime in runtimes.items()]
            key = job.keys.choice(job.key, offered, request.samples.identity(), request.settings.threads)
        if key and (entry := job.store.find("verdict", key)):
            chosen = compile_(model, request.with_runtime(runtimes.get(entry.facts["chosen"])))
            chosen.report.runtime_trials = [RuntimeTrial(**each) for each in entry.facts["trials"]]
            return chosen
    chosen = compile_(model, request.with_runtime(None))
    try:
        feeds = list(request.samples[:_TIMED_FEEDS]) or [accepted_feed(chosen, realistic=True)]
    except InputError:
        chosen.report.notes.append("No runtime was timed, as the model runs on no generated input. Give some as feeds.")
        return chosen
    trials = [RuntimeTrial(DEFAULT_RUNTIME, chosen.report.precision, best := _seconds(chosen, feeds))]
    for name, runtime in runtimes.items():
        try:
            executable = compile_(model, request.with_runtime(runtime))
            trials.append(RuntimeTrial(name, executable.report.precision, seconds := _seconds(executable, feeds)))
        except (CompileError, RunError, VerificationError) as error:
            trials.append(RuntimeTrial(name, None, None, str(error).removeprefix(f"{chosen.report.source}: ")))
            continue
        if seconds * _LEAST_GAIN < best and any(each.where == name for each in executable.placement):
            chosen, best = executable, seconds
    chosen.report.runtime_trials = trials
    if key and isinstance(job, CachedOptimization):
        job.store.put(key, Draft({"chosen": chosen.report.runtime, "trials": list(map(vars, trials))}))
    return chosen


def _seconds(executable: CompiledExecutable, feeds: Sequence[Mapping[str, Any]]) -> float:
    """Return the time for one feed in the quickest pass over all. Other work on the machine only ever adds time."""
    passes, end = list[float](), time.perf_counter() + _TIMING_SECONDS
    while len(passes) < _LEAST_PASSES or time.perf_counter() < end:
        start = time.perf_counter()
        for feed in feeds:
            executable.run(None, feed)
        passes.append(time.perf_counter() - start)
    return min(passes) / len(feeds)
