"""Finds places in an ONNX model, subgraphs included, and changes them."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support import session

END = np.iinfo(np.int64).max
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs_in(attribute.g)


def attribute_of(node, name):
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def label(node):
    return f"{node.op_type} {node.output[0]!r}"


class Subject:
    """A correct model, with the type of each tensor, and the shape on each feed of those in the main graph."""

    def __init__(self, model, feeds):
        self.serialized = model.SerializeToString()
        probe = onnx.shape_inference.infer_shapes(model)
        self.types = {}
        for graph in graphs_in(probe.graph):
            values = (*graph.input, *graph.value_info, *graph.output)
            self.types |= {value.name: value.type.tensor_type.elem_type for value in values}
            self.types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        names = [name for node in probe.graph.node for name in node.output if self.types.get(name)]
        for name in names:
            probe.graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
            probe.graph.output.add(name=f"{name}/shape")
        runner = session(probe)
        runs = [runner.run([f"{name}/shape" for name in names], feed) for feed in feeds]
        self.shapes = {name: [run[index].tolist() for run in runs] for index, name in enumerate(names)}


class Editor:
    """A fresh copy of a subject. With `nested`, it offers only the nodes inside If branches and Loop bodies."""

    def __init__(self, subject, nested=False):
        self.model = onnx.ModelProto.FromString(subject.serialized)
        self.types, self.shapes = subject.types, subject.shapes
        graphs = list(graphs_in(self.model.graph))
        self.placed = [(node, graph) for graph in graphs for node in graph.node]
        self.offered = [node for node, graph in self.placed if not nested or graph is not graphs[0]]
        self.constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.constants |= {
            node.output[0]: node.attribute[0].t
            for node, _ in self.placed
            if node.op_type == "Constant" and node.attribute[0].name == "value"
        }
        self.pending, self.names = [], (f"value__{index}" for index in itertools.count())

    def nodes(self, *op_types):
        return [node for node in self.offered if not op_types or node.op_type in op_types]

    def operands(self, *op_types):
        return [(node, index) for node in self.nodes(*op_types) for index, name in enumerate(node.input) if name]

    def constant_operands(self, *op_types):
        """Each is a node, the index of its input, and that input's array."""
        return [
            (node, index, numpy_helper.to_array(self.constants[node.input[index]]))
            for node, index in self.operands(*op_types)
            if node.input[index] in self.constants
        ]

    def graph_of(self, node):
        return next(graph for other, graph in self.placed if other is node)

    def is_float(self, name):
        return self.types.get(name) in FLOATS

    def constant(self, array):
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name := next(self.names)))
        return name

    def like(self, name, number):
        return self.constant(np.array(number, helper.tensor_dtype_to_np_dtype(self.types[name])))

    def op(self, op_type, *inputs, **attributes):
        """Makes a node, which the enclosing `change_input` or `change_output` places. Inputs are names or numbers."""
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.pending.append(helper.make_node(op_type, inputs, [name := next(self.names)], **attributes))
        return name

    def slice(self, name, axis, start, end=END):
        return self.op("Slice", name, [start], [end], [axis])

    def size(self, name, axis):
        return self.op("Gather", self.op("Shape", name), axis)

    def indices(self, name, axis):
        return self.op("Range", 0, self.size(name, axis), 1)

    def at_most(self, integers, limit):
        return self.op("Where", self.op("Less", integers, limit), integers, limit)

    def through_type(self, name, narrow, wide):
        return self.op("Cast", self.op("Cast", name, to=narrow), to=wide)

    def set_operand(self, node, index, array):
        node.input[index] = self.constant(array)

    def change_input(self, node, index, change):
        node.input[index] = change(node.input[index])
        self._place(node, offset=0)

    def change_output(self, node, change):
        name, node.output[0] = node.output[0], next(self.names)
        self.pending.append(helper.make_node("Identity", [change(node.output[0])], [name]))
        self._place(node, offset=1)

    def bypass(self, node, name):
        node.CopyFrom(helper.make_node("Identity", [name], node.output[:1]))

    def _place(self, node, offset):
        nodes = self.graph_of(node).node
        position = offset + next(index for index, other in enumerate(nodes) if other is node)
        while self.pending:
            nodes.insert(position, self.pending.pop())

    def finish(self):
        """The faulty model, without the weights that nothing reads any more."""
        graphs = list(graphs_in(self.model.graph))
        used = {name for graph in graphs for node in graph.node for name in node.input}
        used |= {value.name for graph in graphs for value in (*graph.input, *graph.output)}
        for graph in graphs:
            for index in reversed(range(len(graph.initializer))):
                if graph.initializer[index].name not in used:
                    del graph.initializer[index]
        return self.model
