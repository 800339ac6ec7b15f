"""What the schemas of onnx and of ONNX Runtime say about the element types of an operator's outputs."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

ElementType: TypeAlias = ir.DataType | None
"""That of a tensor, or of the tensors in a sequence or an optional. None where it is unknown."""

_RUNTIME_DOMAINS = ("", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")


@dataclass(frozen=True)
class _Parameter:
    variable: str | None
    """Parameters with the same type variable have one type. None if a variadic one's members may differ."""
    only_type: ElementType

    @classmethod
    def of(cls, variable: str, is_homogeneous: bool, allowed: Collection[str]) -> _Parameter:
        tensor = re.fullmatch(r"tensor\((\w+)\)", next(iter(allowed))) if len(allowed) == 1 else None
        return cls(variable if is_homogeneous else None, ir.DataType[tensor[1].upper()] if tensor else None)


@dataclass(frozen=True, eq=False)
class TypeConstraints:
    """The type variables of one version of an operator."""

    inputs: list[_Parameter]
    outputs: list[_Parameter]
    onnx_schema: onnx.defs.OpSchema | None

    def output_types(self, input_types: Sequence[ElementType], count: int) -> list[ElementType]:
        """An output's type is known if it has only one, or shares its variable with inputs that agree."""
        bound: dict[str | None, ElementType] = {}
        for index, dtype in enumerate(input_types if self.inputs else ()):
            variable = self.inputs[min(index, len(self.inputs) - 1)].variable
            if dtype and variable and bound.setdefault(variable, dtype) != dtype:
                bound[variable] = None
        outputs = (self.outputs[min(index, len(self.outputs) - 1)] for index in range(count if self.outputs else 0))
        return [output.only_type or bound.get(output.variable) for output in outputs]


@functools.cache
def type_constraints(domain: str, op_type: str, opset: int) -> TypeConstraints | None:
    """None for an operator that neither library knows."""
    if onnx.defs.has(op_type, opset, domain):
        schema = onnx.defs.get_schema(op_type, opset, domain)
        inputs, outputs = (
            [_Parameter.of(each.type_str, each.is_homogeneous, each.types) for each in side]
            for side in (schema.inputs, schema.outputs)
        )
        return TypeConstraints(inputs, outputs, schema)
    known = _runtime_schemas() if domain in _RUNTIME_DOMAINS else []
    versions = [each for each in known if (each.domain, each.name) == (domain, op_type) and each.since_version <= opset]
    if not versions:
        return None
    latest = max(versions, key=lambda each: each.since_version)
    inputs, outputs = (
        [_Parameter.of(each.typeStr, each.isHomogeneous, each.types) for each in side]
        for side in (latest.inputs, latest.outputs)
    )
    return TypeConstraints(inputs, outputs, None)


@functools.cache
def _runtime_schemas() -> list[Any]:
    """ONNX Runtime is imported only for a model that may have one of its operators."""
    importlib.import_module("fnopt.runtime.ort.sessions")  # first, as it turns the telemetry off
    return list(importlib.import_module("onnxruntime.capi._pybind_state").get_all_operator_schema())
