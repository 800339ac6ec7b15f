"""Decomposed scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import Shape, positive, static
from fnopt.graph.inference.layout import permutation
from fnopt.graph.nodes import Node, Value
from fnopt.passes.standard.finiteness import is_finite, is_poisoned_with
from fnopt.passes.standard.masks import attention_mask
from fnopt.rewrite.building import repeated, reshaped, size_vector, transposed
from fnopt.rewrite.matching import SWAP_HEADS, both_orders, unscaled
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.support import FUSED_TYPES

_SWAP_LAST = (0, 1, 3, 2)
_UNPACK_HEADS = (2, 0, 3, 1, 4)
"""From [batch, sequence, 3, heads, size] to [3, batch, heads, sequence, size]."""
_UNPROVEN = (
    "Attention blocks left as they are because their sizes are not provably equal: {count}. "
    "If the inputs' dimensions of one name always have one size, --option trust_names=true may prove it."
)
_GUARDED = (
    "Attention nodes put inside an If because ONNX Runtime's refuses an empty input: {count}. "
    "If no input is ever empty, --option nonempty=true leaves the If out."
)


@dataclass
class _Attention:
    query: Value
    transposed_key: Value
    value: Value
    scale: float
    masks: list[Value]
    scores: Shape
    zeroes_nan: bool
    """Whether NaN weights are replaced by zero, as PyTorch does for rows that are masked with -inf throughout."""


@rule("MatMul", stage=Stage.FUSE, rounds=True)
def fuse_attention(node: Node, rewriter: Rewriter) -> Value | None:
    """softmax(q @ transpose(k) * scale + mask) @ v = attention(q, k, v, mask)"""
    found = _match(node)
    if found is None or not _nan_rows_agree(found, rewriter):
        return None
    if not _has_plain_shapes(found, node.output):
        if rewriter.has("Attention") and not rewriter.working.promises.one_size_per_name:
            rewriter.advice[node] = _UNPROVEN
        return None
    rewriter.advice.pop(node, None)
    rewriter.require("Attention")
    operands = [found.query, *_shared_heads(_key(found.transposed_key, rewriter), found.value, rewriter)]
    shapes = [value.shape or () for value in operands]
    (batch, heads, length, _), (_, kv_heads, kv_length, size) = shapes[0], shapes[2]
    merged = [result for value in operands if (result := _with_merged_heads(value, rewriter))]
    attrs = {"q_num_heads": heads, "kv_num_heads": kv_heads} if len(merged) == 3 else {}
    if attrs:
        operands = merged
    if found.masks:
        mask = attention_mask(found.masks, (length, kv_length), operands, rewriter, keeps_nan=not found.zeroes_nan)
        if mask is None:
            return None
        operands.append(mask)
    result = _unless_empty(operands, attrs | {"scale": found.scale}, (batch, length, kv_length), rewriter)
    if result is not None and result.made_by("If"):
        rewriter.advice[node] = _GUARDED
    if result is None or not attrs:
        return result
    result = reshaped(rewriter, result, (batch, length, heads, size))
    return result and transposed(rewriter, result, SWAP_HEADS)


def _match(node: Node) -> _Attention | None:
    weights, value = node.inputs
    guard = weights.only_from("Where")
    if guard is not None:
        test, zero, weights = guard.inputs
        check = test.only_from("IsNaN")
        if check is None or check.inputs[0] is not weights or zero.scalar() != 0 or len(weights.uses) != 2:
            return None
    softmax = weights.made_by("Softmax") if guard else weights.only_from("Softmax")
    if softmax is None or weights.rank != 4 or softmax.attrs["axis"] not in (-1, 3) or weights.dtype not in FUSED_TYPES:
        return None
    for scores, masks in _unmasked(softmax.inputs[0], depth=2):
        product, scale = unscaled(scores)
        if (inner := product.only_from("MatMul")) is not None and weights.shape:
            (query, query_scale), (key, key_scale) = map(unscaled, inner.inputs)
            scale *= query_scale * key_scale
            found = _Attention(query, key, value, scale, masks, weights.shape, guard is not None)
            return found if 1e-30 < scale < 1e30 else None
    return None


def _unmasked(scores: Value, depth: int) -> Iterator[tuple[Value, list[Value]]]:
    """Yield each way to read `scores` as some value plus masks and position biases."""
    yield scores, []
    if depth and (addition := scores.only_from("Add")):
        for rest, mask in both_orders(addition):
            for inner, masks in _unmasked(rest, depth - 1):
                yield inner, [*masks, mask]


def _has_plain_shapes(found: _Attention, output: Value) -> bool:
    """Check that the shapes suit Attention, which broadcasts less than MatMul: only one key and value over heads."""
    query, key, value = found.query.shape, found.transposed_key.shape, found.value.shape
    if not (query and key and value and len(query) == len(key) == len(value) == 4) or output.rank != 4:
        return False
    if found.scores != (*query[:3], value[2]):  # a mask widens them
        return False
    is_fixed = all(isinstance(dim, int) and dim > 0 for dim in (query[1], query[3], value[3]))
    return is_fixed and value[0] == query[0] and value[1] in (1, query[1]) and key == (*value[:2], query[3], value[2])


def _nan_rows_agree(found: _Attention, rewriter: Rewriter) -> bool:
    """Tell whether zeroing all NaN rows equals zeroing only the masked ones, as Attention does."""
    if not found.zeroes_nan:
        return True
    mask_is_clean = all(is_finite(mask, rewriter, also=-math.inf) for mask in found.masks)
    return mask_is_clean and is_poisoned_with(found.value, [found.query, found.transposed_key], rewriter)


def _key(transposed_key: Value, rewriter: Rewriter) -> Value:
    inner = transposed_key.made_by("Transpose")
    order = inner and permutation(inner)
    if inner is None or order is None:
        return transposed(rewriter, transposed_key, _SWAP_LAST)
    return transposed(rewriter, inner.inputs[0], [order[axis] for axis in _SWAP_LAST])


def _shared_heads(key: Value, value: Value, rewriter: Rewriter) -> tuple[Value, Value]:
    """Return the key and the value as they were before being repeated for grouped-query attention."""
    keys, values = repeated(key, rewriter), repeated(value, rewriter)
    return (keys[0], values[0]) if keys and values and keys[1:] == values[1:] and keys[1] == 1 else (key, value)


def _with_merged_heads(value: Value, rewriter: Rewriter) -> Value | None:
    pick = value.made_by("Gather")
    packed = pick and pick.inputs[0].made_by("Transpose")
    if pick and packed and permutation(packed) == _UNPACK_HEADS and pick.attrs["axis"] == 0:
        return _packed_part(packed.inputs[0], pick.inputs[1].scalar(), rewriter)
    swap = value.made_by("Transpose")
    if swap is None or permutation(swap) != SWAP_HEADS or (dims := swap.inputs[0].shape) is None:
        return None
    return reshaped(rewriter, swap.inputs[0], (dims[0], dims[1], dims[2] * dims[3]))


def _packed_part(packed: Value, index: int | None, rewriter: Rewriter) -> Value | None:
    """Take the query, key or value out of a single projection that computes all three."""
    inner = static((packed.shape or ())[2:])
    if index is None or not inner or packed.shape is None:
        return None
    width = inner[1] * inner[2]
    start = index % inner[0] * width
    flat = reshaped(rewriter, packed, (*packed.shape[:2], inner[0] * width))
    return flat and rewriter.add("Slice", flat, starts=[start], ends=[start + width], axes=[2])


def _unless_empty(operands: list[Value], attrs: dict[str, object], sizes: Shape, rewriter: Rewriter) -> Value | None:
    """Guard the Attention against an empty batch or sequence, which ONNX Runtime refuses, if one can occur."""
    query, key, value = operands[:3]
    if all(map(positive, sizes)):
        return rewriter.add("Attention", *operands, **attrs)
    doubtful = tuple(dict.fromkeys(size for size in sizes if not positive(size)))
    vector = size_vector(rewriter, doubtful, operands)
    if vector is None or key.shape != value.shape or query.dtype is None:  # the result must have the query's shape
        return None
    least = rewriter.add("ReduceMin", vector) if len(doubtful) > 1 else vector
    is_query_empty = set(doubtful) <= set(sizes[:2])
    zero = ir.tensor(np.zeros(1, query.dtype.numpy()))

    def zeros() -> Value:
        return query if is_query_empty else rewriter.add("ConstantOfShape", rewriter.add("Shape", query), value=zero)

    return rewriter.add(
        "If",
        rewriter.add("Cast", least, to=int(ir.DataType.BOOL)),
        then_branch=rewriter.branch(lambda: rewriter.add("Attention", *operands, **attrs)),
        else_branch=rewriter.branch(zeros),
    )
