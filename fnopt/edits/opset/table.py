"""The table of version steps: for each operator, the opsets that changed it, and how a node crosses each of them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fnopt.kernels.signature import signature

Conversion: TypeAlias = Callable[[Any], None]
"""A function that edits a `Draft`. That class applies this table, so it is not imported here."""


class InexpressibleError(Exception):
    """No nodes of the target opset are known to mean the same. The message completes "the node ..."."""


@dataclass(frozen=True)
class Step:
    """The change that one opset made to one operator."""

    opset: int
    """The opset that it leads to."""
    convert: Conversion | None = None
    """Rewrites a node for that opset. None if every node means the same in it."""
    needs_shapes: bool = False
    """Whether `convert` gives a better result where the operands' types and shapes have been derived."""


STEPS: dict[str, dict[int, Step]] = defaultdict(dict)
STEPS_BACK: dict[tuple[str, int], Conversion] = {}
"""Rewrites a node of an operator and opset for the opset before, where dropping default attributes is not enough."""


def step(opset: int, ops: str, *, needs_shapes: bool = False) -> Callable[[Conversion], Conversion]:
    """Register the conversion into `opset` for the operators that `ops` lists."""

    def register(up: Conversion) -> Conversion:
        _add(ops, Step(opset, up, needs_shapes))
        return up

    return register


def step_back(opset: int, ops: str) -> Callable[[Conversion], Conversion]:
    """Register the conversion out of `opset`, into the one before, for the operators that `ops` lists."""

    def register(down: Conversion) -> Conversion:
        STEPS_BACK.update(dict.fromkeys(((op, opset) for op in ops.split()), down))
        return down

    return register


def means_the_same(opset: int, ops: str) -> None:
    _add(ops, Step(opset))


def _add(ops: str, new: Step) -> None:
    for op in ops.split():
        assert new.opset not in STEPS[op], f"{op} has two steps to opset {new.opset}"
        STEPS[op][new.opset] = new


@functools.cache
def conversions(op: str, source: int, target: int) -> tuple[Step, ...]:
    """The steps between two opsets that change a node of `op`, in order."""
    if target < source:
        versions = (
            opset for opset in range(source, target, -1) if (known := signature(op, opset)) and known.since == opset
        )
        return tuple(Step(opset - 1, functools.partial(_lower, op, opset), needs_shapes=True) for opset in versions)
    found = []
    for opset in range(source + 1, target + 1):
        known = signature(op, opset)
        if listed := STEPS.get(op, {}).get(opset):
            found.append(listed)
        elif known is not None and known.since == opset:
            found.append(Step(opset, _name_is_taken if signature(op, opset - 1) is None else _unknown_step))
    return tuple(each for each in found if each.convert)


def _lower(op: str, opset: int, draft: Any) -> None:
    """Spell a node in the opset before the one that brought its version of the operator."""
    new, old, listed = signature(op, opset), signature(op, opset - 1), STEPS.get(op, {}).get(opset)
    assert new is not None
    if down := STEPS_BACK.get((op, opset)):
        down(draft)
    elif old is None:
        draft.expand_function(opset)
    elif listed is None or listed.convert:
        raise InexpressibleError(f"means something else before opset {opset}")
    if old is not None and draft.op == op:
        is_default = {
            name for name, value in draft.attrs.items() if name in new.defaults and value == new.defaults[name]
        }
        draft.attrs = {name: v for name, v in draft.attrs.items() if name in old.attributes or name not in is_default}


def _name_is_taken(draft: Any) -> None:
    raise InexpressibleError(
        f"is not a standard operator, and opset {draft.opset} gives its name to one that may mean something else; "
        f"stop at opset {draft.opset - 1}, or move the node to a domain of its own"
    )


def _unknown_step(draft: Any) -> None:
    raise InexpressibleError(f"changes in opset {draft.opset} in a way that this release of fnopt does not know")
