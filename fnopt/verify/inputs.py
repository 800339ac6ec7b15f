"""Making up inputs that mean something to a model: token ids within their table, masks, lengths."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fnopt.graph.nodes import Value
from fnopt.graph.operators import VIEWS
from fnopt.model.stowage import declared_type
from fnopt.verify.sizes import Guesser, Shapes, is_mask

Feed = dict[str, Any]

_CARRIERS = (*VIEWS, "Cast", "Identity", "Transpose", "Slice", "Expand", "Tile", "Concat", "Split", "Gather")
_INDEXED = ("Gather", "GatherElements", "ScatterElements")
_WORDS = ("a", "the", "Model", "onnx runs", "", "7", "naïve")
_MOST_DEFAULTS_CHANGED = 64
"""Larger defaults are weights, which no caller overrides with noise."""


def sample_feeds(model: ir.Model) -> Iterator[list[Feed]]:
    """Groups of feeds, always the same ones. The model may well accept the first group; the others are for if not."""
    guesser = Guesser(model)
    types = {value: declared_type(value.origin) for value in guesser.unit.graph.inputs if value.origin}
    for attempt, group in enumerate(guesser.guesses()):
        for is_timid in (False, True):
            yield [_Filler(shapes, index, is_timid, attempt).feed(types) for index, shapes in enumerate(group)]


class _Filler:
    def __init__(self, shapes: Shapes, index: int, is_timid: bool, attempt: int) -> None:
        """A timid feed has only small positive numbers, which logarithms and divisions accept."""
        self._shapes, self._index, self._is_timid = shapes, index, is_timid
        self._rng = np.random.default_rng([index, is_timid, attempt])

    def feed(self, types: dict[Value, onnx.TypeProto]) -> Feed:
        feed = {}
        for value, kind in types.items():
            name, default = value.name or "", value.origin.const_value if value.origin else None
            if default is None:
                feed[name] = self._of_type(kind, value, self._shapes[name])
            elif (
                self._index == 1
                and not self._is_timid
                and default.dtype.is_floating_point()
                and default.size <= _MOST_DEFAULTS_CHANGED
            ):
                feed[name] = np.asarray(default.numpy() * 1.25 + 0.125, default.dtype.numpy())
        return feed

    def _of_type(self, kind: onnx.TypeProto, value: Value, shape: tuple[int, ...]) -> Any:
        match kind.WhichOneof("value"):
            case "sequence_type":
                return [self._of_type(kind.sequence_type.elem_type, value, shape) for _ in range(self._index + 2)]
            case "optional_type":
                return None if self._index == 1 else self._of_type(kind.optional_type.elem_type, value, shape)
            case "map_type":
                keys = _WORDS[:3] if kind.map_type.key_type == onnx.TensorProto.STRING else (1, 2, 3)
                return {key: self._of_type(kind.map_type.value_type, value, ()).item() for key in keys}
        dtype = ir.DataType(kind.tensor_type.elem_type or onnx.TensorProto.FLOAT)
        return np.asarray(self._tensor(value, dtype, shape)).astype(dtype.numpy())

    def _tensor(self, value: Value, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
        name, rng = (value.name or "").lower(), self._rng
        if dtype == ir.DataType.STRING:
            return rng.choice(_WORDS, shape)
        if is_mask(value) and shape:
            return self._mask(shape)
        if dtype == ir.DataType.BOOL:
            return rng.random(shape) < 0.5 if np.prod(shape) > 1 else np.full(shape, self._index % 2 == 0)
        if dtype.is_integer():
            return self._integers(value, dtype, shape)
        if self._is_timid or re.search("scale|speed|temperature|rate|ratio", name):
            return rng.uniform(0.5, 1, shape)
        data = rng.standard_normal(shape, np.float32 if dtype != ir.DataType.DOUBLE else np.float64)
        # Exact zeros and a wider range, where there are feeds to spare.
        return np.where(rng.random(shape) < 0.2, 0, data * 3) if self._index == 2 else data

    def _mask(self, shape: tuple[int, ...]) -> Any:
        """Rows padded on the right, padded on the left and all zero, and then full ones."""
        length, places = shape[-1], np.arange(shape[-1])
        rows = [places < (2 * length + 2) // 3, places >= length // 3, places < 0, places >= 0]
        order = {0: [0, 1, 2, 3], 1: [3, 0, 1, 2], 2: [1, 3, 0, 2]}[self._index]
        picked = np.array([rows[order[row % 4]] for row in range(shape[0] if len(shape) > 1 else 1)])
        if self._is_timid or not picked.size:
            return np.ones(shape)
        return np.broadcast_to(picked.reshape(*picked.shape[: len(shape) > 1], *(1,) * (len(shape) - 2), length), shape)

    def _integers(self, value: Value, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
        name, rng, table = (value.name or "").lower(), self._rng, _table_length(value)
        if re.search("len|size", name) and len(shape) <= 1 and table is None:
            longest = next((dims[1] for dims in self._shapes.values() if len(dims) > 1), 4)
            return np.maximum(longest - (not self._is_timid) * np.arange(np.prod(shape, dtype=int)).reshape(shape), 1)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (table or 1 << 30), shape)
        if table is not None:
            return rng.integers(0, min(table, 2 if self._is_timid else table, int(dtype.max)), shape)
        if self._is_timid:
            return np.full(shape, (1, 2, 0)[self._index])
        if dtype.bitwidth <= 8:
            return rng.integers(int(dtype.min), int(dtype.max) + 1, shape)
        return rng.integers(-9 if dtype.is_signed() and self._index == 2 else 1, 10, shape)


def _table_length(value: Value) -> int | None:
    """The length of the shortest axis that `value` indexes, if it does so."""
    values, lengths = [value], []
    for carrier in values:
        for node, index in carrier.uses:
            if node.op in _INDEXED and index == 1:
                dims = node.inputs[0].shape
                length = dims[node.attrs["axis"]] if dims else None
                lengths.append(length if isinstance(length, int) else 1)
            elif node.op in _CARRIERS and (index == 0 or node.op == "Concat") and len(values) < 100:
                values += node.outputs
    return max(min(lengths), 1) if lengths else None
