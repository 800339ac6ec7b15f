"""The steps up to opset 7, which brought NumPy's broadcasting."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import InexpressibleError, step
from fnopt.graph.nodes import ABSENT, Value

_FIRST_WITH_TRAINING_MODE, _FIRST_WITH_SPLIT_INPUT = 12, 13


@step(6, "Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu")
@step(6, "Log Max Mean Min Mul Neg PRelu Reciprocal Relu Sigmoid Sqrt Sub Sum Tanh")
@step(7, "GRU Gemm LSTM RNN")
def hints_are_dropped(draft: Draft) -> None:
    """Drop the attributes that only told a runtime what it may reuse or leave out."""
    for name in ("consumed_inputs",) if draft.opset < 7 else ("output_sequence", "broadcast"):
        draft.attrs.pop(name, None)


@step(2, "GlobalLpPool LpPool", needs_shapes=True)
def exponent_becomes_an_integer(draft: Draft) -> None:
    p, data = draft.attrs.get("p", 2.0), draft.inputs[0]
    draft.attrs["p"] = int(p) if p.is_integer() else 1
    if not p.is_integer():
        draft.inputs[0] = draft.add("Pow", draft.add("Abs", data), draft.scalar_like(data, p), broadcast=1)
        draft.follow_with("Pow", draft.scalar_like(data, 1 / p), broadcast=1)


@step(2, "Pad")
def paddings_are_renamed(draft: Draft) -> None:
    draft.attrs["pads"] = draft.attrs.pop("paddings")


@step(2, "Split")
def lengths_become_an_attribute(draft: Draft) -> None:
    lengths = draft.input(1)
    del draft.inputs[1:]
    if lengths.tensor is not None:
        draft.attrs["split"] = lengths.array().astype(np.int64).tolist()
    elif lengths is not ABSENT:
        if draft.target < _FIRST_WITH_SPLIT_INPUT:
            raise InexpressibleError("has computed lengths, which only opset 13 allows again")
        draft.set_input(1, _integers(draft, lengths))


@step(3, "GRU")
def direction_is_spelled_right(draft: Draft) -> None:
    if draft.attrs.get("direction") == "foward":
        draft.attrs["direction"] = "forward"


@step(4, "Concat")
def axis_is_required(draft: Draft) -> None:
    draft.attrs.setdefault("axis", 1)


@step(5, "Reshape")
def shape_becomes_an_input(draft: Draft) -> None:
    draft.become("Reshape", draft.inputs[0], draft.ints(*draft.attrs.get("shape", ())))


@step(6, "Cast")
def type_becomes_a_number(draft: Draft) -> None:
    if isinstance(name := draft.attrs["to"], str):
        draft.attrs["to"] = int(ir.DataType[name.upper()])


@step(6, "Selu")
def defaults_get_more_digits(draft: Draft) -> None:
    draft.attrs = {"alpha": draft.attrs.get("alpha", 1.6732), "gamma": draft.attrs.get("gamma", 1.0507)}


@step(6, "Tile", needs_shapes=True)
def repeats_cover_every_axis(draft: Draft) -> None:
    data, times, axis = draft.inputs
    if data.rank and times.tensor is not None and axis.tensor is not None:
        chosen = int(axis.scalar()) % data.rank
        repeats = draft.ints(*(int(times.scalar()) if each == chosen else 1 for each in range(data.rank)))
    else:
        count, before = (draft.add("Reshape", _integers(draft, each), draft.ints(1)) for each in (times, axis))
        after = draft.add("Sub", draft.add("Sub", _rank(draft, data), before), draft.ints(1))
        repeats = draft.add("Concat", _ones(draft, before), count, _ones(draft, after), axis=0)
    draft.inputs = [data, repeats]


def _integers(draft: Draft, value: Value) -> Value:
    return draft.add("Cast", value, to=int(ir.DataType.INT64), opset=6)


def _rank(draft: Draft, value: Value) -> Value:
    return draft.add("Shape", draft.add("Shape", value))


def _ones(draft: Draft, count: Value) -> Value:
    return draft.add("Tile", draft.ints(1), count)


@step(7, "Add And Div Equal Greater Less Mul Or Pow Sub Xor", needs_shapes=True)
def broadcasting_aligns_the_last_axes(draft: Draft) -> None:
    is_broadcast, axis = draft.attrs.pop("broadcast", 0), draft.attrs.pop("axis", None)
    if is_broadcast and axis is not None:
        _align_second_input(draft, axis)


@step(7, "PRelu", needs_shapes=True)
def slope_broadcasts(draft: Draft) -> None:
    """Reshape a list of slopes, which had one for each channel, so that it broadcasts in NumPy's way."""
    data, slope = draft.inputs
    channels = data.shape[1:2] if data.shape is not None else slope.shape
    if slope.rank == 1 and channels and (channels == slope.shape or not isinstance(channels[0], int)):
        _align_second_input(draft, 1)


def _align_second_input(draft: Draft, axis: int) -> None:
    """Append axes of size one, so that the second input starts at `axis` of the first."""
    first, second = draft.inputs
    if second.shape is not None and all(dim == 1 for dim in second.shape):
        return
    if first.rank is not None and second.rank is not None:
        if axes := list(range(second.rank, first.rank - axis % first.rank)):
            draft.inputs[1] = draft.add("Unsqueeze", second, axes=axes)
        return
    shape = draft.add("Shape", second)
    rank = _rank(draft, first) if axis >= 0 else draft.ints(0)
    missing = draft.add("Sub", draft.add("Sub", rank, draft.ints(axis)), draft.add("Shape", shape))
    draft.inputs[1] = draft.add("Reshape", second, draft.add("Concat", shape, _ones(draft, missing), axis=0))


@step(7, "BatchNormalization")
def outputs_tell_the_mode(draft: Draft) -> None:
    """Drop the attribute for training mode, which from this opset on follows from the number of outputs."""
    if draft.attrs.pop("is_test", 0):
        if any(map(draft.is_read, range(1, 5))):
            raise InexpressibleError("is in test mode, in which its further outputs have no value")
        del draft.outputs[1:]


@step(7, "Dropout")
def training_mode_is_dropped(draft: Draft) -> None:
    if not draft.attrs.pop("is_test", 0):
        if draft.target < _FIRST_WITH_TRAINING_MODE:
            raise InexpressibleError("is in training mode, which only opset 12 has again")
        draft.attrs.setdefault("ratio", 0.5)
        draft.set_input(2, draft.constants.of_array(True))
