"""How one opset spells an operator, read from onnx's schemas."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import onnx
import onnx_ir as ir


@dataclass(frozen=True, eq=False)
class Signature:
    op: str
    since: int
    """The opset that introduced this version of the operator."""
    schema: onnx.defs.OpSchema
    attributes: dict[str, ir.AttributeType]
    defaults: dict[str, Any]
    required: frozenset[str]
    inputs: dict[str, int]
    """The place of each input, by name."""
    input_counts: range
    output_counts: range

    def accepts(self, dtype: ir.DataType | None, index: int = 0) -> bool:
        """Whether the input at `index` may be a tensor of `dtype`."""
        return dtype is not None and f"tensor({dtype.name.lower()})" in self._formals[index].types

    def misfit(self, dtypes: Sequence[ir.DataType | None]) -> str | None:
        """Why no node can have such inputs. NumPy would take a spare one for its output, and promote mixed types."""
        if len(dtypes) not in self.input_counts:
            return f"the operator does not take {len(dtypes)} input{'s' * (len(dtypes) != 1)}"
        bound: dict[str, ir.DataType] = {}
        for index, dtype in enumerate(dtypes):
            formal = self._formals[min(index, len(self._formals) - 1)]
            if dtype and formal.is_homogeneous and (first := bound.setdefault(formal.type_str, dtype)) != dtype:
                return f"its inputs must be of one type, and are {first.name.lower()} and {dtype.name.lower()}"
        return None

    @functools.cached_property
    def _formals(self) -> Sequence[onnx.defs.OpSchema.FormalParameter]:
        """The schema converts them on each access."""
        return self.schema.inputs


@functools.cache
def signature(op: str, opset: int, domain: str = "") -> Signature | None:
    """None where `opset` has no such standard operator."""
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None
    attributes = schema.attributes
    defaults = (attribute.default_value for attribute in attributes.values())
    return Signature(
        op=op,
        since=schema.since_version,
        schema=schema,
        attributes={name: ir.AttributeType(cast(int, attribute.type)) for name, attribute in attributes.items()},
        defaults={default.name: ir.serde.deserialize_attribute(default).value for default in defaults if default.name},
        required=frozenset(name for name, attribute in attributes.items() if attribute.required),
        inputs={formal.name: index for index, formal in enumerate(schema.inputs)},
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(schema.min_output, schema.max_output + 1),
    )


def node_proto(known: Signature, inputs: list[str], output_count: int, attributes: dict[str, Any]) -> onnx.NodeProto:
    """A lone node, as onnx's own functions want it. Its outputs are named by their places."""
    attrs = [ir.Attr(name, known.attributes[name], value) for name, value in attributes.items()]
    return onnx.NodeProto(
        op_type=known.op,
        domain=known.schema.domain,
        input=inputs,
        output=[str(index) for index in range(output_count)],
        attribute=map(ir.serde.serialize_attribute, attrs),
    )
