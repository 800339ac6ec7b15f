"""Some nodes of a working graph as a model of their own, for a runtime to take."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.writer import GraphWriter, holds_list_of_graphs
from fnopt.model.external import READ_BY_INFERENCE, belongs_outside
from fnopt.model.extra_fields import declared_type
from fnopt.model.lists import write_attribute
from fnopt.model.weights import Array
from fnopt.runtime.empty_rows import declared_sizes
from fnopt.runtime.weight_store import file_content


class Fragment(GraphWriter[str]):
    """Large constants are left out of `proto`: each is external data in a file that has the constant's name."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        opsets: Mapping[str, int],
        interface: Sequence[ir.Value] = (),
    ) -> None:
        """With `interface`, the inputs and then the outputs are as those values declare them, defaults included."""
        super().__init__(nodes, (value.name for value in interface))
        self.weights: dict[str, Value] = {}
        self.labels: dict[str, str] = {}
        """For the name of each node and computed value in `proto`, the label of its node in the model."""
        self.values[ABSENT] = ""
        self._domains = {""}
        self._size_names: dict[object, str] = {}
        self.proto = onnx.ModelProto()
        graph = self._main = self.proto.graph
        graph.name = "fragment"
        for value, declared in zip(inputs, interface, strict=False):
            name = self.values[value] = declared.name or ""
            if declared.const_value is not None:
                self._add_initializer(name, value, declared.const_value)
        self._write(graph, None, nodes, inputs, itertools.zip_longest(outputs, interface[len(inputs) :]))
        self.input_names = [value.name for value in graph.input]
        self.output_names = [value.name for value in graph.output]
        self.proto.opset_import.extend(onnx.helper.make_opsetid(d, v) for d, v in opsets.items() if d in self._domains)
        self.proto.ir_version = max(onnx.helper.find_min_ir_version_for(list(self.proto.opset_import), True), 10)

    def files(self) -> dict[str, Array]:
        """The content of each large constant's file. It is not for keeping."""
        return {name: file_content(value) for name, value in self.weights.items()}

    def save(self, folder: Path) -> Path:
        """Write the model with a file for each large constant, and return the model's path."""
        for name, value in self.weights.items():
            (folder / name).write_bytes(file_content(value).data)
        (path := folder / "model.onnx").write_bytes(self.proto.SerializeToString())
        return path

    def take_weights_as_inputs(self, which: Callable[[Value], bool] = lambda _: True) -> dict[str, Value]:
        """Make inputs of the large constants, and return them by name."""
        graph, taken = self._main, {self.values[value]: value for value in self.weights.values() if which(value)}
        small = [tensor for tensor in graph.initializer if tensor.name not in taken]
        graph.ClearField("initializer")
        graph.initializer.extend(small)
        graph.input.extend(self._declare(value, name, with_shape=True) for name, value in taken.items())
        self.weights = {file: value for file, value in self.weights.items() if self.values[value] not in taken}
        return taken

    def new_value(self, name: str, value: Value, declared: ir.Value | None) -> str:
        return name

    def name_of(self, written: str) -> str:
        return written

    def may_take_name(self, value: Value, declared: ir.Value) -> bool:
        return value.tensor is None

    def _write(
        self,
        graph: onnx.GraphProto,
        body: Graph | None,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Iterable[tuple[Value, ir.Value | None]],
    ) -> None:
        graph.input.extend(self._declare(value, self.value(value, body), with_shape=body is None) for value in inputs)
        names, copies = self.name_outputs(body, nodes, inputs, outputs := list(outputs))
        for (value, _), name in zip(outputs, names, strict=True):
            graph.output.append(self._declare(value, name, with_shape=False))
        for node in nodes:
            self._write_node(graph, body, node)
        for value, name in copies:
            graph.node.add(op_type="Identity", input=[self._operand(value)], output=[name])

    def _write_node(self, graph: onnx.GraphProto, scope: Graph | None, node: Node) -> None:
        holders = []
        for name, bodies in node.bodies.items():
            is_list = holds_list_of_graphs(node, name)
            kind = onnx.AttributeProto.GRAPHS if is_list else onnx.AttributeProto.GRAPH
            holders.append(holder := onnx.AttributeProto(name=name, type=kind))
            for body in bodies:
                with self.entering(body) as copies:
                    for source, copy in copies:
                        graph.node.add(op_type="Identity", input=[source], output=[copy])
                    write = self._write_sealed_body if body.sealed_scope() is body else self._write_body
                    write(holder.graphs.add() if is_list else holder.g, body)
        proto = graph.node.add(op_type=node.op_type, domain=node.domain, name=self.names.claim(node.label))
        self._domains.add(node.domain)
        proto.input.extend(map(self._operand, node.inputs))
        proto.output.extend(self.value(value, scope) for value in node.outputs)
        self.labels.update(dict.fromkeys((proto.name, *proto.output), node.label))
        for attribute in node.attributes:
            if attribute.name not in node.bodies:
                write_attribute(proto.attribute.add(), attribute)
        proto.attribute.extend(holders)

    def _write_sealed_body(self, proto: onnx.GraphProto, body: Graph) -> None:
        """Write the subgraph of an unknown operator, with its inputs and outputs as they were declared."""
        source = body.origin
        assert source is not None
        proto.name = source.name or "body"
        self._write(proto, body, body.sort(), body.inputs, zip(body.outputs, source.outputs, strict=True))
        declared = (*(value.origin for value in body.inputs), *source.outputs)
        for written, value in zip((*proto.input, *proto.output), declared, strict=True):
            if value is not None and value.type is not None:
                written.type.CopyFrom(declared_type(value))

    def _write_body(self, proto: onnx.GraphProto, body: Graph) -> None:
        proto.name = "body"
        self._write(proto, body, body.sort(), body.inputs, ((value, None) for value in body.outputs))
        for declared, value in zip(proto.input, body.inputs, strict=True):
            if value.origin and value.origin.shape is not None and len(value.origin.shape) <= 1 and not value.shape:
                # ONNX Runtime wants a Loop's counter and condition declared, and gives them the rank that it finds.
                declared.type.CopyFrom(ir.serde.serialize_value(value.origin).type)
        if body.owner is not None and body.owner.op_type == "Loop":
            _declare_rows(proto, body)

    def _operand(self, value: Value) -> str:
        """Return the name of a value that is read. A constant is added to the outermost graph when it is first read."""
        if value not in self.values and value.tensor is not None:
            self._add_initializer(self.value(value, None), value, value.tensor)
        return self.value(value, None)

    def _add_initializer(self, name: str, value: Value, tensor: ir.TensorProtocol) -> None:
        proto, dims = self._main.initializer.add(), tensor.shape.numpy()
        if tensor.dtype == ir.DataType.STRING or not belongs_outside(tensor.dtype, dims) or _is_inferred_from(value):
            ir.serde.serialize_tensor_into(proto, tensor)
        else:
            file = f"weight{len(self.weights)}"
            self.weights[file] = value
            proto.MergeFrom(
                onnx.TensorProto(data_type=tensor.dtype, dims=dims, data_location=onnx.TensorProto.EXTERNAL)
            )
            proto.external_data.add(key="location", value=file)
        proto.name = name

    def _declare(self, value: Value, name: str, *, with_shape: bool) -> onnx.ValueInfoProto:
        if value.dtype is None:
            return onnx.ValueInfoProto(name=name, type=value.type)
        # Two dimensions get one name only if they are provably equal, as ONNX Runtime plans its memory by the names.
        dims = [dim if isinstance(dim, int) else self._size_name(dim) for dim in value.shape or ()]
        return onnx.helper.make_tensor_value_info(
            name, value.dtype, dims if with_shape and value.shape is not None else None
        )

    def _size_name(self, dim: object) -> str:
        return self._size_names.setdefault(dim, f"size{len(self._size_names)}")


def _declare_rows(proto: onnx.GraphProto, body: Graph) -> None:
    """After no iteration, ONNX Runtime shapes a Loop's scan outputs by what it infers from the body's declarations."""
    first_row = len(body.inputs) - 1
    if body.origin is None or body.output_count <= first_row:
        return
    for written, row in zip(proto.output[first_row:], body.origin.outputs[first_row:], strict=True):
        _declare_sizes(written, declared_sizes(row))
    for written, carried in zip(proto.input[2:], body.inputs[2:], strict=True):
        sizes, derived = declared_sizes(carried.origin), carried.shape
        # Of these, only what inference confirms: the runtime would believe it in every iteration.
        if sizes is not None and derived is not None and len(sizes) == len(derived):
            _declare_sizes(written, [size if size == dim else None for size, dim in zip(sizes, derived, strict=True)])


def _declare_sizes(written: onnx.ValueInfoProto, sizes: list[int | None] | None) -> None:
    if sizes is not None and written.type.HasField("tensor_type"):
        written.type.CopyFrom(onnx.helper.make_tensor_type_proto(written.type.tensor_type.elem_type, sizes))


def _is_inferred_from(constant: Value) -> bool:
    """Whether shape inference reads it, maybe once the runtime has removed the Identity nodes in between."""
    values = [constant]
    for value in values:
        for reader, index in value.uses:
            if READ_BY_INFERENCE.get(reader.op_type) == index:
                return True
            if reader.op_type == "Identity":
                values += reader.outputs
    return False


def free_values(nodes: Sequence[Node]) -> list[Value]:
    """What `nodes` and their subgraphs need from elsewhere, constants aside."""
    own = {value for node in nodes for value in node.outputs}
    read = (v for node in nodes for v in (*node.inputs, *(c for body in node.subgraphs() for c in body.captures())))
    return list(
        dict.fromkeys(value for value in read if value not in own and value.tensor is None and value is not ABSENT)
    )
