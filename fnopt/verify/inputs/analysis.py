"""Shape inference for the purpose of choosing inputs. It expects that sizes which meet in a node are equal."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import onnx_ir as ir

from fnopt.graph.copying import fresh_copy
from fnopt.graph.dims import Dim, static
from fnopt.graph.from_ir import Promises, WorkingGraph
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import Node, Value
from fnopt.graph.sizes import Sizes

_LIKELY_RANKS = (2, 3, 4, 1, 5, 0)
_MOST_RANK_COMBINATIONS = 36
_MOST_ANALYSES = 3
_NORMALIZED_BY_CHANNEL = ("BatchNormalization", "InstanceNormalization")


class _EquationKeepingSizes(Sizes):
    """Remembers each equation that a node demands, including those that inference cannot solve."""

    def __init__(self) -> None:
        super().__init__()
        self.expects_no_broadcasting = True
        self.equations: dict[Dim, None] = {}
        """Each is an expression that must be zero."""

    def assume_equal(self, a: Dim, b: Dim) -> None:
        if a != b and self.learning and not isinstance(difference := a - b, int):
            self.equations[difference] = None
        super().assume_equal(a, b)


class Analysis(Inference):
    """A copy of a model's working graph, with the shapes that its values have on the inputs that it was made for.

    These shapes rest on guesses, so they must not reach the graph that is run.
    """

    def __init__(self, source: WorkingGraph, ranks: Mapping[str, int], settings: Mapping[str, int]) -> None:
        """`ranks` gives a rank to each input that declares none, and `settings` a value to some scalar inputs."""
        working = fresh_copy(source, Promises(nonempty=True))
        working.sizes = sizes = _EquationKeepingSizes()
        super().__init__(working)
        self.ranks, self.settings, self.equations = ranks, settings, sizes.equations
        self.decisions: list[tuple[int, str]] = []
        """The position of each If that always decides the same, and the branch that it takes."""
        self.inputs = [value for value in working.graph.inputs if not (value.origin and value.origin.is_initializer())]
        """The inputs that a caller must give."""
        # An equation is solved for its youngest unknown, and a mask's length should follow from the other lengths.
        working.graph.inputs.sort(key=is_mask)
        self._bind_all_inputs()
        self.infer_graph(working.graph)
        self._bind_all_inputs()

    def infer(self, node: Node, *, learn: bool = True) -> None:
        if node.graph.parent is None and (sizes := _channels(node)):
            self.sizes.learning = True
            if not isinstance(sizes[0], int):
                self.sizes.assume_equal(*sizes)
            self.sizes.learning = False
        if node.op == "If" and node.graph.parent is None and (truth := static(node.inputs[0].items)):
            self._take_branch(node, "then_branch" if truth[0] else "else_branch")
        else:
            super().infer(node, learn=learn)

    def _take_branch(self, node: Node, name: str) -> None:
        """Drop the other branch, and make this one count as a main graph, so that its demands on sizes are learned."""
        (body,) = node.bodies[name]
        node.bodies, body.parent = {name: [body]}, None
        self.decisions.append((node.position, name))
        self.infer_graph(body)
        for output, value in zip(node.outputs, body.outputs, strict=False):
            self.record(output, value.dtype, value.shape, value.items)

    def unknown_shape_count(self) -> int:
        """Count the nodes whose shapes could not be derived. A wrong rank makes more of them."""
        return sum(not node.op or any(v.shape is None for v in node.outputs) for node in self.working.graph.walk())

    def _bind_all_inputs(self) -> None:
        self.bind_inputs()
        for value in self.inputs:
            if (rank := self.ranks.get(value.name or "")) is not None:
                self.record(value, value.dtype, tuple(self.sizes.unknown(value, axis, 1) for axis in range(rank)))
            if (setting := self.settings.get(value.name or "")) is not None:
                self.record(value, value.dtype, value.shape, (setting,))


def analyses_of(source: WorkingGraph) -> list[Analysis]:
    """Return one analysis, or if inputs lack a rank, one for each of the likeliest choices of ranks."""
    declared = (value.origin for value in source.graph.inputs if value.origin)
    unranked = [
        value.name or ""
        for value in declared
        if value.shape is None and isinstance(value.type, ir.TensorType) and not value.is_initializer()
    ]
    choices = [(rank,) * len(unranked) for rank in _LIKELY_RANKS]
    if math.pow(len(_LIKELY_RANKS), min(len(unranked), 9)) <= _MOST_RANK_COMBINATIONS:
        choices += itertools.product(_LIKELY_RANKS, repeat=len(unranked))
    found = [Analysis(source, dict(zip(unranked, ranks, strict=True)), {}) for ranks in dict.fromkeys(choices)]
    return sorted(found, key=Analysis.unknown_shape_count)[:_MOST_ANALYSES] if unranked else found


def is_mask(value: Value) -> bool:
    return "mask" in (value.name or "").lower()


def _channels(node: Node) -> tuple[Dim, Dim] | None:
    """Return a size of the node's first input and the size that its weights demand there, if they demand one."""
    data, weights = node.input(0).shape, node.input(1).shape
    if data is None or not weights or len(data) < 2:
        return None
    if node.op in ("Conv", "ConvInteger") and len(weights) == len(data):
        return data[1], weights[1] * node.attrs["group"]
    if node.op == "ConvTranspose" or node.op in _NORMALIZED_BY_CHANNEL:
        return data[1], weights[0]
    if node.op in ("LSTM", "GRU", "RNN", "LayerNormalization", "RMSNormalization") and weights[-1] != 1:
        return data[-1], weights[-1]
    return None
