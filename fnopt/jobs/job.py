"""The work that the cache can spare: preparing a model, running the pass, and verifying the result."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import onnx_ir as ir

from fnopt import metrics, notices
from fnopt.context import PassContext
from fnopt.edits.changes import Changes
from fnopt.edits.prepare import models_by_rows, prepare
from fnopt.errors import Error, ModelError, PassError, PassSkippedWarning, UsageError, VerificationError, listing
from fnopt.graph.analysis import expect_two_analyses
from fnopt.jobs.blame import Blame
from fnopt.jobs.report import NodeCounts, Report, StageReport
from fnopt.jobs.request import Request
from fnopt.jobs.verify import Verifier, judge_by_budget
from fnopt.model.load import Loaded
from fnopt.model.memory import collection_paused
from fnopt.model.walk import with_same_graphs
from fnopt.outcome import Verification
from fnopt.passes.sequence import StageResult
from fnopt.runtime.type_notes import repair_type_notes
from fnopt.stage import missing_control_nodes
from fnopt.verify.static_checks import lost_metadata, sound_skeleton

if TYPE_CHECKING:
    from fnopt.verify.budget.budget import Budget
    from fnopt.verify.budget.deployed import RunsFeeds


class Job:
    def __init__(self, source: Loaded, request: Request) -> None:
        self._source, self._request, self._sequence = source, request, request.registry.sequence
        self._control_rets = request.context().control_rets
        self._pass_seconds, self._may_need_repair = 0.0, True
        self._stages_done = 0
        self._has_new_batch: bool | None = None
        """It is None until the model has been prepared, which a result from the cache may not have needed."""
        self._unchanged: ir.Model | None = None
        """The prepared model, if the pass is known to leave its graphs as they are."""

    def transform(self) -> tuple[ir.Model, Report]:
        """Prepare the model, and run the pass."""
        if not all(stage.shares_working_graph for stage in self._sequence.stages):
            return self._run_pass(*self._start())
        with collection_paused():
            model, report = self._start()
            if self._request.checks and self._request.changes.opset is None:
                self._unchanged = with_same_graphs(model)  # the engine writes new graphs, and does not edit these
                expect_two_analyses(model)
            return self._run_pass(model, report)

    def _run_pass(self, model: ir.Model, report: Report) -> tuple[ir.Model, Report]:
        context, start = self._context(), time.perf_counter()
        try:
            for result in self._sequence.run_stages(model, context):
                model = result.model
                _record(result, report)
                self._stages_done += 1
        finally:
            self._pass_seconds = time.perf_counter() - start
        if not self._sequence.stages:
            report.after = NodeCounts.of(model)
        report.pass_seconds = sum(stage.seconds for stage in report.stages)
        report.rule_hits = _plain_counts(context.rule_hits)
        report.notes += [*map(str, context.notes), *self._notes_on_the_budget()]
        report.details = [{str(key): _plain_cell(cell) for key, cell in row.items()} for row in context.details]
        report.near_misses = context.near_misses
        report.control_rets = list(context.control_rets)
        report.control_rets_updated = report.control_rets != self._control_rets
        return model, report

    def go_on_without_the_pass(self, failure: Error) -> tuple[ir.Model, Report]:
        """Return the prepared model in place of the result of a pass that has failed, and warn of that."""
        model, report = self._start()
        report.after, report.pass_seconds, report.pass_error = NodeCounts.of(model), self._pass_seconds, str(failure)
        report.verification = self.verify(model, report)
        stages = self._sequence.stages
        blamed = failure.verification.stage if isinstance(failure, VerificationError) else None
        metrics.PASS_FALLBACKS.add(1, blamed or stages[min(self._stages_done, len(stages) - 1)].name)
        cause = str(failure).removeprefix(f"{report.source}: ")
        notices.warn(PassSkippedWarning(f"{report.source} is not optimized: {cause}"), stacklevel=5)
        return model, report

    def verify(self, model: ir.Model, report: Report) -> Verification | None:
        """Compare the result with the prepared source, and raise VerificationError if it fails."""
        if (checks := self._request.checks) is None:
            return None
        verifier, changes = Verifier(checks, self._request.kernels), self._request.changes
        verification = self._compare(verifier, model, report)
        if self._has_new_batch is None and changes.input_shapes:
            self._prepared(changes)
        if self._has_new_batch and verification.outcome != "mismatch":
            source = self._source.to_model()
            repair_type_notes(source)
            verification = verifier.with_rows_checked(
                verification, *models_by_rows(source, changes, self._control_rets)
            )
        return verifier.conclude(verification, self._source.label)

    def check_served(self, run: RunsFeeds) -> Verification:
        """Compare what another runtime computes with the original's results: by the budget, if the job has one."""
        from fnopt.verify import served

        assert self._request.checks is not None
        if self._budget:
            return served.by_budget(self._budget, run)
        checks = self._request.checks
        return served.by_tolerance(
            self._reference(), run, checks.feeds, checks.rtol, checks.atol, self._request.kernels
        )

    def unoptimized(self) -> ir.Model:
        """Return the source with the user's edits."""
        return self._prepared(self._request.changes)

    def _compare(self, verifier: Verifier, model: ir.Model, report: Report) -> Verification:
        request = self._request
        has_run = report.pass_name is not None and report.pass_error is None
        if not has_run and request.changes.opset is None:
            return verifier.compare(None, model, source=self._source.to_model)
        measuring = self._budget if has_run else None
        budget = measuring if any(stage.is_lossy for stage in report.stages) else None
        reference = measuring.original.model if measuring else self._reference()
        request.progress("Verifying", 0, 0)
        if lost := lost_metadata(model, reference):
            verification = Verification("mismatch", f"the interface has changed: {lost}")
        elif budget:
            verification = judge_by_budget(budget, model)
        elif measuring:
            verification = verifier.compare_and_measure(measuring, model, source=self._source.to_model)
        else:
            if request.will_run:
                expect_two_analyses(model)
            verification = verifier.compare(reference, model, source=self._source.to_model)
            if verification.outcome == "mismatch" and has_run and self._sequence.lossy:
                verification.reason += "; without real inputs from --inputs or feeds=, a lossy pass gets no budget"
        is_refused = verification.outcome == "mismatch" and verification.session == "refused"
        if is_refused and request.changes.exact_opset and not budget:
            verification.outcome = "not_verifiable"  # The user asked for this opset, whether the runtime has it or not.

        def is_wrong(candidate: ir.Model) -> bool:
            if lost_metadata(candidate, reference):
                return True
            if budget:
                return judge_by_budget(budget, candidate, is_timed=False).outcome == "mismatch"
            return verifier.compare(reference, candidate, verification.feed).outcome == "mismatch"

        if verification.outcome == "mismatch" and has_run:
            prepared = functools.partial(self._prepared, request.changes)
            if request.changes.opset is None or not is_wrong(prepared()):  # or else the new opset is at fault
                Blame(self._sequence, prepared, self._context, is_wrong).assign(verification, report.stages)
        return verification

    @functools.cached_property
    def _budget(self) -> Budget | None:
        if not (request := self._request).has_budget:
            return None
        from fnopt.verify.budget.budget import Budget  # brings in ONNX Runtime, which verify=False may do without

        request.progress("Checking the inputs", 0, 0)
        return Budget(self._reference(), request.goals, *request.samples.split(), request.kernels)

    def _context(self) -> PassContext:
        context = self._request.context()
        if self._budget and self._budget.samples:
            context.samples, context.quality = self._budget.samples, self._budget
            context.progress("Optimizing", 0, 0)
        return context

    def _notes_on_the_budget(self) -> Iterator[str]:
        if self._budget and not self._budget.samples:
            yield "The only input was kept back to judge the result, so the pass got none. Give several."
        if self._request.goals.by_output and not self._budget:
            why = "there are no real inputs" if self._sequence.lossy else "no pass is lossy"
            yield f"The quality has no effect, as {why}: the results must stay the same."

    def _reference(self) -> ir.Model:
        """Return the model that the result is compared with, which has the user's edits but its own opset."""
        reference, self._unchanged = self._unchanged, None
        return reference or self._prepared(dataclasses.replace(self._request.changes, opset=None))

    def _start(self) -> tuple[ir.Model, Report]:
        source = self._source
        with collection_paused():
            model = source.to_model()
            counts = NodeCounts.of(model)
            if missing := missing_control_nodes(model, self._request.context()):
                known = listing(node.name for node in model.graph if node.name)
                raise UsageError(f"the model has no node {listing(missing)} to keep; its nodes are {known}")
            size = sum(file.size for file in source.files) if source.file else None
            report = Report(source.label, size, self._request.registry.pass_name, counts, counts, [*self._control_rets])
            return self._prepare(model, self._request.changes, report.notes), report

    def _prepared(self, changes: Changes) -> ir.Model:
        with collection_paused():
            return self._prepare(self._source.to_model(), changes, [])

    def _prepare(self, model: ir.Model, changes: Changes, notes: list[str]) -> ir.Model:
        if self._may_need_repair:
            notes += (repairs := repair_type_notes(model))
            self._may_need_repair = bool(repairs)
        prepared = prepare(model, changes, self._control_rets, notes)
        self._has_new_batch = prepared.has_new_batch
        return prepared.model


def _record(result: StageResult, report: Report) -> None:
    """Check the model that a stage has left, and add the stage to the report and the metrics."""
    name, before = result.stage.name, report.after.nodes
    if not result.stage.is_made_of_rules:  # the rule engine cannot build a malformed graph
        try:
            with collection_paused():
                sound_skeleton(result.model)
        except ModelError as error:
            raise PassError(f"the pass {name!r} left a graph that is not well formed: {error}") from error
    report.after, hits = NodeCounts.of(result.model), _plain_counts(result.rule_hits)
    report.stages.append(StageReport(name, result.seconds, before, report.after.nodes, hits, result.is_lossy))
    metrics.NODES_BEFORE.add(before, name)
    metrics.NODES_AFTER.add(report.after.nodes, name)
    for rule, count in hits.items():
        metrics.RULE_HITS.add(max(count, 0), name, rule)


def _plain_counts(hits: Mapping[str, int]) -> dict[str, int]:
    return {str(rule): int(count) for rule, count in hits.items()}


def _plain_cell(cell: object) -> str | float:
    """Convert a value that a pass has reported, such as a NumPy number, to a type that JSON has."""
    if isinstance(cell, numbers.Integral):
        return int(cell)
    return float(cell) if isinstance(cell, numbers.Real) and math.isfinite(cell) else str(cell)
