"""Choosing each output's measure from the layer that computes it, and from its values on a few samples."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.verify.budget.goals import AUTO
from fnopt.verify.budget.measures import Measure, is_float, softmax

_LINEAR = ("MatMul", "Gemm", "Einsum")
_ROW_WISE = ("LayerNormalization", "RMSNormalization", "Attention", "LSTM", "GRU", "RNN")
_SPATIAL = ("Conv",)
"""The layers, each by a part of its name, which also matches forms such as QLinearConv and MatMulNBits."""
_KEEPING_LOGITS = {"Add", "Mul", "Div", "Cast", "CastLike", "Identity", "QuantizeLinear", "DequantizeLinear", "Dropout"}
_KEEPING_LOGITS |= {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "GatherND", "Slice", "If", "Where", "Tanh"}

_LEAST_FEATURES = 32
_EMBEDDING_WIDTHS = range(96, 8193, 32)
"""Embeddings are nearly always this wide, and sets of classes seldom are."""
_LARGEST_LOGIT = 300
_MOST_SURVEYED_ROWS = 64


@dataclass(frozen=True)
class _Origin:
    """The nearest layer before an output."""

    is_spatial: bool = False
    is_row_wise: bool = False
    is_head: bool = False
    """True if a product gives the output directly, with at most a bias, a scale or a new shape."""
    has_sigmoid: bool = False


def measure_for(model: ir.Model, output: ir.Value, kind: str, arrays: Sequence[np.ndarray]) -> Measure:
    """Return the measure of `kind` for an output, or choose the kind if it is `auto`. `arrays` are its values."""
    arrays = [array for array in arrays if array.size and array.ndim == arrays[0].ndim] or [np.zeros(1)]
    if not is_float(arrays[0]) and kind in (AUTO, "classes"):
        return Measure("classes", axis=None)  # labels, which must be equal
    origin, rank = _origin_of(model, output), arrays[0].ndim
    fixed_axes = [axis for axis in range(min(1, rank - 1), rank) if rank and _has_fixed_size(output, arrays, axis)]
    ends = [axis for axis in (rank - 1, 1) if axis in fixed_axes]
    axis = 1 if origin.is_spatial and rank > 2 and _has_channels_first(arrays[0]) else -1
    if kind in (AUTO, "classes"):
        for each in dict.fromkeys([-1, 1] if rank > 2 else [-1]):
            for is_logits in (False, True):
                if _is_distribution(_survey(arrays, each), is_logits):
                    return Measure("classes", each, is_logits)
    if kind == AUTO:
        kind = _kind_of(origin, rank, _survey(arrays, axis) if rank and axis % rank in fixed_axes else [])
    if kind != "values":
        return Measure(kind, axis, is_logits=kind == "classes" and not (origin.has_sigmoid and _are_shares(arrays)))
    # A detector's columns may come before its rows, and an image's channels before or after its pixels.
    measure = Measure(kind, min(ends, key=lambda end: arrays[0].shape[end]) if ends and rank > 1 else None)
    if arrays[0].dtype.kind not in "fiub":
        return measure
    magnitudes = [np.abs(np.nan_to_num(measure.rows(array).astype(float), posinf=0, neginf=0)) for array in arrays]
    return dataclasses.replace(measure, scales=np.mean([each.mean(axis=0) for each in magnitudes], axis=0))


def _kind_of(origin: _Origin, rank: int, surveyed: Sequence[np.ndarray]) -> str:
    """Choose the kind of an output that is no distribution. In doubt it is `values`, the strictest."""
    if not surveyed or _are_shares(surveyed):
        return "values"
    rows = np.concatenate(surveyed)
    width = rows.shape[1]
    if origin.is_head and width > 1 and width not in _EMBEDDING_WIDTHS and (rank == 2 or not origin.is_spatial):
        finite = rows[np.isfinite(rows)]
        could_be_logits = finite.size and -_LARGEST_LOGIT < finite.min() < 0 and finite.max() < _LARGEST_LOGIT
        if could_be_logits and softmax(rows).max(axis=1).mean() >= max(0.05, 1.2 / width):
            return "classes"
    is_embedding = origin.is_row_wise or (origin.is_spatial and rank != 3)
    return "features" if is_embedding and width >= _LEAST_FEATURES and width % 8 == 0 else "values"


def _origin_of(model: ir.Model, output: ir.Value) -> _Origin:
    pending, seen, has_sigmoid = deque([(output, True)]), {output}, False
    while pending:
        value, is_direct = pending.popleft()
        if (node := value.producer()) is None:
            continue
        inner = list(_inner_results(model, node, value.index() or 0))
        is_spatial, is_linear = (any(part in node.op_type for part in parts) for parts in (_SPATIAL, _LINEAR))
        if not inner and (is_spatial or is_linear or any(part in node.op_type for part in _ROW_WISE)):
            return _Origin(is_spatial, not is_spatial, is_direct and (is_spatial or is_linear), has_sigmoid)
        if node.op_type not in ("Shape", "Size"):
            has_sigmoid |= "Sigmoid" in node.op_type
            is_direct &= bool(inner) or node.op_type in _KEEPING_LOGITS
            earlier = [each for each in inner or node.inputs if each is not None and each not in seen]
            seen.update(earlier)
            pending.extend((each, is_direct) for each in earlier)
    return _Origin(has_sigmoid=has_sigmoid)


def _inner_results(model: ir.Model, node: ir.Node, index: int) -> Iterator[ir.Value]:
    """Yield the values that become the node's output `index`, if it is an If or calls a function."""
    if function := model.functions.get(node.op_identifier()):
        yield from function.outputs[index : index + 1]
    elif node.op_type == "If":
        branches = (each.value for each in node.attributes.values() if isinstance(each.value, ir.Graph))
        yield from (value for branch in branches for value in branch.outputs[index : index + 1])


def _has_fixed_size(output: ir.Value, arrays: Sequence[np.ndarray], axis: int) -> bool:
    """Exporters often declare a fixed size as dynamic, so a size that several samples share counts as fixed too."""
    if len({array.shape[axis] for array in arrays}) > 1:
        return False
    is_declared = output.shape is not None and len(output.shape) == arrays[0].ndim
    if not is_declared or output.shape is None or isinstance(output.shape[axis], int):
        return True
    return len({array.shape for array in arrays}) > 1 or not any(isinstance(dim, int) for dim in output.shape)


def _has_channels_first(array: np.ndarray) -> bool:
    """Tell a convolution's output from one that was transposed afterwards, whose two image axes come first."""
    return not (array.ndim == 4 and array.shape[1] == array.shape[2] != array.shape[3])


def _survey(arrays: Sequence[np.ndarray], axis: int) -> list[np.ndarray]:
    """Return some evenly spaced rows of each array."""
    matrices = map(Measure("", axis).rows, arrays)
    return [rows[:: max(len(rows) // _MOST_SURVEYED_ROWS, 1)].astype(float) for rows in matrices]


def _is_distribution(surveyed: Sequence[np.ndarray], is_logarithm: bool) -> bool:
    shares = (np.exp(rows) if is_logarithm else rows for rows in surveyed)
    return all(rows.shape[1] > 1 and _are_shares([rows]) and np.allclose(rows.sum(1), 1, atol=5e-3) for rows in shares)


def _are_shares(arrays: Sequence[np.ndarray]) -> bool:
    return all(array.min() >= 0 and array.max() <= 1.0001 for array in arrays)
