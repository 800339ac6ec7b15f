"""Decomposed scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import Shape, positive
from fnopt.graph.inference.layout import permutation
from fnopt.graph.nodes import Node, Value
from fnopt.standard.building import reshaped, size_vector, transposed
from fnopt.standard.finiteness import is_finite, is_poisoned_with
from fnopt.standard.matching import FUSED_TYPES, both_orders, unscaled
from fnopt.standard.rewriter import Rewriter
from fnopt.standard.rule import Stage, rule
from fnopt.standard.rules.gathers import repeated
from fnopt.standard.rules.rotary import SWAP_HEADS

_SWAP_LAST = (0, 1, 3, 2)


@dataclass
class _Attention:
    query: Value
    transposed_key: Value
    value: Value
    scale: float
    mask: Value | None
    zeroes_nan: bool
    """Whether NaN weights are replaced by zero, as PyTorch does for rows that are masked with -inf throughout."""


@rule("MatMul", stage=Stage.FUSE, rounds=True)
def fuse_attention(node: Node, rewriter: Rewriter) -> Value | None:
    """softmax(q @ transpose(k) * scale + mask) @ v = attention(q, k, v, mask)"""
    found = _match(node)
    if found is None or not _has_plain_shapes(found, node.output) or not _nan_rows_agree(found, rewriter):
        return None
    rewriter.require("Attention")
    operands = [found.query, *_shared_heads(_key(found.transposed_key, rewriter), found.value)]
    shapes = [value.shape or () for value in operands]
    (batch, heads, length, _), (_, kv_heads, kv_length, size) = shapes[0], shapes[2]
    merged = [result for value in operands if (result := _with_merged_heads(value, rewriter))]
    attrs = {"q_num_heads": heads, "kv_num_heads": kv_heads} if len(merged) == 3 else {}
    if attrs:
        operands = merged
    if found.mask is not None:
        if (mask := _mask(found, (length, kv_length), operands, rewriter)) is None:
            return None
        operands.append(mask)
    result = _unless_empty(operands, attrs | {"scale": found.scale}, (batch, length, kv_length), rewriter)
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
    masking = softmax.inputs[0].only_from("Add")
    for scores, mask in both_orders(masking) if masking else [(softmax.inputs[0], None)]:
        product, scale = unscaled(scores)
        if (inner := product.only_from("MatMul")) is not None and product.shape == weights.shape:
            (query, query_scale), (key, key_scale) = map(unscaled, inner.inputs)
            scale *= query_scale * key_scale
            return _Attention(query, key, value, scale, mask, guard is not None) if 1e-30 < scale < 1e30 else None
    return None


def _has_plain_shapes(found: _Attention, output: Value) -> bool:
    """MatMul broadcasts the batch and the heads every way, and Attention only one key and value over all heads."""
    query, key, value = found.query.shape, found.transposed_key.shape, found.value.shape
    if not (query and key and value and len(query) == len(key) == len(value) == 4) or output.rank != 4:
        return False
    is_fixed = all(isinstance(dim, int) and dim > 0 for dim in (query[1], query[3], value[3]))
    return (
        is_fixed
        and key[:2] == value[:2]
        and key[0] == query[0]
        and key[1] in (1, query[1])
        and key[2:] == (query[3], value[2])
    )


def _nan_rows_agree(found: _Attention, rewriter: Rewriter) -> bool:
    """Attention zeroes only masked rows. Zeroing other NaN rows makes no difference if V has a NaN in any case."""
    if not found.zeroes_nan:
        return True
    mask_is_clean = found.mask is None or is_finite(found.mask, rewriter, also=-math.inf)
    return mask_is_clean and is_poisoned_with(found.value, [found.query, found.transposed_key], rewriter)


def _key(transposed_key: Value, rewriter: Rewriter) -> Value:
    inner = transposed_key.made_by("Transpose")
    order = inner and permutation(inner)
    if inner is None or order is None:
        return transposed(rewriter, transposed_key, _SWAP_LAST)
    return transposed(rewriter, inner.inputs[0], [order[axis] for axis in _SWAP_LAST])


def _shared_heads(key: Value, value: Value) -> tuple[Value, Value]:
    """Key and value before they were repeated for grouped-query attention."""
    keys, values = repeated(key), repeated(value)
    return (keys[0], values[0]) if keys and values and keys[1:] == values[1:] and keys[1] == 1 else (key, value)


def _with_merged_heads(value: Value, rewriter: Rewriter) -> Value | None:
    swap = value.made_by("Transpose")
    if swap is None or permutation(swap) != SWAP_HEADS or (dims := swap.inputs[0].shape) is None:
        return None
    return reshaped(rewriter, swap.inputs[0], (dims[0], dims[1], dims[2] * dims[3]))


def _mask(found: _Attention, lengths: Shape, holders: list[Value], rewriter: Rewriter) -> Value | None:
    """The mask in the form in which Attention does with it what adding it did."""
    mask = found.mask
    assert mask is not None and mask.dtype is not None
    if mask.shape is None:
        return None
    if not _leaves_each_row_open(mask):
        # ONNX Runtime gives zeros for a row that has the lowest float throughout, where adding it gave the mean of V.
        # One step toward zero is as absorbing, and keeps different numbers different.
        almost_one = np.nextafter(np.array(1, mask.dtype.numpy()), np.array(0, mask.dtype.numpy()))
        mask = rewriter.add("Mul", mask, rewriter.constants.of_array(almost_one))
        if not (found.zeroes_nan or is_finite(mask, rewriter)) and mask.rank:
            # For a row of -inf it gives zeros too, where adding it gave NaN. Subtracting the row's maximum from itself
            # brings the NaN back.
            top = rewriter.add("ReduceMax", mask, axes=[-1])
            mask = rewriter.add("Add", mask, rewriter.add("Sub", top, top))
    if mask.rank in (2, 4) and (mask.shape or ())[-2:] == lengths:
        return mask
    target = size_vector(rewriter, (1, 1, *lengths), holders)
    return target and rewriter.add("Expand", mask, target)


def _leaves_each_row_open(mask: Value) -> bool:
    if mask.tensor is None or mask.dtype is None or not mask.tensor.size:
        return False
    return bool((np.atleast_1d(mask.array()).max(-1) > mask.dtype.min).all())


def _unless_empty(operands: list[Value], attrs: dict[str, object], sizes: Shape, rewriter: Rewriter) -> Value | None:
    """ONNX Runtime's Attention refuses an empty batch or sequence, so it is kept from those that can occur."""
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
    return rewriter.add(
        "If",
        rewriter.add("Cast", least, to=int(ir.DataType.BOOL)),
        then_branch=rewriter.branch(lambda: rewriter.add("Attention", *operands, **attrs)),
        else_branch=rewriter.branch(
            lambda: (
                query if is_query_empty else rewriter.add("ConstantOfShape", rewriter.add("Shape", query), value=zero)
            )
        ),
    )
