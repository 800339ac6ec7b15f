"""Running a verification for a job: timing it, counting it, and saving the inputs on which it fails."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import onnx_ir as ir

from fnopt import metrics
from fnopt.edits.changes import Changes, Edits
from fnopt.edits.prepare import models_by_rows, prepare
from fnopt.errors import UsageError, VerificationError
from fnopt.graph.from_ir import Promises
from fnopt.graph.shape_notes import fixed_sizes
from fnopt.jobs.request import Checks
from fnopt.model.load import ModelLike, load
from fnopt.model.memory import collection_paused
from fnopt.model.sources import watching
from fnopt.outcome import Verification
from fnopt.runtime.archives import write_arrays
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.host_plugins import gather_host_kernels
from fnopt.runtime.settings import LibraryPaths, SessionSettings
from fnopt.verify.budget.goals import Goals, QualitySpec
from fnopt.verify.budget.samples import Feeds, Samples

if TYPE_CHECKING:
    from fnopt.verify.budget.budget import Budget

_MOST_REAL_FEEDS = 2


@dataclass(frozen=True)
class Verifier:
    checks: Checks
    host_kernels: Mapping[Operator, HostKernel]

    def compare(
        self,
        reference: ir.Model | None,
        candidate: ir.Model,
        feed: Mapping[str, Any] | None = None,
        *,
        source: Callable[[], ir.Model] | None = None,
    ) -> Verification:
        """Compare the two models, on `feed` alone if one is given.

        `source` returns the model before the user's edits. If ONNX Runtime loads that, it must load the candidate.
        Without a reference, nothing was rewritten, and that is the only check.
        """
        with collection_paused():
            from fnopt.verify import comparison  # brings in ONNX Runtime, which verify=False does without
            from fnopt.verify.tolerance import Tolerance

            start, feeds = time.perf_counter(), self.checks.feeds if feed is None else [feed]
            tolerance = Tolerance(self.checks.rtol, self.checks.atol)
            promises = Promises(self.checks.nonempty, self.checks.trust_names)
            if reference is None:
                verification = comparison.check_loading(candidate, source)
            else:
                verification = comparison.compare(
                    reference, candidate, feeds, tolerance, self.host_kernels, promises, source
                )
        verification.seconds = time.perf_counter() - start
        return verification

    def compare_and_measure(self, budget: Budget, candidate: ir.Model, source: Callable[[], ir.Model]) -> Verification:
        """Verify a result that a lossy pass calls exact, on generated inputs and on those that were kept back."""
        reference = budget.original.model
        verification = self.compare(reference, candidate, source=source)
        if verification.outcome == "mismatch":
            return verification
        real = Verifier(replace(self.checks, feeds=budget.kept_back[:_MOST_REAL_FEEDS]), self.host_kernels)
        on_real = real.compare(reference, candidate)
        if on_real.outcome == "mismatch" or verification.outcome != "verified":
            verification = on_real
        if verification.outcome == "verified":
            measured = judge_by_budget(budget, candidate)
            verification.quality, verification.performance = measured.quality, measured.performance
        return verification

    def with_rows_checked(self, verification: Verification, by_rows: ir.Model, at_once: ir.Model) -> Verification:
        """Also verify a change of the batch, on the models that `models_by_rows` has made for that."""
        rows = Verifier(replace(self.checks, feeds=()), self.host_kernels).compare(by_rows, at_once)
        if rows.outcome == "not_verifiable" and self.checks.feeds:
            rows = self.compare(by_rows, at_once, _with_rows_for(by_rows, self.checks.feeds[0]))
        rows.seconds = verification.seconds = rows.seconds + verification.seconds
        if rows.outcome != "verified":
            rows.reason = f"with its new batch, against the original run row by row: {rows.reason}"
            return rows
        verification.reason += ". The new batch gives what the original gives row by row"
        return verification

    def conclude(self, verification: Verification, label: str) -> Verification:
        """Add the verification to the metrics, and raise VerificationError if it is a failure."""
        metrics.VERIFICATIONS.add(1, verification.outcome)
        outputs = verification.quality.outputs.values() if verification.quality else ()
        for kind in {output.kind for output in outputs}:
            metrics.QUALITY.add(max(min(output.mean for output in outputs if output.kind == kind), 0), kind)
        if verification.performance:
            metrics.SPEEDUP.add(verification.performance.speedup.median)
        if verification.outcome == "mismatch":
            verification.inputs_path = (verification.feed and _save_inputs(verification.feed)) or None
            stage, rules = verification.stage, ",".join(verification.rules)
            advice = [f"the stage {stage!r} causes it"] if stage else []
            advice += [f"{f'--option {stage}.skip=' if stage else '--skip '}{rules} avoids it"] if rules else []
            advice += [f"the inputs are in {verification.inputs_path}"] if verification.inputs_path else []
            raise VerificationError("; ".join([f"{label}: mismatch: {verification.reason}", *advice]), verification)
        if verification.outcome == "not_verifiable" and self.checks.strict:
            raise VerificationError(f"{label}: not verifiable: {verification.reason}", verification)
        return verification


def judge_by_budget(budget: Budget, candidate: ir.Model, *, is_timed: bool = True) -> Verification:
    from fnopt.verify.budget.verdict import judge

    start = time.perf_counter()
    verification = judge(budget, candidate, is_timed=is_timed)
    verification.seconds = time.perf_counter() - start
    return verification


def verify_models(
    reference: ModelLike,
    candidate: ModelLike,
    *,
    feeds: Feeds | None = None,
    quality: QualitySpec | None = None,
    ignore_padding: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    strict: bool = False,
    nonempty: bool = False,
    trust_names: bool = False,
    host_kernels: Iterable[HostKernel | type[HostKernel]] = (),
    custom_ops: LibraryPaths = (),
    tensors: bool = False,
    **edits: Unpack[Edits],
) -> Verification:
    """Raise VerificationError unless `candidate` has the interface of `reference` and gives its results.

    With `quality` or `ignore_padding`, the results need only be within that budget on all of `feeds`. The `edits`
    apply to `reference` first. With `tensors`, the verdict lists the difference at each tensor that both compute.
    """
    samples, goals, changes = Samples.of(feeds), Goals.parse(quality, ignore_padding), Changes.of(edits)
    has_budget = bool(goals.by_output or ignore_padding)
    if has_budget and not samples:
        raise UsageError("quality is measured on real inputs: give some with --inputs or feeds=")
    checks = Checks([] if has_budget else list(samples), rtol, atol, strict, nonempty, trust_names)
    verifier = Verifier(checks, gather_host_kernels(host_kernels))
    with collection_paused(), SessionSettings.of(custom_ops=custom_ops).lending_operators():
        first, second = load(reference), load(candidate)
        with watching([*first.files, *second.files]):
            prepared, result = prepare(first.to_model(), changes, (), []), second.to_model()
            if has_budget:
                from fnopt.verify.budget.budget import Budget

                budget = Budget(prepared.model, goals, samples[:0], samples, verifier.host_kernels)
                verification = judge_by_budget(budget, result)
            else:
                verification = verifier.compare(prepared.model, result)
            if tensors:
                from fnopt.verify.tensors import tensor_differences

                feed = verification.feed or (samples[0] if samples else None)
                verification.tensors = tensor_differences(prepared.model, result, feed, verifier.host_kernels)
            if prepared.has_new_batch and verification.outcome != "mismatch":
                verification = verifier.with_rows_checked(verification, *models_by_rows(first.to_model(), changes, ()))
        return verifier.conclude(verification, second.label)


def _with_rows_for(model: ir.Model, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Cut or repeat the rows of a real input, so that it has the fixed sizes that `model` takes."""
    fitted = {value.name or "": feed.get(value.name or "", feed.get("")) for value in model.graph.inputs}
    for value in model.graph.inputs:
        for axis, size in enumerate(fixed_sizes(value.shape)):
            if size is not None and isinstance(array := fitted[value.name or ""], np.ndarray):
                fitted[value.name or ""] = array.take(range(size), axis, mode="wrap")
    return {name: array for name, array in fitted.items() if array is not None}


def _save_inputs(feed: Mapping[str, Any]) -> str | None:
    """Save the inputs to a private temporary .npz file, and return its path, or None if they are not all arrays."""
    if not all(isinstance(value, np.ndarray) for value in feed.values() if value is not None):
        return None
    try:
        with tempfile.NamedTemporaryFile(prefix="fnopt-mismatch-", suffix=".npz", delete=False) as file:
            write_arrays(file, {name: value for name, value in feed.items() if value is not None})
    except OSError:  # the mismatch matters more
        return None
    return file.name
