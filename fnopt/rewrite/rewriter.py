"""The rewriter, through which every change to a working graph is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from fnopt.errors import UsageError, listing
from fnopt.graph.dims import Dim
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import ABSENT, UNLISTED, Graph, Node, Value
from fnopt.kernels.signature import Signature, is_operator, signature_by_name
from fnopt.rewrite.budget import Budget
from fnopt.rewrite.naming import hand_down_names
from fnopt.runtime.ort.optimizer import changes_kernels

_State = TypeVar("_State")
NAMING_HINT = "outside the default domain, write the domain too, as in 'com.microsoft.Gelu'"


class OpsetTooOldError(Exception):
    """A rule has found its pattern, but the operator to replace it with came in a later opset."""

    def __init__(self, op: str) -> None:
        self.op = op


class Rewriter:
    """Builds nodes for rules. They are drafts until the rule returns a replacement and the driver commits it."""

    def __init__(
        self, inference: Inference, budget: Budget, changed: Callable[[Node], None], *, exact: bool = False
    ) -> None:
        """`changed` is called with each node that a rule may newly apply to."""
        working = inference.working
        self.working, self.opset, self.sizes, self.constants = working, working.opset, working.sizes, working.constants
        self.exact = exact
        """Whether the user asks for the same bits. A rule that changes them only on some nodes must leave those."""
        self.advice: dict[Node, str] = {}
        """Notes for the user, by the node that each is about. Equal ones are counted, and given once."""
        self.declined: tuple[str, str | None] | None = None
        """What the rule that is being tried has given to `decline`."""
        self.graph = working.graph
        """Where new nodes go."""
        self.drafts: list[Node] = []
        self.lifted: list[Graph] = []
        self._states: dict[type, Any] = {}
        self._signatures: dict[str, Signature | None] = {}
        self._inference, self._budget, self._changed = inference, budget, changed

    def state(self, kind: type[_State]) -> _State:
        """Return this graph's one instance of `kind`, in which a rule can keep what it has seen."""
        if (state := self._states.get(kind)) is None:
            state = self._states[kind] = kind()
        return state

    def decline(self, reason: str, remedy: str | None = None) -> None:
        """Say why a pattern that nearly matches is left as it is, and which option would help. `--explain` shows it."""
        self.declined = reason, remedy

    def input_with_size(self, size: Dim) -> Value | None:
        """Return the first input of the main graph that has `size` in its shape."""
        return self._inference.input_with_size.get(size)

    def reuse(self, node: Node, *, before: Node | None = None) -> list[Value]:
        """Return the outputs of an existing node, and move it up ahead of `before`, or else as far as it can go."""
        node.position = min(node.position, before.position) if before else _earliest_position(node.inputs)
        return node.outputs

    def has(self, op: str, dtype: ir.DataType | None = None) -> bool:
        """Return whether the model's opset has `op`, and for a first input of `dtype` if that is given."""
        known = self._signature(op)
        return known is not None and (dtype is None or known.accepts(dtype))

    def require(self, op: str) -> Signature:
        """Return the signature of `op`, or abandon the rule if the opset lacks it, which the report can mention."""
        if known := self._signature(op):
            return known
        if is_operator(op):
            raise OpsetTooOldError(op)
        raise UsageError(f"neither ONNX nor ONNX Runtime has an operator {op!r}; {NAMING_HINT}")

    def _signature(self, op: str) -> Signature | None:
        if op not in self._signatures:
            self._signatures[op] = signature_by_name(op, {"": self.opset} | self.working.opset_imports)
        return self._signatures[op]

    def add(self, op: str, *inputs: Value, **parameters: Any) -> Value:
        return self.add_node(op, inputs, 1, parameters).output

    def add_node(self, op: str, inputs: Sequence[Value], output_count: int, parameters: Mapping[str, Any]) -> Node:
        """Build a node. Each parameter that is not None becomes an attribute or an input, as the opset has it."""
        known = self.require(op)
        if known.domain not in self.working.opset_imports:  # It is written only if a node of the domain survives.
            self.working.opset_imports[known.domain] = known.since
            self._signatures.clear()
        operands, attrs = list(inputs), dict(known.defaults)
        attributes, bodies = [], {}
        for name, value in parameters.items():
            if value is None or (name in known.defaults and repr(value) == repr(known.defaults[name])):
                continue
            if isinstance(value, Graph):
                bodies[name] = [value]
            elif name in known.attributes:
                attributes.append(ir.Attr(name, known.attributes[name], value))
                attrs[name] = attributes[-1].value
            elif name not in known.inputs:
                raise UsageError(
                    f"{op} has no parameter {name!r}; it has {listing([*known.attributes, *known.inputs])}"
                )
            else:
                index = known.inputs[name]
                operands += [ABSENT] * (index + 1 - len(operands))
                operands[index] = value if isinstance(value, Value) else self.constants.of_ints(value)
        while operands and operands[-1] is ABSENT:
            operands.pop()
        operands += [ABSENT] * (known.input_counts.start - len(operands))
        _check_complete(known, operands, output_count, {*attrs, *bodies})
        # As early as it can be, since its result may stand in for values that came before the rule's own node.
        sources = [*operands, *(value for (body,) in bodies.values() for value in body.outputs)]
        node = Node(self.graph, known, operands, attrs, _earliest_position(sources))
        node.attributes = attributes
        node.adopt(bodies)
        node.outputs = [Value(node) for _ in range(output_count)]
        self.graph.nodes.append(node)
        self.drafts.append(node)
        self._inference.infer(node, learn=False)
        return node

    def like(self, node: Node, *inputs: Value, **changes: Any) -> Value:
        """Build the operation of `node` on other inputs, with some parameters changed."""
        return self.add_node(node.op, inputs, 1, node.attrs | changes).output

    def branch(self, build: Callable[[], Value]) -> Graph:
        """Build a subgraph with no inputs, whose one output is the value that `build` returns."""
        outer = self.graph
        body = self.graph = Graph(None, outer)
        try:
            body.result, body.output_count = Node(body, None, [build()], {}, 0), 1
        finally:
            self.graph = outer
        return body

    def lift(self, body: Graph) -> list[Value]:
        """Return the outputs of a subgraph. If the rewrite is committed, its nodes move to the graph around it."""
        self.lifted.append(body)
        return body.outputs

    def _move_out(self, body: Graph) -> None:
        assert body.parent is not None
        for node in body.sort():
            node.graph, node.inferred, node.swept = body.parent, -1, UNLISTED
            for inner in node.subgraphs():
                inner.parent = body.parent
            body.parent.nodes.append(node)
            self._changed(node)
        body.nodes = []

    def commit(self, root: Node | None, replacements: Mapping[Value, Value], *, must_shrink: bool = False) -> bool:
        """Replace the values and remove what becomes dead. Return False, and change nothing, if that is not allowed."""
        replacements = {old: new for old, new in replacements.items() if old.uses and old is not new}
        self._budget.refused_bytes = 0
        if self.drafts:
            self.drafts = self._needed_drafts(replacements)
        is_sound = bool(replacements) and all(
            node.op and (node.domain, node.op_type) not in self.working.opaque for node in self.drafts
        )
        if self.exact and any(changes_kernels(old, new) for old, new in replacements.items()):
            is_sound = False
        if not (is_sound and self._budget.admits(self.drafts, replacements, must_shrink)):
            self.abandon()
            return False
        drafts, self.drafts = self.drafts, []
        while self.lifted:
            self._move_out(self.lifted.pop())
        for old, new in replacements.items():
            _inherit(old, new)
        for node in drafts:
            if root is not None and node.origin is None:
                node.name, node.origin = f"{root.label}/{node.op_type}", root.origin
            node.name = node.name or f"{node.label}/{node.op_type}"
            node.inferred = -1
            self._changed(node)
        for old, new in replacements.items():
            self._redirect(old, new)
        dead = self.remove_dead([old.producer for old in replacements if old.producer])
        if drafts:
            hand_down_names(dead, drafts)
        return True

    def abandon(self) -> None:
        for node in self.drafts:
            self._detach(node)
        self.drafts, self.lifted = [], []

    def remove_dead(self, candidates: list[Node]) -> list[Node]:
        """Remove those of `candidates` that nothing needs, and then all that only they needed. Return them all."""
        dead = []
        while candidates:
            node = candidates.pop()
            if not node.alive or node in self.working.control_nodes or any(value.uses for value in node.outputs):
                continue
            dead.append(node)
            for value in self._detach(node):
                if not value.uses:
                    if value.producer:
                        candidates.append(value.producer)
                elif len(value.uses) == 1:  # many rules wait for a value to have only one reader
                    self._changed(next(iter(value.uses))[0])
        return dead

    def _needed_drafts(self, replacements: Mapping[Value, Value]) -> list[Node]:
        results = set(replacements.values())
        for node in reversed(self.drafts):
            if node.alive and not any(value.uses or value in results for value in node.outputs):
                self._detach(node)
        return [node for node in self.drafts if node.alive]

    def _redirect(self, old: Value, new: Value) -> None:
        uses, old.uses = old.uses, {}
        new.uses.update(uses)
        for reader, index in uses:
            reader.inputs[index] = new
            reader.input_changed()
            self._changed(reader)

    def _detach(self, node: Node) -> list[Value]:
        """Mark `node` dead, and return the values that it and its subgraphs read."""
        node.alive, node.outputs = False, []  # with no cycle left, it is freed without the collector
        read = node.inputs
        for index, value in enumerate(read):
            value.uses.pop((node, index), None)
        if node.bodies:
            inner = [inner for body in node.subgraphs() for inner in (*body.nodes, body.result) if inner.alive]
            read = read + [value for inner_node in inner for value in self._detach(inner_node)]
        return read


def _earliest_position(inputs: Sequence[Value]) -> int:
    return max((value.producer.position for value in inputs if value.producer), default=0)


def _check_complete(known: Signature, inputs: list[Value], output_count: int, attributes: set[str]) -> None:
    """Raise UsageError unless a node with these parts has all that its operator requires, and no more than it takes."""
    absent = (index for index in known.required_inputs if inputs[index] is ABSENT)
    names = list(known.inputs)
    if missing := [*(names[min(index, len(names) - 1)] for index in absent), *sorted(known.required - attributes)]:
        raise UsageError(f"{known.name} needs {listing(missing)}")
    if len(inputs) not in known.input_counts or output_count not in known.output_counts:
        raise UsageError(f"{known.name} cannot have {len(inputs)} inputs and {output_count} outputs")


def _inherit(old: Value, new: Value) -> None:
    """Give a new value, and its node, the name and the metadata of the one that it replaces."""
    if new.name is None:
        new.name, new.origin = old.name, old.origin
        if new.producer and old.producer and new.producer.origin is None:
            new.producer.name, new.producer.origin = old.producer.name, old.producer.origin
