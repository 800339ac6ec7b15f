"""Applying rules until none applies."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from fnopt.context import NearMiss
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import UNLISTED, Graph, Node, Value
from fnopt.kernels.signature import first_opset_with
from fnopt.rewrite.budget import Budget
from fnopt.rewrite.options import Options
from fnopt.rewrite.rewriter import OpsetTooOldError, Rewriter
from fnopt.rewrite.rule import Rule, Stage

_MOST_SWEEPS = 6
"""For each stage. A sweep after the first is for patterns that a change far from their root has completed."""
_MOST_REWRITES_PER_NODE = 100
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_HELD_BACK = (
    "Rewrites held back because their rounding would move quantized activations by whole steps: {count}. "
    "--option requantize=true allows them."
)


class Driver:
    """Sweeps the graph in order. At each node it updates the shapes, then tries the rules for its operator."""

    def __init__(self, inference: Inference, rules: Sequence[Rule], budget: Budget, options: Options) -> None:
        self.rewriter = Rewriter(inference, budget, self._requeue, exact=options.exact)
        self.hits: Counter[str] = Counter()
        """By rule, in the order in which they first fired."""
        self.wanted: dict[Node, str] = {}
        """Nodes that would become an operator that the opset lacks."""
        self._inference, self._rules, self._budget = inference, rules, budget
        self._declined: dict[Node, tuple[str, str, str | None]] = {}
        """For each node that nearly matches a rule: the rule, the reason and the remedy."""
        self._exact: set[Node] = set()
        self._by_op: dict[str, list[Rule]] = {}
        menders = [rule for rule in rules if rule.mends]
        self._mending = {op: [each for each in menders if op in each.ops] for rule in menders for op in rule.ops}
        self._stage = Stage.CLEAN
        self._sweep_number = 0
        self._new: deque[Node] = deque()
        self._again: dict[Node, None] = {}
        nodes = list(inference.working.graph.walk())
        self._rewrites_left = _MOST_REWRITES_PER_NODE * (len(nodes) + 10)
        for node in nodes:
            node.swept = 0
        # First of all, as nothing may be learned from a node that need not run.
        self.rewriter.remove_dead(nodes.copy())
        self._has_quantizers = not options.requantize and any(node.op in _QUANTIZERS for node in nodes)

    def run(self) -> None:
        sizes = self.rewriter.sizes
        for self._stage in Stage:
            self._by_op.clear()
            for _ in range(_MOST_SWEEPS):
                before = sizes.version, self.hits.total()
                self._sweep_number += 1
                if self._has_quantizers:
                    self._exact = _upstream_of_quantizers(self.rewriter.working.graph)
                self._inference.bind_inputs()
                self._sweep(self.rewriter.working.graph)
                self._revisit()
                # The next stage sweeps anyway, but its patterns must not meet shapes that could be simpler.
                if sizes.version == before[0] and (self.hits.total() == before[1] or self._stage != max(Stage)):
                    break

    def near_misses(self) -> list[NearMiss]:
        nodes: dict[tuple[str, str, str | None], list[Node]] = defaultdict(list)
        for node, why in self._declined.items():
            if node.alive:
                nodes[why].append(node)
        return [
            NearMiss(*why, len(each), min(each, key=lambda node: node.position).label) for why, each in nodes.items()
        ]

    def _sweep(self, graph: Graph) -> None:
        for node in graph.sort():
            if node.swept != self._sweep_number:
                self._new.append(node)
                self._visit_new()

    def _revisit(self) -> None:
        while self._again:
            nodes, self._again = self._again, {}
            for node in sorted(nodes, key=lambda node: node.position):
                if node.alive:
                    self._visit(node)
                    self._visit_new()

    def _visit_new(self) -> None:
        while self._new:
            node = self._new.popleft()
            if node.alive:
                self._visit(node)
                if node.bodies and node.alive:
                    for body in node.subgraphs():
                        self._sweep(body)

    def _requeue(self, node: Node) -> None:
        if node.swept == self._sweep_number:
            self._again[node] = None
        elif node.swept == UNLISTED and node is not node.graph.result:
            node.swept = self._sweep_number
            self._new.append(node)

    def _visit(self, node: Node) -> None:
        node.swept = self._sweep_number
        self._inference.infer(node)
        if not node.op and (node.signature is None or node.signature.name not in self._mending):
            return
        rewriter = self.rewriter
        rewriter.graph = node.graph
        if self.wanted:
            self.wanted.pop(node, None)  # another rule may have changed the pattern since
        if self._declined:
            self._declined.pop(node, None)
        assert node.signature is not None
        rules = self._by_op.get(node.op) if node.op else self._mending[node.signature.name]
        if rules is None:
            rules = self._index(node)
        for rule in rules:
            try:
                result = rule.apply(node, rewriter)
            except OpsetTooOldError as error:
                result = None
                if node not in self._exact:
                    self.wanted[node] = error.op
                rewriter.decline(f"the opset has no {error.op}", f"--opset {first_opset_with(error.op)}")
            if result is not None and node in self._exact:
                if rule.rounds:
                    rewriter.advice[node] = _HELD_BACK
                    result = None
                    rewriter.decline("its rounding would move quantized activations", "--option requantize=true")
                self._exact.update(rewriter.drafts)
            if result is None:
                if rewriter.drafts or rewriter.lifted:
                    rewriter.abandon()
            elif rewriter.commit(node, _by_value(node, result), must_shrink=rule.must_shrink):
                self._count(rule)
                rewriter.declined = None
                if node.alive:
                    self._again[node] = None
                return
            elif self._budget.refused_bytes:
                rewriter.decline("its constants would make the file larger", "--option max_growth=SIZE")
            if rewriter.declined:
                self._declined[node], rewriter.declined = (rule.name, *rewriter.declined), None

    def _index(self, node: Node) -> list[Rule]:
        started = (rule for rule in self._rules if rule.stage <= self._stage)
        rules = [rule for rule in started if (node.op in rule.ops if rule.ops else node.is_standard)]
        return self._by_op.setdefault(node.op, rules)

    def _count(self, rule: Rule) -> None:
        self.hits[rule.name] += 1
        self._rewrites_left -= 1
        if self._rewrites_left < 0:
            busiest = ", ".join(name for name, _ in self.hits.most_common(2))
            raise RuntimeError(f"the rewriting does not end; try skipping one of the rules {busiest}")


def _upstream_of_quantizers(graph: Graph) -> set[Node]:
    """Return the nodes that feed a quantizer. A change in their last bit can move its result by a whole step."""
    pending = [node for node in graph.walk() if node.op in _QUANTIZERS]
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        sources = {value.producer for value in node.reads() if value.producer} - found
        found |= sources
        pending += sources
    return found


def _by_value(node: Node, result: Value | Sequence[Value] | Mapping[Value, Value]) -> Mapping[Value, Value]:
    if isinstance(result, Value):
        return {node.outputs[0]: result}
    return result if isinstance(result, Mapping) else dict(zip(node.outputs, result, strict=True))
