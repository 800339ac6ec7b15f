"""What the user says about quality: a kind and a floor for each output. This module imports no NumPy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fnopt.errors import UsageError, listing

AUTO, IGNORE, CUSTOM = "auto", "ignore", "custom"
DEFAULT_FLOORS = {"classes": 0.97, "features": 0.995, "values": 0.98, CUSTOM: 0.97}
_KINDS = ("classes", "features", "values", IGNORE, AUTO)

QualityFunction: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]], Any]
"""It gets one feed, the original's outputs and the candidate's, and returns a score or an array of scores."""
_OneGoal: TypeAlias = str | QualityFunction | tuple[str | QualityFunction, float]
QualitySpec: TypeAlias = _OneGoal | Sequence[_OneGoal] | Mapping[str, _OneGoal]
"""The keyword `quality`, which docs/budget.md describes."""


@dataclass(frozen=True)
class Goal:
    kind: str = AUTO
    floor: float | None = None
    """None stands for the kind's default."""
    function: QualityFunction | None = None


@dataclass(frozen=True)
class Goals:
    by_output: Mapping[str, Goal]
    """The name "" stands for every output that is not named."""
    ignore_padding: bool

    @classmethod
    def parse(cls, quality: QualitySpec | None, ignore_padding: bool) -> Goals:
        by_output: dict[str, Goal] = {}
        for name, goal in _goals_in("", () if quality is None else quality):
            if by_output.setdefault(name, goal) != goal:
                raise UsageError(f"the quality of {f'the output {name!r}' if name else 'all outputs'} is given twice")
        return cls(by_output, bool(ignore_padding))

    def for_outputs(self, names: Sequence[str]) -> dict[str, Goal]:
        """Return the goal of each of a model's outputs that is not ignored."""
        if unknown := [name for name in self.by_output if name and name not in names]:
            raise UsageError(f"the quality names {listing(unknown)}, but the model's outputs are {listing(names)}")
        goals = {name: self.by_output.get(name) or self.by_output.get("", Goal()) for name in names}
        if not (counted := {name: goal for name, goal in goals.items() if goal.kind != IGNORE}):
            raise UsageError("the quality ignores every output, which leaves nothing to judge the result by")
        return counted

    def identity(self) -> object:
        """Return what a cache key must cover."""
        return {name: vars(goal) for name, goal in self.by_output.items()}, self.ignore_padding


def _goals_in(name: str, given: Any, floor: Any = None) -> Iterator[tuple[str, Goal]]:
    match given:
        case str():
            own_name, _, rest = given.rpartition("=")
            kind, has_floor, own_floor = rest.partition(":")
            if kind not in _KINDS:
                raise UsageError(f"the quality {given!r} is not [OUTPUT=]KIND[:FLOOR] with a kind of {listing(_KINDS)}")
            yield own_name or name, Goal(kind, _checked_floor(own_floor if has_floor else floor))
        case (measure, int() | float() as own_floor):
            yield from _goals_in(name, measure, own_floor)
        case Mapping():
            yield from (goal for key, each in given.items() for goal in _goals_in(key, each))
        case Sequence():
            yield from (goal for each in given for goal in _goals_in(name, each))
        case _ if callable(given):
            yield name, Goal(CUSTOM, _checked_floor(floor), given)
        case _:
            raise UsageError(f"a quality is a string such as 'classes:0.99' or a function, not {given!r}")


def _checked_floor(given: str | float | None) -> float | None:
    if given is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(given) <= 1:
            return float(given)
    raise UsageError(f"a floor of quality is a number from 0 to 1, not {given!r}")
