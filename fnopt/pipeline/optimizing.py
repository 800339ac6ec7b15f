"""The main job: load, prepare, and run the registered pass."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fnopt import metrics
from fnopt.context import PassContext, names
from fnopt.errors import PassError, PassSkippedWarning, UsageError, listing
from fnopt.model.load import ModelLike, load
from fnopt.model.memory import collection_paused
from fnopt.pipeline.prepare import Changes, InputShape, prepare
from fnopt.pipeline.report import Census, Report
from fnopt.pipeline.result import Result
from fnopt.registry import PassRegistry, global_registry, missing_control_nodes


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
    on_error: Literal["raise", "keep"] = "raise",
    registry: PassRegistry | None = None,
) -> Result:
    """Run the registered pass on a path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`, which is never changed.

    docs/api.md describes the keywords.
    """
    start = time.perf_counter()
    if on_error not in ("raise", "keep"):
        raise UsageError(f"on_error must be 'raise' or 'keep', not {on_error!r}")
    control_names = names(control_rets)
    context = PassContext(devices, jit_level, options or {}, control_names)
    changes = Changes(
        input_shapes or {}, dims or {}, None if outputs is None else names(outputs), freeze_defaults, opset, exact_opset
    )
    registry = registry or global_registry()
    registry.load_default()

    notes: list[str] = []
    with collection_paused():
        source = load(model)
        working = source.to_model()
        before = Census.of(working)
        if missing := missing_control_nodes(working, context):
            known = listing(node.name for node in working.graph if node.name)
            raise UsageError(f"the model has no node {listing(missing)} to keep; its nodes are {known}")
        working = prepare(working, changes, control_names, notes)

    pass_start, failure = time.perf_counter(), None
    try:
        working = registry.run(working, context)
    except PassError as error:
        if on_error == "raise":
            raise
        failure = str(error)
    pass_seconds = time.perf_counter() - pass_start
    if failure is not None:
        metrics.PASS_FALLBACKS.labels(registry.pass_name).inc()
        warnings.warn(f"{source.label} is not optimized: {failure}", PassSkippedWarning, stacklevel=2)
        # The pass may have left its model and its context half edited.
        working, context = (
            prepare(source.to_model(), changes, control_names, []),
            PassContext(control_rets=control_names),
        )

    report = Report(
        source=source.label,
        source_bytes=sum(file.size for file in source.files) if source.file else None,
        pass_name=registry.pass_name,
        before=before,
        after=Census.of(working),
        seconds=time.perf_counter() - start,
        pass_seconds=pass_seconds,
        rule_hits=dict(context.rule_hits.most_common()),
        notes=notes + context.notes,
        control_rets=list(context.control_rets),
        control_rets_updated=list(context.control_rets) != control_names,
        pass_error=failure,
    )
    return Result(working, report, source)
