"""Faults that only long inputs or large batches show. One counts only if it leaves every small feed alone."""

import numpy as np
from onnx import TensorProto

from tests.benchmarks.fault_kinds.editor import attribute_of, label

LENGTH_LIMITS = (32, 64, 100, 128, 256, 384, 512, 1024, 2048, 4096, 16384, 65536)
BATCH_LIMITS = (4, 8, 16, 32, 64, 128)


def growing_axis(editor, rng, names, axes, limits=LENGTH_LIMITS):
    """One of the tensors, one of its axes, and a limit that the axis passes on some feed but not on the first."""
    return rng.choice(
        [
            (name, axis, limit)
            for name in names
            if (shapes := editor.shapes.get(name)) and len({len(shape) for shape in shapes}) == 1
            for axis in range(len(shapes[0]))[axes]
            for limit in limits
            if shapes[0][axis] <= limit < max(shape[axis] for shape in shapes)
        ]
    )


def heavy_nodes(editor):
    kinds = ("MatMul", "Gemm", "Conv", "Softmax", "LayerNormalization", "Gather", "Resize", "Where")
    return {node.output[0]: node for node in editor.nodes(*kinds) if editor.is_float(node.output[0])}


def wrong_past_limit(editor, rng, axes, limits):
    nodes = heavy_nodes(editor)
    name, axis, limit = growing_axis(editor, rng, nodes, axes, limits)
    how = rng.choice(["wraps around", "repeats its last entry"])

    def change(result):
        indices = editor.indices(result, axis)
        indices = editor.op("Mod", indices, limit) if how == "wraps around" else editor.at_most(indices, limit - 1)
        return editor.op("Gather", result, indices, axis=axis)

    description = f"{label(nodes[name])} is tiled, and {how} after {limit} on axis {axis}"
    editor.change_output(nodes[name], change)
    return description


def tile_length(editor, rng):
    return wrong_past_limit(editor, rng, slice(1, None), LENGTH_LIMITS)


def tile_batch(editor, rng):
    return wrong_past_limit(editor, rng, slice(1), BATCH_LIMITS)


def fold_range_to_table(editor, rng):
    node, limit = rng.choice(editor.nodes("Range")), rng.choice(LENGTH_LIMITS[:8])
    description = f"{label(node)} is cut from a table of {limit} entries"
    editor.change_output(node, lambda name: editor.slice(name, 0, 0, limit))
    return description


def narrow_integers(editor, rng):
    nodes = editor.nodes("Range", "CumSum", "Sub", "Abs", "Neg", "Add")
    node = rng.choice([node for node in nodes if editor.types.get(node.output[0]) == TensorProto.INT64])
    narrow = rng.choice(["INT8", "UINT8", "BFLOAT16"])
    description = f"{label(node)} passes through {narrow}"
    editor.change_output(node, lambda name: editor.through_type(name, getattr(TensorProto, narrow), TensorProto.INT64))
    return description


def narrow_angles(editor, rng):
    node, narrow = rng.choice(editor.nodes("Sin", "Cos")), rng.choice(["FLOAT16", "BFLOAT16"])
    editor.change_input(node, 0, lambda x: editor.through_type(x, getattr(TensorProto, narrow), TensorProto.FLOAT))
    return f"{label(node)} takes its angles in {narrow}"


def bound_open_slice(editor, rng):
    node = rng.choice([n for n, at, end in editor.constant_operands("Slice") if at == 2 and end.min() > 2**30])
    editor.set_operand(node, 2, [limit := rng.choice(LENGTH_LIMITS[:8])])
    return f"{label(node)} ends at {limit}, not at the end"


def shorten_table(editor, rng):
    sites = [site for site in editor.constant_operands("Gather", "Slice") if site[1] == 0 and site[2].ndim > 1]
    node, _, table = rng.choice(sites)
    axis = int(np.argmax(table.shape))
    limit = rng.choice([limit for limit in LENGTH_LIMITS if limit < table.shape[axis]])
    editor.set_operand(node, 0, table.take(np.minimum(np.arange(table.shape[axis]), limit - 1), axis))
    return f"{label(node)} has a table that stops changing at row {limit}"


def move_threshold(editor, rng):
    """Sliding windows, bucket limits and the sizes at which a model switches branches are all such constants."""
    kinds = ("Sub", "Add", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Clip", "Where", "Div", "Mul")
    scalars = [site for site in editor.constant_operands(*kinds) if site[2].size == 1 and site[2].dtype.kind == "i"]
    node, index, array = rng.choice([site for site in scalars if 6 <= abs(site[2].item()) < 5000])
    wrong = rng.choice([array - 1, array + 1, array * 2])
    editor.set_operand(node, index, wrong)
    return f"{label(node)} has {wrong.item()} for {array.item()}"


def drop_bound(editor, rng):
    node = rng.choice(editor.nodes("Min", "Clip", "And", "Where"))
    description = f"{label(node)} is dropped because it does nothing on a small example"
    editor.bypass(node, node.input[rng.choice([1, 2]) if node.op_type == "Where" else 0])
    return description


def split_softmax(editor, rng):
    nodes = {node.output[0]: node for node in editor.nodes("Softmax")}
    name, axis, limit = growing_axis(editor, rng, nodes, slice(-1, None))
    node = nodes[name]

    def in_blocks(_):
        blocks = (editor.slice(node.input[0], axis, 0, limit), editor.slice(node.input[0], axis, limit))
        return editor.op("Concat", *(editor.op("Softmax", block, axis=axis) for block in blocks), axis=axis)

    editor.change_output(node, in_blocks)
    return f"Softmax {name!r} normalizes the first {limit} keys and the rest separately"


def reduce_first_block(editor, rng):
    kinds = ("ReduceMean", "ReduceMax", "GlobalAveragePool")
    nodes = {node.input[0]: node for node in editor.nodes(*kinds)}
    name, axis, limit = growing_axis(editor, rng, nodes, slice(None), sorted({*BATCH_LIMITS, *LENGTH_LIMITS}))
    editor.change_input(nodes[name], 0, lambda name: editor.slice(name, axis, 0, limit))
    return f"{label(nodes[name])} reads only the first {limit} entries on axis {axis}"


def unroll_loop(editor, rng):
    node, limit = rng.choice(editor.nodes("Loop")), rng.choice([4, 8, 16, 32, 64, 128, 256])
    editor.change_input(node, 0, lambda trips: editor.at_most(trips, limit))
    return f"{label(node)} stops after {limit} iterations"


def fold_size_check(editor, rng):
    node = rng.choice(editor.nodes("If"))
    attribute_of(node, "then_branch").g.CopyFrom(attribute_of(node, "else_branch").g)
    return f"{label(node)} keeps only its else branch"


FAULTS = (
    tile_length,
    tile_batch,
    fold_range_to_table,
    narrow_integers,
    narrow_angles,
    bound_open_slice,
    shorten_table,
    move_threshold,
    drop_bound,
    split_softmax,
    reduce_first_block,
    unroll_loop,
    fold_size_check,
)
