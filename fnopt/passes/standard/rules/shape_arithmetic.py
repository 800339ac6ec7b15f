"""Rules that simplify the arithmetic that exporters do on shapes."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from fnopt.graph.dims import positive, static
from fnopt.graph.inference.items import ITEM_RULES
from fnopt.graph.nodes import Node, Value
from fnopt.graph.sizes import is_size
from fnopt.rewrite.building import reshaped, size_vector
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule

_DEEPEST_SEARCH = 24


class _ComputedSizes(dict[Hashable, Value]):
    """The value that was last seen with each type, shape and list of elements."""


class _EarlierWithSameShape(dict[Value, Value]):
    """For a value that was measured, the earlier one that is measured in its place."""


@rule(*ITEM_RULES)
def fold_known_sizes(node: Node, rewriter: Rewriter) -> Value | None:
    """A size that is the same on every input is a constant"""
    value = node.outputs[0]
    if value.items is None or value.dtype is None or (numbers := static(value.items)) is None:
        return None
    return rewriter.constants.of_ints(numbers, value.dtype, value.shape)


@rule(*ITEM_RULES)
def reuse_sizes(node: Node, rewriter: Rewriter) -> Value | None:
    """Sizes that are provably equal are computed once"""
    value = node.outputs[0]
    if value.items is None:
        return None
    key = value.dtype, value.shape, value.items
    for operand in node.inputs:
        if (operand.dtype, operand.shape, operand.items) == key:
            return operand
    computed = rewriter.state(_ComputedSizes)
    earlier = computed.get(key)
    source = earlier and earlier.producer
    if earlier and source and source.alive and (earlier.dtype, earlier.shape, earlier.items) == key:
        # Only what comes strictly earlier is sure not to depend on this node.
        if source.position < node.position and source.graph.encloses(node.graph):
            return earlier
        if source.position == node.position:
            return None
    computed[key] = value
    return None


@rule("Shape", "Size")
def measure_earlier(node: Node, rewriter: Rewriter) -> Value | None:
    """shape(f(x)) = shape(x), where f keeps the shape; a needless reader of f(x) would stop fusions"""
    measured, earlier = node.inputs[0], rewriter.state(_EarlierWithSameShape)
    source = best = measured
    while source.shape is not None and (producer := source.producer) is not None and producer.graph is node.graph:
        options = (earlier.get(source), *producer.inputs)
        same = [v for v in options if v and v.uses and (v.shape, v.dtype) == (measured.shape, measured.dtype)]
        if not same:
            break
        source = min(same, key=lambda value: value.producer.position if value.producer else 0)
        if len(source.uses) > 1 or source.producer is None:  # one more reader does no harm there
            best = source
    if best is measured:
        return None
    earlier[measured] = best
    return rewriter.like(node, best)


@rule(*ITEM_RULES, stage=Stage.REGROUP, must_shrink=True)
def rebuild_sizes(node: Node, rewriter: Rewriter) -> Value | None:
    """A list of sizes is read straight off a shape, or put together in one step"""
    value = node.outputs[0]
    if not value.items or value.dtype != ir.DataType.INT64 or value.shape is None or not all(map(is_size, value.items)):
        return None
    sources = _sources(node)
    measured = [source.inputs[0] for source in sources if source.op == "Shape"]
    computed = [operand for source in sources for operand in source.inputs if operand.dtype == value.dtype]
    vector = size_vector(rewriter, value.items, measured, computed)
    return None if vector is None else reshaped(rewriter, vector, value.shape)


@rule("Reshape", stage=Stage.REGROUP)
def guard_reshape_target(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """reshape(x, [0, n]) = reshape(x, [shape(x)[0], n]), where ONNX Runtime would put -1 for n, and fail on an empty x

    Its ReshapeFusion writes 0 for each Unsqueeze(Gather(Shape)) in a concatenated target, and -1 for the one computed
    size that is left. It leaves a target alone that has two sizes in any other spelling.
    """
    concat = node.input(1).only_from("Concat")
    target = concat and concat.output.items
    if concat is None or not target or -1 in target or concat.graph is not node.graph:
        return None
    computed = [value for value in concat.inputs if value.tensor is None]
    if any(value.shape != (1,) for value in computed):
        return None
    if len(computed) > 1:
        return {value: listed for value in computed if (listed := _gathered_as_list(value, rewriter))}
    dims = node.inputs[0].shape
    if not computed or node.attrs.get("allowzero") or 0 not in target:
        return None
    for axis, size in enumerate(target):
        # A size that is known to be 0 would be folded back into the target.
        if size == 0 and (dims is None or (axis < len(dims) and dims[axis] != 0 and not positive(dims[axis]))):
            copy = rewriter.add("Gather", rewriter.add("Shape", node.inputs[0]), indices=[axis])
            pieces = (
                copy if place == axis else rewriter.constants.of_ints([item]) if isinstance(item, int) else computed[0]
                for place, item in enumerate(target)
            )
            return {concat.output: rewriter.add("Concat", *pieces, axis=0)}
    return None


def _gathered_as_list(size: Value, rewriter: Rewriter) -> Value | None:
    """Build shape[[i]] in place of unsqueeze(shape[i]), if that size may be zero."""
    lift = size.made_by("Unsqueeze")
    pick = lift and lift.graph is rewriter.graph and lift.inputs[0].made_by("Gather")
    if not pick or not pick.inputs[0].made_by("Shape") or (size.items and positive(size.items[0])):
        return None
    indices = pick.ints("indices")
    return rewriter.add("Gather", pick.inputs[0], indices=indices) if indices else None


def _sources(node: Node) -> list[Node]:
    """Return `node` and the nearest nodes that compute its sizes."""
    nodes = [node]
    for source in nodes:
        if source.op != "Shape" and len(nodes) < _DEEPEST_SEARCH:
            nodes += (value.producer for value in source.inputs if value.producer and value.items is not None)
    return nodes
