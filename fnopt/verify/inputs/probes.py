"""Probes: inputs at the edges of what a model accepts, each made by changing an ordinary input in one way.

Some are always tried. The rest are tried while a budget of work lasts, so a small model gets them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from fnopt.graph.from_ir import Promises, WorkingGraph
from fnopt.graph.nodes import Value
from fnopt.graph.shape_notes import fixed_sizes
from fnopt.verify.inputs.boundaries import Boundaries, Boundary
from fnopt.verify.inputs.dimensions import Choice
from fnopt.verify.inputs.ordinary import Generator, element_count
from fnopt.verify.inputs.values import MOST_SETTING_ELEMENTS, Recipe
from fnopt.verify.work import Work

Probe = Sequence[Recipe]
"""A list of recipes, of which only the first that the original accepts is compared."""

_BUDGET = 10e9
"""The work, in multiply-adds, for the probes that are not required. It takes about a tenth of a second."""
_MOST_OPTIONAL_BYTES, _MOST_REQUIRED_BYTES = 16 << 20, 512 << 20
"""The largest tensor that a long input may lead to, without and with a reason to expect a fault at that length."""
_LONG_LENGTHS, _LONG_BATCHES = (19, 37, 67, 131, 263, 521), (5, 9, 17, 33)
_MOST_DIMENSIONS = 6
"""Of a model with more dynamic dimensions than this, only the first are probed one by one."""
_MOST_OF_A_KIND = 12
_TINY, _LARGE = 1e-6, 30.0
_OTHER_SCALES = (1e-3, 1e4, 1e-12, 0.0)


class Prober:
    """Derives probes from the ordinary inputs that the original has accepted."""

    def __init__(
        self, generator: Generator, candidate: WorkingGraph, accepted: Sequence[Recipe], work: Work, promises: Promises
    ) -> None:
        """The original runs on the recipes `accepted`, and `work` is what one such run took on average."""
        self._generator, self._dimensions, self._promises = generator, generator.dimensions, promises
        self._accepted, self._work = accepted, work
        self._small, self._large = min(accepted, key=element_count), max(accepted, key=element_count)
        self._inputs = self._dimensions.analysis.inputs
        self._names = sorted(self._dimensions.members, key=self._dimensions.batches.__contains__)[:_MOST_DIMENSIONS]
        self._boundaries = Boundaries(generator, candidate, self._small.choice)
        self._budget = _BUDGET
        self.out_of_reach: list[Boundary] = []
        """Sizes at which only one of the models changes its behaviour, and which are too large to try."""

    def probes(self) -> list[Probe]:
        required = [*self.empty(), *self._smallest(), *self._unequal(), *self._values(), *self._steering(changed=True)]
        optional = [*self._steering(changed=False), *self._ones(), *self._other_values()]
        chosen: list[Probe] = [(recipe,) for recipe in required]
        chosen += ((recipe,) for recipe in optional if self._spend_on(recipe, spare=_BUDGET * 0.7))
        chosen += (self._long(name, spare=self._budget / 4 * (name != self._names[-1])) for name in self._names)
        within_limits = ([each for each in probe if self._generator.is_within_limits(each)] for probe in chosen)
        return [probe for probe in within_limits if probe]

    def empty(self) -> list[Recipe]:
        """Return recipes in which one dimension has the size 0."""
        if self._promises.nonempty:
            return []
        return [self._sized(self._small, {**self._small.choice, name: 0}) for name in self._names]

    def steered(self, base: Recipe) -> list[Recipe]:
        """Return the changes to `base` that might take a model into another branch."""
        settings = [replace(base, settings={**base.settings, **change}) for change in self.settings()]
        sizes = [recipe for boundary in self._boundaries.of_sizes for recipe in self._around(base, boundary)]
        values = [replace(base, **change) for change in self._value_changes()]
        chosen = (*settings[: 2 * _MOST_OF_A_KIND], *sizes[:_MOST_OF_A_KIND], *values)
        return [each for each in chosen if self._generator.is_within_limits(each, _MOST_OPTIONAL_BYTES)]

    def enlarged(self, base: Recipe) -> list[Recipe]:
        """Return `base` with one dimension larger at a time, for a branch that only an input like `base` reaches."""
        recipes = []
        for name in self._names:
            for size in (
                (3,) if name in self._dimensions.batches else (base.choice[name] * 2 + 1, base.choice[name] * 9)
            ):
                choice = self._dimensions.fitted({**base.choice, name: size}, 1, kept=[name])
                recipes.append(self._sized(base, choice))
        fitting = (each for each in recipes if each.shapes != base.shapes and self._fits(each, is_required=False))
        return [each for each in fitting if self._cost(each) < _BUDGET / 4]

    def settings(self, *, changed: bool | None = None) -> list[dict[str, float]]:
        """Return values for single inputs: each flag on and off, and the two sides of each threshold."""
        found: dict[tuple[str, float], None] = {}
        by_name = {value.name: value for value in self._inputs}
        for value in self._inputs if not changed else ():
            if value.dtype == ir.DataType.BOOL:
                found |= {(value.name or "", truth): None for truth in (0, 1)}
        for boundary in self._boundaries.of_values:
            if changed in (None, boundary.is_changed):
                found |= {(boundary.name, each): None for each in self._values_near(boundary, by_name[boundary.name])}
        return [{name: value} for name, value in found]

    def _values_near(self, boundary: Boundary, value: Value) -> list[float]:
        role, constant = self._generator.roles[boundary.name], boundary.value
        if value.dtype is None or (role.grows_tensors and abs(constant) > _LONG_LENGTHS[-1] * 2):
            return []
        if not value.dtype.is_integer():
            step = abs(constant) / 8 or 0.125
            return [constant + step, constant - step, constant]
        low, high = (0, role.table_length - 1) if role.table_length else (value.dtype.min, value.dtype.max)
        # One step past a limit changes a large value too little to show.
        steps = (0, 1, -1) if boundary.threshold.is_comparison else (0, 1, -1, int(constant) // 2)
        return [near for step in steps if low <= (near := int(constant) + step) <= high]

    def _smallest(self) -> Iterator[Recipe]:
        recipe = self._sized(self._small, self._dimensions.fitted(dict.fromkeys(self._small.choice, 1), 1))
        if all(recipe.shapes != other.shapes for other in self._accepted):
            yield recipe

    def _unequal(self) -> Iterator[Recipe]:
        if not self._promises.one_size_per_name and any(len(atoms) > 1 for atoms in self._dimensions.members.values()):
            yield replace(self._small, shapes=self._dimensions.shapes(self._small.choice, 3, unequal=True))

    def _ones(self) -> Iterator[Recipe]:
        """Yield recipes with a size of 1 in one dimension, and then in one axis alone, where it may broadcast."""
        base = self._large
        for name in self._names if len(self._names) > 1 else ():
            yield replace(self._sized(base, {**base.choice, name: 1}), variant=1)
        axes = [
            (value.name or "", axis)
            for value in self._inputs
            for axis, dim in enumerate(fixed_sizes(value.origin.shape) if value.origin else ())
            if dim is None and base.shapes[value.name or ""][axis] > 1
        ]
        for name, axis in axes[:_MOST_OF_A_KIND] if not self._promises.one_size_per_name else ():
            dims = base.shapes[name]
            if len(self._inputs) > 1 or len(self._names) < len(axes):
                yield replace(base, shapes={**base.shapes, name: (*dims[:axis], 1, *dims[axis + 1 :])})

    def _values(self) -> Iterator[Recipe]:
        """Yield recipes with special integers, and with very small and very large floats."""
        roles, base = self._generator.roles, self._small
        if any(
            roles[name].compared_with or (value.dtype and value.dtype.is_integer())
            for value in self._inputs
            if math.prod(self._large.shapes[name := value.name or ""]) > 1 and "mask" not in name.lower()
        ):
            rich = self._large if self._cost(self._large) < _BUDGET / 16 else base
            yield replace(rich, has_special_values=True, is_cautious=False, variant=1, seed=1)
        batches = self._dimensions.batches
        lacks_a_batch = all(self._large.choice[name] == 1 for name in batches)
        if batches and (lacks_a_batch or (self._has_free_floats() and self._cost(base) > _BUDGET / 16)):
            # One run then does for both scales, and for a batch of several rows too.
            yield replace(self._sized(base, {**base.choice, **dict.fromkeys(batches, 2)}), scales=(_TINY, _LARGE))
        elif self._has_free_floats():
            yield from (replace(base, scales=(scale,), seed=2) for scale in (_TINY, _LARGE))

    def _other_values(self) -> Iterator[Recipe]:
        yield from (replace(self._small, **change) for change in self._value_changes())
        lengths = {name: size * 8 for name, size in self._small.choice.items() if name not in self._dimensions.batches}
        if self._has_free_floats():  # Whole windows must fall into the silence, so a signal is made longer for this.
            choice = self._dimensions.fitted({**self._small.choice, **(lengths if len(lengths) == 1 else {})}, 1)
            yield replace(self._sized(self._small, choice), fades=True, scales=(1.0,))

    def _value_changes(self) -> list[dict[str, Any]]:
        if not self._has_free_floats():
            return []
        scaled: list[dict[str, Any]] = [{"scales": (scale,), "seed": 3} for scale in _OTHER_SCALES]
        return [{"sign": 1, "scales": (100.0,)}, *scaled, {"sign": 1}, {"sign": -1}]

    def _has_free_floats(self) -> bool:
        return any(
            value.dtype
            and value.dtype.is_floating_point()
            and not self._generator.roles[value.name or ""].grows_tensors
            for value in self._inputs
        )

    def _steering(self, *, changed: bool) -> Iterator[Recipe]:
        small = self._small
        for setting in self.settings(changed=changed)[: 2 * _MOST_OF_A_KIND]:
            is_a_setting = all(math.prod(small.shapes[name]) <= MOST_SETTING_ELEMENTS for name in setting)
            if is_a_setting or not changed or self._cost(small) < _BUDGET / 4:
                yield replace(small, settings={**small.settings, **setting})
        boundaries = {
            (m.name, m.value): m
            for m in self._boundaries.of_sizes
            if m.is_changed == changed and m.threshold.is_comparison
        }
        for boundary in list(boundaries.values())[:_MOST_OF_A_KIND]:
            yield from (each for each in self._around(small, boundary) if self._fits(each, is_required=changed))

    def _around(self, base: Recipe, boundary: Boundary) -> list[Recipe]:
        return [self._sized(base, {**base.choice, boundary.name: int(boundary.value) + step}) for step in (0, 1, -1)]

    def _long(self, name: str, spare: float) -> Probe:
        """Return the long inputs to try for one dimension, the longest first."""
        longest = max(recipe.choice[name] for recipe in self._accepted)
        boundaries = [
            boundary for boundary in self._boundaries.of_sizes if boundary.name == name and boundary.value + 2 > longest
        ]
        wanted = dict.fromkeys(_LONG_BATCHES if name in self._dimensions.batches else _LONG_LENGTHS, False)
        wanted |= {
            self._small.choice[name] * factor + 1: False
            for factor in (2, 4, 16)
            if name not in self._dimensions.batches
        }
        for boundary in sorted(boundaries, key=lambda boundary: boundary.is_changed):
            wanted |= dict.fromkeys(_sizes_beyond(boundary), boundary.is_changed)
        end_of_tables = min(
            (boundary.value for boundary in boundaries if boundary.threshold.op == "table"), default=math.inf
        )
        chosen: list[Recipe] = []
        for size in sorted((size for size in wanted if size > longest), reverse=True):
            choice = self._dimensions.fitted({**self._small.choice, name: size}, 1, kept=[name])
            recipe = replace(self._sized(self._small, choice), variant=1, seed=4)
            if not self._fits(recipe, is_required=wanted[size]):
                beyond = (
                    m for m in boundaries if m.is_new and m.value < end_of_tables and size == min(_sizes_beyond(m))
                )
                self.out_of_reach += beyond
            elif wanted[size] or chosen or self._spend_on(recipe, spare):
                chosen.append(recipe)
        return chosen

    def _sized(self, base: Recipe, choice: Choice) -> Recipe:
        if base.masks_span_all:
            choice = self._dimensions.with_spanning_masks(choice, base.choice)
        return replace(base, choice=choice, shapes=self._dimensions.shapes(choice, min(choice.values(), default=1)))

    def _fits(self, recipe: Recipe, *, is_required: bool) -> bool:
        return self._generator.is_within_limits(recipe, _MOST_REQUIRED_BYTES if is_required else _MOST_OPTIONAL_BYTES)

    def _spend_on(self, recipe: Recipe, spare: float) -> bool:
        """Pay for `recipe` from the budget, unless less than `spare` would be left."""
        cost = self._cost(recipe)
        if is_affordable := self._budget - cost >= spare:
            self._budget -= cost
        return is_affordable

    def _cost(self, recipe: Recipe) -> float:
        """Estimate the work of a run, as growing with whichever input has grown most."""
        growth = (
            math.prod(dims)
            * len(self._accepted)
            / (sum(math.prod(other.shapes[name]) for other in self._accepted) or 1)
            for name, dims in recipe.shapes.items()
        )
        return self._work.overhead + self._work.arithmetic * max(growth, default=1)


def _sizes_beyond(boundary: Boundary) -> list[int]:
    """Return sizes that show what happens past a boundary. A model may refuse those past the end of a table."""
    size = int(boundary.value)
    return [size + 1, size, size - 2] if boundary.threshold.op == "table" else [size + 2 + size // 4, size + 2]
