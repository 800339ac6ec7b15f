"""The checks that need no run: that a model is well formed, and has the interface of another."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from fnopt.errors import ModelError, listing, summary
from fnopt.graph.from_ir import FIRST_IR_WITH_DEFAULTS
from fnopt.graph.shape_notes import fixed_sizes
from fnopt.model import extra_fields
from fnopt.model.skeleton import Skeleton
from fnopt.model.structure import check_structure
from fnopt.model.walk import Parts
from fnopt.runtime.interface import NodeArg


def static_mismatch(candidate: ir.Model, reference: ir.Model) -> str | None:
    """Return why `candidate` cannot stand in for `reference`, whatever it computes, or else None."""
    if change := _interface_change(candidate, reference):
        return f"the interface has changed: {change}"
    fault = _malformation(candidate, reference)
    return fault and f"the result is not well formed: {fault}"


def sound_skeleton(model: ir.Model) -> Skeleton:
    """Return the model's skeleton, or raise ModelError unless each value is defined once, before it is read."""
    try:
        skeleton = Skeleton.of(model, with_long_lists=False)
    except ir.serde.SerdeError as error:
        raise ModelError(summary(error.__cause__ or error)) from error
    if check_structure(skeleton.proto, Parts(skeleton.proto)):
        raise ModelError("its nodes are not sorted")
    return skeleton


def _malformation(candidate: ir.Model, reference: ir.Model) -> str | None:
    """Return what is malformed in `candidate`. An error of onnx's checker counts only if `reference` passes it."""
    try:
        skeleton = sound_skeleton(candidate)
    except ModelError as error:
        return str(error)
    nodes = candidate.graph.all_nodes()
    # Before opset 11, onnx wants an If's branches to agree in shape, and may see only in the result that they do not.
    has_old_if = candidate.opset_imports.get("", 11) < 11 and any(node.op_type == "If" for node in nodes)
    for full_check in (False,) if has_old_if else (True, False):
        found = _checker_error(skeleton, full_check)
        if found is None or _checker_error(Skeleton.of(reference, with_long_lists=False), full_check) is None:
            return found
    return None


def _checker_error(skeleton: Skeleton, full_check: bool) -> str | None:
    skeleton = skeleton.copy()
    parts = Parts(skeleton.proto)
    extra_fields.restore(skeleton, parts)
    for tensor in parts.tensors():
        for entry in tensor.external_data:
            entry.value = f"#{entry.value}"  # the checker's sign for data that is in memory
    try:
        _check(skeleton.proto, full_check)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return summary(error)
    return None


def _check(proto: onnx.ModelProto, full_check: bool) -> None:
    try:
        onnx.checker.check_model(proto, full_check=full_check)
    except onnx.shape_inference.InferenceError:
        # Runtimes accept an output with a wrongly declared shape, which onnx may notice only in the simpler graph.
        for output in proto.graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)


def _interface_change(candidate: ir.Model, reference: ir.Model) -> str | None:
    for kind, new, old in (
        ("input", _inputs(candidate), _inputs(reference)),
        ("output", candidate.graph.outputs, reference.graph.outputs),
    ):
        if [value.name for value in new] != [value.name for value in old]:
            return f"its {kind}s are {listing(v.name for v in new)}, not {listing(v.name for v in old)}"
        for after, before in zip(new, old, strict=True):
            now, then = NodeArg.of(after), NodeArg.of(before)
            if now.type != then.type and before.type is not None:
                return f"its {kind} {now.name!r} is a {now.type}, not a {then.type}"
            if kind == "input" and _fixed_dims(after) != _fixed_dims(before):
                return f"its input {now.name!r} has the shape {after.shape}, not {before.shape}"
            if kind == "input" and after.is_initializer() != before.is_initializer():
                return f"its input {now.name!r} has gained or lost its default"
    return None


def lost_metadata(candidate: ir.Model, reference: ir.Model) -> str | None:
    lost = [key for key, value in reference.metadata_props.items() if candidate.metadata_props.get(key) != value]
    lost += (
        name
        for name in ("doc_string", "domain", "model_version")
        if getattr(reference, name) not in (None, "", 0, getattr(candidate, name))
    )
    return f"its metadata {listing(lost)} is lost or changed" if lost else None


def _inputs(model: ir.Model) -> list[ir.Value]:
    has_defaults = model.ir_version >= FIRST_IR_WITH_DEFAULTS
    return [value for value in model.graph.inputs if has_defaults or not value.is_initializer()]


def _fixed_dims(value: ir.Value) -> list[int | None] | None:
    return None if value.shape is None else fixed_sizes(value.shape)
