"""Scales, biases and BatchNormalization, folded into the weights next to them."""

from __future__ import annotations

import math

import numpy as np

from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import FLOATS, VIEWS
from fnopt.model.weights import Array
from fnopt.passes.standard.affine import (
    affine_input,
    affine_terms,
    bias_of,
    finite_constant,
    per_channel,
    scaled_weights,
)
from fnopt.rewrite.matching import with_constant, with_scalar
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule

_AFFINE = ("BatchNormalization", "Add", "Sub", "Mul", "Div")
_CHANNELS_SECOND = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "InstanceNormalization")
_CHANNELS_LAST = ("MatMul", "LayerNormalization", "RMSNormalization")
_WITHOUT_BIAS = ("MatMul", "RMSNormalization")
_DEEPEST_SEARCH = 8


@rule(*_AFFINE, stage=Stage.REGROUP, rounds=True)
def fold_into_layer(node: Node, rewriter: Rewriter) -> Value | None:
    """layer(x, w, b) * s + t = layer(x, w * s, b * s + t), with one s and t for each channel"""
    source = affine_input(node)
    if node.op == "BatchNormalization" and (layer := node.inputs[0].made_by("Conv", "ConvTranspose", "Gemm")):
        _explain_unfolded(node, layer, rewriter)
    if source is None or not (source.only_from(*_CHANNELS_SECOND, *_CHANNELS_LAST, "Add") and source.rank):
        return None
    axis = 1 if source.made_by(*_CHANNELS_SECOND) else source.rank - 1
    # A MatMul has no bias but the Add after it.
    if axis >= source.rank or (node.op == "Add" and source.made_by(*_WITHOUT_BIAS)):
        return None
    if (inner := source.made_by("Add")) and not ((pair := with_constant(inner)) and pair[0].only_from("MatMul")):
        return None
    terms = affine_terms(node, source, axis)
    return terms and _absorb(source, *terms, rewriter)


def _explain_unfolded(normalization: Node, layer: Node, rewriter: Rewriter) -> None:
    parameters = (value for node in (layer, normalization) for value in node.inputs[1:] if value is not ABSENT)
    if variables := [value for value in parameters if value.tensor is None]:
        have_defaults = all(value.origin and value.origin.is_initializer() for value in variables)
        rewriter.decline("its weights are not constants", "--freeze-defaults" if have_defaults else None)
    elif not layer.output.reader():
        rewriter.decline(f"something else reads the result of the {layer.op} too")


@rule("Mul", "Div", stage=Stage.REGROUP, rounds=True)
def fold_scalar_upstream(node: Node, rewriter: Rewriter) -> Value | None:
    """(reshape(x @ w) @ y) * c = reshape(x @ (w * c)) @ y"""
    pair = with_scalar(node)
    if pair is None or node.output.dtype not in FLOATS or not pair[1] or not math.isfinite(pair[1]):
        return None
    return _scale_upstream(pair[0], pair[1] if node.op == "Mul" else 1 / pair[1], rewriter, _DEEPEST_SEARCH)


@rule("Conv", "Gemm", "MatMul", stage=Stage.REGROUP, rounds=True)
def fold_input_scale(node: Node, rewriter: Rewriter) -> Value | None:
    """layer(x * s, w) = layer(x, s * w); before a Gemm, batch_norm(x) goes the same way"""
    inner = node.inputs[0].only_from("Mul", "Div", "BatchNormalization")
    source, weights = inner and affine_input(inner), node.inputs[1]
    if inner is None or source is None or not source.rank or weights.tensor is None or node.attrs.get("transA"):
        return None
    # The end of a decomposed normalization or activation, which runtimes fuse if it is whole.
    if source.made_by("Mul", "Div") or node.attrs.get("group", 1) != 1 or (node.op == "MatMul" and weights.rank != 2):
        return None
    terms = affine_terms(inner, source, source.rank - 1 if node.op == "MatMul" else 1)
    if terms is None or inner.output.shape != source.shape or not terms[0].all():
        return None
    axis = int(node.op == "Conv" or bool(node.attrs.get("transB")))
    scaled = scaled_weights(rewriter, weights, lambda dims: _along(terms[0], axis, len(dims)))
    if scaled is None or not terms[1].any():
        return scaled and rewriter.like(node, source, scaled, *node.inputs[2:])
    if node.op != "Gemm" or (bias := bias_of(node)) is None:  # a Conv's padding would not be shifted
        return None
    shifted = bias + node.attrs["alpha"] * np.tensordot(terms[1], weights.array().astype(np.float64), (0, axis))
    constant = finite_constant(rewriter, shifted, weights.dtype)
    return constant and rewriter.like(node, source, scaled, constant, beta=1.0)


def _absorb(value: Value, scale: Array, shift: Array, rewriter: Rewriter) -> Value | None:
    """Rebuild the layer that makes `value`, so that it gives `value * scale + shift`."""
    layer = value.producer
    assert layer is not None and value.rank
    if layer.op == "Add":
        product, constant = with_constant(layer) or (ABSENT, ABSENT)
        old = per_channel(constant, value.rank, value.rank - 1, len(scale)) if product.shape == value.shape else None
        bias = None if old is None else finite_constant(rewriter, old * scale + shift, value.dtype)
        scaled = bias and (product if (scale == 1).all() else _absorb(product, scale, np.zeros(1), rewriter))
        return bias and scaled and rewriter.add("Add", scaled, bias)
    weights, old = layer.inputs[1], bias_of(layer)
    if old is None or len(layer.outputs) > 1 or not _has_channel_weights(layer, len(scale)):
        return None
    if not (scale == 1).all():
        scaled = scaled_weights(rewriter, weights, lambda dims: _spread(layer, scale, dims))
        if scaled is None:
            return None
        weights = scaled
    if layer.input(2) is ABSENT and not shift.any():
        return rewriter.like(layer, layer.inputs[0], weights)
    if layer.op in _WITHOUT_BIAS:
        return None
    bias = finite_constant(rewriter, old * scale + shift, weights.dtype)
    changes = {"beta": 1.0} if layer.op == "Gemm" else {}
    return bias and rewriter.like(layer, layer.inputs[0], weights, bias, *layer.inputs[3:], **changes)


def _has_channel_weights(layer: Node, channels: int) -> bool:
    weights = layer.inputs[1]
    if layer.op == "MatMul":
        return (weights.rank or 0) >= 2
    if layer.op.endswith("Normalization"):
        is_last = layer.attrs.get("axis", -1) in (-1, (layer.output.rank or 0) - 1)
        return is_last and weights.shape == (channels,) and not layer.attrs.get("training_mode")
    return weights.dtype is not None


def _spread(layer: Node, scale: Array, dims: tuple[int, ...]) -> Array:
    """Reshape one factor per output channel, so that it broadcasts against the layer's weights."""
    if layer.op == "ConvTranspose":  # its weights are [inputs, outputs of the input's group, ...]
        groups = layer.attrs["group"]
        table = np.repeat(scale.reshape(groups, -1), dims[0] // groups, axis=0)
        return table.reshape(table.shape + (1,) * (len(dims) - 2))
    is_first = layer.op == "Conv" or layer.attrs.get("transB")
    return _along(scale, 0 if is_first else len(dims) - 1, len(dims))


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if place == axis else 1 for place in range(rank)])


def _scale_upstream(value: Value, factor: float, rewriter: Rewriter, depth: int) -> Value | None:
    node = value.only_from(*VIEWS, "Transpose", "MatMul", "Add", "Conv", "Gemm")
    if node is None or not depth or not value.shape:
        return None
    is_biased = node.op == "Add" and (pair := with_constant(node)) is not None and pair[0].only_from("MatMul")
    if is_biased or (node.op in ("MatMul", "Conv", "Gemm") and node.inputs[1].tensor is not None):
        channels = value.shape[1 if node.op == "Conv" else -1]
        if not (isinstance(channels, int) and channels):
            return None
        return _absorb(value, np.full(channels, factor), np.zeros(1), rewriter)
    if node.op in ("Add", "Conv", "Gemm"):
        return None
    for index in (0, 1) if node.op == "MatMul" else (0,):
        if (scaled := _scale_upstream(node.inputs[index], factor, rewriter, depth - 1)) is not None:
            return rewriter.like(node, *node.inputs[:index], scaled, *node.inputs[index + 1 :])
    return None
