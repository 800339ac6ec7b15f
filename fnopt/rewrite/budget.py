"""Limiting how much rewrites may add to the size of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.model.sources import Stored
from fnopt.model.weights import Weight

_NODE_BYTES = 24
"""About the least that a node takes in a file."""
_LEAST_ALLOWANCE, _GROWTH_PERCENT = 512, 1


class Budget:
    """The bytes that new constants may take: those of the constants that they replace, plus one small allowance."""

    def __init__(self, weight_bytes: int, allowance: int | None) -> None:
        self._allowance = (
            max(_LEAST_ALLOWANCE, weight_bytes * _GROWTH_PERCENT // 100) if allowance is None else allowance
        )
        self.refused_bytes = 0
        """What the latest rewrite would have added, if it was refused for that."""

    def admits(self, added: Sequence[Node], replacements: Mapping[Value, Value], must_shrink: bool) -> bool:
        """Tell whether a rewrite fits the budget, and if so charge it."""
        fresh = set(added)
        used = {*replacements.values(), *(value for node in added for value in node.inputs)}
        constants = (v for v in used if v.tensor is not None and all(reader in fresh for reader, _ in v.uses))
        cost = sum(map(_file_bytes, constants))
        if cost <= _NODE_BYTES and not must_shrink:
            return True
        dying, freed = _dying(replacements)
        if must_shrink and len(added) >= dying:
            return False
        cost -= freed + (dying - len(added)) * _NODE_BYTES
        if cost > self._allowance:
            self.refused_bytes = cost
            return False
        self._allowance -= max(cost, 0)
        return True


def _dying(replacements: Mapping[Value, Value]) -> tuple[int, int]:
    """Count the nodes, and the bytes of constants, that would be unused after the replacements."""
    lost = Counter({old: len(old.uses) for old in replacements})
    for old, new in replacements.items():
        lost[new] -= len(old.uses)
    unread, dead, freed = list(replacements), set(), 0
    while unread:
        value = unread.pop()
        freed += _file_bytes(value)
        node = value.producer
        if node is None or node in dead or any(lost[output] < len(output.uses) for output in node.outputs):
            continue
        dead.add(node)
        for operand in node.inputs:
            lost[operand] += 1
            if operand is not ABSENT and lost[operand] == len(operand.uses):
                unread.append(operand)
    return len(dead), freed


def _file_bytes(value: Value) -> int:
    """Return a constant's size in the file, which for varints is less than its type suggests."""
    tensor = value.tensor
    if isinstance(tensor, Weight) and isinstance(tensor.data, Stored):
        return tensor.data.length
    if type(tensor) is ir.TensorProtoTensor:
        return min(tensor.raw.ByteSize(), value.nbytes)
    return value.nbytes
