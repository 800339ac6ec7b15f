"""The inputs, outputs and attributes of operators, read from the schemas of onnx and of ONNX Runtime."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import onnx
import onnx_ir as ir

from fnopt.telemetry import import_onnxruntime

NEWEST = 2**31 - 1
"""An opset number that selects the newest version of any operator."""

_RUNTIME_DOMAINS = ("", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
_RUNTIME_PREFIX = "onnxruntime"
_Operand = TypeVar("_Operand")


class Parameter(NamedTuple):
    """An input or an output that an operator declares."""

    name: str
    variable: str | None
    """Parameters with the same type variable have one type. It is None if a variadic one's members may differ."""
    types: Collection[str]
    is_optional: bool

    @property
    def only_type(self) -> ir.DataType | None:
        tensor = re.fullmatch(r"tensor\((\w+)\)", next(iter(self.types))) if len(self.types) == 1 else None
        return ir.DataType[tensor[1].upper()] if tensor else None


@dataclass(frozen=True, eq=False)
class Signature:
    """One version of one operator."""

    domain: str
    op: str
    name: str
    """What rules call the operator: "Gelu", or with its domain, "com.microsoft.Gelu".

    Where ONNX Runtime adds an operator to opsets older than ONNX's own, it is "onnxruntime.LayerNormalization".
    """
    since: int
    """The opset that introduced this version of the operator."""
    is_standard: bool
    """Whether the ONNX specification has the operator in the default domain."""
    schema: onnx.defs.OpSchema | None
    """None for an operator that only ONNX Runtime has."""
    attributes: dict[str, ir.AttributeType]
    defaults: dict[str, Any]
    required: frozenset[str]
    """The attributes that a node must have."""
    inputs: dict[str, int]
    """The index of each input, by name."""
    required_inputs: Sequence[int]
    input_counts: range
    output_counts: range
    input_parameters: Sequence[Parameter]
    output_parameters: Sequence[Parameter]

    def accepts(self, dtype: ir.DataType | None) -> bool:
        """Return whether the first input may be a tensor of `dtype`."""
        return dtype is not None and f"tensor({dtype.name.lower()})" in self.input_parameters[0].types

    def misfit(self, dtypes: Sequence[ir.DataType | None]) -> str | None:
        """Return why a node cannot have inputs of these types, or None if it can."""
        if len(dtypes) not in self.input_counts:
            return f"the operator does not take {len(dtypes)} input{'s' * (len(dtypes) != 1)}"
        for first, *others in self.bind_types(dtypes).values():
            if others:
                return f"its inputs must be of one type, and are {first.name.lower()} and {others[0].name.lower()}"
        return None

    def output_types(self, dtypes: Sequence[ir.DataType | None], count: int) -> list[ir.DataType | None]:
        """Return the element types of `count` outputs, as far as the types of the inputs decide them."""
        return list(_output_types(self, tuple(dtypes), count))

    def sharing_a_type(self, inputs: Sequence[_Operand], outputs: Sequence[_Operand]) -> list[list[_Operand]]:
        """Group a node's inputs and outputs by their type variable."""
        groups: dict[str | None, list[_Operand]] = defaultdict(list)
        for operands, parameters in ((inputs, self.input_parameters), (outputs, self.output_parameters)):
            for index, operand in enumerate(operands if parameters else ()):
                groups[_at(parameters, index).variable].append(operand)
        return [group for variable, group in groups.items() if variable]

    def allows(self, inputs: Sequence[ir.DataType | None], outputs: Sequence[ir.DataType | None]) -> bool:
        """Tell whether a node may have tensors of these types. None stands for a type that is not known."""
        return self.misfit(inputs) is None and all(
            dtype is None or f"tensor({dtype.name.lower()})" in _at(parameters, index).types
            for dtypes, parameters in ((inputs, self.input_parameters), (outputs, self.output_parameters))
            for index, dtype in enumerate(dtypes)
        )

    def bind_types(self, dtypes: Sequence[ir.DataType | None]) -> dict[str | None, list[ir.DataType]]:
        """Return the distinct types that the inputs give to each type variable."""
        bound: dict[str | None, list[ir.DataType]] = defaultdict(list)
        for index, dtype in enumerate(dtypes if self.input_parameters else ()):
            if dtype and (variable := _at(self.input_parameters, index).variable) and dtype not in bound[variable]:
                bound[variable].append(dtype)
        return bound


@functools.lru_cache(maxsize=1024)
def _output_types(known: Signature, dtypes: tuple[ir.DataType | None, ...], count: int) -> list[ir.DataType | None]:
    bound = {variable: types[0] for variable, types in known.bind_types(dtypes).items() if len(types) == 1}
    outputs = (_at(known.output_parameters, index) for index in range(count))
    return [output.only_type or bound.get(output.variable) for output in outputs]


@functools.cache
def signature(op: str, opset: int, domain: str = "") -> Signature | None:
    """Return the operator as the ONNX specification has it in `opset`, or None. This never imports ONNX Runtime."""
    if not onnx.defs.has(op, opset, domain):
        return None
    schema = onnx.defs.get_schema(op, opset, domain)
    inputs, outputs = (
        [_parameter(each, each.type_str, each.is_homogeneous) for each in side]
        for side in (schema.inputs, schema.outputs)
    )
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    return _from_schema(schema, domain, inputs, outputs, defaults)


@functools.cache
def any_signature(op: str, opset: int, domain: str = "") -> Signature | None:
    """Like `signature`, but also find the operators that ONNX Runtime adds."""
    return signature(op, opset, domain) or _runtime_signature(op, opset, domain)


def signature_by_name(name: str, opsets: Mapping[str, int]) -> Signature | None:
    """Find an operator by its `Signature.name`. If `opsets` lacks its domain, return its newest version."""
    prefix, _, op = name.rpartition(".")
    domain = "" if prefix == _RUNTIME_PREFIX else prefix
    is_standard = not prefix and signature(op, NEWEST)
    known = (signature if is_standard else any_signature)(op, opsets.get(domain, NEWEST), domain)
    return known if known and known.name == name else None


@functools.cache
def is_operator(name: str) -> bool:
    """Return whether any opset has an operator with this `Signature.name`."""
    return any(signature_by_name(name, opsets) for opsets in ({}, {"": 1}))


@functools.cache
def first_opset_with(name: str) -> int | None:
    """Return the first opset of its domain that has the operator with this `Signature.name`."""
    domain, opsets = name.rpartition(".")[0], range(1, onnx.defs.onnx_opset_version() + 1)
    return next((opset for opset in opsets if signature_by_name(name, {domain: opset})), None)


def node_proto(known: Signature, inputs: list[str], output_count: int, attributes: dict[str, Any]) -> onnx.NodeProto:
    """Return a single node for onnx's own functions. Its outputs are named "0", "1" and so on."""
    attrs = [ir.Attr(name, known.attributes[name], value) for name, value in attributes.items()]
    return onnx.NodeProto(
        op_type=known.op,
        domain=known.domain,
        input=inputs,
        output=[str(index) for index in range(output_count)],
        attribute=map(ir.serde.serialize_attribute, attrs),
    )


def _runtime_signature(op: str, opset: int, domain: str) -> Signature | None:
    schemas = _runtime_schemas() if domain in _RUNTIME_DOMAINS else []
    versions = [each for each in schemas if (each.domain, each.name) == (domain, op) and each.since_version <= opset]
    schema = max(versions, key=lambda each: each.since_version, default=None)
    if schema is None or schema.deprecated:
        return None
    inputs, outputs = (
        [_parameter(each, each.typeStr, each.isHomogeneous) for each in side]
        for side in (schema.inputs, schema.outputs)
    )
    defaults = [onnx.AttributeProto.FromString(attribute._default_value) for attribute in schema.attributes.values()]
    return _from_schema(schema, domain, inputs, outputs, defaults)


@functools.cache
def _runtime_schemas() -> list[Any]:
    return list(import_onnxruntime().capi._pybind_state.get_all_operator_schema())


def _from_schema(
    schema: Any, domain: str, inputs: list[Parameter], outputs: list[Parameter], defaults: list[onnx.AttributeProto]
) -> Signature:
    """Read the members that the schema classes of the two libraries spell alike."""
    attributes, is_onnx = schema.attributes, isinstance(schema, onnx.defs.OpSchema)
    prefix = domain or (_RUNTIME_PREFIX if not is_onnx and onnx.defs.has(schema.name) else "")
    return Signature(
        domain=domain,
        op=schema.name,
        name=f"{prefix}.{schema.name}" if prefix else schema.name,
        since=schema.since_version,
        is_standard=is_onnx and not domain,
        schema=schema if is_onnx else None,
        attributes={name: ir.AttributeType(int(attribute.type)) for name, attribute in attributes.items()},
        defaults={default.name: ir.serde.deserialize_attribute(default).value for default in defaults if default.name},
        required=frozenset(name for name, attribute in attributes.items() if attribute.required),
        inputs={parameter.name: index for index, parameter in enumerate(inputs)},
        required_inputs=[index for index in range(schema.min_input) if not _at(inputs, index).is_optional],
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(schema.min_output, schema.max_output + 1),
        input_parameters=inputs,
        output_parameters=outputs,
    )


def _parameter(formal: Any, variable: str, is_homogeneous: bool) -> Parameter:
    return Parameter(formal.name, variable if is_homogeneous else None, formal.types, formal.option.name == "Optional")


def _at(parameters: Sequence[Parameter], index: int) -> Parameter:
    """Return the parameter for an index. The last parameter may be variadic, and so covers all further indices."""
    return parameters[min(index, len(parameters) - 1)]
