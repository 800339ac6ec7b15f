"""Rules that replace a sequence of known length by its tensors."""

from __future__ import annotations

from fnopt.graph.dims import static
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.rewrite.building import split
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule

_LONGEST = 1024


@rule("SequenceAt", "SequenceLength", "ConcatFromSequence")
def read_known_sequence(node: Node, rewriter: Rewriter) -> Value | None:
    """[a, b, c][1] = b, and likewise for the length and the concatenation"""
    members = _members(node.inputs[0])
    if not members:
        return None
    if node.op == "SequenceLength":
        return rewriter.constants.of_ints([len(members)], dims=())
    if node.op == "SequenceAt":
        index = _index(node, len(members))
        return None if index is None else members[index]
    axis = node.attrs["axis"]
    if node.attrs["new_axis"]:
        if len(members) > 2:  # stacking would take more nodes than it has now
            return None
        members = [rewriter.add("Unsqueeze", member, axes=[axis]) for member in members]
    return rewriter.add("Concat", *members, axis=axis)


@rule("SplitToSequence")
def split_into_tensors(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """split_to_sequence(x)[i] = split(x)[i]"""
    lengths, axis = _lengths(node), node.attrs["axis"]
    readers = [reader for reader, _ in node.output.uses]
    if not lengths or any(reader.op != "SequenceAt" for reader in readers):
        return None
    indices = [index for reader in readers if (index := _index(reader, len(lengths))) is not None]
    if len(indices) < len(readers):
        return None
    if node.input(1) is ABSENT and not node.attrs["keepdims"]:
        places = (rewriter.constants.of_ints([index], dims=()) for index in indices)
        rows = (rewriter.add("Gather", node.inputs[0], place, axis=axis) for place in places)
        return {reader.output: row for reader, row in zip(readers, rows, strict=True)}
    if not node.attrs["keepdims"]:  # the specification ignores it here, and ONNX Runtime does not always
        return None
    parts = split(rewriter, node.inputs[0], axis, lengths)
    return {reader.output: parts[index] for reader, index in zip(readers, indices, strict=True)}


def _members(sequence: Value) -> list[Value] | None:
    appended: list[Value] = []
    while (node := sequence.made_by("SequenceInsert")) and node.input(2) is ABSENT and len(appended) < _LONGEST:
        sequence = node.inputs[0]
        appended.append(node.inputs[1])
    start = sequence.made_by("SequenceConstruct", "SequenceEmpty")
    return None if start is None else start.inputs + appended[::-1]


def _index(node: Node, length: int) -> int | None:
    position = static(node.inputs[1].items)
    return position[0] if position and len(position) == 1 and -length <= position[0] < length else None


def _lengths(node: Node) -> tuple[int, ...] | None:
    dims, given = node.inputs[0].shape, node.ints("split")
    if given is None or node.input(1).rank == 1:
        return given
    if dims is None or not -len(dims) <= node.attrs["axis"] < len(dims):
        return None
    total, each = dims[node.attrs["axis"]], given[0] if given else 1
    if not isinstance(total, int) or each < 1 or total > each * _LONGEST:
        return None
    return tuple(min(each, total - start) for start in range(0, total, each))
