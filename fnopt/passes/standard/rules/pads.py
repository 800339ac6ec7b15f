"""Rules that move a Pad into an operator that can pad by itself."""

from __future__ import annotations

import math

import numpy as np

from fnopt.graph.dims import positive, static
from fnopt.graph.inference.layout import pad_amounts
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.passes.standard.exactness import has_one_right_result
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule


@rule("Conv", "AveragePool", "MaxPool")
def absorb_pad(node: Node, rewriter: Rewriter) -> Value | None:
    """conv(pad(x, p), pads=q) = conv(x, pads=p + q), where the padding is what the operator would pad with"""
    pad = node.inputs[0].made_by("Pad")
    found = pad and _constant_padding(pad)
    if pad is None or found is None or node.attrs["auto_pad"] not in ("NOTSET", "VALID") or len(node.outputs) > 1:
        return None
    if rewriter.exact and not has_one_right_result(node):
        return None
    amounts, fill = found
    own = node.attrs.get("pads") or (0,) * (2 * len(amounts) - 4)
    if node.attrs["auto_pad"] == "VALID" and any(own):
        return None
    if amounts[:2].any() or fill != (-math.inf if node.op == "MaxPool" else 0):
        return None
    pads = (amounts[2:].T.ravel() + own).tolist()
    # Runtimes refuse an empty image, but take one that padding has filled.
    if not all(map(positive, (pad.inputs[0].shape or ())[2:])) and not _too_small_if_empty(node, pads):
        return None
    if node.op == "Conv":
        return rewriter.like(node, pad.inputs[0], *node.inputs[1:], pads=pads, auto_pad=None)
    if not _pool_can_pad(node, own, pads):
        return None
    counted = {"count_include_pad": 1} if node.op == "AveragePool" else {}
    return rewriter.like(node, pad.inputs[0], pads=pads, auto_pad=None, **counted)


@rule("Pad")
def merge_pads(node: Node, rewriter: Rewriter) -> Value | None:
    """pad(pad(x, p), q) = pad(x, p + q), with one constant"""
    inner = node.inputs[0].only_from("Pad")
    first, second = inner and _constant_padding(inner), _constant_padding(node)
    if inner is None or first is None or second is None or repr(first[1]) != repr(second[1]):
        return None
    pads = (first[0] + second[0]).T.ravel().tolist()
    return rewriter.like(node, inner.inputs[0], *node.inputs[1:3], pads=pads)


def _constant_padding(node: Node) -> tuple[np.ndarray, float] | None:
    """Return the amounts before and after each axis, and the fill value, of a Pad that cuts nothing."""
    amounts, given = pad_amounts(node), node.operand("constant_value")
    fill = node.attrs.get("value", 0.0) if given is ABSENT else given.scalar()
    if not amounts or fill is None or node.attrs["mode"] != "constant" or any(static(pair) is None for pair in amounts):
        return None
    table = np.array(amounts)
    return (table, fill) if table.min() >= 0 else None


def _too_small_if_empty(node: Node, pads: list[int]) -> bool:
    """Whether the window would not fit into the padding alone, so that the original refuses an empty image too."""
    window = node.attrs.get("kernel_shape") or static((node.input(1).shape or ())[2:])
    return bool(window) and node.op == "Conv" and bool((np.reshape(pads, (2, -1)).sum(0) < window).all())


def _pool_can_pad(node: Node, own: tuple[int, ...], pads: list[int]) -> bool:
    if node.attrs.get("ceil_mode") or max(node.attrs.get("dilations") or [1]) > 1:
        return False
    if node.op == "AveragePool" and any(own) and not node.attrs["count_include_pad"]:
        return False
    return all(amount < width for amount, width in zip(pads, node.attrs["kernel_shape"] * 2, strict=True))
