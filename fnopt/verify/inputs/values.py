"""Filling inputs with values that mean something to a model: token ids within their table, masks, lengths, sizes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from fnopt.graph.nodes import Node, Value
from fnopt.model.extra_fields import declared_type
from fnopt.verify.inputs.analysis import is_mask
from fnopt.verify.inputs.dimensions import Choice, Dimensions, Shapes
from fnopt.verify.inputs.roles import Role

Feed = dict[str, Any]

MOST_SETTING_ELEMENTS = 8
"""An input with no more elements than this is taken for a setting, such as a sample rate or an image's size."""

_WORDS = ("a", "the", "Model", "onnx runs", "", "7", "naïve")
_MOST_DEFAULTS_CHANGED = 64
"""Larger defaults are weights, which no caller overrides with noise."""


@dataclass(frozen=True)
class Recipe:
    """Describes one set of generated inputs. The same recipe always gives the same values."""

    dimensions: Dimensions
    roles: Mapping[str, Role]
    choice: Choice
    shapes: Shapes
    variant: int = 0
    """0, 1 or 2. The variants differ in their masks, flags, positions and range of values."""
    seed: int = 0
    is_cautious: bool = False
    """Whether to use only small positive numbers, which logarithms and divisions accept."""
    size_values: Literal["any", "length", "side"] = "any"
    """What an input that gives sizes holds: any sizes, the data's length, or the side of a square of that area."""
    masks_span_all: bool = False
    """Whether a mask's own length is the sum of the other lengths. Shapes may not show that a model needs this."""
    scales: tuple[float, ...] = ()
    """Factors for the floats, which the rows of the first axis take in turn."""
    fades: bool = False
    """Whether the floats die away along the last axis, as a sound does into silence."""
    sign: int = 0
    """If it is not zero, all floats have this sign."""
    has_special_values: bool = False
    """Whether to mix in padding ids, the ends of tables, and the constants that values are compared with."""
    settings: Mapping[str, float] = field(default_factory=dict)
    """A value for all the elements of these inputs."""

    @property
    def is_extreme(self) -> bool:
        return bool(self.scales)

    def feed(self) -> Feed:
        return _Filler(self).feed()


class _Filler:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._variant, self._is_cautious = recipe, recipe.variant, recipe.is_cautious
        self._rng = np.random.default_rng([recipe.variant, recipe.is_cautious, recipe.seed])
        self._length = next((dims[1] for dims in recipe.shapes.values() if len(dims) > 1), 4)

    def feed(self) -> Feed:
        feed = {}
        for value in self._recipe.dimensions.analysis.working.graph.inputs:
            assert value.origin is not None
            name, default = value.name or "", value.origin.const_value
            if default is None:
                feed[name] = self._of_type(declared_type(value.origin), value, self._recipe.shapes[name])
            elif name in self._recipe.settings:
                feed[name] = np.full(default.shape.numpy(), self._recipe.settings[name], default.dtype.numpy())
            elif self._variant == 1 and not self._is_cautious and _may_be_overridden(default):
                feed[name] = np.asarray(default.numpy() * 1.25 + 0.125, default.dtype.numpy())
        return feed

    def _of_type(self, kind: onnx.TypeProto, value: Value, shape: tuple[int, ...]) -> Any:
        match kind.WhichOneof("value"):
            case "sequence_type":
                return [self._of_type(kind.sequence_type.elem_type, value, shape) for _ in range(self._variant + 2)]
            case "optional_type":
                return None if self._variant == 1 else self._of_type(kind.optional_type.elem_type, value, shape)
            case "map_type":
                keys = _WORDS[:3] if kind.map_type.key_type == onnx.TensorProto.STRING else (1, 2, 3)
                return {key: self._of_type(kind.map_type.value_type, value, ()).item() for key in keys}
        dtype = ir.DataType(kind.tensor_type.elem_type or onnx.TensorProto.FLOAT)
        return np.asarray(self._tensor(value, dtype, shape)).astype(dtype.numpy())

    def _tensor(self, value: Value, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
        name, role, rng = (value.name or "").lower(), self._recipe.roles[value.name or ""], self._rng
        is_setting = math.prod(shape) <= MOST_SETTING_ELEMENTS and len(shape) <= 2
        if dtype == ir.DataType.STRING:
            return rng.choice(_WORDS, shape)
        if (setting := self._recipe.settings.get(value.name or "")) is not None:
            return (
                setting + np.arange(shape[-1]) * np.ones(shape)
                if _are_positions(name, shape)
                else np.full(shape, setting)
            )
        if is_mask(value) and shape and (not dtype.is_floating_point() or len(shape) < 3 or self._variant == 0):
            return self._mask(shape)
        if dtype == ir.DataType.BOOL:
            return rng.random(shape) < 0.5 if math.prod(shape) > 1 else np.full(shape, self._variant % 2 == 0)
        if is_setting and role.sets_sizes and (sizes := self._sizes(name, role, dtype, shape)) is not None:
            return sizes
        values = (
            self._integers(name, role, dtype, shape) if dtype.is_integer() else self._floats(name, role, dtype, shape)
        )
        return self._with_special_values(values, role, dtype) if self._recipe.has_special_values else values

    def _mask(self, shape: tuple[int, ...]) -> Any:
        """Return rows that are padded on the right, padded on the left, all zero and all one."""
        length, places = shape[-1], np.arange(shape[-1])
        rows = [places < (2 * length + 2) // 3, places >= length // 3, places < 0, places >= 0]
        order = {0: [0, 1, 2, 3], 1: [3, 0, 1, 2], 2: [1, 3, 0, 2]}[self._variant]
        picked = np.array([rows[order[row % 4]] for row in range(shape[0] if len(shape) > 1 else 1)])
        if self._is_cautious or not picked.size:
            return np.ones(shape)
        return np.broadcast_to(picked.reshape(*picked.shape[: len(shape) > 1], *(1,) * (len(shape) - 2), length), shape)

    def _floats(self, name: str, role: Role, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
        recipe, rng = self._recipe, self._rng
        if _is_a_factor(name) or self._is_cautious:
            # A slow speed would make a long recording, and so a long run.
            data: Any = rng.uniform(0.5, 1, shape) * (3 if "speed" in name else 1)
        else:
            data = rng.standard_normal(shape, np.float32 if dtype != ir.DataType.DOUBLE else np.float64)
            if role.grows_tensors:  # A wild style vector, for one, makes a speech model drawl for minutes.
                data = data * 0.125
            if self._variant == 2:
                data = np.where(rng.random(shape) < 0.2, 0, data * 3)
        if recipe.sign and not _is_a_factor(name):
            data = np.abs(data) * recipe.sign
        if recipe.fades and shape and not role.grows_tensors and not _is_a_factor(name):
            data = data * np.geomspace(1, 1e-8 if dtype.bitwidth >= 32 else 1e-3, shape[-1], dtype=np.float32)
        if recipe.scales and not role.grows_tensors:
            # In a narrow type, the same factors would overflow or vanish at once.
            factors = np.power(recipe.scales, 1 if dtype.bitwidth >= 32 else 0.5)
            data = data * (np.resize(factors, shape[:1] + (1,) * (len(shape) - 1)).astype(np.float32))
        return data

    def _integers(self, name: str, role: Role, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
        rng, table, count = self._rng, role.table_length, math.prod(shape)
        if (
            count == 1
            and table is None
            and (usual := [c for c in role.compared_with if c > 1])
            and not self._is_cautious
        ):
            return np.full(shape, usual[self._variant % len(usual)] if self._variant < 2 else 2)
        if re.search("len|size", name) and len(shape) <= 1 and table is None:
            if "max" in name:
                return np.full(shape, self._length + 3)
            return np.maximum(self._length - (not self._is_cautious) * np.arange(count).reshape(shape), 1)
        if _are_positions(name, shape):
            return self._positions(shape) % (table or 1 << 30)
        if table is not None:
            return rng.integers(0, min(table, 2 if self._is_cautious else table, int(dtype.max)), shape)
        if self._is_cautious:
            return np.full(shape, (1, 2, 0)[self._variant])
        if dtype.bitwidth <= 8:
            return rng.integers(int(dtype.min), int(dtype.max) + 1, shape)
        return rng.integers(-9 if dtype.is_signed() and self._variant == 2 else 1, 10, shape)

    def _positions(self, shape: tuple[int, ...]) -> Any:
        """Count from zero, from a start of each row's own, or from zero again in the middle, as packed rows do."""
        counts, length = np.broadcast_to(np.arange(shape[-1]), shape), shape[-1]
        if self._is_cautious or self._variant == 0:
            return counts
        return (
            counts + self._rng.integers(2, 20, (*shape[:-1], 1)) if self._variant == 1 else counts % (length // 2 + 1)
        )

    def _with_special_values(self, values: Any, role: Role, dtype: ir.DataType) -> Any:
        special = [*role.notable_rows, *role.compared_with]
        if dtype.is_integer():
            special += [0, 1, *(constant + step for constant in role.compared_with for step in (1, -1))]
            low, high = (0, role.table_length - 1) if role.table_length else (int(dtype.min), int(dtype.max))
            special = [each for each in (*special, *([high] if role.table_length else [])) if low <= each <= high]
        if not special or values.size < 2 or (role.grows_tensors and not role.table_length):
            return values
        flat = np.array(values, np.int64 if dtype.is_integer() else np.float64).reshape(-1)
        special = list(dict.fromkeys(special))
        # They are put from the end backwards, where padding is, with an ordinary value between any two.
        flat[::-2] = np.resize(special, len(flat[::-2]))
        return flat.reshape(values.shape)

    def _sizes(self, name: str, role: Role, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
        """Return values for a small input that gives sizes, or None if the values of any other input will do."""
        recipe, count = self._recipe, math.prod(shape)
        if recipe.size_values != "any":
            length = max(
                (size for name, size in recipe.choice.items() if name not in recipe.dimensions.batches), default=4
            )
            return np.full(shape, length if recipe.size_values == "length" else math.isqrt(length))
        if self._is_cautious or not count:
            return None
        if role.size_operand and (sizes := self._operand_sizes(*role.size_operand, count)) is not None:
            return np.reshape(sizes, shape)
        is_a_size = not _is_a_factor(name) if dtype.is_floating_point() else re.search("size|shape", name) and count > 1
        return self._rng.integers(12, 40, shape) if is_a_size else None

    def _operand_sizes(self, node: Node, place: int, count: int) -> list[float] | None:
        """Return sizes that suit the data of the node that takes them."""
        dimensions, extra = self._recipe.dimensions, self._variant + 1
        if node.inputs[0].shape is None or not node.op or place == 0:
            return None
        dims = dimensions.evaluate(dimensions.formula(node.inputs[0].shape), self._recipe.choice)
        padded = [*[1] * count, *dims][-count:]
        match node.op:
            case "Reshape":
                return [math.prod(dims[count - 1 :]), *[*dims, *[1] * count][: count - 1]]
            case "Expand":
                return [size if size != 1 else extra + 1 for size in padded]
            case "Resize" | "Upsample" if node.inputs[place].dtype == ir.DataType.INT64:
                return [size if axis < count - 2 else size * 2 - 1 + extra for axis, size in enumerate(padded)]
            case "Resize" | "Upsample":
                return [1 if axis < count - 2 else 1 + extra / 2 for axis in range(count)]
            case "Split" | "SplitToSequence" if dims:
                whole = dims[node.attrs["axis"]]
                return [whole // count + (part < whole % count) for part in range(count)]
            case "Slice" if place == 1 or len(node.inputs) > 2:
                return [self._variant if place == 1 else 3 + extra] * count
            case "TopK" if dims:
                return [min(dims[node.attrs["axis"]], extra + 1)] * count
            case "Pad" | "Tile":
                return [1 + (axis + extra) % 2 for axis in range(count)]
        return None


def _may_be_overridden(default: ir.TensorProtocol) -> bool:
    return default.dtype.is_floating_point() and default.size <= _MOST_DEFAULTS_CHANGED


def _is_a_factor(name: str) -> bool:
    return bool(re.search("scale|speed|temperature|rate|ratio", name))


def _are_positions(name: str, shape: tuple[int, ...]) -> bool:
    return bool(shape and re.search(r"position|(\b|_)pos(\b|_)", name))
