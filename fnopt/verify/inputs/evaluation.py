"""Computing symbolic sizes for given sizes of the inputs. Chains of sizes can be long, so nothing here recurses."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from fnopt.graph.dims import LARGEST_SIZE, Atom, Dim, Expr, Monomial, Ring, terms_of

_Terms = Iterable[tuple[Monomial, int]]
_CEILING = 2 * LARGEST_SIZE
"""Sizes stop growing here, since a chain of squarings would otherwise make numbers with millions of digits."""

_FORMULAS: dict[str, Callable[..., int]] = {
    "floor": lambda dividend, divisor: dividend // divisor,
    "quotient": lambda dividend, divisor: dividend // (divisor or 1),
    "mod": lambda dividend, divisor: dividend % divisor,
    "min": min,
    "max": max,
    "broadcast": max,
    "copy": lambda wanted, copied: wanted or copied,
    "large": lambda value: value,
    "pool": lambda room, stride, rounds_up: (-(-room // stride) if rounds_up else room // stride) + 1,
}


class Formula:
    """Some symbolic sizes, as a function of the free dimensions of the inputs."""

    def __init__(self, ring: Ring, dims: Iterable[Dim], free: Container[Atom]) -> None:
        """`free` has the unknowns that the caller gives values to."""
        self._dims = [terms_of(dim).items() for dim in dims]
        definitions: dict[int, tuple[Callable[..., int], list[_Terms]]] = {}
        self.variables: list[Atom] = []
        """The free unknowns that the sizes depend on."""
        self._guesses: dict[int, int] = {}
        pending, seen = [number for terms in self._dims for number in _numbers(terms)], set[int]()
        while pending:
            if (number := pending.pop()) in seen:
                continue
            seen.add(number)
            atom = ring.atoms[number]
            if atom in free:
                self.variables.append(atom)
            elif definition := _definition(atom):
                definitions[number] = definition
                pending += (inner for terms in definition[1] for inner in _numbers(terms))
            else:
                self._guesses[number] = int(max(atom.low, 1))
        # An unknown is always defined by older ones, so this order has each after all that it needs.
        self._steps = sorted(definitions.items())

    @property
    def depends_on_data(self) -> bool:
        """Whether some size cannot be computed from shapes. It then counts as the least that it can be."""
        return bool(self._guesses)

    def __call__(self, sizes: Mapping[Atom, int]) -> list[int]:
        values = self._guesses | {atom.number: sizes[atom] for atom in self.variables}

        def total(terms: _Terms) -> int:
            exact = sum(factor * math.prod(map(values.__getitem__, monomial)) for monomial, factor in terms)
            return max(-_CEILING, min(exact, _CEILING))

        for number, (function, operands) in self._steps:
            values[number] = function(*map(total, operands))
        return list(map(total, self._dims))


def _definition(atom: Atom) -> tuple[Callable[..., int], list[_Terms]] | None:
    """Return the function that gives the unknown's value, and the operands that it takes."""
    operands: Any = atom.operands
    if atom.kind == "large":
        return _FORMULAS["large"], [operands[0]]
    if atom.kind == "size" and isinstance(operands[0], Expr) and len(operands) == 5:
        room, stride, _, _, rounds_up = operands
        return _FORMULAS["pool"], [terms_of(dim).items() for dim in (room, stride, rounds_up or 0)]
    if atom.kind in _FORMULAS:
        return _FORMULAS[atom.kind], [terms_of(dim).items() for dim in operands]
    return None if atom.is_free else (_FORMULAS["large"], [terms_of(atom.dim).items()])


def _numbers(terms: _Terms) -> Iterable[int]:
    return (number for monomial, _ in terms for number in monomial)
