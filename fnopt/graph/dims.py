"""Sizes as polynomials over unknowns, such as `batch * (sequence + 1)`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

Monomial: TypeAlias = tuple[int, ...]
"""A product of atoms, as their sorted numbers."""
Terms: TypeAlias = dict[Monomial, int]

_MOST_TERMS, _HIGHEST_DEGREE = 12, 8
_LARGEST_DIVISOR = 2**31
LARGEST_SIZE = 2**63 - 1


@dataclass(eq=False, slots=True)
class Atom:
    """An unknown: an input's dimension, or an operation that polynomials cannot express."""

    number: int
    kind: str
    operands: tuple[Hashable, ...]
    low: float
    high: float
    dim: Dim = 0
    """What it stands for: at first itself, and something simpler once that is known to be equal."""

    @property
    def is_free(self) -> bool:
        return isinstance(self.dim, Expr) and self.dim.atom is self


class Expr:
    """A polynomial that is not a constant. Equal ones are the same object, so `==` means provably equal."""

    __slots__ = ("atom", "number", "ring", "terms")

    def __init__(self, ring: Ring, terms: Terms) -> None:
        self.ring = ring
        self.terms = terms
        self.number = len(ring.polynomials)
        """Gives the polynomials of a ring an order that is the same in every run."""
        (monomial, factor), *others = terms.items()
        self.atom = ring.atoms[monomial[0]] if len(monomial) == 1 and factor == 1 and not others else None
        """The atom that this is, if it is nothing more."""

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return self.ring.polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        terms: Terms = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in terms_of(other).items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return self.ring.polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, divisor: int) -> Dim:
        return self.ring.floor_divide(self, divisor)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            names = [f"{self.ring.atoms[number].kind}{number}" for number in monomial]
            return "*".join(names if factor == 1 and names else [str(factor), *names])

        return " + ".join(term(*pair) for pair in self.terms.items())


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
_Dim = TypeVar("_Dim", bound=Dim)


class Ring:
    """The atoms and polynomials of one model."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self._atoms: dict[Hashable, Atom] = {}
        self.polynomials: dict[frozenset[tuple[Monomial, int]], Expr] = {}

    def atom(self, kind: str, operands: tuple[Hashable, ...], low: float = 0, high: float = math.inf) -> Dim:
        """Return the unknown for these arguments. Equal arguments give the same unknown."""
        atom = self._atoms.get((kind, operands))
        if atom is None:
            atom = self._atoms[kind, operands] = Atom(len(self.atoms), kind, operands, low, high)
            self.atoms.append(atom)
            atom.dim = self.polynomial({(atom.number,): 1})
        dim, passed = atom.dim, [atom]
        while isinstance(dim, Expr) and dim.atom and dim.atom.dim is not dim:
            passed.append(dim.atom)
            dim = dim.atom.dim
        for each in passed:  # so that a long chain of equal sizes is walked only once
            each.dim = dim
        return dim

    def polynomial(self, terms: Terms) -> Dim:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if (known := self.polynomials.get(key)) is not None:
            return known
        is_unwieldy = len(terms) > _MOST_TERMS or max(map(len, terms)) > _HIGHEST_DEGREE
        if is_unwieldy or max(map(abs, terms.values())) > 2 * LARGEST_SIZE:
            return self.atom("large", (key,), *bounds(Expr(self, terms)))
        return self.polynomials.setdefault(key, Expr(self, terms))

    def floor_divide(self, dim: Dim, divisor: int) -> Dim:
        """Return `dim // divisor`, for a positive divisor."""
        terms = terms_of(dim)
        whole = self.polynomial({m: factor // divisor for m, factor in terms.items() if not m or not factor % divisor})
        rest = dim - whole * divisor
        if isinstance(rest, int):
            return whole
        for atom in atoms_of(rest):
            # (x // a + y) // b = (x + y * a) // (a * b), so that a chain of strides has one spelling.
            if atom.kind == "floor" and atom.is_free and rest.terms.get((atom.number,)) == 1:
                dividend, inner = cast(tuple[Dim, int], atom.operands)
                if inner * divisor < _LARGEST_DIVISOR and atom not in atoms_of(others := rest - atom.dim):
                    return whole + self.floor_divide(dividend + others * inner, inner * divisor)
        low, high = (bound // divisor if math.isfinite(bound) else bound for bound in bounds(rest))
        return whole + self.bounded("floor", (rest, divisor), low, high)

    def bounded(self, kind: str, operands: tuple[Dim, ...], low: float, high: float) -> Dim:
        """Like `atom`, but also raise the lower bound, as more may be known of the operands by now."""
        dim = self.atom(kind, operands, low, high)
        if isinstance(dim, Expr) and dim.atom:
            dim.atom.low = max(dim.atom.low, low)
        return dim


def terms_of(dim: Dim) -> Terms:
    return {(): dim} if isinstance(dim, int) else dim.terms


def atoms_of(dim: Dim) -> list[Atom]:
    return [] if isinstance(dim, int) else [dim.ring.atoms[number] for monomial in dim.terms for number in monomial]


def as_product(dim: Dim) -> tuple[Monomial, int] | None:
    """Return the atoms and the factor of a size that has a single term, or else None."""
    terms = terms_of(dim)
    return next(iter(terms.items())) if len(terms) == 1 else None


def bounds(dim: Dim) -> tuple[float, float]:
    """Return the lowest and the highest value that `dim` can have."""
    if isinstance(dim, int):
        return dim, dim
    if dim.atom:
        return dim.atom.low, dim.atom.high
    least = most = 0.0
    for monomial, factor in dim.terms.items():
        low, high = float(factor), float(factor)
        for atom in map(dim.ring.atoms.__getitem__, monomial):
            corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
            low, high = min(corners), max(corners)
        least, most = least + low, most + high
    return least, most


def at_least(dim: Dim, other: Dim) -> bool:
    """Whether `dim >= other` always holds."""
    return bounds(dim if other == 0 else dim - other)[0] >= 0 or bounds(dim)[0] >= bounds(other)[1]


def positive(dim: Dim) -> bool:
    return bounds(dim)[0] > 0


def product(dims: Shape) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def with_rank(dims: tuple[_Dim, ...], rank: int) -> tuple[_Dim | int, ...]:
    """Return the shape padded with leading ones up to `rank`, as broadcasting does."""
    return (1,) * (rank - len(dims)) + dims


def static(dims: Shape | None) -> tuple[int, ...] | None:
    """Return `dims` if they are all numbers, or else None."""
    if dims is None or Expr in map(type, dims):
        return None
    return dims  # type: ignore[return-value]
