"""Guessing sizes that a model accepts for its dynamic dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from fnopt.graph.dims import Atom, Dim, Monomial, atoms_of, terms_of
from fnopt.graph.functions import inlinable_functions
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import Value
from fnopt.graph.unpack import Promises, Unit
from fnopt.limits import MOST_ACTIVATION_BYTES, MOST_FEED_BYTES

_MOST_AXES = 64
"""NumPy's limit."""
TOO_LARGE = (
    f"they would pass the limit of {MOST_FEED_BYTES >> 30} GiB or {_MOST_AXES} axes, "
    f"or lead to a tensor over the limit of {MOST_ACTIVATION_BYTES >> 30} GiB"
)
_MOST_CHOSEN_ELEMENTS = 1 << 22
"""For an input whose shape is dynamic."""
_MOST_TOKENS = 1024
"""The memory that attention takes grows with the square."""

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class _Plan:
    batches: tuple[int, ...]
    lengths: tuple[int, ...]
    step: int
    """How far apart two different dynamic dimensions are, so that a model that mixes them up shows it."""
    masks_span_all: bool = False
    """Whether a mask with a length of its own is as long as the others together, as it is with a cache of keys."""


_PLANS = (
    _Plan((3, 1, 2), (11, 6, 8), 1, masks_span_all=True),
    _Plan((3, 1, 2), (11, 6, 8), 1),
    _Plan((3, 1, 2), (12, 6, 8), 0),
    _Plan((1, 1, 1), (12, 6, 8), 0),
    _Plan((2, 1), (64, 32), 0),
    _Plan((2, 1), (1, 1), 0),
    _Plan((2, 3, 4), (2, 3, 4), 0),
    _Plan((1, 1), (224, 256), 0),
    _Plan((2, 1), (224, 224), 0),
    _Plan((1, 1, 1), (384, 512, 640), 0),
    _Plan((1, 2), (3000, 16000), 0),
)


class Guesser:
    """Expects dimensions that meet in a node to be equal, and solves: a mask is as long as past and present."""

    def __init__(self, model: ir.Model) -> None:
        self.unit = Unit(
            model.graph,
            inline=inlinable_functions(model),
            ir_version=model.ir_version,
            promises=Promises(nonempty=True, one_size_per_name=True),
        )
        self.unit.sizes.expects_no_broadcasting = True
        inference = Inference(self.unit)
        inference.bind_inputs()
        inference.infer_graph(self.unit.graph)
        inference.bind_inputs()
        results = (value for node in self.unit.graph.nodes for value in node.outputs)
        self._activations = dict.fromkeys((value.dtype, value.shape) for value in results if value.shape)

    def guesses(self) -> Iterator[list[Shapes]]:
        """Groups of shapes for all the inputs, the smallest group first."""
        seen = []
        for plan in _PLANS:
            group = [self._shapes(*sizes, plan) for sizes in zip(plan.batches, plan.lengths, strict=True)]
            usable = [shapes for shapes in group if shapes is not None]
            if usable and sum(map(math.prod, usable[0].values())) > 1 << 16:  # such as images: two small batches do
                usable = [shapes for shapes in group[::-1][:2] if shapes is not None]
            if usable and usable not in seen:
                seen.append(usable)
                yield usable

    def _shapes(self, batch: int, length: int, plan: _Plan) -> Shapes | None:
        inputs = [value for value in self.unit.graph.inputs if not (value.origin and value.origin.is_initializer())]
        chosen: dict[Atom, int] = {}
        for value in inputs:
            for axis, dim in enumerate(value.shape or ()):
                for atom in _free_atoms(dim):
                    # A later one is longer, as a total is than its parts.
                    chosen.setdefault(atom, batch if _is_batch(value, axis) else length + plan.step * len(chosen))
        if plan.masks_span_all:
            others = _lengths(value for value in inputs if not is_mask(value))
            for atom in _lengths(filter(is_mask, inputs)) - others if others else ():
                chosen[atom] = sum(chosen[other] for other in others)
        shapes = {value.name or "": self._shape(value, chosen, batch, length) for value in inputs}
        is_fixed = {value.name: value.shape is not None and not any(map(atoms_of, value.shape)) for value in inputs}
        fits = all(
            min(dims, default=0) >= 0
            and len(dims) <= _MOST_AXES
            and (is_fixed[name] or math.prod(dims) <= _MOST_CHOSEN_ELEMENTS)
            for name, dims in shapes.items()
        )
        is_long_text = length > _MOST_TOKENS and any(
            value.dtype and value.dtype.is_integer() and length in shapes[value.name or ""] for value in inputs
        )
        if not fits or is_long_text or sum(_bytes(v.dtype, shapes[v.name or ""]) for v in inputs) > MOST_FEED_BYTES:
            return None
        # In the graph's order, so that the first to be too large ends it, before the numbers themselves grow large.
        sizes = (_bytes(dtype, [self._size(dim, chosen) for dim in shape]) for dtype, shape in self._activations)
        return None if any(size > MOST_ACTIVATION_BYTES for size in sizes) else shapes

    def _shape(self, value: Value, chosen: dict[Atom, int], batch: int, length: int) -> tuple[int, ...]:
        if value.shape is None:  # an unknown rank, or the elements of a sequence
            declared = value.origin.shape if value.origin else None
            if declared is None:
                return (batch, length) if batch > 1 else (length,)
            return tuple(dim if isinstance(dim, int) and dim >= 0 else length for dim in declared)
        return tuple(self._size(dim, chosen) for dim in value.shape)

    def _size(self, dim: Dim, known: dict[Atom, int]) -> int:
        return self._sum(terms_of(dim).items(), known)

    def _sum(self, terms: Iterable[tuple[Monomial, int]], known: dict[Atom, int]) -> int:
        atoms = self.unit.sizes.atoms
        return sum(factor * math.prod(self._value(atoms[n], known) for n in monomial) for monomial, factor in terms)

    def _value(self, atom: Atom, known: dict[Atom, int]) -> int:
        """What depends on the data counts as the least that it can be."""
        if atom not in known:
            operands: Any = atom.operands
            if not atom.is_free:
                known[atom] = self._size(atom.dim, known)
            elif atom.kind == "floor":
                known[atom] = self._size(operands[0], known) // operands[1]
            elif atom.kind == "large":
                known[atom] = self._sum(operands[0], known)
            else:
                known[atom] = int(max(atom.low, 1))
        return known[atom]


def _bytes(dtype: ir.DataType | None, dims: Sequence[int]) -> int:
    return math.prod(dims) * (dtype.numpy().itemsize if dtype else 4)


def _free_atoms(dim: Dim) -> list[Atom]:
    """Those that are left with all that has been learned put in."""
    return [free for atom in atoms_of(dim) for free in ([atom] if atom.is_free else _free_atoms(atom.dim))]


def is_mask(value: Value) -> bool:
    return "mask" in (value.name or "").lower()


def _lengths(values: Iterable[Value]) -> set[Atom]:
    dims = (dim for value in values for axis, dim in enumerate(value.shape or ()) if not _is_batch(value, axis))
    return {atom for dim in dims for atom in _free_atoms(dim)}


def _is_batch(value: Value, axis: int) -> bool:
    name = str(value.origin.shape[axis]).lower() if value.origin and value.origin.shape else ""
    return "batch" in name or (
        axis == 0 and (value.rank or 0) > 1 and not any(word in name for word in ("seq", "len", "time"))
    )
