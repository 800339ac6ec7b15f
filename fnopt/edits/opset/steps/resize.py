"""The steps from Upsample to today's Resize."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import step
from fnopt.graph.dims import positive
from fnopt.graph.nodes import ABSENT, Value

_COORDINATES = "coordinate_transformation_mode"
_ROUNDING_HALF_A_PIXEL_BEFORE = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
"""For a way to round x, the way to round x - 0.5 that gives the same integer."""


@step(7, "Upsample")
def scales_become_a_list(draft: Draft) -> None:
    draft.attrs["scales"] = [1.0, 1.0, draft.attrs.pop("height_scale"), draft.attrs.pop("width_scale")]
    if draft.attrs.get("mode") == "bilinear":
        draft.attrs["mode"] = "linear"


@step(9, "Upsample")
def scales_become_an_input(draft: Draft) -> None:
    draft.set_input(1, draft.floats(draft.attrs.pop("scales")))


@step(10, "Upsample")
def upsample_is_renamed(draft: Draft) -> None:
    draft.op = "Resize"


@step(11, "Resize", needs_shapes=True)
def coordinates_and_rounding_are_stated(draft: Draft) -> None:
    """Write out the old coordinates and rounding: down on the axes that grow, and up on those that shrink."""
    data, scales = draft.inputs
    no_region = draft.floats([])
    draft.inputs, draft.attrs[_COORDINATES] = [data, no_region, scales], "asymmetric"
    if draft.attrs.get("mode", "nearest").lower() != "nearest":
        return
    known = None if scales.tensor is None else scales.array()
    if draft.first_op == "Upsample" or (known is not None and (known >= 1).all()):
        draft.attrs["nearest_mode"] = "floor"
        return
    if known is None or (known > 1).any():
        # ONNX Runtime skips a Resize that changes no size, even if its scales would move elements. To prevent that
        # where the original did not skip, the first node also doubles the axes that shrink, which Slice then undoes.
        one = draft.floats(1)
        shrinks = draft.add("Less", scales, one)
        growth = draft.add("Where", shrinks, draft.floats(2), scales)
        grown = draft.add("Resize", data, no_region, growth, **draft.attrs, nearest_mode="floor")
        strides = draft.add("Where", shrinks, draft.ints(2), draft.ints(1))
        undone = draft.add(
            "Slice", grown, draft.add("Sub", strides, strides), draft.add("Shape", grown), ABSENT, strides
        )
        draft.inputs = [undone, no_region, draft.add("Min", scales, one)]
    draft.attrs["nearest_mode"] = "ceil"


@step(13, "Resize", needs_shapes=True)
def unused_inputs_are_left_out(draft: Draft) -> None:
    """Drop empty inputs, and replace the coordinates `tf_half_pixel_for_nn`, which were (x + 0.5) / scale."""
    if draft.attrs.get(_COORDINATES) != "tf_crop_and_resize":
        draft.inputs[1] = ABSENT
    scales, sizes = draft.inputs[2].shape, (0,) if draft.input(3) is ABSENT else draft.inputs[3].shape
    if sizes == (0,) or (scales and positive(scales[0])):
        del draft.inputs[3:]
    else:
        draft.inputs[2] = ABSENT
    if draft.attrs.get(_COORDINATES) == "tf_half_pixel_for_nn":
        rounding = _ROUNDING_HALF_A_PIXEL_BEFORE.get(draft.attrs.get("nearest_mode", "round_prefer_floor"))
        if rounding and draft.attrs.get("mode", "nearest") == "nearest":
            draft.attrs |= {_COORDINATES: "half_pixel", "nearest_mode": rounding}
        else:
            _sample_between_pixels(draft)


def _sample_between_pixels(draft: Draft) -> None:
    """(x + 0.5) / scale = (2x + 1) / (2 scale): resize to twice the length, and keep the odd places."""
    data, wanted = draft.inputs[0], draft.inputs[-1]
    if draft.input(3) is ABSENT:
        wanted = _ones_if_no_size_changes(draft, data, wanted)
        # Twice a scale just above a half might change no size, and ONNX Runtime would then skip the node.
        above, below = draft.add("Greater", wanted, draft.floats(0.5)), draft.add("Less", wanted, draft.floats(1))
        stride = draft.add("Where", draft.add("And", above, below), draft.ints(4), draft.ints(2))
        stays = draft.add("Equal", wanted, draft.floats(1))
    else:
        stays, stride = draft.add("Equal", wanted, draft.add("Shape", data)), draft.ints(2)
    strides = draft.add("Where", stays, draft.ints(1), stride)
    factors = draft.add("Cast", strides, to=int(ir.DataType.FLOAT)) if draft.input(3) is ABSENT else strides
    draft.inputs[-1], draft.attrs[_COORDINATES] = draft.add("Mul", wanted, factors), "asymmetric"
    result, fine = draft.take_output()
    starts = draft.add("Div", strides, draft.ints(2))
    ends = draft.add("Mul", draft.add("Div", draft.add("Shape", fine), strides), strides)
    draft.add_node("Slice", [fine, starts, ends, ABSENT, strides], [result], {})


def _ones_if_no_size_changes(draft: Draft, data: Value, scales: Value) -> Value:
    """Replace scales that are too near 1 to change any size, for which ONNX Runtime copies the data."""
    sizes = draft.add("Cast", draft.add("Shape", data), to=int(ir.DataType.FLOAT))
    changes = draft.add("Sub", draft.add("Floor", draft.add("Mul", sizes, scales)), sizes)
    is_copy = draft.add("Equal", draft.add("ReduceL1", changes), draft.floats(0))
    return draft.add("Where", is_copy, draft.floats(1), scales)
