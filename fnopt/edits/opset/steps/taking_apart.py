"""The steps that take an operator apart for the opsets before its first, in the forms that compilers recognize.

Any other operator is replaced by its definition in the specification, if it has one.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.steps.back import rank_of
from fnopt.edits.opset.table import InexpressibleError, step_back
from fnopt.graph.nodes import ABSENT, Value

_OLDEST = 11
"""The nodes here are spelled in this opset, and are raised from there."""


@step_back(20, "Gelu")
def gelu(draft: Draft) -> None:
    draft.opset, (x,), add = _OLDEST, draft.inputs, draft.add
    if draft.attrs.get("approximate") == "tanh":
        cubic = add("Mul", add("Pow", x, draft.scalar_like(x, 3)), draft.scalar_like(x, 0.044715))
        curve = add("Tanh", add("Mul", add("Add", x, cubic), draft.scalar_like(x, math.sqrt(2 / math.pi))))
    else:
        curve = add("Erf", add("Div", x, draft.scalar_like(x, math.sqrt(2))))
    draft.become("Mul", add("Mul", x, add("Add", curve, draft.scalar_like(x, 1))), draft.scalar_like(x, 0.5))


@step_back(17, "LayerNormalization")
@step_back(23, "RMSNormalization")
def normalization(draft: Draft) -> None:
    draft.opset, x, gain, bias, add = _OLDEST, *map(draft.input, range(3)), draft.add
    axis, is_centred = draft.attrs.get("axis", -1), draft.op == "LayerNormalization"
    axes = list(range(axis, 0) if axis < 0 else range(axis, rank_of(draft)))
    # Squares overflow in 16 bits, so the operators compute them in 32.
    wide = _as(draft, x, ir.DataType.FLOAT) if x.dtype and x.dtype.bitwidth < 32 else x
    mean = add("ReduceMean", wide, axes=axes) if is_centred else ABSENT
    centred = add("Sub", wide, mean) if is_centred else wide
    variance = add("ReduceMean", add("Pow", centred, draft.scalar_like(wide, 2)), axes=axes)
    deviation = add("Sqrt", add("Add", variance, draft.scalar_like(wide, draft.attrs.get("epsilon", 1e-5))))
    for index in filter(draft.is_read, (1, 2)):
        statistic = mean if index == 1 else add("Reciprocal", deviation)
        stash_type = draft.attrs.get("stash_type", int(ir.DataType.FLOAT))
        draft.add_node("Cast", [statistic], [draft.outputs[index]], {"to": stash_type})
    del draft.outputs[1:]
    normal = _as(draft, add("Div", centred, deviation), gain.dtype)
    if bias is ABSENT:
        draft.become("Mul", normal, gain)
    else:
        draft.become("Add", add("Mul", normal, gain), bias)


@step_back(21, "GroupNormalization")
@step_back(18, "GroupNormalization")
def group_normalization(draft: Draft) -> None:
    """The gain and the bias are for each channel from opset 21 on, and for each group before."""
    is_by_channel, draft.opset, (x, gain, bias), add = draft.opset >= 20, _OLDEST, draft.inputs, draft.add
    groups, epsilon = draft.attrs["num_groups"], draft.attrs.get("epsilon", 1e-5)
    if x.dtype is None:
        raise InexpressibleError("cannot be taken apart, as the type of its input cannot be derived")
    plain = (draft.constants.of_array(np.full(groups, number), x.dtype) for number in (1, 0))
    grouped = add("Reshape", x, draft.ints(0, groups, -1))
    normal = add("InstanceNormalization", grouped, *(plain if is_by_channel else (gain, bias)), epsilon=epsilon)
    if is_by_channel:
        column = draft.ints(-1, *[1] * (rank_of(draft) - 2))
        scaled = add("Mul", add("Reshape", normal, add("Shape", x)), add("Reshape", gain, column))
        draft.become("Add", scaled, add("Reshape", bias, column))
    else:
        draft.become("Reshape", normal, add("Shape", x))


@step_back(12, "Celu")
def celu(draft: Draft) -> None:
    draft.opset, (x,) = _OLDEST, draft.inputs
    alpha = draft.scalar_like(x, draft.attrs.get("alpha", 1))
    draft.become("Mul", draft.add("Elu", draft.add("Div", x, alpha)), alpha)


@step_back(14, "Trilu")
def triangle(draft: Draft) -> None:
    draft.opset, x, shift, add = _OLDEST, draft.inputs[0], draft.input(1), draft.add
    if x.dtype in (None, ir.DataType.STRING):
        raise InexpressibleError("cannot be taken apart without a known numeric type")
    zero, one, rows, columns = (draft.constants.of_array(number, ir.DataType.INT64) for number in (0, 1, -2, -1))
    rows, columns = (add("Range", zero, add("Gather", add("Shape", x), axis), one) for axis in (rows, columns))
    diagonals = add("Sub", columns, add("Unsqueeze", rows, axes=[1]))
    is_outside = add(
        "Less" if draft.attrs.get("upper", 1) else "Greater", diagonals, zero if shift is ABSENT else shift
    )
    if x.dtype == ir.DataType.BOOL:  # ONNX Runtime has no Where for booleans.
        draft.become("And", add("Not", is_outside), x)
    else:
        draft.become("Where", is_outside, draft.constants.of_array(0, x.dtype), x)


def _as(draft: Draft, value: Value, dtype: ir.DataType | None) -> Value:
    return value if dtype is None or value.dtype == dtype else draft.add("Cast", value, to=int(dtype))
