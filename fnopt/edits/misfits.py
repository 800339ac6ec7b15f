"""Detecting input shapes with which a model cannot run.

A check here may object only to what ONNX Runtime fails on whatever the sizes that are still dynamic, zero included.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fnopt.edits.analysis import Analysis, taken_branch, window_room
from fnopt.errors import UsageError
from fnopt.graph.dims import Dim, Shape, positive, static
from fnopt.graph.inference.table import SHAPE_RULES
from fnopt.graph.nodes import ABSENT, Graph, Node
from fnopt.graph.operators import POOLS
from fnopt.graph.sizes import ShapeError

_Check = Callable[[Node, Shape], Iterator[str]]
"""Yields the reasons why a node cannot run, given the shape of its first input."""
_CHECKS: dict[str, list[_Check]] = {}


def require_runnable(analysis: Analysis, notes: list[str]) -> None:
    """Raise UsageError if a node that every run reaches cannot take its operands."""
    graph = analysis.working.graph
    if problem := _problem_in(graph, analysis):
        raise UsageError(f"no input of the requested shape can run: {problem}")
    for node in graph.nodes:
        if node.op == "Concat" and (reason := next(_unequal_sizes(node, lambda dims: 0 not in dims), None)):
            notes.append(f"With these shapes the model runs on empty tensors only: {_describe(node, reason)}.")
            return
    for value in graph.inputs:
        declared = value.origin.shape if value.origin else None
        for axis, (dim, wanted) in enumerate(zip(value.shape or (), declared or (), strict=False)):
            if dim == 0 and wanted != 0:
                notes.append(f"With these shapes the model runs only if axis {axis} of {value.name!r} is empty.")
                return


def _problem_in(graph: Graph, analysis: Analysis) -> str | None:
    return next(filter(None, (_problem_at(node, analysis) for node in graph.nodes if node.is_standard)), None)


def _problem_at(node: Node, analysis: Analysis) -> str | None:
    if node.op == "If":
        taken = taken_branch(node)
        problems = [_problem_in(body, analysis) for body in ([taken] if taken else node.subgraphs())]
        return problems[0] if all(problems) else None
    if node.bodies:
        return _problem_in(next(node.subgraphs()), analysis) if _enters_its_body(node) else None
    reason, dims = None if node.op else _conflict(node, analysis), node.input(0).shape
    if reason is None and dims is not None:
        reason = next((found for check in _CHECKS.get(node.op_type, ()) for found in check(node, dims)), None)
    return reason and _describe(node, reason)


def _enters_its_body(node: Node) -> bool:
    if node.op == "Loop":
        return all(value is ABSENT or (value.items and positive(value.items[0])) for value in node.inputs[:2])
    return node.op == "Scan" and all(map(positive, node.inputs[-1].shape or (0,)))


def _conflict(node: Node, analysis: Analysis) -> str | None:
    """Return why the node cannot run on its operands, or None if inference gave up on it for another reason."""
    axes, rank = node.ints("axes") or (), node.input(0).rank or 1
    if len({axis % rank for axis in axes}) < len(axes):  # ONNX Runtime puts up with an axis that is given twice
        return None
    if node.graph.parent is None or node.op_type not in SHAPE_RULES:
        return analysis.conflicts.get(node)
    node.op = node.op_type  # inference records no conflicts in subgraphs, so its rule is asked again
    try:
        SHAPE_RULES[node.op](node, analysis.sizes)
    except (ValueError, IndexError, ZeroDivisionError, AttributeError) as error:
        return str(error) if isinstance(error, ShapeError) else None
    return None


def _describe(node: Node, reason: str) -> str:
    def spell(dims: Shape) -> str:
        return f"[{','.join(str(dim) if isinstance(dim, int) else '?' for dim in dims)}]"

    shapes = " and ".join(spell(value.shape) for value in node.inputs[:4] if value.shape is not None)
    return f"{node.describe()} gets {shapes}, and {reason}"


def _check(*ops: str) -> Callable[[_Check], _Check]:
    def register(check: _Check) -> _Check:
        for op in ops:
            _CHECKS.setdefault(op, []).append(check)
        return check

    return register


def _differ(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


@_check("Conv", "ConvInteger", "QLinearConv", *POOLS)
def _window(node: Node, dims: Shape) -> Iterator[str]:
    is_pool = node.op_type in POOLS
    if is_pool and 0 in dims[1:] and positive(dims[0]):
        yield "only the batch of a pool may be empty"
    for axis, room, stride in window_room(node):
        if room <= (-2 * stride if is_pool else -1):  # ONNX Runtime fails on a pool only if its length is negative
            yield f"its window is larger than axis {axis} of the input"


@_check("Conv", "ConvInteger", "QLinearConv", "ConvTranspose")
def _channels(node: Node, dims: Shape) -> Iterator[str]:
    weights = node.input(3 if node.op_type == "QLinearConv" else 1).shape
    if weights and len(weights) != len(dims):
        yield "the ranks of the input and the weights differ"
    elif weights and len(dims) > 2:
        wanted = weights[0] if node.op_type == "ConvTranspose" else weights[1] * node.attrs["group"]
        if _differ(dims[1], wanted):
            yield f"its weights are for {wanted} channels"


@_check("BatchNormalization", "InstanceNormalization")
def _scale_per_channel(node: Node, dims: Shape) -> Iterator[str]:
    scale = node.inputs[1].shape
    if scale and len(dims) > 1 and _differ(dims[1], scale[0]):
        yield f"its scale is for {scale[0]} channels"


@_check("LayerNormalization", "RMSNormalization")
def _scale_broadcasts(node: Node, dims: Shape) -> Iterator[str]:
    scale = static(node.inputs[1].shape) or ()
    if len(scale) == 1 and node.attrs["axis"] in (-1, len(dims) - 1):
        yield from _stretches(scale, dims, "scale")


@_check("Gemm")
def _bias_broadcasts(node: Node, dims: Shape) -> Iterator[str]:
    yield from _stretches(node.input(2).shape or (), node.output.shape or (), "bias")


def _stretches(dims: Shape, target: Shape, what: str) -> Iterator[str]:
    for dim, wanted in zip(reversed(dims), reversed(target), strict=False):
        if dim != 1 and _differ(dim, wanted):
            yield f"the size {dim} of its {what} does not broadcast to {wanted}"


@_check("GRU", "LSTM", "RNN")
def _features(node: Node, dims: Shape) -> Iterator[str]:
    weights = node.inputs[1].shape
    if dims and weights and _differ(dims[-1], weights[-1]):
        yield f"its weights are for {weights[-1]} features"


@_check("Concat")
def _other_axes(node: Node, dims: Shape) -> Iterator[str]:
    # ONNX Runtime does not look at the other sizes of an empty operand.
    yield from _unequal_sizes(node, lambda shape: all(map(positive, shape)))


def _unequal_sizes(node: Node, counts: Callable[[Shape], bool]) -> Iterator[str]:
    shapes = [value.shape for value in node.inputs if value.shape and counts(value.shape)]
    if len(set(map(len, shapes))) > 1:
        yield "their ranks differ"
    for axis, column in enumerate(zip(*shapes, strict=False)):
        sizes = [*dict.fromkeys(dim for dim in column if isinstance(dim, int))]
        if len(sizes) > 1 and axis != node.attrs["axis"] % len(shapes[0]):
            yield f"the sizes {sizes[0]} and {sizes[1]} of axis {axis} differ"


@_check("TopK")
def _enough_elements(node: Node, dims: Shape) -> Iterator[str]:
    axis, wanted = node.attrs["axis"], static(node.input(1).items) or (node.attrs.get("k", 0),)
    if -len(dims) <= axis < len(dims) and isinstance(length := dims[axis], int) and length < wanted[0]:
        yield f"it takes {wanted[0]} of only {length} elements"


@_check("DepthToSpace", "SpaceToDepth")
def _whole_blocks(node: Node, dims: Shape) -> Iterator[str]:
    block = node.attrs["blocksize"]
    cut, divisor = (dims[1:2], block * block) if node.op_type == "DepthToSpace" else (dims[2:], block)
    for dim in cut:
        if isinstance(dim, int) and divisor > 0 and dim % divisor:
            yield f"{dim} is not a multiple of {divisor}"


@_check("Pad")
def _reflection(node: Node, dims: Shape) -> Iterator[str]:
    pads = node.ints("pads") or ()
    if node.attrs["mode"] == "reflect" and len(pads) == 2 * len(dims) and node.input(3) is ABSENT:
        for dim, pad in zip(dims + dims, pads, strict=True):
            if isinstance(dim, int) and pad >= dim and all(map(positive, dims)):
                yield f"an axis of {dim} is too short to reflect {pad} elements"


@_check("Einsum")
def _subscripts(node: Node, dims: Shape) -> Iterator[str]:
    sizes: dict[str, int] = {}
    terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
    for term, value in zip(terms, node.inputs, strict=False):
        front, _, back = term.partition("...")
        shape = value.shape or ()
        for letter, dim in (*zip(front, shape, strict=False), *zip(back[::-1], shape[::-1], strict=False)):
            if isinstance(dim, int) and dim > 1 and sizes.setdefault(letter, dim) != dim:
                yield f"the subscript {letter!r} has the sizes {sizes[letter]} and {dim}"
