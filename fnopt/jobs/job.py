"""The work that the cache can spare: preparing a model, running the pass, and verifying the result."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

import onnx_ir as ir

from fnopt import metrics, notices
from fnopt.context import PassContext, names
from fnopt.edits.changes import Changes
from fnopt.edits.prepare import prepare
from fnopt.errors import Error, ModelError, PassError, PassSkippedWarning, UsageError, listing
from fnopt.jobs.report import Census, Report
from fnopt.jobs.request import Request
from fnopt.jobs.verify import Verifier, rules_to_blame
from fnopt.model.load import Loaded
from fnopt.model.memory import collection_paused
from fnopt.outcome import Verification
from fnopt.registry import DEFAULT_PASS, missing_control_nodes
from fnopt.runtime.type_notes import repair_type_notes
from fnopt.verify.static_checks import lost_metadata, sound_skeleton


class Job:
    def __init__(self, source: Loaded, request: Request) -> None:
        self._source, self._request, self._registry = source, request, request.registry
        self._control_rets = request.context().control_rets
        self._pass_seconds, self._may_need_repair = 0.0, True

    def transform(self) -> tuple[ir.Model, Report]:
        """Prepare the model, and run the pass."""
        model, report = self._start()
        context, start = self._request.context(), time.perf_counter()
        try:
            model = self._registry.run(model, context)
        finally:
            report.pass_seconds = self._pass_seconds = time.perf_counter() - start
        if report.pass_name not in (None, DEFAULT_PASS):  # whose rewriter cannot build such a graph
            _require_sound(model, report.pass_name)
        report.after = Census.of(model)
        report.rule_hits = {str(rule): int(count) for rule, count in context.rule_hits.items()}
        report.notes += map(str, context.notes)
        report.control_rets = list(context.control_rets)
        report.control_rets_updated = report.control_rets != self._control_rets
        if name := report.pass_name:
            metrics.NODES_BEFORE.add(report.before.nodes, name)
            metrics.NODES_AFTER.add(report.after.nodes, name)
            for rule, count in report.rule_hits.items():
                metrics.RULE_HITS.add(max(count, 0), name, rule)
        return model, report

    def go_on_without_the_pass(self, failure: Error) -> tuple[ir.Model, Report]:
        model, report = self._start()
        report.after, report.pass_seconds, report.pass_error = Census.of(model), self._pass_seconds, str(failure)
        report.verification = self.verify(model, report)
        metrics.PASS_FALLBACKS.add(1, str(report.pass_name))
        cause = str(failure).removeprefix(f"{report.source}: ")
        notices.warn(PassSkippedWarning(f"{report.source} is not optimized: {cause}"), stacklevel=5)
        return model, report

    def verify(self, model: ir.Model, report: Report) -> Verification | None:
        """Raises VerificationError for a failure."""
        request = self._request
        if request.checks is None:
            return None
        verifier = Verifier(request.checks, request.kernels)
        has_run = report.pass_name is not None and report.pass_error is None
        if not has_run and request.changes.opset is None:
            return verifier.conclude(verifier.compare(None, model, source=self._source.to_model), self._source.label)
        reference = self._prepared(dataclasses.replace(request.changes, opset=None))
        if lost := lost_metadata(model, reference):
            verification = Verification("mismatch", f"the interface has changed: {lost}")
        else:
            verification = verifier.compare(reference, model, source=self._source.to_model)
        if verification.outcome == "mismatch" and verification.session == "refused" and request.changes.exact_opset:
            verification.outcome = "not_verifiable"  # The user asked for this opset, whether the runtime has it or not.

        def is_right_without(rules: Sequence[str]) -> bool:
            try:
                mended = self._registry.run(self._prepared(request.changes), _skipping(request.context(), rules))
            except Error:
                return False
            return verifier.compare(reference, mended, verification.feed).outcome != "mismatch"

        if verification.outcome == "mismatch" and has_run and report.pass_name == DEFAULT_PASS:
            verification.rules = rules_to_blame(list(report.rule_hits), is_right_without)
        return verifier.conclude(verification, self._source.label)

    def _start(self) -> tuple[ir.Model, Report]:
        source = self._source
        with collection_paused():
            model = source.to_model()
            census = Census.of(model)
            if missing := missing_control_nodes(model, self._request.context()):
                known = listing(node.name for node in model.graph if node.name)
                raise UsageError(f"the model has no node {listing(missing)} to keep; its nodes are {known}")
            size = sum(file.size for file in source.files) if source.file else None
            report = Report(source.label, size, self._registry.pass_name, census, census, [*self._control_rets])
            return self._prepare(model, self._request.changes, report.notes), report

    def _prepared(self, changes: Changes) -> ir.Model:
        with collection_paused():
            return self._prepare(self._source.to_model(), changes, [])

    def _prepare(self, model: ir.Model, changes: Changes, notes: list[str]) -> ir.Model:
        if self._may_need_repair:
            notes += (repairs := repair_type_notes(model))
            self._may_need_repair = bool(repairs)
        return prepare(model, changes, self._control_rets, notes)


def _require_sound(model: ir.Model, pass_name: str | None) -> None:
    try:
        with collection_paused():
            sound_skeleton(model)
    except ModelError as error:
        raise PassError(f"the pass {pass_name!r} left a graph that is not well formed: {error}") from error


def _skipping(context: PassContext, rules: Sequence[str]) -> PassContext:
    context.options = {**context.options, "skip": [*names(context.options.get("skip", ())), *rules]}
    return context
