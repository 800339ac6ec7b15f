"""Ordinary faults at a single node."""

import numpy as np

from tests.benchmarks.fault_kinds.editor import attribute_of, label

BINARY = ("Add", "Sub", "Mul", "Div")
LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulInteger")
NEAR_TWINS = {
    "Add": "Sub",
    "Sub": "Add",
    "Div": "Mul",
    "Less": "LessOrEqual",
    "LessOrEqual": "Less",
    "Greater": "GreaterOrEqual",
    "GreaterOrEqual": "Greater",
    "And": "Or",
    "Erf": "Tanh",
    "Sigmoid": "HardSigmoid",
    "Relu": "LeakyRelu",
    "LogSoftmax": "Softmax",
    "ReduceMax": "ReduceMean",
    "GlobalMaxPool": "GlobalAveragePool",
    "Ceil": "Floor",
    "Sin": "Cos",
}
OTHER_MODES = {b"asymmetric": b"align_corners", b"nearest": b"linear", b"floor": b"ceil"}


def epsilon_setters(editor):
    """For each epsilon, be it an attribute or a tiny addend: its node, and a function that sets it."""
    attributes = [(node, found) for node in editor.nodes() if (found := attribute_of(node, "epsilon"))]
    return [(node, lambda value, found=found: setattr(found, "f", value)) for node, found in attributes] + [
        (node, lambda value, at=(node, index), old=array: editor.set_operand(*at, np.full_like(old, value)))
        for node, index, array in editor.constant_operands("Add", "Clip")
        if array.size == 1 and 0 < array.item() <= 0.011
    ]


def change_attribute(editor, rng):
    numeric = [(node, a) for node in editor.nodes() for a in node.attribute if a.type in (a.INT, a.FLOAT, a.INTS)]
    name = rng.choice(sorted({attribute.name for _, attribute in numeric} - {"to", "kernel_shape", "group"}))
    node, attribute = rng.choice([pair for pair in numeric if pair[1].name == name])
    if attribute.type == attribute.FLOAT:
        attribute.f *= rng.choice([0.5, 1.2, 2])
    elif attribute.type == attribute.INT:
        attribute.i += rng.choice([-1, 1])
    else:
        attribute.ints[-2:] = attribute.ints[-2:][::-1] if len(set(attribute.ints)) > 1 else [2] * len(attribute.ints)
    return f"{label(node)} has another {name}"


def change_resize_mode(editor, rng):
    node, mode = rng.choice(
        [(node, a) for node in editor.nodes("Resize") for a in node.attribute if a.s in OTHER_MODES]
    )
    mode.s = OTHER_MODES[mode.s]
    return f"{label(node)} has {mode.name} {mode.s.decode()}"


def shift_padding(editor, rng):
    padded = [(node, pads) for node in editor.nodes() if (pads := attribute_of(node, "pads")) and any(pads.ints)]
    node, pads = rng.choice(padded)
    axes = len(pads.ints) // 2
    pads.ints[axes - 1], pads.ints[-1] = 0, pads.ints[axes - 1] + pads.ints[-1]
    return f"{label(node)} has all its padding at the end"


def swap_operands(editor, rng):
    ordered = editor.nodes("Sub", "Div", "Concat", "Where", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    node = rng.choice([node for node in ordered if len(node.input) > 1])
    node.input[-2:] = node.input[-2:][::-1]
    return f"{label(node)} has its last two operands swapped"


def use_near_twin(editor, rng):
    op_type = rng.choice(sorted({node.op_type for node in editor.nodes(*NEAR_TWINS)}))
    node = rng.choice(editor.nodes(op_type))
    node.op_type = NEAR_TWINS[op_type]
    return f"{label(node)} stands in for {op_type}"


def drop_node(editor, rng):
    kinds = (*BINARY, "Relu", "LeakyRelu", "Tanh", "Neg", "Abs", "Clip", "Max", "Min", "And", "Where", "Sqrt")
    node = rng.choice(editor.nodes(rng.choice(sorted({node.op_type for node in editor.nodes(*kinds)}))))
    operands = node.input[1:] if node.op_type == "Where" else node.input
    description = f"{label(node)} is dropped"
    editor.bypass(node, rng.choice([name for name in operands if name and name not in editor.constants]))
    return description


def change_scalar(editor, rng):
    scalars = [site for site in editor.constant_operands(*BINARY, "Clip", "Where", "Equal") if site[2].size == 1]
    node, index, array = rng.choice(scalars)
    wrong = (array * rng.choice([0.98, 1.1, 0.5]) if array.dtype.kind == "f" else array + 1).astype(array.dtype)
    editor.set_operand(node, index, wrong)
    return f"{label(node)} has {wrong.item():.4g} for {array.item():.4g}"


def change_epsilon(editor, rng):
    (node, set_epsilon), value = rng.choice(epsilon_setters(editor)), rng.choice([0.0, 1e-5, 1e-3, 1e-2])
    set_epsilon(value)
    return f"{label(node)} has epsilon {value}"


def damage_weight_row(editor, rng):
    sites = editor.constant_operands(*LAYERS, "Gather", "Add", "Mul", "LayerNormalization")
    op_type = rng.choice(sorted({node.op_type for node, _, array in sites if array.size > 8}))
    node, index, array = rng.choice([site for site in sites if site[0].op_type == op_type and site[2].size > 8])
    axis = rng.choice([axis for axis in range(array.ndim) if array.shape[axis] > 1][:2])
    row = rng.choice([0, array.shape[axis] - 1, rng.randrange(array.shape[axis]), rng.randrange(array.shape[axis])])
    wrong, how = array.copy(), rng.choice(["zero", "a copy of its neighbour"])
    rows = np.moveaxis(wrong, axis, 0)
    rows[row] = 0 if how == "zero" else rows[row - 1]
    editor.set_operand(node, index, wrong)
    return f"{label(node)}: row {row} on axis {axis} of input {index} is {how}"


def merge_unequal_weights(editor, rng):
    sites = [site for site in editor.constant_operands(*LAYERS, "Add", "LayerNormalization") if site[2].size > 8]
    node, index, array = rng.choice(sites)
    twins = [other.input[at] for other, at, twin in sites if twin.shape == array.shape and other is not node]
    node.input[index] = rng.choice(twins)
    return f"{label(node)} reads {node.input[index]!r}, another weight of the same shape"


def skip_producer(editor, rng):
    producers = {node.output[0]: node for node in editor.nodes(*BINARY, "LayerNormalization", "Relu", "Where")}
    node, index = rng.choice([(node, at) for node, at in editor.operands() if node.input[at] in producers])
    skipped = producers[node.input[index]]
    node.input[index] = rng.choice([name for name in skipped.input if name not in editor.constants])
    return f"{label(node)} reads an input of {label(skipped)} instead of its result"


def freeze_size(editor, rng):
    node = rng.choice([node for node in editor.nodes("Shape", "Reshape") if node.output[0] in editor.shapes])
    if node.op_type == "Reshape":
        target = editor.shapes[node.output[0]][0]
        editor.set_operand(node, 1, [-1, *target[1:]])
    else:
        editor.set_operand(node, 0, np.zeros(editor.shapes.get(node.input[0], [])[0], bool))
    return f"{label(node)} is frozen at the sizes of the first feed"


def broadcast_first_row(editor, rng):
    node, index = rng.choice([site for site in editor.operands(*BINARY, "Where", "And") if site[1] == 1])
    editor.change_input(node, index, lambda name: editor.slice(name, 0, 0, 1))
    return f"{label(node)} uses the first row of its second operand for the whole batch"


FAULTS = (
    change_attribute,
    change_resize_mode,
    shift_padding,
    swap_operands,
    use_near_twin,
    drop_node,
    change_scalar,
    change_epsilon,
    damage_weight_row,
    damage_weight_row,
    merge_unequal_weights,
    skip_producer,
    freeze_size,
    broadcast_first_row,
)
