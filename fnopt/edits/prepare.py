"""The changes that the caller asks for, which apply whichever pass follows."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from fnopt.edits.analysis import analyze
from fnopt.edits.changes import Changes
from fnopt.edits.cuts import choose_outputs
from fnopt.edits.inputs import fix_shapes, freeze_defaults
from fnopt.edits.misfits import require_runnable
from fnopt.edits.opset import raise_opset
from fnopt.edits.outputs import describe_outputs, fix_named_sizes


def prepare(model: ir.Model, changes: Changes, control_rets: Collection[str], notes: list[str]) -> ir.Model:
    """Apply `changes` to `model` in place, and return it."""
    if changes.freeze_defaults:
        freeze_defaults(model)
    fixes_shapes = bool(changes.dims or changes.input_shapes)
    named_sizes = fix_shapes(model.graph, changes.dims, changes.input_shapes) if fixes_shapes else {}
    if changes.outputs is not None:
        choose_outputs(model, changes.outputs, control_rets)
    if fixes_shapes or changes.outputs is not None:
        analysis = analyze(model, control_rets)
        if fixes_shapes:
            require_runnable(analysis, notes)
            fix_named_sizes(analysis, model.graph.outputs, named_sizes)
        describe_outputs(analysis, model.graph.outputs, notes)
    if changes.opset is None:
        return model
    return raise_opset(model, changes.opset, control_rets, notes, exact=changes.exact_opset)
