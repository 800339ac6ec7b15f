"""Operations on sizes, and what can be learned about sizes from the fact that a model runs.

A node of the main graph runs on every input, so whatever it demands of its operands' sizes holds for every input that
the model accepts: a MatMul's inner sizes are equal, and the sizes beside a Reshape's -1 are not zero. Such knowledge
is kept here, and makes shapes simpler when they are next inferred.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Hashable
from fractions import Fraction
from typing import cast

from fnopt.graph.dims import Atom, Dim, Expr, Monomial, Ring, as_product, at_least, atoms_of, bounds, positive, terms_of

_MOST_MEMBERS = 128
"""A broadcast lists so many sizes at most. Beyond that it lists other broadcasts, so that none takes long to make."""


class ShapeError(ValueError):
    """The node cannot run on operands of these shapes."""


class Sizes(Ring):
    def __init__(self) -> None:
        super().__init__()
        self.learning = False
        """On while inferring a node that runs on every input."""
        self.expects_no_broadcasting = False
        """For guessing inputs: takes two sizes that meet to be equal, although one of them might be 1."""
        self.version = 0
        """Rises with each thing learned."""
        self._ignoring_zeros: set[Atom] = set()
        self._whole_multiples: dict[tuple[Monomial, Monomial], Fraction] = {}

    def unknown(self, owner: Hashable, axis: int, least: int = 0) -> Dim:
        return self.atom("size", (owner, axis), least)

    def element(self, owner: Hashable, index: int) -> Dim:
        """Return an unknown for an integer in a tensor of data. It may overflow, so no arithmetic is done on it."""
        return self.atom("element", (owner, index), -math.inf)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if at_least(a, b) or _is(b, "min", a) or _is(a, "max", b):
            return b
        if at_least(b, a) or _is(a, "min", b) or _is(b, "max", a):
            return a
        return self.bounded("min", _in_order(a, b), *map(min, bounds(a), bounds(b)))

    def maximum(self, a: Dim, b: Dim) -> Dim:
        smaller = self.minimum(a, b)
        if smaller in (a, b):
            return b if smaller == a else a
        return self.bounded("max", _in_order(a, b), *map(max, bounds(a), bounds(b)))

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """Return the size that results from broadcasting `a` against `b`."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if self.expects_no_broadcasting or not (_may_be_one(a) or _may_be_one(b)):
            self.assume_equal(a, b)
            return b if isinstance(b, int) else a
        if not _may_be_one(a) or not _may_be_one(b):
            return b if _may_be_one(a) else a
        members = _members(a) | _members(b)
        members -= {
            member for member in members if member.atom and member.atom.kind == "min" and _is_cut(member.atom, members)
        }
        if len(members) > _MOST_MEMBERS:
            members = {cast(Expr, a), cast(Expr, b)}
        if len(members) == 1:
            return members.pop()
        operands = tuple(sorted(members, key=operator.attrgetter("number")))
        return self.bounded("broadcast", operands, 1 if all(map(positive, operands)) else 0, math.inf)

    def zero_copies(self, wanted: Dim, copied: Dim) -> Dim:
        """Return the size that Reshape gives for the target `wanted`, where a zero means the input's size `copied`."""
        if wanted == 0:
            return copied
        if wanted == copied or positive(wanted) or _vanishes_with(copied, wanted):
            return wanted
        return self.atom("copy", (wanted, copied), 1 if positive(copied) else 0)

    def quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        """Return `dividend / divisor`, for a node that runs only if the quotient is whole."""
        if isinstance(dividend, int) and isinstance(divisor, int):
            if not divisor or dividend % divisor:
                raise ShapeError(f"{dividend} elements do not make rows of {divisor}")
            return dividend // divisor
        exact = self.exact_quotient(dividend, divisor)
        if exact is not None:
            return exact
        above, below = as_product(dividend), as_product(divisor)
        if not (above and below):
            return self.atom("quotient", (dividend, divisor), positive(dividend))
        ratio, factor = _cancel(above[0], below[0]), Fraction(above[1], below[1])
        # The unit is the least multiple of the ratio that is known to be whole, so that 8s/t is seen to be 4 * (2s/t).
        known = Fraction(1) if self._covers(*ratio) else self._whole_multiples.get(ratio, factor)
        unit = Fraction(math.gcd(known.numerator, factor.numerator), math.lcm(known.denominator, factor.denominator))
        if self.learning:
            self.version += unit != known
            self._whole_multiples[ratio] = unit
        numerator = self.polynomial({ratio[0]: unit.numerator})
        denominator = self.polynomial({ratio[1]: unit.denominator})
        return self.atom("quotient", (numerator, denominator), positive(numerator)) * int(factor / unit)

    def quotient_without_zeros(self, dividend: Dim, divisor: Dim) -> Dim:
        """Like `quotient`, but zeros are left out of both products, so a positive result does not rule them out."""
        result = self.quotient(dividend, divisor)
        if not positive(divisor):
            self._ignoring_zeros.update(atom for atom in atoms_of(result) if atom.kind == "quotient")
        return result

    def exact_quotient(self, dividend: Dim, divisor: Dim) -> Dim | None:
        """Return the polynomial that gives `dividend` when multiplied by `divisor`, or None if none is found."""
        if divisor == 0:
            return None
        quotient: Dim = 0
        leading, leading_factor = max(terms_of(divisor).items(), key=_by_degree)
        for _ in range(len(terms_of(dividend)) + 1):
            if dividend == 0:
                return quotient
            monomial, factor = max(terms_of(dividend).items(), key=_by_degree)
            left, unmatched = _cancel(monomial, leading)
            if unmatched or factor % leading_factor:
                return None
            step = self.polynomial({left: factor // leading_factor})
            quotient, dividend = quotient + step, dividend - step * divisor
        return None

    def assume_positive(self, dim: Dim) -> None:
        """Note that the size `dim` is not zero."""
        pending = [dim] if self.learning else []
        while pending:
            dim = pending.pop()
            for atom in atoms_of(dim) if as_product(dim) else ():
                if atom.low == 0:
                    atom.low = 1
                    self.version += 1
                    pending += () if atom in self._ignoring_zeros else _operands_that_zero(atom)

    def assume_not_negative(self, dim: Dim) -> None:
        """Note that the node demands `dim >= 0`. That bounds an unknown, if `dim` has only one."""
        while self.learning and len(atoms := atoms_of(dim)) == 1 and atoms[0].kind != "element":
            atom, terms = atoms[0], terms_of(dim)
            factor = terms[atom.number,]
            if factor < 0 or (least := -(terms.get((), 0) // factor)) <= atom.low:
                return
            if least > 0:
                self.assume_positive(atom.dim)
            atom.low = least
            self.version += 1
            if atom.kind != "floor":
                return
            dividend, divisor = _dims(atom)
            dim = dividend - divisor * least

    def assume_equal(self, a: Dim, b: Dim) -> None:
        """Note that the node demands `a == b`. Raises ShapeError if that can never hold."""
        while a != b:
            difference = a - b
            if isinstance(difference, int):
                raise ShapeError(f"the sizes {a} and {b} differ")
            if not self.learning:
                return
            left, right = as_product(a), as_product(b)
            if left and right and (positive(a) or positive(b)):
                self.assume_positive(a)
                self.assume_positive(b)
                above, below = _cancel(left[0], right[0])
                difference = self.polynomial({above: left[1]}) - self.polynomial({below: right[1]})
            solved = self._solve(difference)
            if solved is None or solved.kind != "quotient":
                return
            dividend, divisor = _dims(solved)
            a, b = dividend, divisor * solved.dim

    def _solve(self, zero: Dim) -> Atom | None:
        """Solve `zero == 0` for its newest atom, which rules out cycles, and return that atom or None."""
        atom = max(atoms_of(zero), key=lambda atom: atom.number, default=None)
        if atom is None or atom.kind == "element":
            return None
        itself = self.polynomial({(atom.number,): 1})
        factor = terms_of(zero).get((atom.number,), 0)
        solution = self.exact_quotient(itself * factor - zero, factor)
        if solution is None or not atom.is_free or any(a.number >= atom.number for a in atoms_of(solution)):
            return None
        atom.dim = solution
        self.version += 1
        if atom.low > 0:
            self.assume_positive(solution)
        return atom

    def _covers(self, above: Monomial, below: Monomial) -> bool:
        """Tell whether each size in `below` was broadcast into one in `above`, and so divides it."""
        spare = [_members(self.polynomial({(number,): 1})) for number in above]
        for number in below:
            wanted = _members(self.polynomial({(number,): 1}))
            if (match := next((members for members in spare if members >= wanted), None)) is None:
                return False
            spare.remove(match)
        return True


def is_size(dim: Dim) -> bool:
    """Whether `dim` is made of sizes alone, rather than of a tensor's data."""
    return isinstance(dim, int) or all(atom.kind != "element" for atom in atoms_of(dim))


def _dims(atom: Atom) -> tuple[Dim, ...]:
    return cast(tuple[Dim, ...], atom.operands)


def _is(dim: Dim, kind: str, operand: Dim) -> bool:
    return isinstance(dim, Expr) and dim.atom is not None and dim.atom.kind == kind and operand in dim.atom.operands


def _in_order(*dims: Dim) -> tuple[Dim, ...]:
    return tuple(sorted(dims, key=lambda dim: sorted(terms_of(dim).items())))


def _members(dim: Dim) -> set[Expr]:
    """Return the sizes that were broadcast into `dim`, which must not be a constant."""
    assert isinstance(dim, Expr)
    return set(cast(tuple[Expr, ...], dim.atom.operands)) if dim.atom and dim.atom.kind == "broadcast" else {dim}


def _is_cut(minimum: Atom, members: set[Expr]) -> bool:
    """Tell whether `minimum` is min(length, limit) for a length among `members`, and so adds nothing to them."""
    limits = _dims(minimum)
    return any(isinstance(limit, int) and limit > 1 for limit in limits) and not members.isdisjoint(limits)


def _may_be_one(dim: Dim) -> bool:
    low, high = bounds(dim)
    terms = terms_of(dim)
    step = math.gcd(*(factor for monomial, factor in terms.items() if monomial))
    return low <= 1 <= high and (not step or (1 - terms.get((), 0)) % step == 0)


def _operands_that_zero(atom: Atom) -> tuple[Dim, ...]:
    """Return the operands that make `atom` zero if any one of them is zero."""
    if atom.kind in ("broadcast", "min"):
        return _dims(atom)
    return _dims(atom)[:1] if atom.kind in ("quotient", "floor") else ()


def _vanishes_with(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is zero whenever `other` is."""
    if not (as_product(dim) and as_product(other)):
        return False
    zeroing = {atom.dim for atom in atoms_of(dim)}.union(*map(_operands_that_zero, atoms_of(dim)))
    return all(atom.low > 0 or atom.dim in zeroing for atom in atoms_of(other))


def _cancel(above: Monomial, below: Monomial) -> tuple[Monomial, Monomial]:
    top, bottom = Counter(above), Counter(below)
    return tuple((top - bottom).elements()), tuple((bottom - top).elements())


def _by_degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0][::-1]
