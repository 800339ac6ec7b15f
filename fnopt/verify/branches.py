"""Which bodies of If, Loop and the like the inputs have reached, and what can be said of the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fnopt.graph.nodes import Graph, Node
from fnopt.verify.dead import Axis, dead_bodies
from fnopt.verify.fingerprints import Fingerprints
from fnopt.verify.monitor import ForcedBranch
from fnopt.verify.pair import Pair
from fnopt.verify.runs import PlannedModel


@dataclass(frozen=True)
class UnreachedBody:
    """A body that no input has reached, although the node that owns it has run."""

    model: PlannedModel
    owner: Node
    attribute: str
    body: Graph

    def describe(self) -> str:
        whose = "original" if self.model.is_reference else "result"
        return f"the {self.attribute} of {self.owner.describe()} in the {whose}"


class Branches:
    """Tracks which bodies of the two models have been reached, run by force, or shown to be dead."""

    def __init__(self, pair: Pair) -> None:
        self._models = pair.reference, pair.candidate
        self._reached: set[Graph] = set()
        self._compared: set[Graph] = set()
        """The bodies that were reached, and those that were run by force."""
        self._dead: set[Graph] = set()
        self._twins: dict[Node, Node] = {}

    @property
    def exist(self) -> bool:
        return any(model.context.control_nodes for model in self._models)

    def note(self, bodies: Collection[Graph], *, is_forced: bool) -> bool:
        """Record that both models were compared on inputs that ran these bodies, and tell whether any is new."""
        is_new = not self._compared.issuperset(bodies)
        self._compared.update(bodies)
        self._reached.update(() if is_forced else bodies)
        return is_new

    def find_dead_and_twins(self, nonempty: Collection[Axis], *, one_size_per_name: bool) -> None:
        """If bodies are left, find the dead ones, and pair the two models' control nodes."""
        if self._unreached(self._compared):
            for model in self._models:
                self._dead |= dead_bodies(model, self._reached, nonempty, one_size_per_name)
            first, second = (
                [node for node in model.context.control_nodes if not self._is_dead(node.graph)]
                for model in self._models
            )
            self._twins = _paired(first, second)

    def unchecked_bodies(self) -> list[UnreachedBody]:
        """Return the bodies that are neither compared, nor dead, nor the same in both models."""
        parts = [part for part in self._unreached(self._compared) if part.body not in self._dead]
        fingerprints = Fingerprints(self._compared)
        return [part for part in parts if not self._is_unchanged(part, fingerprints)]

    def unreached_nodes(self) -> int:
        """Count the nodes of the result that no input has led to."""
        parts = self._unreached(self._reached)
        return sum(len(list(part.body.walk())) for part in parts if not part.model.is_reference)

    def force_unreached(self, *, wanted: bool) -> None:
        """Make each control node with a live body that no input reaches run that body too, or stop doing so."""
        forced_branches: dict[Node, ForcedBranch] = {}
        for model in self._models if wanted else ():
            for node in model.context.control_nodes:
                if any(body not in self._reached and body not in self._dead for body in node.subgraphs()):
                    forced_branches |= self._forced_branches(node, model.is_reference)
        for model in self._models:
            model.context.monitor.forced_branches = forced_branches

    def _forced_branches(self, node: Node, is_of_reference: bool) -> dict[Node, ForcedBranch]:
        twin = self._twins.get(node)
        if twin is None:
            return {node: ForcedBranch(None, range(len(node.outputs)))}
        first, second = (node, twin) if is_of_reference else (twin, node)
        label = f"the body of {first.describe()} that no input chooses"
        names = [[value.name for value in each.outputs] for each in (first, second)]
        if len(names[0]) == len(names[1]) and sorted(map(str, names[0])) != sorted(map(str, names[1])):
            names[1] = names[0]  # They were renamed, and so go by their places.
        common = [name for name in names[0] if name in names[1]]
        return {
            each: ForcedBranch(f"{label} (#{first.position})", [own.index(name) for name in common])
            for each, own in zip((first, second), names, strict=True)
            if len(common) == len(names[1])
        }

    def _unreached(self, reached: Collection[Graph]) -> list[UnreachedBody]:
        return [
            UnreachedBody(model, node, attribute, body)
            for model in self._models
            for node in model.context.control_nodes
            if node.graph.parent is None or node.graph in reached
            for attribute, bodies in node.bodies.items()
            for body in bodies
            if body not in reached
        ]

    def _is_dead(self, graph: Graph | None) -> bool:
        while graph is not None and graph not in self._dead:
            graph = graph.parent
        return graph is not None

    def _is_unchanged(self, part: UnreachedBody, fingerprints: Fingerprints) -> bool:
        twin = self._twins.get(part.owner)
        others = (body for body in twin.subgraphs() if body not in self._compared) if twin else ()
        return any(fingerprints.of(body) == fingerprints.of(part.body) for body in others)


def _paired(first: Iterable[Node], second: Iterable[Node]) -> dict[Node, Node]:
    """Pair nodes by an output's name, then by their own name, and then by their order. Each maps to its twin."""
    twins: dict[Node, Node] = {}
    for keys_of in (lambda n: [v.name for v in n.outputs], lambda n: [n.name], lambda n: [True]):
        groups: dict[object, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        for side, nodes in enumerate((first, second)):
            for node in nodes:
                for key in filter(None, keys_of(node)) if node not in twins else ():
                    groups[node.domain, node.op_type, key][side].append(node)
        for ours, theirs in groups.values():
            for a, b in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
                if a not in twins and b not in twins:
                    twins |= {a: b, b: a}
    return twins
