"""Operators that ONNX Runtime runs in the default domain, in opsets whose schemas do not have them.

Most were experimental in ONNX, and end with opset 9. Others became standard operators. Those that ONNX Runtime accepts
in every opset, such as SimplifiedLayerNormalization, need no step.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import means_the_same, step
from fnopt.graph.nodes import ABSENT

means_the_same(10, "ThresholdedRelu")


@step(9, "MeanVarianceNormalization", needs_shapes=True)
def flags_become_axes(draft: Draft) -> None:
    data = draft.inputs[0]
    axes = [axis for axis in range(min(data.rank or 4, 4)) if axis != 1 or draft.attrs.get("across_channels")]
    if draft.attrs.get("normalize_variance", 1):
        draft.attrs = {"axes": axes}
    else:
        draft.become("Sub", data, draft.add("ReduceMean", data, axes=axes))


@step(10, "Affine", needs_shapes=True)
def affine(draft: Draft) -> None:
    """alpha * x + beta"""
    data = draft.inputs[0]
    scaled = draft.add("Mul", data, draft.scalar_like(data, draft.attrs.get("alpha", 1.0)))
    draft.become("Add", scaled, draft.scalar_like(data, draft.attrs.get("beta", 0.0)))


@step(10, "Scale", needs_shapes=True)
def scale(draft: Draft) -> None:
    data = draft.inputs[0]
    draft.become("Mul", data, draft.scalar_like(data, draft.attrs.get("scale", 1.0)))


@step(10, "ParametricSoftplus ScaledTanh", needs_shapes=True)
def scaled_activation(draft: Draft) -> None:
    """alpha * f(beta * x)"""
    data, function = draft.inputs[0], "Tanh" if draft.op == "ScaledTanh" else "Softplus"
    inner = draft.add(function, draft.add("Mul", data, draft.scalar_like(data, draft.attrs["beta"])))
    draft.become("Mul", inner, draft.scalar_like(data, draft.attrs["alpha"]))


@step(10, "ImageScaler", needs_shapes=True)
def image_scaler(draft: Draft) -> None:
    """scale * x + bias, with a bias for each channel."""
    data, bias = draft.inputs[0], draft.attrs.get("bias") or [0.0]
    scaled = draft.add("Mul", data, draft.scalar_like(data, draft.attrs.get("scale", 1.0)))
    dtype = data.dtype or draft.outputs[0].dtype or ir.DataType.FLOAT  # the only type that ONNX Runtime runs it on
    draft.become("Add", scaled, draft.constants.of_array(np.reshape(bias, (-1, 1, 1)), dtype))


@step(10, "Crop")
def crop(draft: Draft) -> None:
    """Replace Crop. `border` is cut from the left, top, right and bottom; `scale` is the result's height and width."""
    left, top, right, bottom = draft.attrs["border"]
    ends = [-margin or 2**63 - 1 for margin in (bottom, right)]
    if size := draft.attrs.get("scale"):
        ends = [top + size[0], left + size[1]]
    draft.become("Slice", draft.inputs[0], draft.ints(top, left), draft.ints(*ends), draft.ints(2, 3))


@step(10, "DynamicSlice")
def dynamic_slice_is_renamed(draft: Draft) -> None:
    draft.op = "Slice"


@step(17, "LayerNormalization", needs_shapes=True)
def layer_normalization_becomes_standard(draft: Draft) -> None:
    """Replace ONNX Runtime's LayerNormalization, which ignores unknown attributes and allows mixed types."""
    draft.attrs = {name: value for name, value in draft.attrs.items() if name in ("axis", "epsilon", "stash_type")}
    types = [value.dtype for value in draft.inputs[:2]]
    if types[0] and types[1] and types[0] != types[1]:
        wide = ir.DataType.DOUBLE if ir.DataType.DOUBLE in types else ir.DataType.FLOAT
        draft.inputs = [
            value if value is ABSENT or value.dtype == wide else draft.add("Cast", value, to=int(wide))
            for value in draft.inputs
        ]
        draft.follow_with("Cast", to=int(types[1]))
