"""The steps back to an older opset for the operators that it has too."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import InexpressibleError, step_back
from fnopt.graph.dims import positive, product, static
from fnopt.graph.nodes import ABSENT, Value
from fnopt.graph.operators import REDUCTIONS

_WITHOUT_EFFECT = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
"""Over no axes, these leave their input as it is."""
_NEWER_SETTINGS = {
    "Pad": ("mode", ("wrap",)),
    "Resize": ("coordinate_transformation_mode", ("half_pixel_symmetric",)),
    "ScatterElements": ("reduction", ("max", "min")),
    "ScatterND": ("reduction", ("max", "min")),
}


def constant_ints(draft: Draft, index: int, what: str) -> tuple[int, ...]:
    """Return an input that an older opset takes as an attribute. It is () if the input is absent."""
    value = draft.input(index)
    items = () if value is ABSENT else static(value.items) if value.tensor is None else value.array().ravel().tolist()
    if items is None:
        raise InexpressibleError(f"computes its {what}, which opset {draft.opset} takes only as a constant")
    return tuple(items)


def rank_of(draft: Draft) -> int:
    if (rank := draft.inputs[0].rank) is None:
        raise InexpressibleError("cannot be converted, as the rank of its input cannot be derived")
    return rank


@step_back(13, "Erf MeanVarianceNormalization")
@step_back(28, "ReduceLogSum ReduceLogSumExp")
def nothing_changes(draft: Draft) -> None:
    """The step forward changes only what the newer opset no longer allows."""


@step_back(13, "Split")
def computed_parts_are_sliced(draft: Draft) -> None:
    data, lengths, axis, start = draft.inputs[0], draft.input(1), draft.ints(draft.attrs.get("axis", 0)), draft.ints(0)
    if lengths is ABSENT or lengths.tensor is not None or static(lengths.items) is not None:
        return lists_become_attributes(draft)
    bounds = [start]
    for index in range(len(draft.outputs)):
        bounds.append(draft.add("Add", bounds[-1], draft.add("Gather", lengths, draft.ints(index))))
        if index:
            draft.add_node("Slice", [data, *bounds[-2:], axis], [draft.outputs[index]], {})
    del draft.outputs[1:]
    return draft.become("Slice", data, *bounds[:2], axis)


@step_back(13, "ReduceSum Squeeze Unsqueeze")
@step_back(18, " ".join(op for op in REDUCTIONS if op != "ReduceSum"))
def lists_become_attributes(draft: Draft) -> None:
    name = "split" if draft.op == "Split" else "axes"
    items, is_idle = constant_ints(draft, 1, name), draft.attrs.pop("noop_with_empty_axes", 0)
    has_empty_list = draft.input(1) is not ABSENT and not items
    del draft.inputs[1:]
    if items:
        draft.attrs[name] = list(items)
    elif (is_idle and draft.op in _WITHOUT_EFFECT) or (has_empty_list and draft.op == "Unsqueeze"):
        draft.become("Identity", draft.inputs[0])
    elif is_idle:  # A new axis of length 1 is reduced in place of none.
        draft.inputs[0] = draft.add("Unsqueeze", draft.inputs[0], axes=[0], opset=11)
        draft.attrs |= {"axes": [0], "keepdims": 0}


@step_back(18, "Split")
def parts_get_their_lengths(draft: Draft) -> None:
    """The older operator makes equal parts, and the newer one lets the last be shorter."""
    if not (count := draft.attrs.pop("num_outputs", None)):
        return
    data, axis = draft.inputs[0], draft.attrs.get("axis", 0)
    length = data.shape[axis] if data.shape else None
    if length is not None and draft.site.inference.sizes.exact_quotient(length, count) is not None:
        return
    whole = draft.add("Gather", draft.add("Shape", data), draft.ints(axis))
    part = draft.add("Div", draft.add("Add", whole, draft.ints(count - 1)), draft.ints(count))
    last = draft.add("Sub", whole, draft.add("Mul", part, draft.ints(count - 1)))
    draft.set_input(1, draft.add("Concat", *[part] * (count - 1), last, axis=0))


@step_back(13, "Hardmax LogSoftmax Softmax")
def the_axis_moves_to_the_end(draft: Draft) -> None:
    """The older operator takes all the axes from the given one on."""
    axis, draft.attrs["axis"] = draft.attrs.get("axis", -1), -1
    if axis != -1 and axis != (rank := rank_of(draft)) - 1:
        order = list(range(rank))
        order[axis], order[-1] = order[-1], order[axis]
        draft.inputs[0] = draft.add("Transpose", draft.inputs[0], perm=order)
        draft.follow_with("Transpose", perm=order)


@step_back(14, "Reshape")
def zero_means_copy(draft: Draft) -> None:
    """Where a size in the target may be a real zero, an If makes the empty result."""
    if not draft.attrs.pop("allowzero", 0):
        return
    (data, target), sizes = draft.inputs, draft.site.inference.sizes
    wanted = target.items
    if wanted and -1 in wanted and data.shape is not None:
        rest = sizes.exact_quotient(product(data.shape), product(tuple(dim for dim in wanted if dim != -1)))
        if isinstance(rest, int) and rest:
            draft.inputs[1] = target = draft.add("Add", target, draft.ints(*((rest + 1) * (d == -1) for d in wanted)))
            wanted = tuple(rest if dim == -1 else dim for dim in wanted)
    copied = (*(data.shape or ()), *[1] * len(wanted or ()))
    doubtful = [(dim, own) for dim, own in zip(wanted or (), copied, strict=False) if dim != -1 and not positive(dim)]
    if (
        wanted is not None
        and not (doubtful and -1 in wanted)
        and all(sizes.zero_copies(d, own) == d for d, own in doubtful)
    ):
        return
    if data.dtype in (None, ir.DataType.STRING):
        raise InexpressibleError("may make an empty tensor, which needs allowzero or a known numeric type")
    zero = ir.tensor(np.zeros(1, data.dtype.numpy()))
    lengths = functools.partial(draft.add, "Where", draft.add("Less", target, draft.ints(0)), draft.ints(0), target)
    branches = {
        "then_branch": draft.subgraph(lambda: [draft.add("Reshape", data, target)]),
        "else_branch": draft.subgraph(lambda: [draft.add("ConstantOfShape", lengths(), value=zero)]),
    }
    draft.become("If", draft.add("Cast", draft.add("Size", data), to=int(ir.DataType.BOOL)), **branches)


@step_back(15, "Shape")
def the_shape_is_sliced(draft: Draft) -> None:
    start, end = draft.attrs.pop("start", 0), draft.attrs.pop("end", None)
    if start or end is not None:
        draft.follow_with("Slice", draft.ints(start), draft.ints(np.iinfo(np.int64).max if end is None else end))


@step_back(19, "Pad Resize")
@step_back(18, "ScatterElements ScatterND")
def newer_settings_are_refused(draft: Draft) -> None:
    name, newer = _NEWER_SETTINGS[draft.op]
    if draft.attrs.get(name) in newer:
        raise InexpressibleError(f"has the {name} {draft.attrs[name]!r}, which opset {draft.opset} lacks")


@step_back(18, "Pad")
def every_axis_gets_its_pads(draft: Draft) -> None:
    if axes := constant_ints(draft, 3, "axes"):
        places = _places(axes, rank := rank_of(draft), [2 * len(axes)] * rank)
        order = [*places, *(place + len(axes) if place < len(axes) else place for place in places)]
        draft.inputs[1] = draft.add(
            "Gather", draft.add("Concat", draft.inputs[1], draft.ints(0), axis=0), draft.ints(*order)
        )
    del draft.inputs[3:]


@step_back(18, "Resize")
def every_axis_gets_its_scale(draft: Draft) -> None:
    if "axes" not in draft.attrs or draft.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return
    axes, rank = draft.attrs.pop("axes"), rank_of(draft)
    index = 2 if draft.input(3) is ABSENT or draft.inputs[3].shape == (0,) else 3
    others = draft.floats([1] * rank) if index == 2 else draft.add("Shape", draft.inputs[0])
    order = _places(axes, rank, range(len(axes), len(axes) + rank))
    draft.inputs[index] = draft.add(
        "Gather", draft.add("Concat", draft.inputs[index], others, axis=0), draft.ints(*order)
    )


def _places(axes: tuple[int, ...], rank: int, others: range | list[int]) -> list[int]:
    """Return for each axis its place among `axes`, or else the entry of `others`."""
    given = {axis % rank: place for place, axis in enumerate(axes)}
    return [given.get(axis, other) for axis, other in enumerate(others)]


@step_back(13, "Resize")
def unused_inputs_are_empty(draft: Draft) -> None:
    for index in (1, 2):
        if draft.input(index) is ABSENT:
            draft.set_input(index, draft.floats([]))


@step_back(19, "AveragePool")
@step_back(18, "LpPool")
def plain_windows_have_no_dilations(draft: Draft) -> None:
    if set(draft.attrs.get("dilations", ())) <= {1}:
        draft.attrs.pop("dilations", None)


@step_back(12, "Dropout")
def dropout_is_removed(draft: Draft) -> None:
    if any(constant_ints(draft, 2, "training mode")):
        raise InexpressibleError(f"is in training mode, which opset {draft.opset} cannot state")
    data = draft.inputs[0]
    if draft.is_read(1):
        draft.add_node("ConstantOfShape", [draft.add("Shape", data)], draft.outputs[1:], {"value": ir.tensor([True])})
    del draft.outputs[1:]
    draft.become("Identity", data)


@step_back(14, "BatchNormalization")
def training_is_refused(draft: Draft) -> None:
    if draft.attrs.get("training_mode"):
        raise InexpressibleError(f"is in training mode, which opset {draft.opset} defines differently")


@step_back(12, "Clip Max Min")
@step_back(14, "Relu")
def integers_are_compared(draft: Draft) -> None:
    data, *others = draft.inputs
    if data.dtype is None or not data.dtype.is_integer():
        return
    others = [draft.constants.of_array(0, data.dtype)] if draft.op == "Relu" else others
    tests = (
        ["Less", "Greater"]
        if draft.op in ("Clip", "Relu")
        else ["Less" if draft.op == "Max" else "Greater"] * len(others)
    )
    for test, bound in zip(tests, others, strict=False):
        data = data if bound is ABSENT else draft.add("Where", draft.add(test, data, bound), bound, data)
    draft.become("Identity", data)


@step_back(12, "Pow")
def the_exponent_gets_the_type_of_the_base(draft: Draft) -> None:
    base, exponent = draft.inputs
    if base.dtype and base.dtype.is_floating_point() and exponent.dtype != base.dtype:
        draft.inputs[1] = draft.add("Cast", exponent, to=int(base.dtype))


@step_back(13, "DequantizeLinear QuantizeLinear")
def one_scale_is_required(draft: Draft) -> None:
    if draft.inputs[1].shape not in ((), (1,)):
        raise InexpressibleError(f"has a scale for each channel, which opset {draft.opset} lacks")
    draft.attrs.pop("axis", None)


@step_back(19, "Cast CastLike QuantizeLinear")
@step_back(24, "Cast CastLike")
def settings_for_float8_are_dropped(draft: Draft) -> None:
    """The older opset lacks the types that they are for, so a node of such a type is refused in the end."""
    draft.attrs.pop("saturate" if draft.opset < 19 else "round_mode", None)


@step_back(23, "QuantizeLinear")
def division_is_in_float32(draft: Draft) -> None:
    if (draft.attrs.pop("precision", 0) or draft.inputs[1].dtype) != ir.DataType.FLOAT:
        raise InexpressibleError(f"does not divide in float32, as ONNX Runtime does in opset {draft.opset}")


@step_back(16, "RoiAlign")
def boxes_are_not_moved(draft: Draft) -> None:
    if draft.attrs.pop("coordinate_transformation_mode", None) != "output_half_pixel":
        raise InexpressibleError(f"moves its boxes by half a pixel, which opset {draft.opset} cannot state")


@step_back(20, "GridSample")
def modes_get_their_old_names(draft: Draft) -> None:
    if draft.inputs[0].rank != 4:
        raise InexpressibleError(f"does not sample from images, as it must in opset {draft.opset}")
    if mode := draft.attrs.get("mode"):
        draft.attrs["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)


@step_back(20, "DFT")
def the_axis_becomes_an_attribute(draft: Draft) -> None:
    (axis,) = constant_ints(draft, 2, "axis") or (-2,)
    draft.attrs["axis"] = axis % rank_of(draft)
    del draft.inputs[2:]


@step_back(24, "Attention")
def lengths_of_keys_are_spelled_out(draft: Draft) -> None:
    """Only the newer operator takes the number of real keys, and pads a mask that is shorter than the keys."""
    mask, key, past = (draft.input(index).shape for index in (3, 1, 4))
    spare = key[-2] + (past[-2] if past else 0) - mask[-1] if mask and key else 0
    if draft.target < 23 or draft.input(6) is not ABSENT or (isinstance(spare, int) and spare):
        draft.expand_function(24)


@step_back(18, "OptionalGetElement OptionalHasElement")
def only_an_optional_is_unpacked(draft: Draft) -> None:
    origin = draft.input(0).origin
    if not (origin and isinstance(origin.type, ir.OptionalType)) and not _is_made_optional(draft.input(0)):
        raise InexpressibleError(f"reads what may not be an optional, which opset {draft.opset} does not allow")


def _is_made_optional(value: Value) -> bool:
    return value.producer is not None and value.producer.op_type == "Optional"
