"""The steps of Softmax and of the normalizations."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import step
from fnopt.graph.dims import positive, static
from fnopt.graph.nodes import Value

_FIRST_WITH_ALLOWZERO = 14


@step(13, "Hardmax LogSoftmax Softmax", needs_shapes=True)
def one_axis_is_normalized(draft: Draft) -> None:
    """Keep the old meaning, in which `axis` and all the axes after it were normalized together."""
    data, axis = draft.inputs[0], draft.attrs.get("axis", 1)
    draft.attrs["axis"] = -1
    if axis == -1:
        return
    if data.shape and axis < len(data.shape):
        wide = [each for each in range(axis % len(data.shape), len(data.shape)) if data.shape[each] != 1]
        if len(wide) <= 1:
            draft.attrs["axis"] = wide[0] if wide and wide[0] < len(data.shape) - 1 else -1
            return
    draft.inputs[0] = draft.add("Flatten", data, axis=axis)
    shape = draft.add("Shape", data)
    if draft.target >= _FIRST_WITH_ALLOWZERO:
        draft.follow_with("Reshape", shape, allowzero=1, opset=_FIRST_WITH_ALLOWZERO)
    elif data.shape and all(map(positive, data.shape[1 if axis % len(data.shape) else 0 :])):
        draft.follow_with("Reshape", shape)
    else:  # Reshape would take a size of zero for "copy", but an empty input is its own result
        result, flat = draft.take_output()
        branches = {
            "then_branch": draft.subgraph(lambda: [draft.add("Reshape", flat, shape)]),
            "else_branch": draft.subgraph(lambda: [draft.add("Identity", data)]),
        }
        is_filled = draft.add("Cast", draft.add("Size", data), to=int(ir.DataType.BOOL))
        draft.add_node("If", [is_filled], [result], branches)


@step(9, "BatchNormalization", needs_shapes=True)
def statistics_are_per_channel(draft: Draft) -> None:
    """Make each element of a sample a channel where `spatial=0` gave it statistics of its own."""
    data, *parameters = draft.inputs
    if draft.attrs.pop("spatial", 1) or parameters[0].rank == 1:
        return
    draft.inputs = [draft.add("Flatten", data), *(draft.add("Reshape", each, draft.ints(-1)) for each in parameters)]
    for index in range(len(draft.outputs)):
        if index == 0 or draft.is_read(index):
            draft.follow_with("Reshape", draft.add("Shape", parameters[0] if index else data), index=index)
        else:
            draft.take_output(index)  # a note on its shape would be wrong now


@step(14, "BatchNormalization")
def training_mode_is_an_attribute(draft: Draft) -> None:
    """Set `training_mode`, and compute the batch's mean and inverse deviation, which are no longer outputs."""
    if len(draft.outputs) == 1:
        return
    draft.attrs["training_mode"] = 1
    if draft.is_read(3) or draft.is_read(4):
        saved = [draft.outputs[index] if draft.is_read(index) else Value() for index in (3, 4)]
        data = draft.add("Reshape", draft.inputs[0], draft.ints(0, 0, -1))
        mean = draft.add("ReduceMean", data, axes=[0, 2])
        centred = draft.add("Sub", data, mean)
        variance = draft.add("ReduceMean", draft.add("Mul", centred, centred), axes=[0, 2], keepdims=0)
        padded = draft.add("Add", variance, draft.scalar_like(data, draft.attrs.get("epsilon", 1e-5)))
        draft.add_node("Reshape", [mean, draft.ints(-1)], saved[:1], {})
        draft.add_node("Reciprocal", [draft.add("Sqrt", padded)], saved[1:], {})
    draft.outputs = [Value() if value.name == "" else value for value in (*draft.outputs, Value())[:3]]


@step(13, "MeanVarianceNormalization")
def axes_are_written_out(draft: Draft) -> None:
    """Write out the default axes, as the function that defines the operator from opset 18 on has no default."""
    draft.attrs.setdefault("axes", [0, 2, 3])


@step(21, "GroupNormalization", needs_shapes=True)
def scale_is_per_channel(draft: Draft) -> None:
    """Repeat the scale and the bias, which had one element for each group, to have one for each channel."""
    data = draft.inputs[0]
    draft.inputs[1:] = [_per_channel(draft, data, parameter) for parameter in draft.inputs[1:]]
    if ir.DataType.DOUBLE in (value.dtype for value in draft.inputs):
        draft.attrs["stash_type"] = int(ir.DataType.DOUBLE)


def _per_channel(draft: Draft, data: Value, parameter: Value) -> Value:
    channels = static(data.shape and data.shape[1:2])
    if channels and parameter.tensor is not None and (groups := parameter.tensor.size):
        return draft.constants.of_array(np.repeat(parameter.array(), channels[0] // groups))
    times = draft.add("Div", draft.add("Shape", data, start=1, end=2), draft.add("Shape", parameter))
    rows = draft.add("Expand", draft.add("Unsqueeze", parameter, draft.ints(1)), times)
    return draft.add("Reshape", rows, draft.ints(-1))
