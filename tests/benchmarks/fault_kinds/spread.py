"""Small faults that are repeated in every layer, as a slightly wrong rewrite rule leaves them."""

import numpy as np
from onnx import TensorProto

from tests.benchmarks.fault_kinds.local import LAYERS, epsilon_setters


def several(places):
    if len(places) < 3:
        raise IndexError("The model has too few places for a fault that is spread over it.")
    return places


def change_weights(editor, change):
    sites = several([s for s in editor.constant_operands(*LAYERS) if s[2].ndim > 1 and s[2].dtype.kind == "f"])
    for node, index, array in sites:
        editor.set_operand(node, index, change(array.astype(np.float32)).astype(array.dtype))
    return f"{len(sites)} weights"


def scale_weights(editor, rng):
    factor = 1 + rng.choice([-1, 1]) * rng.choice([1e-4, 2e-4, 5e-4, 1e-3, 4e-3, 1e-2])
    return f"{change_weights(editor, lambda weight: weight * factor)} are scaled by {factor:g}"


def truncate_weights(editor, rng):
    bits = rng.choice([5, 7, 10, 12])
    kept = np.uint32(0xFFFFFFFF << (23 - bits) & 0xFFFFFFFF)
    changed = change_weights(editor, lambda weight: (weight.view(np.uint32) & kept).view(np.float32))
    return f"{changed} are truncated to {bits} bits of mantissa"


def flush_small_weights(editor, rng):
    share = rng.choice([0.001, 0.003, 0.01, 0.03])
    changed = change_weights(editor, lambda weight: weight * (np.abs(weight) > share * np.abs(weight).max()))
    return f"{changed} lose the entries under {share} of their largest"


def scale_vectors(editor, rng):
    """Biases, norm gains and quantization scales, as a wrong folding of constants would leave them."""
    op_types = rng.choice([("Add", "Conv", "Gemm"), ("Mul", "LayerNormalization")])
    sites = [s for s in editor.constant_operands(*op_types) if s[2].dtype.kind == "f" and s[2].squeeze().ndim <= 1]
    factor = rng.choice([0.9995, 1.001, 0.997, 127 / 128, 1.02, 0.95])
    for node, index, array in several(sites):
        editor.set_operand(node, index, (array * factor).astype(array.dtype))
    return f"{len(sites)} constants of {', '.join(op_types)} are scaled by {factor:g}"


def change_every_epsilon(editor, rng):
    value = rng.choice([1e-6, 1e-5, 1e-4, 1e-3])
    for _, set_epsilon in several(epsilon_setters(editor)):
        set_epsilon(value)
    return f"every epsilon is {value}"


def approximate_activations(editor, rng):
    """The quick GELU, x * sigmoid(1.702 x), amounts to tanh(1.2035 u) in the place of erf(u)."""
    for node in several(editor.nodes("Erf")):
        editor.change_input(node, 0, lambda name: editor.op("Mul", name, editor.like(name, 1.2035)))
        node.op_type = "Tanh"
    return "every GELU is the quick approximation"


def scale_operands(editor, rng):
    op_type = rng.choice(sorted({node.op_type for node in editor.nodes("Softmax", "Sigmoid", "Tanh", "Sqrt", "Erf")}))
    factor = rng.choice([0.999, 1.002, 0.995, 64 / 63, 0.97])
    for node in several([node for node in editor.nodes(op_type) if editor.is_float(node.input[0])]):
        editor.change_input(node, 0, lambda name: editor.op("Mul", name, editor.like(name, factor)))
    return f"the input of every {op_type} is scaled by {factor:g}"


def narrow_activations(editor, rng):
    narrow, op_types = rng.choice(["FLOAT16", "BFLOAT16"]), rng.choice([LAYERS, ("Add",), ("Softmax", "Sigmoid")])
    nodes = [node for node in editor.nodes(*op_types) if editor.types.get(node.output[0]) == TensorProto.FLOAT]
    for node in several(nodes):
        editor.change_output(node, lambda x: editor.through_type(x, getattr(TensorProto, narrow), TensorProto.FLOAT))
    return f"the results of {len(nodes)} nodes ({', '.join(op_types)}) are rounded to {narrow}"


FAULTS = (
    scale_weights,
    truncate_weights,
    flush_small_weights,
    scale_vectors,
    change_every_epsilon,
    approximate_activations,
    scale_operands,
    narrow_activations,
)
