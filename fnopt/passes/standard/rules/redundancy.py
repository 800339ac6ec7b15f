"""Rules that remove nodes which do nothing, or which repeat another node."""

from __future__ import annotations

from collections.abc import Hashable

from fnopt.graph.inference.layout import pad_amounts, slice_ranges
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.operators import COMMUTATIVE, RANDOM, VIEWS
from fnopt.rewrite.matching import operation_key, uniform
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule


class _SeenNodes(dict[Hashable, dict[Hashable, Node]]):
    """The nodes seen so far: by their graph, operator and inputs, and then by their attributes."""


@rule("Identity", "Concat", "Sum", "Max", "Min", "Mean", "Split")
def remove_copy(node: Node, rewriter: Rewriter) -> Value | None:
    """identity(x) = x, and so is the sum, the concatenation or the split of one thing"""
    is_alone = len(node.outputs if node.op == "Split" else node.inputs) == 1
    return node.inputs[0] if is_alone else None


@rule("Dropout")
def remove_dropout(node: Node, rewriter: Rewriter) -> Value | None:
    """dropout(x) = x, outside training"""
    training = node.operand("training_mode")
    if (training is not ABSENT and training.items != (0,)) or any(mask.uses for mask in node.outputs[1:]):
        return None
    return node.inputs[0]


@rule(*VIEWS, "Expand", "Tile", "Slice", "Pad")
def remove_same_shape(node: Node, rewriter: Rewriter) -> Value | None:
    """reshape(x, shape(x)) = x, and likewise for whatever only cuts or adds"""
    source = node.inputs[0]
    if source.shape is None or source.shape != node.output.shape:
        return None
    if node.op == "Slice":
        ranges = slice_ranges(node)
        if ranges is None or any(step < 0 and source.shape[axis] != 1 for axis, (_, _, step) in ranges.items()):
            return None
    # A Pad may add on one side what it cuts on the other.
    return source if node.op != "Pad" or set(pad_amounts(node) or ()) == {(0, 0)} else None


@rule("Resize", "Upsample")
def remove_resize(node: Node, rewriter: Rewriter) -> Value | None:
    """resize(x, scale 1) = x"""
    source, mode = node.inputs[0], node.attrs.get("coordinate_transformation_mode", "asymmetric")
    if source.shape is None or source.shape != node.output.shape or mode.startswith("tf_"):
        return None
    scales = set(node.attrs.get("scales", ())) or {uniform(node.operand("scales"), rewriter)}
    return source if node.dims("sizes") or scales == {1} else None


@rule()
def merge_common_subexpressions(node: Node, rewriter: Rewriter) -> list[Value] | None:
    """f(x) = f(x), unless f draws random numbers, or is a quantizer of which TensorRT needs one for each reader"""
    if node.op in RANDOM or node.op in ("QuantizeLinear", "DequantizeLinear") or node.bodies:
        return None
    inputs, seen = tuple(node.inputs), rewriter.state(_SeenNodes)
    key = node.op, frozenset(inputs) if node.op in COMMUTATIVE else inputs
    graph: Graph | None = node.graph
    sealed = node.graph.sealed_scope() if node.graph.owner else None
    while graph is not None:
        twins = seen.get((graph, key))
        if twins is not None and (twins.get(None) is not node or graph is not node.graph):
            twin = _find_twin(node, twins)
            if twin is not None and _can_stand_in(twin, node, rewriter):
                return rewriter.reuse(twin, before=node)
        graph = None if graph is sealed else graph.parent
    twins = seen.setdefault((node.graph, key), {None: node})
    if twins.get(None) is not node:
        twins[operation_key(node)] = node
    return None


def _find_twin(node: Node, twins: dict[Hashable, Node]) -> Node | None:
    # Most nodes are alone on their inputs, so the first one's attributes are looked at only when a second comes.
    if (first := twins.pop(None, None)) is not None:
        twins[operation_key(first)] = first
    return twins.get(operation_key(node))


def _can_stand_in(twin: Node, node: Node, rewriter: Rewriter) -> bool:
    has_same_inputs = twin.inputs == node.inputs or (node.op in COMMUTATIVE and twin.inputs == node.inputs[::-1])
    if twin is node or not (twin.alive and twin.op and has_same_inputs and twin.graph.encloses(node.graph)):
        return False
    # Returning one value under two names takes an Identity, which old opsets have for tensors only.
    readers = (reader for value in node.outputs if value.dtype is None for reader, _ in value.uses)
    return rewriter.opset >= 16 or not any(reader is reader.graph.result for reader in readers)
