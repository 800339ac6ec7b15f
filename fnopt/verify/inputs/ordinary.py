"""Ordinary inputs: small ones first, and larger ones for a model that refuses those."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from fnopt.graph.analysis import working_graph
from fnopt.graph.dims import static
from fnopt.graph.from_ir import WorkingGraph
from fnopt.limits import MOST_ACTIVATION_BYTES, MOST_FEED_BYTES
from fnopt.verify.inputs.analysis import Analysis, analyses_of
from fnopt.verify.inputs.dimensions import Choice, Dimensions, byte_size
from fnopt.verify.inputs.roles import roles_of
from fnopt.verify.inputs.thresholds import thresholds_of
from fnopt.verify.inputs.values import Feed, Recipe

_MOST_AXES = 64
"""The most axes that a NumPy array can have."""
TOO_LARGE = (
    f"they would pass the limit of {MOST_FEED_BYTES >> 30} GiB or {_MOST_AXES} axes, "
    f"or lead to a tensor over the limit of {MOST_ACTIVATION_BYTES >> 30} GiB"
)
_MOST_CHOSEN_ELEMENTS = 1 << 23
"""The most elements of an input whose shape is dynamic."""
_MOST_TOKENS = 1024
"""The longest text that is tried without a reason. The memory that attention takes grows with the square."""
_MOST_SETTINGS_TRIED, _MOST_MODES = 12, 4
_MANY_ELEMENTS = 1 << 16
"""Inputs of this size, such as images, are tried in the smallest batches only."""
_USUAL_LENGTHS = (128, 224, 16000)
"""Those of a text, the side of an image, and a second of sound."""
_USUAL_ELEMENTS, _MOST_USUAL_BYTES = 100_000, 256 << 20
_USUAL_BATCH, _ROW_ELEMENTS = 32, 4096
"""Inputs of fewer elements than this, such as the rows of a table, are usually run in batches."""


@dataclass(frozen=True)
class _SizePlan:
    batches: tuple[int, ...]
    lengths: tuple[int, ...]
    step: int = 0
    """How far apart two different dynamic dimensions are, so that a model that mixes them up shows it."""
    masks_span_all: bool = False
    """Whether a mask with a length of its own is as long as the others together, as it is with a cache of keys."""
    size_values: Literal["any", "length", "side"] = "any"
    least_steps: int = 2


_PLANS = (
    _SizePlan((3, 1, 2), (11, 6, 8), 1, masks_span_all=True),
    _SizePlan((3, 1, 2), (11, 6, 8), 1),
    _SizePlan((3, 1, 2), (12, 6, 8)),
    _SizePlan((1, 1, 1), (12, 6, 8)),
    _SizePlan((2, 1), (12, 6), size_values="length"),
    _SizePlan((2, 1), (16, 36), size_values="side"),
    _SizePlan((2, 1), (64, 32)),
    _SizePlan((2, 1), (1, 1), least_steps=1),
    _SizePlan((2, 3, 4), (2, 3, 4), least_steps=1),
    _SizePlan((1, 1), (224, 256), least_steps=1),
    _SizePlan((2, 1), (224, 224), least_steps=1),
    _SizePlan((1, 1, 1), (384, 512, 640), least_steps=1),
    _SizePlan((1, 2), (3000, 16000), least_steps=1),
)


class Generator:
    """Makes recipes for the inputs of one model, with one choice of ranks for the inputs that declare none."""

    def __init__(self, analysis: Analysis) -> None:
        self.dimensions, self.roles = Dimensions(analysis), roles_of(analysis)
        self.thresholds = thresholds_of(analysis)
        for threshold in self.thresholds:
            if isinstance(threshold.source, str) and threshold.source in self.roles and threshold.op != "table":
                self.note_constant(threshold.source, threshold.constant)

    def note_constant(self, name: str, constant: float) -> None:
        """Record that the values of the input `name` are measured against `constant`."""
        if constant not in (known := self.roles[name].compared_with):
            known.append(constant)

    def branch_settings(self) -> Iterator[dict[str, int]]:
        """Yield combinations of values for the scalar inputs that steer branches."""
        options: dict[str, list[int]] = {}
        for value in self.dimensions.analysis.inputs:
            role = self.roles[name := value.name or ""]
            if role.steers_a_branch and value.items is not None and len(value.items) == 1:
                near = [int(constant) + step for step in (0, 1, -1) for constant in role.compared_with]
                if values := [1, 0] if value.dtype == ir.DataType.BOOL else list(dict.fromkeys(near)):
                    options[name] = values
        return (dict(zip(options, values, strict=True)) for values in itertools.product(*options.values()) if values)

    def groups(self) -> Iterator[list[Recipe]]:
        """Yield groups of recipes. Each group is a fallback for a model that refuses those before it."""
        seen = []
        for seed, plan in enumerate(_PLANS):
            if plan.size_values != "any" and not any(role.sets_sizes for role in self.roles.values()):
                continue
            group = self._group(plan, seed)
            if group and (key := [(recipe.shapes, recipe.size_values) for recipe in group]) not in seen:
                seen.append(key)
                yield group
                yield [dataclasses.replace(recipe, is_cautious=True) for recipe in group]

    def realistic(self) -> list[Recipe]:
        """Return the recipe with the sizes that such a model is usually run at, for timing, if it is within limits."""
        inputs, recipes = self.dimensions.analysis.inputs, list[Recipe]()
        takes_tokens = any(value.dtype and value.dtype.is_integer() and (value.rank or 0) > 1 for value in inputs)
        for length in _USUAL_LENGTHS:
            group = self._group(_SizePlan((1,), (length,), masks_span_all=True), 0)
            if recipes and not (group and self.is_within_limits(group[0], _MOST_USUAL_BYTES)):
                break
            recipes = group
            if takes_tokens or not group or element_count(group[0]) >= _USUAL_ELEMENTS:
                break
        if (
            recipes
            and self.dimensions.members.keys() <= self.dimensions.batches
            and element_count(recipes[0]) < _ROW_ELEMENTS
        ):
            return self._group(_SizePlan((_USUAL_BATCH,), (1,)), 0)
        return recipes

    def is_within_limits(self, recipe: Recipe, most_activation_bytes: int = MOST_ACTIVATION_BYTES) -> bool:
        total = 0
        for value in self.dimensions.analysis.inputs:
            dims = recipe.shapes[value.name or ""]
            if min(dims, default=0) < 0 or len(dims) > _MOST_AXES:
                return False
            if static(value.shape) is None and math.prod(dims) > _MOST_CHOSEN_ELEMENTS:
                return False
            total += byte_size(value.dtype, dims)
        return total <= MOST_FEED_BYTES and self.dimensions.largest_activation(recipe.choice) <= most_activation_bytes

    def _group(self, plan: _SizePlan, seed: int) -> list[Recipe]:
        group = []
        for variant, (batch, length) in enumerate(zip(plan.batches, plan.lengths, strict=True)):
            choice = self.dimensions.fitted(self._choice(plan, batch, length), plan.least_steps)
            shapes = self.dimensions.shapes(choice, length)
            recipe = Recipe(
                self.dimensions,
                self.roles,
                choice,
                shapes,
                variant,
                seed,
                size_values=plan.size_values,
                masks_span_all=plan.masks_span_all,
                settings=self.dimensions.analysis.settings,
            )
            is_long_text = length > _MOST_TOKENS and any(
                value.dtype and value.dtype.is_integer() and length in shapes[value.name or ""]
                for value in self.dimensions.analysis.inputs
            )
            if not is_long_text and self.is_within_limits(recipe):
                group.append(recipe)
        if group and element_count(group[0]) > _MANY_ELEMENTS:
            smallest, *others = sorted(group, key=element_count)
            # A larger batch alone is left to the probes, which need one in any case.
            changes = (each for each in others if each.choice.keys() - self.dimensions.batches or not each.choice)
            return [smallest, *itertools.islice(changes, 1)]
        return group

    def _choice(self, plan: _SizePlan, batch: int, length: int) -> Choice:
        dimensions = self.dimensions
        # A later length is longer, as a total is than its parts.
        choice = {
            name: batch if name in dimensions.batches else length + plan.step * (place % 8)
            for place, name in enumerate(dimensions.members)
        }
        return dimensions.with_spanning_masks(choice) if plan.masks_span_all else choice


def generators_for(source: WorkingGraph) -> Iterator[list[Generator]]:
    """For each choice of ranks, the likeliest first, yield a generator for each mode of the model.

    A mode is a setting of scalar inputs, such as a sample rate or `use_cache_branch`, that decides an If. Each branch
    may need other shapes.
    """
    for analysis in analyses_of(source):
        plain, modes = Generator(analysis), dict[Hashable, Analysis]()
        for settings in itertools.islice(plain.branch_settings(), _MOST_SETTINGS_TRIED):
            mode = Analysis(source, analysis.ranks, settings)
            if len(mode.decisions) > len(analysis.decisions):
                modes.setdefault(tuple(mode.decisions), mode)
        generators = list(map(Generator, itertools.islice(modes.values(), _MOST_MODES)))
        for generator, (name, role) in itertools.product(generators, plain.roles.items()):
            generator.roles[name].compared_with = role.compared_with
        yield generators or [plain]


def sample_feeds(model: ir.Model, *, realistic: bool = False) -> Iterator[list[Feed]]:
    """Yield groups of ordinary inputs, always the same ones, for a caller who takes the first that can be run."""
    for generator in itertools.chain.from_iterable(generators_for(working_graph(model, "inspect"))):
        usual = generator.realistic() if realistic else []
        cautious = [dataclasses.replace(recipe, is_cautious=True) for recipe in usual]
        for group in filter(None, itertools.chain([usual, cautious], generator.groups())):
            yield [recipe.feed() for recipe in group]


def element_count(recipe: Recipe) -> int:
    return sum(map(math.prod, recipe.shapes.values()))
