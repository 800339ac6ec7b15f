"""Finding an input that masks padding, by what it does, and checking that skipping the padding changes no result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.editor import Editor
from fnopt.passes.tune.packing import Mask, pack_tokens, row_wise_nodes
from fnopt.passes.tune.running import Feed, Runner
from fnopt.passes.tune.values import describe_values

_MOST_SAMPLES = 16
_LEAST_PADDING = 0.05
_LONGEST_TEST = 24
_ALWAYS_KEPT = ((), (0,), (-1,))
_RTOL = 1e-3


@dataclass(frozen=True)
class Packed:
    model: ir.Model
    padding: float
    """The share of the samples' positions that are padding."""
    typical_sample: Feed
    is_exact: bool
    """If not, the results at padded positions change."""


def skip_padding(model: ir.Model, context: fnopt.PassContext) -> Packed | None:
    """Return a model that skips the padding, if the samples have some and the other results stay the same."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if not all(value.shape is not None and len(value.shape) == 2 for value in inputs):
        return None
    samples = [context.samples[index] for index in range(min(len(context.samples), _MOST_SAMPLES))]
    if any(len({np.shape(feed[value.name or ""]) for value in inputs}) > 1 for feed in samples):
        return None
    for value in inputs:
        flags = np.concatenate([np.ravel(feed[value.name or ""]) for feed in samples])
        if flags.dtype.kind in "biuf" and np.isin(flags, (0, 1)).all() and _LEAST_PADDING < 1 - flags.mean() < 1:
            with contextlib.suppress(fnopt.RunError, fnopt.InputError, fnopt.CompileError):
                if found := _packed(model, value, samples, context):
                    by_padding = sorted(samples, key=lambda feed: float(np.mean(feed[value.name or ""])))
                    return Packed(found[0], 1 - float(flags.mean()), by_padding[len(samples) // 2], found[1])
    return None


def _packed(
    model: ir.Model, mask: ir.Value, samples: Sequence[Feed], context: fnopt.PassContext
) -> tuple[ir.Model, bool] | None:
    feeds = list(_test_feeds(model, mask, samples))
    by_token = _by_token(model, feeds[0], np.shape(feeds[0][mask.name or ""]))
    if not (nodes := set(row_wise_nodes(model, by_token, context.control_rets))):
        return None
    context.progress("Looking for padding", 0, 0)
    expected = list(map(Runner(model).run, feeds))
    for always_kept in _ALWAYS_KEPT:
        packed = pack_tokens(model, nodes, by_token, Mask(mask, always_kept), context.control_rets)
        pairs = [
            (np.asarray(feed[mask.name or ""], bool), wanted[name], actual[name])
            for feed, wanted, actual in zip(feeds, expected, map(Runner(packed).run, feeds), strict=True)
            for name in wanted
        ]
        if all(_agree(*_at_real_positions(*pair)) for pair in pairs):
            return packed, all(_agree(wanted, actual) for _, wanted, actual in pairs)
    return None


def _test_feeds(model: ir.Model, mask: ir.Value, samples: Sequence[Feed]) -> Iterator[Feed]:
    """Yield short inputs whose rows have right padding, left padding, holes, only padding, and no padding."""
    assert mask.shape is not None
    name, feed = mask.name or "", max(samples, key=lambda each: np.shape(each[mask.name or ""])[1])
    batch, length = (dim if isinstance(dim, int) and dim > 0 else None for dim in mask.shape)
    length = length or min(np.shape(feed[name])[1], _LONGEST_TEST) - 1
    places = np.arange(length)
    rows = [places <= length // 2, places >= length // 3, places % 3 != 1, places < 0, places >= 0]
    longest = np.asarray(feed[name]).sum(axis=1).argmax()
    for start in range(0, len(rows), batch or len(rows)):
        flags = np.array([rows[(start + row) % len(rows)] for row in range(batch or len(rows))])
        tiled = {
            key: np.tile(value[longest, :length], (len(flags), 1)) for key, value in feed.items() if np.ndim(value) == 2
        }
        yield {**feed, **tiled, name: flags.astype(np.asarray(feed[name]).dtype)}


def _by_token(model: ir.Model, feed: Feed, shape: tuple[int, ...]) -> dict[ir.Value, int]:
    """Return the float tensors that have the mask's two sizes and one more, each with that last size."""
    facts = describe_values(model)
    values = [
        value
        for node in model.graph
        for value in node.outputs
        if (known := facts.get(value)) and known.dtype == ir.DataType.FLOAT and len(known.shape or ()) == 3
    ]
    editor = Editor(model)
    editor.move_to_end(model.graph)
    for value in values:
        editor.model.graph.outputs.append(measured := editor.add("Shape", editor.value(value)))
        measured.dtype = ir.DataType.INT64
    shapes = list(Runner(editor.model).run(feed).values())[len(model.graph.outputs) :]
    return {value: int(dims[2]) for value, dims in zip(values, shapes, strict=True) if tuple(dims[:2]) == shape}


def _at_real_positions(mask: np.ndarray, expected: Any, actual: Any) -> tuple[Any, Any]:
    has_positions = np.shape(expected)[:2] == mask.shape and np.shape(actual) == np.shape(expected)
    return (expected[mask], actual[mask]) if has_positions else (expected, actual)


def _agree(expected: Any, actual: Any) -> bool:
    if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f" or expected.shape != np.shape(actual):
        return bool(np.array_equal(expected, actual))
    scale = np.median(np.abs(expected[np.isfinite(expected)])) if np.isfinite(expected).any() else 0
    return bool(np.allclose(actual, expected, _RTOL, _RTOL * scale, equal_nan=True))
