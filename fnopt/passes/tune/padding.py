"""Finding an input that masks padding, by what it does, and checking that skipping the padding changes no result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
_SHORTEST_TEST, _LONGEST_TEST = 3, 24
"""In shorter rows than this, the kinds of padding cannot be told apart."""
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
    masks = [value for value in inputs if len(value.shape or ()) == 2]
    if not masks or not all(isinstance(value.type, ir.TensorType) for value in inputs):
        return None
    samples = [context.samples[index] for index in range(min(len(context.samples), _MOST_SAMPLES))]
    # An empty sample says nothing about padding.
    samples = [feed for feed in samples if all(np.size(feed[value.name or ""]) for value in inputs)]
    for value in masks if samples else ():
        name = value.name or ""
        flags = np.concatenate([np.ravel(feed[name]) for feed in samples])
        if flags.dtype.kind in "biuf" and np.isin(flags, (0, 1)).all() and _LEAST_PADDING < 1 - flags.mean() < 1:
            mask = Mask(value, tuple(each for each in inputs if each is not value and _shares(2, each, name, samples)))
            with contextlib.suppress(fnopt.RunError, fnopt.InputError, fnopt.CompileError):
                if found := _packed(model, mask, samples, context):
                    by_padding = sorted(samples, key=lambda feed: float(np.mean(feed[name])))
                    return Packed(found[0], 1 - float(flags.mean()), by_padding[len(samples) // 2], found[1])
    return None


def _shares(count: int, value: ir.Value, mask: str, samples: Sequence[Feed]) -> bool:
    """Tell whether the first sizes of an input are those of the mask in every sample."""
    return all(np.shape(feed[value.name or ""])[:count] == np.shape(feed[mask])[:count] for feed in samples)


def _packed(
    model: ir.Model, mask: Mask, samples: Sequence[Feed], context: fnopt.PassContext
) -> tuple[ir.Model, bool] | None:
    name = mask.value.name or ""
    if not (feeds := list(_test_feeds(model, mask, samples))):
        return None
    by_token = _by_token(model, feeds[0], np.shape(feeds[0][name]), context)
    if not (nodes := set(row_wise_nodes(model, by_token, context.control_rets))):
        return None
    context.progress("Looking for padding", 0, 0)
    feeds.append(_real_feed(model, mask, samples))
    expected = list(map(Runner(model, context).run, feeds))
    for always_kept in _ALWAYS_KEPT:
        packed = pack_tokens(model, nodes, by_token, replace(mask, always_kept=always_kept), context.control_rets)
        runner, is_exact = Runner(packed, context), True
        for feed, wanted in zip(feeds, expected, strict=True):
            actual, flags = runner.run(feed), np.asarray(feed[name], bool)
            if not all(_agree(*_at_real_positions(flags, wanted[key], actual[key])) for key in wanted):
                break
            is_exact = is_exact and all(_agree(wanted[key], actual[key]) for key in wanted)
        else:
            return (packed, is_exact) if is_exact or _is_padding_for_the_budget(feed, wanted, actual, context) else None
    return None


def _is_padding_for_the_budget(feed: Feed, expected: Feed, actual: Feed, context: fnopt.PassContext) -> bool:
    """Return False if the budget is to ignore padding, and still counts the results that have changed."""
    budget = context.quality
    assert budget is not None
    scores = budget.scores(feed, expected, actual) if budget.ignore_padding else {}
    return all(each.mean() >= budget.floors[name] for name, each in scores.items() if each.size)


def _test_feeds(model: ir.Model, mask: Mask, samples: Sequence[Feed]) -> Iterator[Feed]:
    """Yield short inputs whose rows have right padding, left padding, holes, only padding, and no padding."""
    assert mask.value.shape is not None
    name = mask.value.name or ""
    feed = max(samples, key=lambda each: each[name].shape[1])
    batch, length = map(_fixed_size, mask.value.shape)
    # Another input's length, such as a decoder's, must not be taken for the mask's.
    taken = {size for key, array in feed.items() if key != name for size in np.shape(array)[1:2]}
    length = length or max({0, *range(min(feed[name].shape[1], _LONGEST_TEST))} - taken)
    if length < _SHORTEST_TEST:
        return
    places = np.arange(length)
    rows = [places <= length // 2, places >= length // 3, places % 3 != 1, places < 0, places >= 0]
    longest = feed[name].sum(axis=1).argmax()
    for start in range(0, len(rows), batch or len(rows)):
        flags = np.array([rows[(start + row) % len(rows)] for row in range(batch or len(rows))])
        part = _part_of(model, mask, samples, feed, [longest] * len(flags), length)
        yield {**part, name: flags.astype(feed[name].dtype)}


def _real_feed(model: ir.Model, mask: Mask, samples: Sequence[Feed]) -> Feed:
    """Return the shortest and the longest row of the sample with the most padding, at their full length."""
    assert mask.value.shape is not None
    name = mask.value.name or ""
    feed = max(samples, key=lambda each: np.count_nonzero(each[name] == 0))
    rows = [(lengths := feed[name].sum(axis=1)).argmin(), lengths.argmax()]
    return feed if _fixed_size(mask.value.shape[0]) else _part_of(model, mask, samples, feed, rows, None)


def _part_of(
    model: ir.Model, mask: Mask, samples: Sequence[Feed], feed: Feed, rows: list[int], length: int | None
) -> Feed:
    """Take these rows of each input that has the mask's batch, and cut those that have its length."""
    part = dict(feed)
    for value in (value for value in model.graph.inputs if not value.is_initializer()):
        name = value.name or ""
        if _shares(1, value, mask.value.name or "", samples):
            part[name] = feed[name][rows, :length] if value in (mask.value, *mask.tokens) else feed[name][rows]
    return part


def _fixed_size(dim: object) -> int | None:
    return dim if isinstance(dim, int) and dim > 0 else None


def _by_token(model: ir.Model, feed: Feed, shape: tuple[int, ...], context: fnopt.PassContext) -> dict[ir.Value, int]:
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
    shapes = list(Runner(editor.model, context).run(feed).values())[len(model.graph.outputs) :]
    return {value: int(dims[2]) for value, dims in zip(values, shapes, strict=True) if tuple(dims[:-1]) == shape}


def _at_real_positions(mask: np.ndarray, expected: Any, actual: Any) -> tuple[Any, Any]:
    has_positions = (
        isinstance(expected, np.ndarray) and expected.shape[:2] == mask.shape and np.shape(actual) == expected.shape
    )
    return (expected[mask], actual[mask]) if has_positions else (expected, actual)


def _agree(expected: Any, actual: Any) -> bool:
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(_agree, expected, actual))
    if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f" or expected.shape != np.shape(actual):
        return bool(np.array_equal(expected, actual))
    scale = np.median(np.abs(expected[np.isfinite(expected)])) if np.isfinite(expected).any() else 0
    return bool(np.allclose(actual, expected, _RTOL, _RTOL * scale, equal_nan=True))
