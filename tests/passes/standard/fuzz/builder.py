"""Grows a random graph that is valid by construction: ONNX Runtime runs each node, on several feeds, as it is added."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import SPECIAL_FLOATS, session

OPSETS = (7, 9, 10, 11, 12, 13, 15, 17, 18, 20, 21, 23, 23, 23, 24, 24, 24)
DTYPES = ("float32",) * 8 + ("float16", "float64", "int64", "int64", "int32", "uint8", "int8", "bool")
FEEDS = 5


class InvalidError(Exception):
    """The node does not run on the first feed."""


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list
    """Its value on each feed, or None where the graph so far rejects that feed."""
    rounded: bool = False
    """Whether an optimizer may change its last bits, so that nothing discontinuous may be applied to it."""
    is_extreme: bool = False
    """Whether it may hold numbers that would overflow in further motifs."""

    @property
    def shape(self):
        return self.arrays[0].shape

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dtype(self):
        return self.arrays[0].dtype

    def is_fixed(self, axis):
        return all(
            array is None or array.shape[axis : axis + 1] == self.shape[axis : axis + 1] for array in self.arrays
        )


class Builder:
    def __init__(self, random):
        self.random = random
        self.opset = random.choice(OPSETS)
        self.numpy = np.random.default_rng(random.randrange(2**16))
        self.nodes, self.inputs, self.initializers, self.tensors = [], [], [], []
        self.feeds = [{} for _ in range(FEEDS)]
        self.undefined_feeds = set()
        self._count = 0

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, *options):
        return self.random.choice(options)

    def name(self):
        self._count += 1
        return f"v{self._count}"

    def data(self, shape, dtype, special=False):
        dtype = np.dtype(dtype)
        if dtype.kind != "f":
            return np.asarray(
                self.numpy.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, shape)
            ).astype(dtype)
        array = self.numpy.integers(-16, 17, shape) / 8
        if special:
            array = np.where(self.numpy.random(shape) < 0.1, self.numpy.choice(SPECIAL_FLOATS, shape), array)
        return np.asarray(array, dtype)

    def input(self, dims=None, dtype=None):
        """A letter is a dynamic size. On the later feeds it may be one or zero, or differ from its namesakes."""
        dims = (
            [self.choose(1, 2, 3, 4, "N", "N", "M") for _ in range(self.choose(0, 1, 2, 2, 3, 3, 4))]
            if dims is None
            else dims
        )
        dtype, name = np.dtype(dtype or self.choose(*DTYPES)), self.name()
        sizes = [
            {"N": 2, "M": 3},
            {"N": 4, "M": 2},
            {"N": 1, "M": 5},
            {"N": 0, "M": 2},
            {"N": self.choose(1, 3), "M": self.choose(0, 1, 3)},
        ]
        for index, feed in enumerate(self.feeds):
            feed[name] = self.data([sizes[index].get(dim, dim) for dim in dims], dtype, special=index in (1, 2))
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims))
        self.tensors.append(Tensor(name, [feed[name] for feed in self.feeds]))
        return self.tensors[-1]

    def constant(self, array, dtype=None):
        array, name = np.asarray(array, dtype), self.name()
        if self.opset >= 9 and self.chance(0.3):
            self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        else:
            self.initializers.append(numpy_helper.from_array(array, name))
        return Tensor(name, [array] * FEEDS)

    def ints(self, items):
        return self.constant(items, np.int64)

    def weight(self, shape, dtype="float32"):
        return self.constant(self.data(shape, dtype))

    def pick(self, kinds="fiub", ranks=range(6), exact=False, dtype=None):
        """A tensor, more likely a recent one; or a new input or constant."""
        fitting = [
            tensor
            for tensor in self.tensors
            if tensor.dtype.kind in kinds and tensor.rank in ranks and not (exact and tensor.rounded)
            if not tensor.is_extreme and dtype in (None, tensor.dtype) and tensor.arrays[0].size < 2000
        ]
        if fitting and self.chance(0.75):
            return fitting[-1] if self.chance(0.6) else self.random.choice(fitting)
        dtype = dtype or self.random.choice([name for name in DTYPES if np.dtype(name).kind in kinds])
        rank = self.random.choice([rank for rank in ranks if rank < 5])
        if self.chance(0.15):
            return self.constant(
                self.data([self.choose(1, 2, 3) for _ in range(rank)], dtype, special=self.chance(0.3))
            )
        return self.input([self.choose(1, 2, 3, 4, 6, "N", "M") for _ in range(rank)], dtype)

    def op(self, op, *inputs, outputs=1, rounds=False, captured=(), **parameters):
        """Add a node. A parameter becomes an attribute or an input, as the opset wants."""
        if not onnx.defs.has(op, self.opset):
            raise InvalidError
        schema, inputs, attributes = onnx.defs.get_schema(op, self.opset), list(inputs), {}
        places = {formal.name: index for index, formal in enumerate(schema.inputs)}
        for key, value in parameters.items():
            if value is not None and key in schema.attributes and not isinstance(value, Tensor) and value != []:
                attributes[key] = value
            elif value is not None:
                if key not in places:
                    raise InvalidError
                inputs += [None] * (places[key] + 1 - len(inputs))
                is_list = isinstance(value, list)
                inputs[places[key]] = (
                    self.ints(value)
                    if is_list
                    else value
                    if isinstance(value, Tensor)
                    else self.constant(value, inputs[0].dtype)
                )
        node = helper.make_node(
            op, [t.name if t else "" for t in inputs], [self.name() for _ in range(outputs)], **attributes
        )
        operands = [tensor for tensor in (*inputs, *captured) if tensor]
        results = self._evaluate([node], operands, list(node.output))
        for index, result in enumerate(results[node.output[0]]):
            if result is not None and _is_undefined(node, [tensor.arrays[index] for tensor in operands], result):
                if not index:
                    raise InvalidError
                self.undefined_feeds.add(index)
        self.nodes.append(node)
        is_rounded = rounds or any(tensor.rounded for tensor in operands)
        made = [Tensor(name, arrays, is_rounded and arrays[0].dtype.kind == "f") for name, arrays in results.items()]
        self.tensors += made
        return made[0] if outputs == 1 else made

    def sequence_ops(self, nodes, operands, output):
        """Add several nodes at once, where values that are no tensors pass between them."""
        (arrays,) = self._evaluate(nodes, operands, [output]).values()
        self.nodes += nodes
        self.tensors.append(Tensor(output, arrays, any(tensor.rounded for tensor in operands)))

    def subgraph(self, build, arguments=()):
        """`build` gets the arguments and returns the results. Also returns the outer tensors that it may have read."""
        outer = self.nodes, self.tensors
        self.nodes, self.tensors = [], [*self.tensors, *arguments]
        try:
            results = [self.op("Identity", result) for result in build(*arguments)]
            nodes, visible = self.nodes, self.tensors
        finally:
            self.nodes, self.tensors = outer
        constants = [Tensor(t.name, [numpy_helper.to_array(t)] * FEEDS) for t in self.initializers]
        graph = helper.make_graph(
            nodes,
            self.name(),
            [_declare(t, t.shape if not t.rank else None) for t in arguments],
            [_declare(t) for t in results],
        )
        outer_inputs = [tensor for tensor in visible if any(tensor.name == value.name for value in self.inputs)]
        self.tensors += [tensor for tensor in outer_inputs if tensor not in self.tensors]
        read = _names_read(graph)
        return graph, [tensor for tensor in self.tensors + constants if tensor.name in read], results

    def model(self):
        """Returns the model and its outputs: whatever nothing reads, and some of the rest."""
        read = _names_read(helper.make_graph(self.nodes, "", [], []))
        computed = [tensor for tensor in self.tensors if all(tensor.name != value.name for value in self.inputs)]
        outputs = [tensor for tensor in computed if tensor.name not in read or self.chance(0.04)]
        graph = helper.make_graph(
            self.nodes, "fuzz", self.inputs, [_declare(t, [None] * t.rank) for t in outputs], self.initializers
        )
        return self._wrap(graph), outputs

    def _wrap(self, graph):
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def _evaluate(self, nodes, operands, names):
        operands = list(dict.fromkeys(operands))
        graph = helper.make_graph(
            nodes, "step", [_declare(t) for t in operands], [onnx.ValueInfoProto(name=n) for n in names]
        )
        try:
            step = session(self._wrap(graph))
        except Exception as error:
            raise InvalidError from error
        results = {name: [None] * FEEDS for name in names}
        for index in range(FEEDS):
            if all(tensor.arrays[index] is not None for tensor in operands):
                try:
                    arrays = step.run(None, {tensor.name: tensor.arrays[index] for tensor in operands})
                except Exception as error:
                    if not index:
                        raise InvalidError from error
                    continue
                for name, array in zip(names, arrays, strict=True):
                    results[name][index] = array
        return results


def _is_undefined(node, arrays, result):
    """ONNX Runtime runs these, but the specification gives them no result."""
    if node.op_type == "Concat":  # operands that do not fit pass if one is empty, and leave memory unwritten
        return len({tuple(np.delete(array.shape, node.attribute[0].i)) for array in arrays}) > 1
    # Whether NaN wins, and whether -inf comes out as the lowest float, depends on where the window is.
    return node.op_type == "MaxPool" and (np.isnan(arrays[0]).any() or (result < -1e38).any())


def _declare(tensor, shape=None):
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def _names_read(graph):
    return {name for node in graph.node for name in node.input}.union(
        *(_names_read(a.g) for n in graph.node for a in n.attribute)
    )
