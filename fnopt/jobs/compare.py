"""Trying several passes on one model, each in a process of its own."""

from __future__ import annotations

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fnopt import plugins
from fnopt.context import names
from fnopt.edits.changes import InputShape
from fnopt.errors import Error, InputError, UsageError, VerificationError, WorkerError, listing
from fnopt.jobs.batch.workers import Workers
from fnopt.jobs.compile import compile
from fnopt.jobs.optimize import optimize
from fnopt.jobs.run_files import accepted_feed, shapes_of
from fnopt.jobs.verify import verify_models
from fnopt.outcome import Verification
from fnopt.passes.sequence import PassSequence
from fnopt.verify.budget.goals import AUTO, Goals, QualitySpec
from fnopt.verify.budget.samples import Feed, Feeds, Samples

_LEAST_RUNS, _LEAST_SECONDS = 5, 0.5


@dataclass
class Trial:
    """The figures of one pass. A figure that could not be measured is None."""

    pass_name: str
    verdict: Literal["original", "verified", "within_budget", "mismatch", "not_verifiable", "failed", "crashed"] = (
        "failed"
    )
    reason: str = ""
    seconds: float | None = None
    """The time from reading the model to writing the result, without verification."""
    nodes: int | None = None
    bytes: int | None = None
    latency: float | None = None
    """The median time of a run, in seconds."""
    speedup: float | None = None
    """The original's latency divided by this one's."""
    quality: float | None = None
    """The mean score of the worst output on the inputs that were kept back, if there are real inputs."""
    lossy: bool = False
    shapes: dict[str, list[int]] | None = None
    """The shape of each input on which the latency was measured."""


def compare_passes(
    model: str | os.PathLike[str],
    passes: Sequence[str] = (),
    *,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    input_shapes: Mapping[str, InputShape] | None = None,
    feeds: Feeds | None = None,
    quality: QualitySpec | None = None,
    ignore_padding: bool = False,
    timeout: float | None = None,
    progress: Callable[[str], None] = lambda name: None,
) -> list[Trial]:
    """Return a trial of the original, named `none`, and one for each of `passes`, or of all installed passes.

    `options` are by pass. `timeout` limits each pass, in seconds. `progress` is told each name as its turn comes.
    """
    installed = [each.name for each in plugins.installed(plugins.PASS_GROUP)]
    chosen = list(dict.fromkeys([plugins.NO_PASS, *(names(passes) or installed)]))
    stages = dict.fromkeys(stage for name in chosen[1:] for stage in name.split("+"))
    for stage in stages:
        if stage not in installed:
            plugins.find_pass(stage)
    if unknown := [name for name in options or () if name not in stages]:
        raise UsageError(f"there are options for {listing(unknown)}, and the passes are {listing(stages)}")
    given = Samples.of(feeds)
    Goals.parse(quality, ignore_padding)  # a wrong goal is the caller's error, and not each pass's
    budget = {"quality": quality or AUTO, "ignore_padding": ignore_padding} if given else {}
    keywords = {"input_shapes": input_shapes, "feeds": given.as_feeds(), **budget}
    with tempfile.TemporaryDirectory(prefix="fnopt-compare-") as scratch, Workers(1) as judge:
        original, folder = Path(scratch, "original.onnx"), Path(scratch, "candidate")
        trials = [_optimized(Trial(plugins.NO_PASS, "original"), model, original, keywords)]
        trials[0].seconds = None
        feed = _feed(original, given)
        for name in chosen:
            progress(name)
            folder.mkdir()
            if name == plugins.NO_PASS:
                trials[0] = _in_worker(judge, _timed, trials[0], original, feed)
            else:
                target = folder / "model.onnx"
                own = {
                    f"{stage}.{key}": value
                    for stage in name.split("+")
                    for key, value in (options or {}).get(stage, {}).items()
                }
                with Workers(1, seconds_per_task=timeout) as alone:
                    trial = _in_worker(alone, _optimized, Trial(name), model, target, keywords | {"options": own})
                if trial.nodes is not None:
                    trial = _in_worker(judge, _judged, trial, original, target, given, budget, feed)
                trials.append(trial)
            shutil.rmtree(folder)
    for trial in trials:
        trial.speedup = trials[0].latency and trial.latency and trials[0].latency / trial.latency
    return trials


def _in_worker(workers: Workers, step: Callable[..., Trial], trial: Trial, *arguments: Any) -> Trial:
    try:
        return workers.submit(step, trial, *arguments).result()
    except Error as error:
        if trial.verdict != "original":
            trial.verdict = "crashed" if isinstance(error, WorkerError) else "failed"
        trial.reason = str(error)
        return trial


def _optimized(trial: Trial, source: str | os.PathLike[str], target: Path, keywords: Mapping[str, Any]) -> Trial:
    passes = PassSequence(*trial.pass_name.split("+"))
    result = optimize(source, passes=passes, verify=False, cache=False, **keywords)
    trial.bytes, trial.lossy = result.save(target).bytes, passes.lossy
    trial.seconds, trial.nodes = result.report.seconds, result.report.after.nodes
    return trial


def _judged(
    trial: Trial, original: Path, target: Path, samples: Samples, budget: Mapping[str, Any], feed: Feed | None
) -> Trial:
    """Give the verdict that `optimize` would give. With real inputs, an exact pass's quality is measured too."""

    def verified(**keywords: Any) -> Verification:
        try:
            return verify_models(original, target, **keywords)
        except VerificationError as error:
            return error.verification

    by_budget = verified(feeds=samples.split()[1], **budget) if samples else None
    verification = by_budget if by_budget and trial.lossy else verified(feeds=samples)
    trial.verdict, trial.reason = verification.outcome, verification.reason
    trial.quality = by_budget.quality.worst[1].mean if by_budget and by_budget.quality else None
    return _timed(trial, target, feed)


def _feed(original: Path, given: Sequence[Feed]) -> Feed | None:
    try:
        executable = compile(original, passes=(), verify=False, cache=False)
        if not given:
            return accepted_feed(executable, realistic=True)
        executable.run(None, given[0])
    except Error as error:
        if given and isinstance(error, InputError):
            raise
        return None
    return given[0]


def _timed(trial: Trial, path: Path, feed: Feed | None) -> Trial:
    samples: list[float] = []
    if feed is None:
        return trial
    try:
        executable = compile(path, passes=(), verify=False, cache=False)
        end = time.perf_counter() + _LEAST_SECONDS
        while (start := time.perf_counter()) < end or len(samples) < _LEAST_RUNS:
            executable.run(None, feed)
            samples.append(time.perf_counter() - start)
    except Error as error:
        trial.reason = "; ".join(filter(None, [trial.reason, f"it does not run: {error}"]))
    else:
        trial.latency, trial.shapes = statistics.median(samples), shapes_of(executable, feed)
    return trial
