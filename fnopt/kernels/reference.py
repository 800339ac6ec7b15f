"""The operators of `onnx.reference`, for everything that fnopt has no kernel of its own for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnopt.kernels.signature import node_proto, signature
from fnopt.kernels.table import Kernel
from fnopt.model.weights import Array


def reference_kernel(op: str, opset: int, attributes: Mapping[str, Any], output_count: int) -> Kernel:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models need none of it

    known = signature(op, opset)
    assert known is not None

    def run(*inputs: Array | None) -> list[Array]:
        names = ["" if array is None else f"input{index}" for index, array in enumerate(inputs)]
        evaluator = ReferenceEvaluator(node_proto(known, names, output_count, dict(attributes)), opsets={"": opset})
        feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
        with np.errstate(all="ignore"):
            return [np.asarray(output) for output in evaluator.run(None, feeds)]

    return run
