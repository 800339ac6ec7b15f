"""Raising and lowering a model's opset. docs/opsets.md says what each step does."""

from __future__ import annotations

from collections.abc import Collection

import onnx
import onnx_ir as ir

from fnopt.edits.analysis import analyze
from fnopt.edits.opset import functions, steps  # noqa: F401 (the steps fill the table)
from fnopt.edits.opset.nodes import convert_nodes
from fnopt.edits.opset.table import Step, conversions
from fnopt.errors import ModelError, UsageError
from fnopt.graph.analysis import working_graph
from fnopt.graph.from_ir import FIRST_IR_WITH_DEFAULTS
from fnopt.graph.to_ir import to_ir
from fnopt.model.extra_fields import EXTRA_FIELDS, messages
from fnopt.model.walk import Contents
from fnopt.runtime.ort.support import LAST_RUNNABLE_OPSET, LAST_RUNNABLE_OPSET_BY_TYPE, NEWEST_OPSET

_OLDEST_TARGET = 11


def convert_opset(
    model: ir.Model, opset: int, control_rets: Collection[str], notes: list[str], *, exact: bool
) -> ir.Model:
    """Convert `model` in place. Unless `exact`, raise it no further than ONNX Runtime runs it."""
    imports = (model.opset_imports, *(function.opset_imports for function in model.functions.values()))
    current = next((each[""] for each in imports if "" in each), opset)
    oldest, newest = min(current, _OLDEST_TARGET) if isinstance(current, int) else 1, onnx.defs.onnx_opset_version()
    if not (isinstance(opset, int) and oldest <= opset <= newest):
        raise UsageError(
            f"the model's opset {current} can be set to one from {oldest} to {newest}, but not to {opset!r}"
        )
    opset = opset if exact else _runnable_opset(model, current, opset, notes)
    if opset == current:
        return model
    try:
        _convert(model, current, opset, control_rets)
    except ModelError as error:
        verb = "raised" if opset > current else "lowered"
        raise ModelError(f"the model cannot be {verb} from opset {current} to {opset}: {error}") from error
    model.opset_imports[""] = opset
    opsets = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items() if opset < current or not each[0]]
    least = max(FIRST_IR_WITH_DEFAULTS, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    # A tool that needs an old opset also refuses a new version of the file format.
    is_plain = not (model.functions or model.device_configurations or EXTRA_FIELDS in model.metadata_props)
    model.ir_version = least if opset < current and is_plain else max(model.ir_version, least)
    return model


def _runnable_opset(model: ir.Model, current: int, wanted: int, notes: list[str]) -> int:
    """Return the opset nearest to `wanted` in which ONNX Runtime can still run the model."""
    operators = {node.op_type for node in Contents(model).nodes if not node.domain}
    limits = {op: LAST_RUNNABLE_OPSET[op] for op in sorted(operators & LAST_RUNNABLE_OPSET.keys())}
    limits |= _limits_by_type(model, operators)
    limits["any model"] = NEWEST_OPSET
    culprit = min((op for op in limits if current <= limits[op] < wanted), key=limits.__getitem__, default=None)
    if culprit is None:
        return wanted
    notes.append(
        f"The opset is {limits[culprit]}, not {wanted}: ONNX Runtime cannot run {culprit} in a later one. "
        "For another runtime, add --exact-opset."
    )
    return limits[culprit]


def _limits_by_type(model: ir.Model, operators: set[str]) -> dict[str, int]:
    """Return the last runnable opset of operators on particular types. Types are derived only if the model has one."""
    types = {value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())}
    if not any(op in operators and dtype in types for op, dtype in LAST_RUNNABLE_OPSET_BY_TYPE):
        return {}
    found = {(node.op, node.output.dtype) for node in analyze(model).working.graph.walk() if node.op}
    return {
        f"{op} on {dtype.numpy()}": last
        for (op, dtype), last in LAST_RUNNABLE_OPSET_BY_TYPE.items()
        if (op, dtype) in found
    }


def _convert(model: ir.Model, current: int, target: int, control_rets: Collection[str]) -> None:
    is_trained = _check_training_graphs(model, current, target)
    functions.move_out_of_the_way(model, current, target)
    own = _steps(model.graph, current, target)
    inner = [each for body in model.functions.values() for each in _steps(body.graph, current, target)]
    with_shapes = any(each.needs_shapes for each in own + inner)
    must_inline = with_shapes or any(functions.depends_on_calls(body, target) for body in model.functions.values())
    if own or must_inline or model.ir_version < FIRST_IR_WITH_DEFAULTS:
        model.opset_imports.setdefault("", current)
        working = working_graph(model, "rewrite", inline=must_inline, control_nodes=control_rets)
        convert_nodes(working, target, with_shapes=with_shapes)
        model.graph = to_ir(working)
    if must_inline and not is_trained:  # a training step may call any function
        functions.remove_uncalled(model)
    functions.bind_attributes_of_calls(model, target)
    functions.convert_bodies(model, target)


def _steps(graph: ir.Graph, current: int, target: int) -> list[Step]:
    source = graph.opset_imports.get("", current)
    operators = {node.op_type for node in graph.all_nodes() if not node.domain}
    return [each for op in operators for each in conversions(op, source, target)]


def _check_training_graphs(model: ir.Model, current: int, target: int) -> bool:
    """Tell whether the model has training graphs. Raise ModelError if they need converting, which fnopt cannot do."""
    extra = onnx.ModelProto.FromString(bytes.fromhex(model.metadata_props.get(EXTRA_FIELDS, "")))
    for node in messages(extra):
        if isinstance(node, onnx.NodeProto) and not node.domain and conversions(node.op_type, current, target):
            raise ModelError(f"its training info has a {node.op_type} node, and fnopt does not convert training info")
    return bool(extra.training_info)
