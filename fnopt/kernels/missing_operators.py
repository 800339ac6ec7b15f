"""Operators that `onnx.reference` lacks, altogether or at their first opsets, or has only in part."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.signature import signature
from fnopt.kernels.table import Kernel, kernel
from fnopt.model.weights import Array

_STAND_INS = {
    "DequantizeLinear": ("DequantizeLinear", 19),
    "Gemm": ("Gemm", 7),
    "QuantizeLinear": ("QuantizeLinear", 19),
    "Scatter": ("ScatterElements", 11),
}
"""A later version that means the same."""


@functools.lru_cache(maxsize=256)
def _later(op: str, opset: int, attributes: tuple[tuple[str, Any], ...], output_count: int = 1) -> Kernel:
    known = signature(op, opset)
    assert known is not None
    return reference_kernel(op, opset, {k: v for k, v in attributes if k in known.attributes}, output_count)


def _stand_in(op: str, first: int, *inputs: Any, since: int, output_count: int, **attributes: Any) -> tuple[Any, ...]:
    return tuple(_later(op, max(since, first), tuple(attributes.items()), output_count)(*inputs))


for _op, _successor in _STAND_INS.items():
    kernel(_op, "since", "output_count")(functools.partial(_stand_in, *_successor))


@kernel("Dropout", "since", "state")
def dropout(
    x: Array, ratio: Any = None, training_mode: Any = None, *, since: int, state: dict[str, Any], **attributes: Any
) -> tuple[Array, Array]:
    """Compute Dropout. Random draws continue from run to run. Before opset 7, it trains unless `is_test` is set."""
    if not (training_mode or attributes.get("is_test") == 0):
        return x, np.broadcast_to(np.ones((), bool if since >= 10 else x.dtype), x.shape)
    seed, share = attributes.get("seed"), 0.5 if ratio is None else np.asarray(ratio).item()
    if "generator" not in state:
        state["generator"] = np.random.RandomState(None if seed is None else seed % 2**32)
    kept = np.asarray(state["generator"].uniform(size=x.shape) >= share)
    return np.asarray(x * kept / (1 - share), x.dtype), kept


@kernel("Multinomial")
def multinomial(x: Array, dtype: int, sample_size: int, seed: float | None = None) -> Array:
    """Draw classes, by taking the largest of the log-probabilities plus Gumbel noise."""
    rng = np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))
    noise = rng.gumbel(size=(len(x), sample_size, x.shape[1]))
    return np.asarray((x[:, None] + noise).argmax(-1), ir.DataType(dtype).numpy())


@kernel("Attention", "since", "output_count")
def attention(*inputs: Any, since: int, output_count: int, **attributes: Any) -> tuple[Any, ...]:
    """Compute Attention, working around `onnx.reference`, which refuses integer masks and always caps the scores."""
    inputs = tuple(
        x.astype(inputs[0].dtype) if i == 3 and x is not None and x.dtype.kind in "iu" else x
        for i, x in enumerate(inputs)
    )
    results = _stand_in("Attention", since, *inputs, since=since, output_count=output_count, **attributes)
    if output_count < 4 or attributes["qk_matmul_output_mode"] or not attributes["softcap"]:
        return results
    return *results[:3], attention(*inputs, since=since, output_count=4, **attributes | {"softcap": 0.0})[3]
