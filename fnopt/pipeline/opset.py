"""Raising a model's opset with onnx's version converter."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir


def raise_opset(model: ir.Model, opset: int, control_rets: Collection[str]) -> ir.Model:
    return model
