"""Removing a model's inputs: those with defaults, those that are set to a constant, and those that nothing reads."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.edits.cuts import remove_unneeded
from fnopt.edits.lookup import find_input
from fnopt.errors import UsageError, summary
from fnopt.graph.from_ir import FIRST_IR_WITH_DEFAULTS
from fnopt.graph.shape_notes import fixed_sizes
from fnopt.model.extra_fields import names_used_in_training


def freeze_defaults(model: ir.Model) -> None:
    """Turn the inputs that have a default into constants."""
    inputs = model.graph.inputs
    inputs[:] = [value for value in inputs if not value.is_initializer()]
    if model.graph.initializers:
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_DEFAULTS)


def set_inputs(model: ir.Model, values: Mapping[str, Any]) -> None:
    """Turn these inputs into constants."""
    if values and model.ir_version < FIRST_IR_WITH_DEFAULTS:  # There the initializers are constants already.
        freeze_defaults(model)
        model.ir_version = FIRST_IR_WITH_DEFAULTS
    for name, given in values.items():
        value = find_input(model.graph, name)
        array = _shaped(value, _typed(value, given))
        is_text = value.dtype == ir.DataType.STRING
        value.const_value = ir.StringTensor(np.char.encode(array).astype(object)) if is_text else ir.Tensor(array)
        value.shape = ir.Shape(array.shape)
        model.graph.inputs.remove(value)
        model.graph.initializers.add(value)


def drop_unused(model: ir.Model, control_rets: Collection[str]) -> None:
    """Remove the inputs that no output and no control node depends on."""
    remove_unneeded(model, control_rets)
    graph, trained = model.graph, names_used_in_training(model)
    for value in list(graph.inputs):
        if not (value.uses() or value.is_graph_output() or value.name in trained):
            graph.inputs.remove(value)
            graph.initializers.pop(value.name or "", None)


def _typed(value: ir.Value, given: Any) -> np.ndarray:
    """Convert what the user has given to the input's type, unless that would change a number beyond rounding."""
    if not isinstance(value.type, ir.TensorType) or not value.dtype:
        raise UsageError(f"the input {value.name!r} is not a tensor, so it cannot be set")
    problem = f"the input {value.name!r} is of the type {value.dtype.name.lower()}"
    try:
        array = np.asarray(given)
        if value.dtype == ir.DataType.STRING:
            return array.astype(str)
        if array.dtype.kind in "OSU":
            raise UsageError(f"{problem}, and {given!r} is no number, list of numbers or .npy file")
        with np.errstate(all="ignore"):
            typed = array.astype(value.dtype.numpy())
    except ValueError as error:
        raise UsageError(f"{problem}, and its value is no regular array: {summary(error)}") from None
    is_rounded = value.dtype.is_floating_point()
    if (wrong := array[np.isfinite(typed) != np.isfinite(array) if is_rounded else typed != array]).size:
        raise UsageError(f"{problem}, which cannot hold {wrong[0]}")
    return typed


def _shaped(value: ir.Value, array: np.ndarray) -> np.ndarray:
    """Fit the array to the input's shape. A single number fills a shape that is fixed."""
    sizes = fixed_sizes(value.shape)
    if value.shape is None:
        return array
    if array.ndim == 0 and None not in sizes:
        return np.full([size or 0 for size in sizes], array)
    if not sizes and array.size == 1:
        return array.reshape(())
    if array.ndim != len(sizes) or any(size not in (None, own) for size, own in zip(sizes, array.shape, strict=True)):
        hint = "; fix its shape with --input-shape, or give a list" if array.ndim == 0 else ""
        raise UsageError(f"the input {value.name!r} has the shape {value.shape}, not {list(array.shape)}{hint}")
    return array
