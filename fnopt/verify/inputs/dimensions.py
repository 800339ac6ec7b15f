"""The dimensions of a model's inputs that can be chosen freely, and sizes for them that the model accepts."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fnopt.graph.dims import Atom, Dim
from fnopt.graph.nodes import Value
from fnopt.verify.inputs.analysis import Analysis, is_mask
from fnopt.verify.inputs.evaluation import Formula

Shapes = Mapping[str, tuple[int, ...]]
Choice = Mapping[str, int]
"""A size for each free dimension, by the dimension's name."""

_WINDOWED = ("Conv", "ConvInteger", "AveragePool", "MaxPool", "LpPool")
_SEARCHED = range(1, 1 << 24)
_SCANNED = 130
"""This many neighbouring sizes are tried for a condition, which finds a multiple of any stride up to 128."""
_MOST_FAILED_SEARCHES = 3
_MOST_MOVED_ALONE = 4


@dataclass(frozen=True)
class _Condition:
    """A size that must be zero, or the number of steps of a window, which must not be too small."""

    formula: Formula
    is_equation: bool


class Dimensions:
    """Axes that have one name, or that the model needs to be equal, are one dimension."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, ring = analysis, analysis.sizes
        self._name_of: dict[Atom, str] = {}
        self.members: dict[str, list[Atom]] = defaultdict(list)
        """The free unknowns of each dimension. There are several if only their name ties them together."""
        self.batches: set[str] = set()
        dims_by_name: dict[str, list[Dim]] = defaultdict(list)
        for value in analysis.inputs:
            for axis, dim in enumerate(value.shape or ()):
                name = _dimension_name(value, axis)
                if not isinstance(dim, int):
                    dims_by_name[name].append(dim)
                    if dim.atom and dim.atom.is_free and dim.atom not in self._name_of:
                        self._name_of[dim.atom] = name
                        self.members[name].append(dim.atom)
                        self.batches.update([name] if _is_batch(value, axis) else [])
        self._input_sizes = self.formula(dim for value in analysis.inputs for dim in value.shape or ())
        nodes = list(analysis.working.graph.walk())
        tensors = dict.fromkeys((v.dtype, v.shape) for node in nodes if not node.graph.parent for v in node.outputs)
        self._activations = [(byte_size(dtype, ()), len(shape)) for dtype, shape in tensors if shape]
        self._activation_sizes = self.formula(dim for _, shape in tensors for dim in shape or ())
        equations = [*analysis.equations, *(d - dims[0] for dims in dims_by_name.values() for d in dict.fromkeys(dims))]
        equations += (
            atom.operands[0] - atom.operands[1] * ring.polynomial({(atom.number,): 1})  # type: ignore[operator, arg-type]
            for atom in list(ring.atoms)
            if atom.kind == "quotient"
        )
        steps = (dim for node in nodes if node.op in _WINDOWED for dim in (node.output.shape or ())[2:])
        conditions = [
            _Condition(self.formula([dim]), is_equation)
            for is_equation, dims in ((True, equations), (False, steps))
            for dim in dict.fromkeys(dims)
            if not isinstance(dim, int)
        ]
        self._conditions = [each for each in conditions if not each.formula.depends_on_data]

    @property
    def sizes_depend_on_data(self) -> bool:
        return self._activation_sizes.depends_on_data

    def formula(self, dims: Iterable[Dim]) -> Formula:
        return Formula(self.analysis.sizes, dims, self._name_of)

    def names_in(self, formula: Formula) -> list[str]:
        return list(dict.fromkeys(self._name_of[atom] for atom in sorted(formula.variables, key=lambda a: a.number)))

    def evaluate(self, formula: Formula, choice: Choice) -> list[int]:
        return formula({atom: choice[self._name_of[atom]] for atom in formula.variables})

    def with_spanning_masks(self, choice: Choice, before: Choice | None = None) -> Choice:
        """Make each length that only masks have the sum of the other lengths, as it is with a cache of keys.

        If `choice` differs from `before` in none of the others, the last of those changes to fit the masks.
        """
        totals, parts = self._mask_lengths
        if not (totals and parts):
            return choice
        if before is not None and all(choice[name] == before[name] for name in parts):
            missing = max(choice[name] for name in totals) - sum(choice[name] for name in parts)
            choice = {**choice, parts[-1]: max(choice[parts[-1]] + missing, 0)}
        return {**choice, **dict.fromkeys(totals, sum(choice[name] for name in parts))}

    @functools.cached_property
    def _mask_lengths(self) -> tuple[list[str], list[str]]:
        """The lengths that only masks have, and the lengths of the other inputs."""
        masks, others = set[str](), set[str]()
        for value in self.analysis.inputs:
            (masks if is_mask(value) else others).update(self.names_in(self.formula(value.shape or ())))
        return sorted(masks - others - self.batches), sorted(others - self.batches)

    def shapes(self, choice: Choice, length: int, *, unequal: bool = False) -> Shapes:
        """Return the shape of each input. Dynamic axes of a sequence's elements get `length`.

        With `unequal`, axes that share nothing but their name get different sizes.
        """
        sizes = {
            atom: choice[name] + unequal * (place % 3)
            for name, atoms in self.members.items()
            for place, atom in enumerate(atoms)
        }
        dims, shapes = iter(self._input_sizes(sizes)), {}
        for value in self.analysis.inputs:
            if value.shape is not None:
                shapes[value.name or ""] = tuple(itertools.islice(dims, len(value.shape)))
            else:
                declared = value.origin.shape if value.origin and value.origin.shape is not None else [None]
                shapes[value.name or ""] = tuple(d if isinstance(d, int) and d >= 0 else length for d in declared)
        return shapes

    def largest_activation(self, choice: Choice) -> int:
        """Return the bytes of the largest tensor that a run computes, as far as shapes tell."""
        dims = iter(self.evaluate(self._activation_sizes, choice))
        return max((size * math.prod(itertools.islice(dims, rank)) for size, rank in self._activations), default=0)

    def size_for(self, formula: Formula, wanted: int, name: str, choice: Choice) -> int | None:
        """Return the least size of the dimension `name` at which a size that grows with it reaches `wanted`."""
        place = bisect.bisect_left(_SEARCHED, wanted, key=lambda n: self.evaluate(formula, {**choice, name: n})[0])
        return _SEARCHED[place] if place < len(_SEARCHED) else None

    def fitted(self, choice: Choice, least_steps: int, kept: Collection[str] = ()) -> Choice:
        """Return sizes near `choice` that meet as many of the model's conditions as a short search can.

        Each window should take `least_steps` steps. The dimensions in `kept` may grow, but not shrink.
        """

        def holds(condition: _Condition, sizes: Choice) -> bool:
            (value,) = self.evaluate(condition.formula, sizes)
            return value == 0 if condition.is_equation else value >= least_steps

        met: list[_Condition] = []
        failed_searches = 0
        for condition in self._conditions:
            if not holds(condition, choice):
                if failed_searches == _MOST_FAILED_SEARCHES:
                    continue
                moves = self._moves(condition, choice, 0 if condition.is_equation else least_steps, kept)
                found = next((move for move in moves if all(holds(each, move) for each in (condition, *met))), None)
                if found is None:
                    failed_searches += 1
                    continue
                choice = found
            met.append(condition)
        return choice

    def _moves(self, condition: _Condition, choice: Choice, goal: int, kept: Collection[str]) -> Iterator[Choice]:
        """Yield the choices to try for a condition: with all its lengths set to one size, and then with each alone."""
        names = self.names_in(condition.formula)
        lengths = [name for name in names if name not in self.batches]
        alone = sorted(names, key=lambda name: (name in self.batches, name in kept))[:_MOST_MOVED_ALONE]
        for group in dict.fromkeys(filter(None, [tuple(lengths), *((name,) for name in alone)])):

            def moved(size: int, group: Sequence[str] = group) -> Choice:
                return {**choice, **dict.fromkeys(group, size)}

            def value_at(size: int) -> int:
                return self.evaluate(condition.formula, moved(size))[0]

            sign = 1 if value_at(_SEARCHED[-1]) >= value_at(1) else -1
            root = 1 + bisect.bisect_left(_SEARCHED, goal * sign, key=lambda size: value_at(size) * sign)
            start = max(choice[name] for name in group)
            least = max((choice[name] for name in group if name in kept), default=1)
            sizes = itertools.chain(*(range(first, first + _SCANNED) for first in (start, root) if first in _SEARCHED))
            yield from (moved(size) for size in sizes if size >= least)


def byte_size(dtype: ir.DataType | None, dims: Sequence[int]) -> int:
    """Return the size of an array in memory. An unknown type counts as float32."""
    return math.prod(dims) * (dtype.numpy().itemsize if dtype else 4)


def _dimension_name(value: Value, axis: int) -> str:
    declared = value.origin.shape[axis] if value.origin and value.origin.shape else None
    name = declared.value if isinstance(declared, ir.SymbolicDim) else None
    return name if name and name != "?" else f"{value.name}[{axis}]"


def _is_batch(value: Value, axis: int) -> bool:
    name = str(value.origin.shape[axis]).lower() if value.origin and value.origin.shape else ""
    return "batch" in name or (
        axis == 0 and (value.rank or 0) > 1 and not any(word in name for word in ("seq", "len", "time"))
    )
