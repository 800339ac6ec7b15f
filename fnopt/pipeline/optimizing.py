"""The main job: load, prepare, run the registered pass, and verify."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from fnopt import metrics
from fnopt.context import PassContext, names
from fnopt.errors import Error, PassError, PassSkippedWarning, UsageError, VerificationError, listing
from fnopt.model.load import Loaded, ModelLike, load
from fnopt.model.memory import collection_paused
from fnopt.pipeline.prepare import Changes, InputShape, prepare
from fnopt.pipeline.report import Census, Report
from fnopt.pipeline.result import Result
from fnopt.pipeline.verifying import Feeds, Verifier, rules_to_blame
from fnopt.registry import DEFAULT_PASS, PassRegistry, global_registry, missing_control_nodes
from fnopt.runtime.host import HostKernel, gather_host_kernels
from fnopt.verify.form import lost_metadata
from fnopt.verify.outcome import Verification


def optimize(
    model: ModelLike,
    *,
    input_shapes: Mapping[str, InputShape] | None = None,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    freeze_defaults: bool = False,
    opset: int | None = None,
    exact_opset: bool = False,
    options: Mapping[str, Any] | None = None,
    devices: Sequence[str] = ("cpu",),
    jit_level: int = 2,
    control_rets: Sequence[str] = (),
    host_kernels: Iterable[HostKernel | type[HostKernel]] = (),
    trust_host_kernels: bool = False,
    verify: bool = True,
    feeds: Feeds | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    strict: bool = False,
    on_error: Literal["raise", "keep"] = "raise",
    registry: PassRegistry | None = None,
) -> Result:
    """Run the registered pass on a path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`, which is never changed.

    docs/api.md describes the keywords.
    """
    start = time.perf_counter()
    if on_error not in ("raise", "keep"):
        raise UsageError(f"on_error must be 'raise' or 'keep', not {on_error!r}")
    if strict and not verify:
        raise UsageError("strict demands a verification, which is turned off")
    kernels = gather_host_kernels(host_kernels)
    trusted = kernels if trust_host_kernels else {}
    context = PassContext(devices, jit_level, options or {}, names(control_rets), frozenset(kernels), trusted)
    chosen = None if outputs is None else names(outputs)
    changes = Changes(input_shapes or {}, dims or {}, chosen, freeze_defaults, opset, exact_opset)
    verifier = Verifier.of(feeds, rtol, atol, strict, kernels) if verify else None
    registry = registry or global_registry()
    registry.load_default()
    with collection_paused():
        source = load(model)
    result = _Job(source, changes, context, registry, verifier).run(keep=on_error == "keep")
    result.report.seconds = time.perf_counter() - start
    return result


@dataclass
class _Job:
    source: Loaded
    changes: Changes
    context: PassContext
    """As the caller gave it. Each run of the pass gets a copy."""
    registry: PassRegistry
    verifier: Verifier | None

    def run(self, *, keep: bool) -> Result:
        notes: list[str] = []
        with collection_paused():
            model = self.source.to_model()
            before = Census.of(model)
            if missing := missing_control_nodes(model, self.context):
                known = listing(node.name for node in model.graph if node.name)
                raise UsageError(f"the model has no node {listing(missing)} to keep; its nodes are {known}")
            model = prepare(model, self.changes, self.context.control_rets, notes)
        context, failure, start, end = self._fresh_context(), None, time.perf_counter(), None
        try:
            model = self.registry.run(model, context)
            end = time.perf_counter()
            verification = self._verify(model, context, has_run=self.registry.pass_name is not None)
        except (PassError, VerificationError) as error:
            if not keep or self.registry.pass_name is None:
                raise
            end, failure = end or time.perf_counter(), str(error)
            model, context = self._prepared(self.changes), self._fresh_context()
            verification = self._verify(model, context, has_run=False)
            metrics.PASS_FALLBACKS.labels(self.registry.pass_name).inc()
            warnings.warn(f"the model is not optimized: {failure}", PassSkippedWarning, stacklevel=3)
        report = Report(
            source=self.source.label,
            source_bytes=sum(file.size for file in self.source.files) if self.source.file else None,
            pass_name=self.registry.pass_name,
            before=before,
            after=Census.of(model),
            pass_seconds=end - start,
            rule_hits=dict(context.rule_hits.most_common()),
            notes=notes + context.notes,
            control_rets=list(context.control_rets),
            control_rets_updated=list(context.control_rets) != self.context.control_rets,
            verification=verification,
            pass_error=failure,
        )
        return Result(model, report, self.source)

    def _verify(self, model: ir.Model, context: PassContext, *, has_run: bool) -> Verification | None:
        if self.verifier is None:
            return None
        if not has_run and self.changes.opset is None:
            return self.verifier.conclude(Verification("verified", "nothing was rewritten"), self.source.label)
        reference = self._prepared(dataclasses.replace(self.changes, opset=None))
        if lost := lost_metadata(model, reference):
            verification = Verification("mismatch", f"the interface has changed: {lost}")
        else:
            verification = self.verifier.compare(reference, model)
        if verification.outcome == "mismatch" and has_run and self.registry.pass_name == DEFAULT_PASS:
            verification.rules = rules_to_blame(
                list(context.rule_hits), lambda skipped: self._is_right(reference, skipped, verification)
            )
        return self.verifier.conclude(verification, self.source.label)

    def _is_right(self, reference: ir.Model, skipped: Sequence[str], mismatch: Verification) -> bool:
        """Whether the standard pass, without these rules, gives the right results where it did not."""
        assert self.verifier is not None
        context = self._fresh_context()
        context.options = {**context.options, "skip": [*names(context.options.get("skip", ())), *skipped]}
        try:
            model = self.registry.run(self._prepared(self.changes), context)
        except Error:
            return False
        return self.verifier.compare(reference, model, mismatch.feed).outcome != "mismatch"

    def _prepared(self, changes: Changes) -> ir.Model:
        with collection_paused():
            return prepare(self.source.to_model(), changes, self.context.control_rets, [])

    def _fresh_context(self) -> PassContext:
        return dataclasses.replace(self.context, rule_hits=Counter(), notes=[])
