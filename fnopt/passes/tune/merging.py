"""Merging two versions of a model into one, in which a condition chooses between them wherever they differ.

The nodes that both have, and so the weights, stand once in the main graph. The others go into the branches of some
Ifs. Each branch computes just what its own version does, so the result is right however the nodes are paired.
"""

from __future__ import annotations

import functools
import graphlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
import xxhash

from fnopt.passes.tune.editor import Editor, hand_over_name, is_constant
from fnopt.passes.tune.values import Facts, describe_values

_Pair: TypeAlias = tuple[ir.Value, ir.Value]
"""The operands that the careful and the bold version have in one place."""

_LEAST_WEIGHT_BYTES = 4096
_MOST_UNSHARED = 0.05
"""The share of the weights' bytes that only the branches may read. A runtime keeps a copy for each branch."""
_MOST_DUMMY_ELEMENTS = 64


def merged(careful: ir.Model, bold: ir.Model, condition: Callable[[Editor], ir.Value]) -> ir.Model | None:
    """Return a model that runs `bold` if the condition holds, and else `careful`, or None if they share too little.

    Neither may have subgraphs. `condition` adds the nodes that compute it from the inputs of `careful`.
    """
    pairing = _Pairing(careful, bold)
    facts = describe_values(careful) | describe_values(bold)
    try:
        rounds = pairing.rounds()
    except graphlib.CycleError:
        return None
    private = [value for node in pairing.unpaired for value in node.outputs if value.uses()]
    if not pairing.shares_weights() or not all(value in facts and facts[value].dtype for value in private):
        return None
    return _Writer(pairing, rounds, facts, condition).write()


class _Pairing:
    """Pairs the nodes that have the same operation and operands. Those with a weight may differ in the others."""

    def __init__(self, careful: ir.Model, bold: ir.Model) -> None:
        self.careful, self.bold = careful, bold
        self.same: dict[ir.Value, ir.Value] = {}
        """For the values of both versions that the main graph has, the one of the careful version."""
        self.twins: dict[ir.Node, ir.Node] = {}
        """The bold twin of each careful node that has one."""
        self._join(zip(careful.graph.inputs, bold.graph.inputs, strict=True))
        theirs = {id(value.const_value) for value in bold.graph.initializers.values()}
        self._shared_tensors = theirs & {id(value.const_value) for value in careful.graph.initializers.values()}
        self._contents: dict[int, Hashable] = {}
        self._pair_layers()
        for twin in bold.graph:
            if not _has_weight(twin) and (node := self._reader_like(twin)) is not None:
                self._pair(node, twin)
        paired = {*self.twins, *self.twins.values()}
        self.unpaired = [node for model in (careful, bold) for node in model.graph if node not in paired]

    def operands(self, node: ir.Node | None) -> list[_Pair]:
        """Return the operands in which a paired node differs from its twin. None stands for the graph's outputs."""
        sides = (
            (node.inputs, self.twins[node].inputs) if node else (self.careful.graph.outputs, self.bold.graph.outputs)
        )
        return [(a, b) for a, b in zip(*sides, strict=True) if a and b and not self._are_alike(a, b)]

    def rounds(self) -> dict[ir.Node | None, int]:
        """Number the nodes. Each round has some paired nodes, and then an If with the others of its number."""
        unit = {twin: node for node, twin in self.twins.items()}
        waits: dict[ir.Node | None, dict[ir.Node | None, bool]] = {}
        for node in (*self.twins, *self.unpaired, None):
            is_paired = node is None or node in self.twins
            differing = {value for pair in self.operands(node) for value in pair} if is_paired else set()
            own = self.careful.graph.outputs if node is None else node.inputs
            waits[node] = defaultdict(bool)
            for value in (*filter(None, own), *differing):
                if (source := value.producer()) is not None:
                    waits[node][unit.get(source, source)] |= value in differing
        rounds: dict[ir.Node | None, int] = {}
        for node in graphlib.TopologicalSorter(waits).static_order():
            least = (node is None or node in self.twins) and bool(self.operands(node))
            rounds[node] = max([int(least), *(rounds[source] + after_if for source, after_if in waits[node].items())])
        return rounds | {twin: rounds[node] for node, twin in self.twins.items()}

    def shares_weights(self) -> bool:
        apart = {value for node in self.unpaired for value in node.inputs if _is_weight(value)}
        return _bytes(apart) <= _MOST_UNSHARED * _bytes(self.careful.graph.initializers.values())

    def _pair_layers(self) -> None:
        waiting: dict[Hashable, deque[ir.Node]] = defaultdict(deque)
        for node in filter(_has_weight, self.careful.graph):
            waiting[self._key(node, lambda _: None)].append(node)
        for twin in filter(_has_weight, self.bold.graph):
            if found := waiting[self._key(twin, lambda _: None)]:
                self._pair(found.popleft(), twin)

    def _pair(self, node: ir.Node, twin: ir.Node) -> None:
        self.twins[node] = twin
        self._join(zip(node.outputs, twin.outputs, strict=True))

    def _reader_like(self, twin: ir.Node) -> ir.Node | None:
        variables = [value for value in twin.inputs if value and not is_constant(value)]
        if not variables or not all(value in self.same for value in variables):
            return None
        key, readers = self._key(twin, self.same.get), self.same[variables[0]].consumers()
        return next(
            (node for node in readers if node not in self.twins and self._key(node, self.same.get) == key), None
        )

    def _join(self, pairs: Iterable[_Pair]) -> None:
        for careful, bold in pairs:
            self.same[careful] = self.same[bold] = careful

    def _key(self, node: ir.Node, variable: Callable[[ir.Value], Hashable]) -> Hashable:
        operands = (
            value and (self._content(value) if is_constant(value) else (variable(value),)) for value in node.inputs
        )
        attributes = sorted(ir.to_proto(attribute).SerializeToString() for attribute in node.attributes.values())
        return node.op_identifier(), tuple(attributes), tuple(operands), tuple(bool(v.name) for v in node.outputs)

    def _are_alike(self, careful: ir.Value, bold: ir.Value) -> bool:
        if is_constant(careful) and is_constant(bold):
            return self._content(careful) == self._content(bold)
        return self.same.get(bold) is careful

    def _content(self, constant: ir.Value) -> Hashable:
        """Identify a constant. A large one that both versions hold is not read."""
        tensor = constant.const_value
        assert tensor is not None
        if tensor.dtype == ir.DataType.STRING or (_is_weight(constant) and id(tensor) in self._shared_tensors):
            return id(tensor)
        if id(tensor) not in self._contents:
            self._contents[id(tensor)] = (
                tensor.dtype,
                tuple(tensor.shape.numpy()),
                xxhash.xxh3_128_digest(tensor.tobytes()),
            )
        return self._contents[id(tensor)]


class _Writer:
    """Edits a copy of the careful version, in which the paired nodes keep their names."""

    def __init__(
        self,
        pairing: _Pairing,
        rounds: dict[ir.Node | None, int],
        facts: dict[ir.Value, Facts],
        condition: Callable[[Editor], ir.Value],
    ) -> None:
        self._pairing, self._rounds, self._facts, self._editor = pairing, rounds, facts, Editor(pairing.careful)
        self._editor.model.opset_imports.update(pairing.bold.opset_imports)
        self._editor.move_to_end(pairing.careful.graph)
        self._condition = condition(self._editor)
        self._passed_on: dict[ir.Value, ir.Value] = {}
        """The values of unpaired nodes that an earlier If has made available."""
        self._unpaired = set(pairing.unpaired)

    def write(self) -> ir.Model:
        pairing, editor, graph = self._pairing, self._editor, self._editor.model.graph
        nodes, wanted = defaultdict[int, list[ir.Node]](list), defaultdict[int, dict[_Pair, None]](dict)
        for node in pairing.unpaired:
            nodes[self._rounds[node]].append(node)
        for pair in (pair for reader in (*pairing.twins, None) for pair in pairing.operands(reader)):
            wanted[max(self._round_of(value) for value in pair)][pair] = None
        chosen: dict[_Pair, ir.Value] = {}
        for number in range(max(self._rounds.values()) + 1):
            if wanted[number] or nodes[number]:
                chosen |= self._write_if(nodes[number], list(wanted[number]))
        for node, twin in pairing.twins.items():
            for index, (own, other) in enumerate(zip(node.inputs, twin.inputs, strict=True)):
                if own and other and (own, other) in chosen:
                    editor.node(node).replace_input_with(index, chosen[own, other])
        outputs = zip(pairing.careful.graph.outputs, pairing.bold.graph.outputs, strict=True)
        for pair in dict.fromkeys(pair for pair in outputs if pair in chosen):
            hand_over_name(editor.value(pair[0]), chosen[pair])
        graph.sort()
        return editor.finish()

    def _round_of(self, value: ir.Value) -> int:
        return self._rounds[node] if (node := value.producer()) else 0

    def _write_if(self, nodes: list[ir.Node], pairs: list[_Pair]) -> dict[_Pair, ir.Value]:
        later = [value for node in nodes for value in node.outputs if self._is_read_after(value, self._rounds[node])]
        if not pairs and not later:
            return {}
        branches = (functools.partial(self._write_branch, side, nodes, pairs, later) for side in (1, 0))
        results = self._editor.add_if(self._condition, *branches)
        self._passed_on.update(zip(later, results[len(pairs) :], strict=True))
        return dict(zip(pairs, results, strict=False))

    def _is_read_after(self, value: ir.Value, number: int) -> bool:
        """Tell whether a later If needs a value of an unpaired node, for a node of its own or as one of its results."""
        readers = [*value.consumers(), *[None] * value.is_graph_output()]
        pairs = (pair for reader in readers if reader not in self._unpaired for pair in self._pairs_of(reader))
        is_chosen_later = any(value in pair and max(map(self._round_of, pair)) > number for pair in pairs)
        return is_chosen_later or any(each in self._unpaired and self._rounds[each] > number for each in readers)

    def _pairs_of(self, reader: ir.Node | None) -> list[_Pair]:
        return self._pairing.operands(reader and self._careful_twins.get(reader, reader))

    @functools.cached_property
    def _careful_twins(self) -> dict[ir.Node, ir.Node]:
        return {twin: node for node, twin in self._pairing.twins.items()}

    def _write_branch(
        self, side: int, nodes: list[ir.Node], pairs: list[_Pair], later: list[ir.Value]
    ) -> list[ir.Value]:
        editor, own = self._editor, (self._pairing.careful, self._pairing.bold)[side].graph
        copies: dict[ir.Value, ir.Value] = {}

        def copy_of(value: ir.Value) -> ir.Value:
            if is_constant(value):
                return editor.constant(value.const_value) if side else editor.value(value)
            return copies.get(value) or self._passed_on.get(value) or editor.value(self._pairing.same[value])

        for node in (node for node in nodes if node.graph is own):
            copies.update(
                zip(node.outputs, editor.add_like(node, [v and copy_of(v) for v in node.inputs]), strict=True)
            )
        return [*(copy_of(pair[side]) for pair in pairs), *(copies.get(each) or self._dummy(each) for each in later)]

    def _dummy(self, value: ir.Value) -> ir.Value:
        """Stand in for a value that only the other branch computes, and that only the other branches read."""
        facts = self._facts[value]
        assert facts.dtype is not None
        dims = [dim if isinstance(dim, int) else 1 for dim in facts.shape or ()]
        # With the same rank, and the same length for a list of sizes, ranks can still be derived after the If.
        dims = dims if np.prod(dims) <= _MOST_DUMMY_ELEMENTS else [1] * len(dims)
        return self._editor.constant(np.zeros(dims, facts.dtype.numpy()))


def _has_weight(node: ir.Node) -> bool:
    return any(map(_is_weight, node.inputs))


def _is_weight(value: ir.Value | None) -> bool:
    return value is not None and is_constant(value) and _bytes([value]) >= _LEAST_WEIGHT_BYTES


def _bytes(constants: Iterable[ir.Value | None]) -> int:
    return sum(value.const_value.nbytes for value in constants if value and value.const_value)
