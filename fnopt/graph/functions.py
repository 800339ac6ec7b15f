"""Which of a model's local functions can be inlined, and which are still called."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import onnx
import onnx_ir as ir

from fnopt.kernels.signature import signature

_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
"""A function in one of these is a fallback, and runtimes that have a kernel of its name prefer the kernel."""


def inlinable_functions(
    model: ir.Model, overridden: Collection[tuple[str, str]] = ()
) -> dict[ir.OperatorIdentifier, ir.Function]:
    """Return the functions that can be inlined, as their nodes mean the same under the model's opsets."""
    found = {}
    opsets = dict(model.opset_imports)
    for identifier, function in model.functions.items():
        if (function.domain, function.name) in overridden:
            continue
        if function.domain not in _RUNTIME_DOMAINS and all(
            _fits(node, function, model, opsets) for node in function.all_nodes()
        ):
            found[identifier] = function
            opsets = merged_opsets(opsets, [function])
    return found


def merged_opsets(opsets: Mapping[str, int], functions: Iterable[ir.Function]) -> dict[str, int]:
    """Return `opsets` plus each further domain, at the version of the first function that imports it."""
    merged = dict(opsets)
    for function in functions:
        for domain, version in function.opset_imports.items():
            merged.setdefault(domain, version)
    return merged


def called_functions(model: ir.Model, nodes: Iterable[ir.Node]) -> list[ir.OperatorIdentifier]:
    return [identifier for node in nodes if (identifier := node.op_identifier()) in model.functions]


def _fits(node: ir.Node, function: ir.Function, model: ir.Model, opsets: Mapping[str, int]) -> bool:
    own = function.opset_imports.get(node.domain)
    outer = opsets.get(node.domain, own)
    if own is None or outer is None or own == outer or node.op_identifier() in model.functions:
        return True
    if node.domain or max(own, outer) > onnx.defs.onnx_opset_version():
        return False
    first, second = signature(node.op_type, own), signature(node.op_type, outer)
    return first is not None and second is not None and first.since == second.since
