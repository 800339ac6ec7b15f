"""Decomposed scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import Dim, Shape, positive, static
from fnopt.graph.inference.layout import permutation
from fnopt.graph.nodes import Node, Value
from fnopt.passes.standard.finiteness import is_finite, is_poisoned_with
from fnopt.passes.standard.masks import attention_mask
from fnopt.rewrite.building import repeated, reshaped, size_vector, transposed
from fnopt.rewrite.matching import SWAP_HEADS, both_orders, unscaled
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.support import FUSED_TYPES

_FREE_SETTINGS = ("scale", "softcap", "softmax_precision")
"""The attributes of Attention that do not depend on the positions of the keys."""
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
    softmax_precision: int | None
    """The element type of the softmax, if that is wider than the operands'."""


@rule("MatMul", stage=Stage.FUSE, rounds=True)
def fuse_attention(node: Node, rewriter: Rewriter) -> Value | None:
    """softmax(q @ transpose(k) * scale + mask) @ v = attention(q, k, v, mask)"""
    found = _match(node)
    if found is None:
        return None
    if not _nan_rows_agree(found, rewriter):
        rewriter.decline("it zeroes rows of NaN that Attention would keep, as a mask or a key may not be finite")
        return None
    if not _has_plain_shapes(found, node.output):
        if rewriter.has("Attention") and not rewriter.working.promises.one_size_per_name:
            rewriter.advice[node] = _UNPROVEN
        remedy = None if rewriter.working.promises.one_size_per_name else "--option trust_names=true, or --input-shape"
        rewriter.decline("the sizes of the query, the key, the value and the mask are not provably equal", remedy)
        return None
    rewriter.advice.pop(node, None)
    if node.output.rank == 3 and not all(map(positive, found.scores)):  # A guard would add more nodes than this saves.
        rewriter.decline("ONNX Runtime's Attention refuses an empty input", "--option nonempty=true")
        return None
    rewriter.require("Attention")
    key, (batch, *_, length, kv_length) = _key(found.transposed_key, rewriter), found.scores
    heads: dict[str, Dim]
    if node.output.rank == 3:  # The heads are part of the batch.
        operands, heads = [found.query, key, found.value], {"q_num_heads": 1, "kv_num_heads": 1}
    else:
        operands, heads = _with_heads_merged([found.query, *_shared_heads(key, found.value, rewriter)], rewriter)
    if found.masks:
        if (mask := _mask(found, operands, rewriter)) is None:
            return None
        operands.append(mask)
    attrs = {**heads, "scale": found.scale, "softmax_precision": found.softmax_precision}
    result = _unless_empty(operands, attrs, (batch, length, kv_length), rewriter)
    if result is not None and result.made_by("If"):
        rewriter.advice[node] = _GUARDED
    return result if result is None or result.rank == node.output.rank else _like(node.output, result, rewriter)


@rule("Attention", stage=Stage.FUSE, rounds=True)
def attend_over_cache(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """attention(q, concat(past_k, k), concat(past_v, v)) = attention(q, k, v, past_k, past_v), which joins them too"""
    assert node.signature is not None
    settings = {name: value for name, value in node.attrs.items() if name not in _FREE_SETTINGS}
    if node.output.rank != 4 or len(node.outputs) > 1 or len(node.inputs) > 4:
        return None
    keys, values = (_cache_join(value, node) for value in node.inputs[1:3])
    if not (keys and values and settings.items() <= node.signature.defaults.items()) or keys is values:
        return None
    lengths = [[(part.shape or ())[2] for part in join.inputs] for join in (keys, values)]
    if lengths[0] != lengths[1] or not all(map(positive, lengths[0])):
        return None
    operands, heads = _with_heads_merged([node.inputs[0], keys.inputs[1], values.inputs[1]], rewriter)
    inputs = [*operands, node.input(3), keys.inputs[0], values.inputs[0]]
    attended, *joined = rewriter.add_node("Attention", inputs, 3, node.attrs | heads).outputs
    result = _like(node.output, attended, rewriter) if heads else attended
    return result and {node.output: result, keys.output: joined[0], values.output: joined[1]}


def _cache_join(value: Value, attention: Node) -> Node | None:
    """Return the Concat that appends to a cache, if only the attention and the graph's outputs read its result."""
    join = value.made_by("Concat")
    if join is None or join.graph is not attention.graph or join.attrs["axis"] not in (2, -2):
        return None
    is_plain = [part.rank for part in join.inputs] == [4, 4]
    return join if is_plain and all(reader in (attention, join.graph.result) for reader, _ in value.uses) else None


def _with_heads_merged(operands: list[Value], rewriter: Rewriter) -> tuple[list[Value], dict[str, Dim]]:
    """Return the operands from before their heads were split, with the counts of heads, if all three have that form."""
    merged = [result for value in operands if (result := _with_merged_heads(value, rewriter))]
    heads, kv_heads = ((value.shape or ())[1] for value in operands[:2])
    is_known = len(merged) == 3 and isinstance(heads, int) and isinstance(kv_heads, int)
    return (merged, {"q_num_heads": heads, "kv_num_heads": kv_heads}) if is_known else (operands, {})


def _like(by_head: Value, merged: Value, rewriter: Rewriter) -> Value | None:
    """Split the heads of a result, so that it has the shape of `by_head`."""
    batch, heads, length, size = by_head.shape or ()
    result = reshaped(rewriter, merged, (batch, length, heads, size))
    return result and transposed(rewriter, result, SWAP_HEADS)


def _mask(found: _Attention, holders: list[Value], rewriter: Rewriter) -> Value | None:
    is_by_row = len(found.scores) == 3  # Attention would take the first of three axes for the heads.
    masks = [rewriter.add("Unsqueeze", m, axes=[1]) if is_by_row and m.rank == 3 else m for m in found.masks]
    return attention_mask(masks, found.scores[-2:], holders, rewriter, keeps_nan=not found.zeroes_nan)


def _match(node: Node) -> _Attention | None:
    weights, value = node.inputs
    narrowing = weights.only_from("Cast") if weights.dtype == ir.DataType.FLOAT16 else None
    weights = narrowing.inputs[0] if narrowing else weights
    guard = weights.only_from("Where")
    if guard is not None:
        test, zero, weights = guard.inputs
        check = test.only_from("IsNaN")
        if check is None or check.inputs[0] is not weights or zero.scalar() != 0 or len(weights.uses) != 2:
            return None
    softmax = weights.made_by("Softmax") if guard else weights.only_from("Softmax")
    if softmax is None or weights.shape is None or weights.rank not in (3, 4) or weights.dtype not in FUSED_TYPES:
        return None
    widening = softmax.inputs[0].only_from("Cast") if narrowing else None
    logits = (widening or softmax).inputs[0]
    if softmax.attrs["axis"] not in (-1, len(weights.shape) - 1) or logits.dtype != value.dtype:
        return None
    for scores, masks in _unmasked(logits, depth=2):
        product, scale = unscaled(scores)
        if (inner := product.only_from("MatMul")) is not None:
            (query, query_scale), (key, key_scale) = map(unscaled, inner.inputs)
            scale *= query_scale * key_scale
            precision = int(weights.dtype) if widening else None
            found = _Attention(query, key, value, scale, masks, weights.shape, guard is not None, precision)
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
    shapes = found.query.shape, found.transposed_key.shape, found.value.shape, found.scores
    if any(dims is None or len(dims) != output.rank for dims in shapes):
        return False
    query, key, value, scores = (dims if len(dims) == 4 else (dims[0], 1, *dims[1:]) for dims in filter(None, shapes))
    if scores != (*query[:3], value[2]):  # a mask widens them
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
    inner, rank = transposed_key.made_by("Transpose"), transposed_key.rank or 0
    order, swap_last = inner and permutation(inner), (*range(rank - 2), rank - 1, rank - 2)
    if inner is None or order is None:
        return transposed(rewriter, transposed_key, swap_last)
    return transposed(rewriter, inner.inputs[0], [order[axis] for axis in swap_last])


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


def _unless_empty(operands: list[Value], attrs: Mapping[str, object], sizes: Shape, rewriter: Rewriter) -> Value | None:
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
