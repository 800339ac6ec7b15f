"""Operators as exporters decompose them, or nearly."""

import math

import numpy as np

from tests.passes.standard.fuzz.compute_motifs import a_float_type, affine, nearly, scalar_op
from tests.passes.standard.fuzz.layout_motifs import BIG, axis_of, repeat, size_of


def activations(b):
    x = b.pick(dtype=np.dtype(a_float_type(b)))
    factor = 0.5
    match b.choose("erf", "tanh", "hard", "ramp", "swish"):
        case "erf":
            scaled = scalar_op(b, "Div", x, nearly(b, 2**0.5)) if b.chance(0.5) else scalar_op(b, "Mul", x, 0.5**0.5)
            gate = scalar_op(b, "Add", b.op("Erf", scaled), nearly(b, 1))
        case "tanh":
            cube = scalar_op(b, "Pow", x, 3) if b.chance(0.5) else b.op("Mul", b.op("Mul", x, x), x)
            inner = b.op("Add", x, scalar_op(b, "Mul", cube, nearly(b, 0.044715)))
            gate = scalar_op(b, "Add", b.op("Tanh", scalar_op(b, "Mul", inner, (2 / math.pi) ** 0.5)), 1)
        case "hard":
            gate, factor = b.op("HardSigmoid", x, alpha=b.choose(1 / 6, 1 / 6, None), rounds=True), None
        case "ramp":
            gate, factor = b.op("Clip", scalar_op(b, "Add", x, nearly(b, 3)), min=0.0, max=6.0), 1 / 6
        case _:
            scaled = scalar_op(b, "Div", x, 1.702) if b.chance(0.5) else x
            gate, factor = b.op("Sigmoid", scaled, rounds=True), None
    operands = [x if b.chance(0.8) else b.op("Abs", x), gate]
    place = b.choose(0, 1, 1, 2) if factor else None
    if place in (0, 1):
        operands[place] = scalar_op(b, "Mul", operands[place], nearly(b, factor))
    y = b.op("Mul", *b.random.sample(operands, 2), rounds=True)
    if place == 2:
        scalar_op(b, "Div", y, 1 / factor)


def normalizations(b):
    x = b.input([b.choose("N", 2), b.choose("M", 3), 4], a_float_type(b))
    is_upcast = x.dtype == np.float16 and b.chance(0.7)
    if is_upcast:
        x = b.op("Cast", x, to=1)
    axes = b.choose([-1], [2], [1, 2], [1]) if b.opset >= 11 else [2]
    if b.chance(0.6):
        x = b.op("Sub", x, b.op("ReduceMean", x, axes=axes if b.chance(0.9) else [axis_of(b, x)], rounds=True))
    square = scalar_op(b, "Pow", x, 2) if b.chance(0.6) else b.op("Mul", x, x)
    variance = scalar_op(b, "Add", b.op("ReduceMean", square, axes=axes, rounds=True), b.choose(1e-2, 0.5))
    match b.choose("Div", "Div", "Reciprocal", "Pow"):
        case "Div":
            y = b.op("Div", x, b.op("Sqrt", variance))
        case "Reciprocal":
            y = b.op("Mul", x, b.op("Reciprocal", b.op("Sqrt", variance)))
        case _:
            y = b.op("Mul", x, scalar_op(b, "Pow", variance, -0.5))
    affine(b, b.op("Cast", y, to=10) if is_upcast else y, -1)


def softmaxes(b):
    x = b.input([b.choose("N", 2), b.choose("M", 3), 4], a_float_type(b))
    axes = [b.choose(1, 2)]
    shifted = b.op("Sub", x, b.op("ReduceMax", x, axes=axes))
    power = b.op("Exp", shifted, rounds=True)
    total = b.op("ReduceSum", power, axes=axes if b.chance(0.8) else [0], rounds=True)
    if b.chance(0.5):
        b.op("Div", power, total)
    else:
        b.op("Sub", shifted, b.op("Log", total))


def rotate(b, x, length_axis):
    """Rotary embedding of a tensor whose last size is 8."""
    dims = [b.choose(1, 1, "N"), 1, 1, 4]
    dims[length_axis] = 1 if b.chance(0.2) else "M" if not x.is_fixed(length_axis) else x.shape[length_axis]
    is_interleaved = b.chance(0.3)
    angles = b.input(dims, x.dtype) if b.chance(0.7) else b.weight([1 if isinstance(d, str) else d for d in dims])
    if is_interleaved == b.chance(0.9):
        angles = repeat(b, angles, 3, 2)
    else:
        angles = b.op("Concat", angles, angles if b.chance(0.9) else b.op("Neg", angles), axis=3)
    if is_interleaved:
        even, odd = (b.op("Slice", x, starts=[start], ends=[BIG], axes=[3], steps=[2]) for start in (0, 1))
        pairs = b.op("Concat", *(b.op("Unsqueeze", part, axes=[4]) for part in (b.op("Neg", odd), even)), axis=4)
        turned = b.op("Reshape", pairs, shape=[0, 0, 0, 8])
    else:
        if b.chance(0.3):
            low, high = b.op("Split", x, axis=3, split=[4, 4], outputs=2)
        else:
            low, high = (b.op("Slice", x, starts=[start], ends=[end], axes=[3]) for start, end in ((0, 4), (4, BIG)))
        turned = b.op("Concat", b.op("Neg", high), low, axis=3)
    sines = b.op("Sin", angles, rounds=True)
    if b.chance(0.5):
        b.op("Abs", sines)
    return b.op("Add", b.op("Mul", x, b.op("Cos", angles, rounds=True)), b.op("Mul", turned, sines))


def attention(b):
    x = b.input([b.choose("N", 2), b.choose("M", 3), 4], "float32")
    memory = x if b.chance(0.7) else b.op("Concat", x, b.op("Abs", x), axis=1)
    is_rotated, kv_heads = b.chance(0.3), b.choose(4, 4, 2, 1)

    def heads(source, count):
        y = b.op("MatMul", source, b.constant(b.data([4, count * 8], "float32") / 4), rounds=True)
        y = b.op(
            "Reshape",
            b.op("Add", y, b.weight([count * 8])) if b.chance(0.7) else y,
            shape=[0, 0, b.choose(count, count, -1), 8],
        )
        is_early = is_rotated and b.chance(0.3)
        y = b.op("Transpose", rotate(b, y, 1) if is_early else y, perm=[0, 2, 1, 3])
        y = rotate(b, y, 2) if is_rotated and not is_early else y
        return repeat(b, y, 1, 2) if count == 2 else y

    if b.chance(0.2):
        packed = b.op("MatMul", x, b.constant(b.data([4, 96], "float32") / 4), rounds=True)
        packed = b.op("Transpose", b.op("Reshape", packed, shape=[0, 0, 3, 4, 8]), perm=[2, 0, 3, 1, 4])
        query, key, value = (b.op("Gather", packed, b.ints(index)) for index in b.random.sample([0, 1, -1], 3))
    else:
        query, key = heads(x, 4), heads(memory, kv_heads)
        is_rotated = False
        value = heads(memory, kv_heads)
    if b.chance(0.3):
        sizes = [size_of(b, key, axis) for axis in (0, 1, 3, 2)]
        flat = b.op("Reshape", key, b.op("Concat", b.ints([-1]), sizes[3], sizes[2], axis=0))
        key = b.op("Reshape", b.op("Transpose", flat, perm=[0, 2, 1]), b.op("Concat", *sizes, axis=0))
    else:
        key = b.op("Transpose", key, perm=[0, 1, 3, 2])
    scores = b.op("MatMul", scalar_op(b, "Mul", query, 0.25) if b.chance(0.3) else query, key)
    scores = scalar_op(b, b.choose("Mul", "Div"), scores, b.choose(0.5, 2, -1)) if b.chance(0.7) else scores
    for _ in range(b.choose(0, 1, 1, 1, 2)):
        length = b.choose(1, x.shape[1]) if x.is_fixed(1) else b.choose(1, "M")
        dims = b.choose([1, 1, length, length], [b.choose("N", 1), 1, 1, length], [length, length], [4, length, length])
        fill = b.constant(b.choose(np.finfo(np.float32).min, -np.inf, -100), np.float32)
        mask = (
            b.input(dims, "float32")
            if b.chance(0.3)
            else b.op("Where", b.input(dims, "bool"), b.constant(0, np.float32), fill)
        )
        scores = b.op("Add", *b.random.sample([scores, mask], 2))
    weights = b.op("Softmax", scores, axis=b.choose(3, 3, 3, 3, 2))
    if b.chance(0.3):
        weights = b.op("Where", b.op("IsNaN", weights), b.constant(0, np.float32), weights)
    b.op("Reshape", b.op("Transpose", b.op("MatMul", weights, value), perm=[0, 2, 1, 3]), shape=[0, 0, 32])


def short_attention(b):
    """With its heads in the batch, with a wider softmax, or over a cache."""
    dtype, has_heads = b.choose("float32", "float32", "float16"), b.chance(0.6)
    leading = [b.choose("N", 2, 2), b.choose("M", 3, 3, 1)]
    parts = [b.input([*leading, 8], dtype) for _ in range(3)]
    if has_heads:
        parts = [b.op("Transpose", b.op("Reshape", part, shape=[0, 0, 2, 4]), perm=[0, 2, 1, 3]) for part in parts]
    if has_heads and b.chance(0.7):
        past = [leading[0], 2, b.choose("M", 2, 2, 0), 4]
        parts[1:] = [b.op("Concat", b.input(past, dtype), part, axis=2) for part in parts[1:]]
    query, key, value = parts
    scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2] if has_heads else [0, 2, 1]), rounds=True)
    scores = scalar_op(b, "Mul", scores, 0.125)
    if b.chance(0.5):
        scores = b.op("Add", scores, b.input([b.choose(leading[0], 1), *[1] * (scores.rank - 1)], dtype))
    is_widened = dtype == "float16" and b.chance(0.8)
    weights = b.op("Softmax", b.op("Cast", scores, to=1) if is_widened else scores, axis=scores.rank - 1)
    b.op("MatMul", b.op("Cast", weights, to=10) if is_widened else weights, value)


MOTIFS = (softmaxes, short_attention, *(activations, normalizations, attention) * 2)
