"""Raising a model's opset with onnx's version converter, and mending what that drops or gets wrong."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from fnopt.errors import ModelError, UsageError, listing, summary
from fnopt.graph.functions import inlinable_functions
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import Node
from fnopt.graph.operators import LAST_RUNNABLE_OPSET, NEWEST_RUNTIME_OPSET
from fnopt.graph.pack import pack
from fnopt.graph.unpack import FIRST_IR_WITH_DEFAULTS, Unit
from fnopt.model.skeleton import Skeleton
from fnopt.model.stowage import names_used_in_training
from fnopt.model.walk import Contents, Parts

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_HIDDEN = "fnopt.hidden"
"""A domain that keeps the converter away from a node."""
_NEEDS_MENDING = (*_SOFTMAXES, "Pad", "Clip", "Resize")


def raise_opset(
    model: ir.Model, opset: int, control_rets: Collection[str], notes: list[str], *, exact: bool
) -> ir.Model:
    current, newest = model.opset_imports.get("", opset), onnx.defs.onnx_opset_version()
    if not (isinstance(opset, int) and current <= opset <= newest):
        raise UsageError(f"the opset can be raised from the model's {current} up to {newest}, but not set to {opset!r}")
    opset = opset if exact else _runnable_opset(model, current, opset, notes)
    if opset == current:
        return model
    try:
        if model.functions:
            _inline(model, control_rets)
        if names_used_in_training(model):
            raise ModelError("it has training info")
        old_nodes = _nodes_to_mend(model) if current < 13 else {}
        skeleton = Skeleton.of(model)
        _convert(skeleton.proto, opset, old_nodes)
        converted = skeleton.to_model()
        for node in Contents(converted).nodes if old_nodes else ():
            if node.outputs and (old := old_nodes.get(node.outputs[0].name)):
                _mend(node, old, current, opset)
    except (
        ModelError,
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        reason = error if isinstance(error, ModelError) else summary(error).rpartition("failed: ")[2]
        raise ModelError(f"the model cannot be raised from opset {current} to {opset}: {reason}") from error
    return converted


def _runnable_opset(model: ir.Model, current: int, wanted: int, notes: list[str]) -> int:
    """The opset nearest to `wanted` at which a model that runs in ONNX Runtime goes on running there."""
    limits = {
        op: LAST_RUNNABLE_OPSET[op] for node in Contents(model).nodes if (op := node.op_type) in LAST_RUNNABLE_OPSET
    }
    limits["any model"] = NEWEST_RUNTIME_OPSET
    culprit = min(limits, key=limits.__getitem__)
    if not current <= limits[culprit] < wanted:
        return wanted
    notes.append(
        f"The opset is {limits[culprit]}, not {wanted}: ONNX Runtime cannot run {culprit} in a later one. "
        "For another runtime, add --exact-opset."
    )
    return limits[culprit]


def _inline(model: ir.Model, control_rets: Collection[str]) -> None:
    """The converter would drop the functions and keep their calls."""
    unit = Unit(model.graph, inline=inlinable_functions(model), control_nodes=control_rets)
    model.graph = pack(unit)
    if left := {node.op_type for node in model.graph.all_nodes() if node.op_identifier() in model.functions}:
        raise ModelError(f"its functions {listing(sorted(left))} cannot be inlined")
    model.functions.clear()
    model.ir_version = max(model.ir_version, 4)


def _nodes_to_mend(model: ir.Model) -> dict[str | None, Node]:
    """By the name of their first output, with their shapes and types derived."""
    unit = Unit(model.graph)
    inference = Inference(unit)
    inference.bind_inputs()
    inference.infer_graph(unit.graph)
    nodes = {node.output.name: node for node in unit.graph.walk() if node.op in _NEEDS_MENDING}
    if unit.opset < 9 and any(node.op_type == "Scan" for node in unit.graph.walk()):
        raise ModelError("Scan lost its batch axis in opset 9")
    return nodes


def _convert(proto: onnx.ModelProto, opset: int, old_nodes: dict[str | None, Node]) -> None:
    """Take only the nodes and their new constants from the converter, which drops much else."""
    bare = onnx.ModelProto()
    bare.CopyFrom(proto)
    bare.opset_import.add(domain=_HIDDEN, version=1)
    for graph in Parts(bare).graphs:
        graph.ClearField("value_info")  # it would believe them
        for node in graph.node if old_nodes else ():
            old = old_nodes.get(node.output[0]) if node.op_type in _NEEDS_MENDING else None
            if old and _would_be_mistyped(old, opset):
                node.domain = _HIDDEN
            elif old and old.op in _SOFTMAXES and _is_on_last_axis(old):
                node.ClearField("attribute")
                node.attribute.append(onnx.helper.make_attribute("axis", -1))  # which it leaves as one node
    converted = onnx.version_converter.convert_version(bare, opset)
    for original, graph in zip(Parts(proto).graphs, Parts(converted).graphs, strict=True):
        names = {tensor.name for tensor in original.initializer}
        added = [tensor for tensor in graph.initializer if tensor.name not in names]
        for field in ("input", "output", "initializer", "value_info", "quantization_annotation", "metadata_props"):
            graph.ClearField(field)
            getattr(graph, field).extend(getattr(original, field))
        graph.initializer.extend(added)
    proto.graph.CopyFrom(converted.graph)
    if proto.ir_version < FIRST_IR_WITH_DEFAULTS:  # its constants would become defaults
        constants = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in constants]
        proto.graph.ClearField("input")
        proto.graph.input.extend(inputs)
    (standard,) = (entry for entry in proto.opset_import if not entry.domain)
    standard.version = opset
    proto.ir_version = max(proto.ir_version, FIRST_IR_WITH_DEFAULTS, onnx.helper.find_min_ir_version_for([standard]))


def _would_be_mistyped(node: Node, opset: int) -> bool:
    """The converter makes float32 inputs of these attributes, whatever the data's type."""
    had_attributes = node.op in ("Pad", "Clip") and node.signature is not None and node.signature.since < 11 <= opset
    return had_attributes and node.inputs[0].dtype not in (None, ir.DataType.FLOAT)


def _is_on_last_axis(node: Node) -> bool:
    return node.attrs["axis"] in (-1, (node.inputs[0].rank or 0) - 1)


def _mend(node: ir.Node, old: Node, before: int, after: int) -> None:
    if old.op in _SOFTMAXES and node.op_type == "Reshape" and after >= 14:
        node.attributes.add(ir.AttrInt64("allowzero", 1))  # it restores a shape, in which a zero is a zero
    elif node.domain == _HIDDEN:
        node.domain = ""
        node.resize_inputs(3)
        for index, name in enumerate(("pads", "value") if old.op == "Pad" else ("min", "max"), start=1):
            node.attributes.pop(name, None)
            with np.errstate(over="ignore"):
                array = np.array(
                    old.attrs[name], np.int64 if name == "pads" else (old.output.dtype or ir.DataType.FLOAT).numpy()
                )
            constant = ir.node("Constant", [], {"value": ir.tensor(array)})
            constant.outputs[0].name = f"{old.output.name}/{name}"
            node.prepend(constant)
            node.replace_input_with(index, constant.outputs[0])
    elif old.op == "Resize" and before == 10 and old.attrs["mode"] == "nearest":
        # Opset 10 rounds down where it enlarges, and up where it shrinks.
        scales = None if old.inputs[1].tensor is None else old.inputs[1].array()
        if scales is None or scales.min() < 1 < scales.max():
            raise ModelError(f"no later Resize rounds as the node for {old.output.name!r} does")
        node.attributes.add(ir.AttrString("nearest_mode", "ceil" if scales.min() < 1 else "floor"))
