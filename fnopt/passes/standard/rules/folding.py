"""Constant folding: computing ahead of time what does not depend on the inputs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import static
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.kernels import find_kernel
from fnopt.kernels.table import Kernel
from fnopt.limits import MOST_FOLDED_BYTES
from fnopt.model.weights import LARGE, Array, byte_size
from fnopt.passes.standard.exactness import has_one_right_result
from fnopt.passes.standard.foldable import FOLDABLE, is_defined_on, is_defined_on_any_data, is_foldable
from fnopt.rewrite.matching import operation_key
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule
from fnopt.runtime.ort.float16_chains import chain_operand, chain_result, is_in_a_chain

_MOST_SLICES = 16


@dataclass
class _Folded:
    """What has been folded in one graph."""

    results: dict[Hashable, list[Value]] = field(default_factory=dict)
    """By operation and operands, so that a later twin of a node gets the same constants rather than copies."""
    constants: dict[Value, Value] = field(default_factory=dict)
    """The constant for each folded value. If the budget has refused it, a later node may yet make it small."""
    unrounded: dict[Value, Array] = field(default_factory=dict)
    """The float32 data from which a float16 constant was rounded."""
    nbytes: int = 0


@rule(*FOLDABLE)
def fold_constants(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """f(constants) = a constant, where the file does not grow by it"""
    known = rewriter.state(_Folded)
    if node.inputs[0].tensor is None and node.inputs[0] not in known.constants:
        return None
    folded: dict[Value, Value] = {}
    for sibling in _sharing_one_weight(node):
        operands = tuple(known.constants.get(value, value) for value in sibling.inputs)
        if not all(value.tensor is not None or value is ABSENT for value in operands):
            return None
        key = sibling.op, operands, operation_key(sibling)
        if key not in known.results:
            known.results[key] = _fold(sibling, operands, rewriter)
        folded.update(zip(sibling.outputs, known.results[key], strict=False))
    known.constants.update(folded)
    return folded


def _sharing_one_weight(node: Node) -> Sequence[Node]:
    """Return the nodes to fold together: all the slices of one weight, as each alone would add to the file."""
    source = node.inputs[0]
    if node.op not in ("Slice", "Gather") or len(source.uses) > _MOST_SLICES or source.nbytes < LARGE:
        return [node]
    readers = [reader for reader, _ in source.uses]
    are_alike = all(r.op == node.op and r.inferred >= 0 and all(v.tensor for v in r.inputs) for r in readers)
    return readers if are_alike else [node]


def _fold(node: Node, operands: Sequence[Value], rewriter: Rewriter) -> list[Value]:
    """Return a constant for each output, or an empty list if the node is not to be folded."""
    dtype, dims = node.output.dtype, static(node.output.shape)
    bound = _loose_bound(node, operands) if dims is None else dims
    if dtype is None or bound is None or not is_foldable(node, operands[0]):
        return []
    if rewriter.exact and not has_one_right_result(node):
        return []
    is_turn = node.op == "Transpose" and tuple(node.attrs.get("perm") or (1, 0)) == (1, 0)
    if is_turn and operands[0].nbytes >= LARGE and (turned := rewriter.constants.transposed(operands[0])):
        return [turned]
    kernel = find_kernel(node.op, rewriter.opset, node.attrs, len(node.outputs))
    read, produced = sum(value.nbytes for value in operands), byte_size(dtype, bound)
    spent = rewriter.state(_Folded).nbytes + produced
    is_weights = produced <= read and all(value.tensor is not None or value is ABSENT for value in node.inputs)
    may_wait = read + produced >= LARGE and is_defined_on_any_data(node)
    if not (may_wait and is_weights):
        if max(read + produced, spent) > MOST_FOLDED_BYTES:
            return []
        rewriter.state(_Folded).nbytes = spent
    if may_wait:
        return [_deferred(node.outputs, index, kernel, operands, rewriter) for index in range(len(node.outputs))]
    return _evaluate(node, kernel, operands, rewriter)


def _deferred(outputs: list[Value], index: int, kernel: Kernel, operands: Sequence[Value], rewriter: Rewriter) -> Value:
    dtype, dims = outputs[index].dtype, static(outputs[index].shape) or ()
    assert dtype is not None
    return rewriter.constants.computed(lambda *arrays: kernel(*arrays)[index], operands, dtype, dims)


def _evaluate(node: Node, kernel: Kernel, operands: Sequence[Value], rewriter: Rewriter) -> list[Value]:
    arrays = [None if value is ABSENT else _operand(value, node, rewriter) for value in operands]
    try:
        with np.errstate(all="ignore"):
            results = kernel(*arrays) if is_defined_on(node, [a for a in arrays if a is not None]) else []
    except Exception:  # the node would fail at run time too, if it is ever run
        return []
    pairs = list(zip(node.outputs, results, strict=False))
    if len(pairs) < len(node.outputs) or any(not v.dtype or static(v.shape) not in (None, a.shape) for v, a in pairs):
        return []
    return [_result(array, value, rewriter) for value, array in pairs]


def _operand(value: Value, node: Node, rewriter: Rewriter) -> Array:
    """Return an operand's data, unrounded in float32 within a chain of float16 arithmetic, as runtimes keep it."""
    if not is_in_a_chain(node):
        return value.array()
    return chain_operand(rewriter.state(_Folded).unrounded.get(value, value.array()))


def _result(array: Array, output: Value, rewriter: Rewriter) -> Value:
    if output.dtype != ir.DataType.FLOAT16 or array.dtype != np.float32:
        return rewriter.constants.of_array(array, output.dtype)
    rounded = chain_result(array)
    if np.array_equal(rounded, array, equal_nan=True):
        return rewriter.constants.of_array(rounded)
    constant = rewriter.constants.of_tensor(ir.Tensor(rounded), shared=False)
    rewriter.state(_Folded).unrounded[constant] = array
    return constant


def _loose_bound(node: Node, operands: Sequence[Value]) -> tuple[int, ...] | None:
    """Return an upper bound on the shape of a result whose size depends on the data."""
    if node.op == "NonZero" and (dims := static(operands[0].shape)):
        return len(dims), *dims
    if node.op == "Range" and None not in (scalars := [value.scalar() for value in operands]) and scalars[2]:
        count = abs((scalars[1] - scalars[0]) / scalars[2])
        return (math.ceil(count),) if math.isfinite(count) else None
    return None
