"""One node with its inputs, and the model that holds it."""

import re
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

OLDEST_SUPPORTED_OPSET = 7


@dataclass(frozen=True, eq=False)
class Sample:
    schema: onnx.defs.OpSchema
    inputs: tuple
    """Arrays, lists for sequences, dicts for maps, and None for an input that is left out."""
    attributes: dict
    output_count: int
    data_count: int
    """So many leading inputs are data. The rest are parameters, which real models usually hold as constants."""

    @property
    def op(self):
        return self.schema.name

    @property
    def opset(self):
        """The opset that introduced this version, or opset 7 if the version still holds there."""
        since = self.schema.since_version
        if self.schema.domain or since >= OLDEST_SUPPORTED_OPSET:
            return since
        holds = onnx.defs.get_schema(self.op, OLDEST_SUPPORTED_OPSET).since_version == since
        return OLDEST_SUPPORTED_OPSET if holds else since

    def __str__(self):
        settings = (f"{name}={' '.join(str(value).split())[:32]}" for name, value in self.attributes.items())
        operands = ", ".join(map(_describe, self.inputs))
        return f"{self.op}-{self.schema.since_version}<{', '.join(settings)}>({operands}) -> {self.output_count}"

    def feed(self, constants=False):
        """The inputs of `model(constants)`."""
        fed = (i for i, value in enumerate(self.inputs) if value is not None and not self._is_constant(i, constants))
        return {f"in{index}": self.inputs[index] for index in fed}

    def model(self, constants=False, dynamic=False):
        """With `constants` the parameters are initializers, and with `dynamic` no input has a fixed size.

        The outputs have names and no types.
        """
        names = ["" if value is None else f"in{index}" for index, value in enumerate(self.inputs)]
        outputs = [f"out{index}" for index in range(self.output_count)]
        node = helper.make_node(self.op, names, outputs, domain=self.schema.domain or None)
        declared = self.schema.attributes
        for name, value in self.attributes.items():
            node.attribute.append(helper.make_attribute(name, value, attr_type=int(declared[name].type)))
        graph = helper.make_graph(
            [node],
            "sample",
            [helper.make_value_info(name, self._type(v, name, dynamic)) for name, v in self.feed(constants).items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [
                numpy_helper.from_array(v, names[i])
                for i, v in enumerate(self.inputs)
                if self._is_constant(i, constants)
            ],
        )
        opsets = [helper.make_opsetid(*pair) for pair in ({"": 18} | {self.schema.domain: self.opset}).items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def formal(self, index):
        """What the schema says of the input at `index`."""
        formals = self.schema.inputs
        return formals[min(index, len(formals) - 1)]

    def _type(self, value, name, dynamic):
        plain = _type(value, name, dynamic)
        takes_only_optionals = all(each.startswith("optional") for each in self.formal(0).types)
        return helper.make_optional_type_proto(plain) if takes_only_optionals else plain

    def _is_constant(self, index, constants):
        return constants and index >= self.data_count and isinstance(self.inputs[index], np.ndarray)


def _type(value, name, dynamic):
    if isinstance(value, list):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(_element_type(value[0]), None))
    if isinstance(value, dict):
        key = onnx.TensorProto.STRING if isinstance(next(iter(value)), str) else onnx.TensorProto.INT64
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    dims = [f"{name}_{axis}" for axis in range(value.ndim)] if dynamic else value.shape
    return helper.make_tensor_type_proto(_element_type(value), dims)


def _element_type(array):
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _describe(value):
    if not isinstance(value, np.ndarray):
        return "_" if value is None else type(value).__name__
    shown = str(value.ravel().tolist()) if 0 < value.size <= 4 and value.ndim <= 1 else ""
    return f"{value.dtype}{list(value.shape)}" + re.sub(r"(\.\d\d)\d+", r"\1", shown)
