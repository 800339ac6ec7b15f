"""The changes that the caller asks for, which apply whichever pass follows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from fnopt.edits import cuts, inputs, sizes
from fnopt.edits.analysis import analyze
from fnopt.edits.batch import change_batch
from fnopt.edits.batch.follower import Batch
from fnopt.edits.batch.reference import row_by_row
from fnopt.edits.changes import Changes
from fnopt.edits.misfits import require_runnable
from fnopt.edits.opset import convert_opset
from fnopt.edits.outputs import describe_outputs, fix_named_sizes
from fnopt.edits.renaming import rename
from fnopt.errors import UsageError


@dataclass(frozen=True)
class Prepared:
    model: ir.Model
    has_new_batch: bool
    """If so, the edit itself needs a verification, with the models that `models_by_rows` returns."""


def prepare(model: ir.Model, changes: Changes, control_rets: Collection[str], notes: list[str]) -> Prepared:
    """Apply `changes` to `model` in place."""
    batch = _up_to_the_batch(model, changes, control_rets, notes)
    if batch is not None:
        change_batch(model, batch, control_rets, notes)
    if changes.drop_unused_inputs:
        inputs.drop_unused(model, control_rets)
    if changes.rename:
        rename(model, changes.rename)
    if changes.opset is not None:
        convert_opset(model, changes.opset, control_rets, notes, exact=changes.exact_opset)
    return Prepared(model, batch is not None)


def models_by_rows(model: ir.Model, changes: Changes, control_rets: Collection[str]) -> tuple[ir.Model, ir.Model]:
    """Return a model that runs the original on each of a few rows, and one with its batch changed to as many."""
    batch = _up_to_the_batch(model, changes, control_rets, [])
    assert batch is not None
    pair = row_by_row(model, batch, control_rets)
    for each in pair if changes.rename else ():
        rename(each, changes.rename)
    return pair


def _up_to_the_batch(
    model: ir.Model, changes: Changes, control_rets: Collection[str], notes: list[str]
) -> Batch | None:
    """Make the edits that come before a change of the batch, and return that change, if there is one."""
    if changes.freeze_defaults:
        inputs.freeze_defaults(model)
    if changes.outputs is not None:
        cuts.choose_outputs(model, changes.outputs, control_rets)
    new_inputs = {cuts.without_type(name, model.graph)[0] for name in changes.start_at}
    later = {name: shape for name, shape in changes.input_shapes.items() if name in new_inputs}
    resizing = sizes.Resizing(model)
    resizing.set_named(changes.dims)
    resizing.set_shapes({name: shape for name, shape in changes.input_shapes.items() if name not in later})
    inputs.set_inputs(model, changes.set_inputs)
    if changes.start_at:
        cuts.start_at(model, changes.start_at, control_rets, notes)
        resizing.set_shapes(later)
    fixes_shapes = bool(changes.dims or changes.input_shapes or changes.set_inputs)
    if fixes_shapes or changes.outputs is not None:
        analysis = analyze(model, control_rets)
        if fixes_shapes:
            require_runnable(analysis, notes)
            resizing.require_no_obstacle(analysis)
            fix_named_sizes(analysis, model.graph.outputs, resizing.named_sizes())
        are_new = resizing.has_changed_a_size or changes.outputs is not None
        describe_outputs(analysis, model.graph.outputs, with_names=are_new)
    if resizing.batch and (gone := [value for value in resizing.batch.axes if not value.is_graph_input()]):
        raise UsageError(f"the input {gone[0].name!r} is gone after the other edits, so its batch cannot change")
    return resizing.batch
