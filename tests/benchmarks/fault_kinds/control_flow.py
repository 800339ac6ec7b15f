"""Faults inside If branches and Loop bodies. Their editor is nested, so the local faults land there too."""

from onnx import TensorProto, helper

from tests.benchmarks.fault_kinds import local
from tests.benchmarks.fault_kinds.editor import attribute_of, label


def owners(editor, op_type):
    return [node for node, _ in editor.placed if node.op_type == op_type]


def set_body_output(body, index, name):
    body.node.append(helper.make_node("Identity", [name], [f"{name}__again"]))
    body.output[index].name = f"{name}__again"


def fold_condition(editor, rng):
    node, value = rng.choice(owners(editor, "If")), rng.choice([True, False])
    editor.set_operand(node, 0, value)
    return f"{label(node)} has its condition folded to {value}"


def merge_branch_constants(editor, rng):
    """Subgraphs may reuse a name, so hoisting their constants carelessly gives one the value of another."""
    sites = [site for site in editor.constant_operands() if site[2].dtype.kind == "f"]
    node, index, array = rng.choice(sites)
    graph = editor.graph_of(node)
    other, _, twin = rng.choice([s for s in sites if s[2].shape == array.shape and editor.graph_of(s[0]) is not graph])
    editor.set_operand(node, index, twin)
    return f"{label(node)} has the constant of {label(other)}, which is in another subgraph"


def shorten_loop(editor, rng):
    node = rng.choice(owners(editor, "Loop"))
    editor.change_input(node, 0, lambda trips: editor.op("Sub", trips, 1))
    return f"{label(node)} runs one iteration less"


def freeze_iteration_number(editor, rng):
    counters = {attribute_of(loop, "body").g.input[0].name for loop in owners(editor, "Loop")}
    node, index = rng.choice([(node, at) for node, at in editor.operands() if node.input[at] in counters])
    last = rng.choice([0, 1, 3])
    editor.change_input(node, index, lambda counter: editor.at_most(counter, last))
    return f"{label(node)} sees the iteration number stop at {last}"


def carried_value(editor, rng):
    loop = rng.choice(owners(editor, "Loop"))
    body = attribute_of(loop, "body").g
    return loop, body, rng.choice([at for at in range(2, len(body.input)) if editor.is_float(loop.input[at])])


def forget_carried_value(editor, rng):
    loop, body, index = carried_value(editor, rng)
    set_body_output(body, index - 1, body.input[index].name)
    return f"{label(loop)} never updates its carried input {index}"


def treat_as_invariant(editor, rng):
    loop, body, index = carried_value(editor, rng)
    node, at = rng.choice([(node, at) for node, at in editor.operands() if node.input[at] == body.input[index].name])
    node.input[at] = loop.input[index]
    return f"{label(node)} reads the first value of a carried input in every iteration"


def narrow_inside(editor, rng):
    node = rng.choice([n for n in editor.nodes(*local.BINARY) if editor.types.get(n.output[0]) == TensorProto.FLOAT])
    description = f"{label(node)} is rounded to bfloat16"
    editor.change_output(node, lambda name: editor.through_type(name, TensorProto.BFLOAT16, TensorProto.FLOAT))
    return description


FAULTS = (
    fold_condition,
    merge_branch_constants,
    shorten_loop,
    freeze_iteration_number,
    forget_carried_value,
    treat_as_invariant,
    narrow_inside,
    *local.FAULTS,
)
