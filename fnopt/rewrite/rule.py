"""What a rule is. The policy for rules is in docs/architecture.md."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from fnopt.errors import UsageError
from fnopt.graph.nodes import Node, Value

if TYPE_CHECKING:
    from fnopt.rewrite.rewriter import Rewriter

Replacement: TypeAlias = Value | Sequence[Value] | Mapping[Value, Value] | None
"""For the node's first output, for each of its outputs, or for any values at all. None if the rule does not apply."""
RuleFunction: TypeAlias = Callable[[Node, "Rewriter"], Replacement]


class Stage(enum.IntEnum):
    """When a rule starts to apply. It goes on applying in the later stages."""

    CLEAN = 0
    """Removes what exporters leave behind."""
    FUSE = 1
    """Finds decomposed operators, in a graph that is clean."""
    REGROUP = 2
    """Moves work about, which would hide such operators if it came first."""


@dataclass(frozen=True)
class Rule:
    name: str
    apply: RuleFunction
    ops: tuple[str, ...]
    """The operators that it is tried on. With none, it is tried on all standard ones."""
    stage: Stage
    must_shrink: bool
    """Whether to discard a result that does not lower the number of nodes."""
    rounds: bool
    """Whether it regroups floating-point arithmetic, so that the last bits of a result may change."""
    mends: bool = False
    """Whether it is also tried on a standard node that shape inference has refused, which other rules never see."""

    @property
    def identity(self) -> str:
        return (self.apply.__doc__ or "").partition("\n")[0]


def rule(
    *ops: str, stage: Stage = Stage.CLEAN, must_shrink: bool = False, rounds: bool = False, mends: bool = False
) -> Callable[[RuleFunction], Rule]:
    """Make a rule of the function that follows, to be tried on each node of one of the operators `ops`."""
    if not all(isinstance(op, str) for op in ops):
        raise UsageError('a rule names its operators, as in @rule("Relu")')
    return lambda function: Rule(function.__name__, function, ops, stage, must_shrink, rounds, mends)
