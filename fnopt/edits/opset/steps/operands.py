"""Steps that moved an attribute to an input, renamed something, or changed a default or a type."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import step
from fnopt.graph.nodes import ABSENT, Value
from fnopt.graph.operators import REDUCTIONS
from fnopt.kernels.signature import signature

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@step(10, "Slice")
@step(13, "ReduceSum Split Squeeze Unsqueeze")
@step(18, " ".join(op for op in REDUCTIONS if op not in ("ReduceLogSumExp", "ReduceSum")))
def lists_become_inputs(draft: Draft) -> None:
    known = signature(draft.op, draft.opset)
    assert known is not None
    for name, index in known.inputs.items():
        items = draft.attrs.pop(name, None)
        if items is not None and (items or index < known.input_counts.start):  # an empty list meant the default
            draft.set_input(index, draft.ints(*items))


@step(18, "ReduceLogSumExp", needs_shapes=True)
def halves_are_widened(draft: Draft) -> None:
    """Compute float16 in float32, as ONNX Runtime would from now on take exponentials in float16, which overflow."""
    lists_become_inputs(draft)
    if _typed(draft).dtype == ir.DataType.FLOAT16:
        _compute_in(draft, ir.DataType.FLOAT, ir.DataType.FLOAT16)


@step(10, "TopK")
def k_becomes_an_input(draft: Draft) -> None:
    draft.set_input(1, draft.ints(draft.attrs.pop("k")))


@step(11, "Clip", needs_shapes=True)
def bounds_become_inputs(draft: Draft) -> None:
    """Turn Clip's bounds into inputs. A missing bound was float32's limit, and is now that of the data's type."""
    data = _typed(draft)
    for index, (name, default) in enumerate((("min", -_LARGEST_FLOAT), ("max", _LARGEST_FLOAT)), start=1):
        if name in draft.attrs or data.dtype != ir.DataType.FLOAT:
            draft.set_input(index, draft.scalar_like(data, draft.attrs.pop(name, default)))


@step(11, "Pad", needs_shapes=True)
def pads_become_inputs(draft: Draft) -> None:
    draft.set_input(1, draft.ints(*draft.attrs.pop("pads")))
    filler = draft.attrs.pop("value", 0.0)
    if draft.attrs.get("mode", "constant") == "constant" and (filler or math.copysign(1, filler) < 0):
        draft.set_input(2, draft.scalar_like(_typed(draft), filler))


def _typed(draft: Draft) -> Value:
    """Return the first input, or the output of the same type if only that one's type is known."""
    return draft.outputs[0] if draft.outputs[0].dtype and not draft.inputs[0].dtype else draft.inputs[0]


@step(11, "Scatter")
def scatter_is_renamed(draft: Draft) -> None:
    draft.op = "ScatterElements"


@step(10, "Dropout", needs_shapes=True)
def mask_becomes_boolean(draft: Draft) -> None:
    if draft.is_read(1):
        data = _typed(draft)
        draft.follow_with("Where", draft.scalar_like(data, 1.0), draft.scalar_like(data, 0.0), index=1)
    else:
        del draft.outputs[1:]


@step(12, "Dropout")
def ratio_becomes_an_input(draft: Draft) -> None:
    if "ratio" in draft.attrs:
        draft.set_input(1, draft.floats(draft.attrs.pop("ratio")))
    # Outside training the mask had no stated value. ONNX Runtime made it all false, and now it is all true.
    if draft.is_read(1) and draft.input(2) is ABSENT:
        draft.follow_with("Not", index=1)


@step(13, "Erf", needs_shapes=True)
@step(28, "ReduceLogSum ReduceLogSumExp", needs_shapes=True)
def integers_are_dropped(draft: Draft) -> None:
    dtype = _typed(draft).dtype
    if dtype is not None and dtype.is_integer():
        _compute_in(draft, ir.DataType.DOUBLE, dtype)


def _compute_in(draft: Draft, wide: ir.DataType, own: ir.DataType) -> None:
    draft.inputs[0] = draft.add("Cast", draft.inputs[0], to=int(wide))
    draft.follow_with("Cast", to=int(own))


@step(16, "RoiAlign")
def boxes_move_by_half_a_pixel(draft: Draft) -> None:
    draft.attrs.setdefault("coordinate_transformation_mode", "output_half_pixel")


@step(18, "Split")
def even_split_needs_a_count(draft: Draft) -> None:
    if draft.input(1) is ABSENT or draft.inputs[1].shape == (0,):
        del draft.inputs[1:]
        draft.attrs["num_outputs"] = len(draft.outputs)


@step(20, "DFT")
def axis_becomes_an_input(draft: Draft) -> None:
    draft.set_input(2, draft.constants.of_array(draft.attrs.pop("axis", 1), ir.DataType.INT64))


@step(20, "GridSample")
def modes_are_renamed(draft: Draft) -> None:
    if mode := draft.attrs.get("mode"):
        draft.attrs["mode"] = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)


@step(23, "QuantizeLinear")
def division_has_a_precision(draft: Draft) -> None:
    """Keep dividing 16-bit floats in float32, as ONNX Runtime did. The default is now the scale's precision."""
    if draft.inputs[1].dtype in (None, ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        draft.attrs["precision"] = int(ir.DataType.FLOAT)


@step(24, "Attention", needs_shapes=True)
def short_mask_is_padded(draft: Draft) -> None:
    """Widen a mask with one column. It was broadcast over the keys, and would now hide all but the first."""
    mask = draft.input(3)
    if mask.shape is not None and mask.shape[-1:] in ((), (1,)):
        length = draft.add("Shape", draft.inputs[1], start=-2, end=-1)
        if draft.input(4) is not ABSENT:
            length = draft.add("Add", length, draft.add("Shape", draft.inputs[4], start=-2, end=-1))
        draft.inputs[3] = draft.add("Expand", mask, length)


@step(29, "HammingWindow")
def coefficients_become_attributes(draft: Draft) -> None:
    draft.attrs |= {"alpha": 25 / 46, "beta": 21 / 46}
