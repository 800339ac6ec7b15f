"""Groups of nodes that compute. Each is what some rule looks for, or nearly."""

import math

import numpy as np

from tests.standard.fuzz.builder import DTYPES
from tests.standard.fuzz.layout_motifs import BIG, axis_of, repeat, size_of


def a_float_type(b):
    return b.choose(*["float32"] * 6, "float16", "float64")


def scalar_op(b, op, x, number):
    constant = b.constant(np.reshape(number, b.choose((), (), (), (1,), (1,) * (x.rank + b.chance(0.2)))), x.dtype)
    operands = (constant, x) if op in ("Add", "Mul") and b.chance(0.4) else (x, constant)
    return b.op(op, *operands, rounds=op in ("Mul", "Div", "Pow"))


def nearly(b, number):
    return number * 1.02 if b.chance(0.04) else number


def arithmetic(b):
    x = b.pick("fi")
    for _ in range(b.choose(1, 2, 3)):
        match b.choose("neutral", "neutral", "scalar", "scalar", "negation", "reciprocal", "repeat"):
            case "neutral":
                op = b.choose("Add", "Sub", "Mul", "Div", "Pow")
                number = b.choose(0.0, -0.0) if op in ("Add", "Sub") else 1
                x = b.op(op, x, b.constant(np.full(b.choose((), (1,), x.shape[-1:], (2, *x.shape)), number), x.dtype))
            case "scalar":
                op = b.choose("Add", "Mul")
                x = scalar_op(b, op, scalar_op(b, op, x, b.choose(2, 3, -1)), b.choose(2, -3, 0))
            case "negation":
                other = b.op("Neg", b.pick(dtype=x.dtype))
                x = (
                    b.op("Neg", other)
                    if b.chance(0.3)
                    else b.op(b.choose("Add", "Sub"), *b.choose((x, other), (other, x)))
                )
            case "reciprocal" if x.dtype.kind == "f":
                y = b.pick(dtype=x.dtype, exact=True)
                inverse = (
                    b.op("Reciprocal", y) if b.chance(0.5) else b.op("Div", b.constant(b.choose(1, [1], 2), x.dtype), y)
                )
                x = b.op("Mul", x, inverse, rounds=True)
            case "repeat" if not x.rounded:
                ops = ("Abs", "Floor", "Ceil", "Sign", "Round")
                x = b.op(b.choose(*ops), b.op(b.choose(*ops), x))


def logic(b):
    x = b.pick("fi", exact=True)
    y = b.pick(dtype=x.dtype, exact=True)
    test = b.op(b.choose("Less", "Greater", "LessOrEqual", "Equal"), x, y)
    for _ in range(b.choose(1, 2)):
        op = b.choose("Not", "Not", "And", "Or", "Xor")
        test = b.op(op, test) if op == "Not" else b.op(op, test, b.constant(b.choose(True, False, [True]), bool))
    # ONNX Runtime's Where can lose the sign of a zero.
    b.op("Where", b.choose(test, test, b.constant(b.choose(True, [False]))), x, b.choose(x, y, y), rounds=True)


def clips(b):
    x = b.pick("fi")
    for _ in range(2):
        low, high = (b.choose(None, -1.0, 0.0, 1.0, 2.0) for _ in range(2))
        match b.choose("Relu", "Clip", "Clip", "pair"):
            case "Relu":
                x = b.op("Relu", x)
            case "Clip":
                x = b.op("Clip", x, min=low, max=high)
            case _:
                first, second = b.choose(("Max", "Min"), ("Min", "Max"))
                x = scalar_op(b, second, scalar_op(b, first, x, low or 0), high or 1)


def affine(b, x, axis):
    """Scales and shifts, mostly for each channel."""
    for _ in range(b.choose(0, 1, 1, 2)):
        op, channels = b.choose("Add", "Sub", "Mul", "Div", "BatchNormalization", "BatchNormalization"), x.shape[axis]
        if op == "BatchNormalization":
            gain, offset, mean = (b.weight(x.shape[1:2], x.dtype) for _ in range(3))
            variance = b.constant(np.abs(b.data(x.shape[1:2], x.dtype)) + 0.5, x.dtype)
            x = b.op(op, x, gain, offset, mean, variance, epsilon=b.choose(None, 0.1), rounds=True)
        else:
            along = (channels,) + (1,) * (x.rank - 1 - axis % x.rank)
            values = b.data(b.choose(along, along, along, (), x.shape[-1:], (1, *along)), x.dtype)
            constant = b.constant(np.where(values == 0, 1, values) if op == "Div" else values, x.dtype)
            x = b.op(op, *((constant, x) if op != "Div" and b.chance(0.3) else (x, constant)), rounds=True)
    return x


def padded(b, x, fill):
    if b.chance(0.45):
        return x
    amounts = [[int(b.chance(0.05)), 0] + [b.choose(0, 0, 1, 1, 1, 1, 2, -1) for _ in x.shape[2:]] for _ in range(2)]
    key = "value" if b.opset < 11 else "constant_value"
    x = b.op(
        "Pad",
        x,
        pads=amounts[0] + amounts[1],
        mode=b.choose(*[None] * 12, "edge"),
        **{key: fill if b.chance(0.9) else 1.0},
    )
    return padded(b, x, fill)


def window(b, count):
    mode = b.choose(*[None] * 5, "VALID", "SAME_UPPER")
    pads = None if mode else b.choose(None, [b.choose(0, 1) for _ in range(2 * count)])
    return {"auto_pad": mode, "pads": pads, "strides": b.choose(None, [2] * count)}


def convolutions(b):
    count, group, dtype = b.choose(1, 2), b.choose(1, 1, 2), b.choose("float32", "float32", "float32", "float16")
    x = b.input([b.choose("N", 1), 4, *(b.choose(3, 4, 5, "M") for _ in range(count))], dtype)
    kernel = [b.choose(1, 2, 3) for _ in range(count)]
    op = b.choose("Conv", "Conv", "ConvTranspose")
    x = padded(b, affine(b, x, 1) if b.chance(0.3) else x, 0.0)
    shape, channels = ([2, 4 // group], 2) if op == "Conv" else ([4, 3], 3 * group)
    bias = [b.weight([channels], dtype)] if b.chance(0.5) else []
    dilations = b.choose(None, None, [2] * count)
    affine(
        b,
        b.op(
            op,
            x,
            b.weight(shape + kernel, dtype),
            *bias,
            group=group,
            dilations=dilations,
            rounds=True,
            **window(b, count),
        ),
        1,
    )


def pools(b):
    count, op = b.choose(1, 2), b.choose("AveragePool", "MaxPool")
    x = b.input([b.choose("N", 1), 2, *(b.choose(3, 4, 5, "M") for _ in range(count))], "float32")
    extra = {"count_include_pad": b.choose(0, 1)} if op == "AveragePool" else {}
    extra["ceil_mode"] = b.choose(None, None, 1) if b.opset >= 10 else None
    x = padded(b, x, 0.0 if op == "AveragePool" or b.chance(0.2) else -math.inf)
    b.op("Shape", b.op(op, x, kernel_shape=[b.choose(2, 3)] * count, rounds=True, **window(b, count), **extra))


def product(b, x, width, gemm):
    depth = x.shape[-1]
    if not gemm:
        return b.op(
            "MatMul", x, b.weight(b.choose(*[[depth, width]] * 6, [depth], [2, depth, width]), x.dtype), rounds=True
        )
    bias = b.choose(None, *(b.weight(dims, x.dtype) for dims in ([width], [width], [1, width], [], [x.shape[0], 1])))
    weights = b.weight([width, depth] if gemm["transB"] else [depth, width], x.dtype)
    return b.op("Gemm", x, weights, *([bias] if bias else []), rounds=True, **gemm)


def matmuls(b):
    dtype = b.choose(a_float_type(b), a_float_type(b), "int64")
    x = original = b.input([*b.choose([], [], ["N"], [2]), b.choose("M", 3, 4), 4], dtype)
    is_flattened = x.rank == 3 and b.chance(0.5)
    if is_flattened:
        x = b.op("Reshape", x, shape=[-1, 4])
    elif b.chance(0.3):
        x = affine(b, x, -1) if b.chance(0.6) else b.op("Transpose", b.input([4, "M"], dtype))
    gemm = (
        {"transB": b.choose(0, 1), "alpha": b.choose(None, None, 2.0), "beta": b.choose(None, None, 0.5)}
        if x.rank == 2 and b.chance(0.5)
        else None
    )
    for _ in range(b.choose(1, 1, 2, 3)):
        y = product(b, x, b.choose(1, 2, 4, 4), gemm)
        if is_flattened:
            sizes = size_of(b, original, 0), size_of(b, original, 1), b.ints(y.shape[-1:])
            y = b.op(
                "Reshape", y, b.op("Concat", *sizes, axis=0), allowzero=b.choose(None, 1) if b.opset >= 14 else None
            )
        if b.chance(0.5):
            y = b.op(
                "Add", y, b.choose(b.weight(y.shape[-1:], dtype), b.input([b.choose("M", 1), b.choose(1, 4)], dtype))
            )
        if y.dtype.kind == "f":
            affine(b, y, -1) if b.chance(0.7) else scalar_op(b, "Div", b.op("Transpose", y), 3)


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
            gate, factor = b.op("Sigmoid", scalar_op(b, "Mul", x, 1.702) if b.chance(0.5) else x, rounds=True), None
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


def constant_expressions(b):
    """Operators on constants, with the values at which implementations part ways."""
    dtype, shape = np.dtype(b.choose(*DTYPES)), b.choose([], [4], [2, 3], [2, 3], [0, 2], [1, 2, 2, 2], [20, 20])

    def operand():
        array = b.data(shape, dtype, special=b.chance(0.4))
        if dtype.kind in "iu" and b.chance(0.3):
            array = np.where(array == 1, np.array(b.choose(np.iinfo(dtype).max, np.iinfo(dtype).min + 1), dtype), array)
        return b.constant(array, dtype)

    x, axis = operand(), b.choose(0, len(shape) - 1)
    places = b.ints(b.numpy.integers(0, 2, shape))
    unary = """Abs Ceil Cos Erf Exp Floor IsInf IsNaN Log Neg NonZero Not Reciprocal Relu Round Sigmoid Sign Sin
        Softplus Sqrt Tanh Trilu"""
    binary = "Add And BitwiseAnd Div Equal Greater LessOrEqual Max Min Mod Mul Pow Sub Sum Xor"
    reductions = "ArgMax ArgMin ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
    op = b.choose(
        *f"{unary} {binary} {reductions} Cast Cast Clip CumSum Softmax MatMul Range Gather Scatter Resize Pad".split()
    )
    match op:
        case "Cast":
            b.op(op, x, to=b.choose(1, 2, 3, 6, 7, 9, 10, 11))
        case "Clip":
            b.op(op, x, min=b.choose(None, 0.0, 1.0), max=b.choose(None, 0.0, 1.0))
        case "CumSum":
            b.op(op, x, b.ints(axis), exclusive=b.choose(0, 1), reverse=b.choose(0, 1), rounds=True)
        case "Softmax" | "ArgMax" | "ArgMin":
            b.op(op, x, axis=axis, rounds=True)
        case "MatMul":
            b.op(op, x, b.op("Transpose", operand()), rounds=True)
        case "Range":
            b.op(op, *(b.constant(b.choose(*numbers), dtype) for numbers in ((0, 5), (0, 3, 7.5), (1, 2, 1.5))))
        case "Gather":
            b.op("GatherElements", x, places, axis=axis)
        case "Scatter":
            b.op("ScatterElements", x, places, operand(), axis=axis)
        case "Resize":
            empty = b.constant([], np.float32) if b.opset < 13 else None
            modes = {
                "mode": b.choose("nearest", "linear", "cubic"),
                "coordinate_transformation_mode": b.choose(
                    "half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"
                ),
            }
            sizes = [*shape[:-2], *(b.choose(1, 2, 3, 4, 8) for _ in shape[-2:])]
            b.op(
                op,
                x,
                roi=empty,
                scales=empty,
                sizes=sizes,
                nearest_mode=b.choose(None, "floor", "ceil"),
                rounds=True,
                **modes,
            )
        case "Pad":
            b.op(op, x, pads=[b.choose(0, 1, 2, -1) for _ in shape * 2], mode=b.choose("constant", "edge", "reflect"))
        case _ if op in reductions.split():
            b.op(op, x, axes=b.choose(None, [axis]), keepdims=b.choose(0, 1), rounds=True)
        case _ if op in binary.split():
            b.op(op, x, operand(), fmod=b.choose(0, 1) if op == "Mod" else None, rounds=op in ("Pow", "Sum"))
        case _:
            b.op(op, x, rounds=op in ("Cos", "Erf", "Exp", "Log", "Sigmoid", "Sin", "Softplus", "Tanh"))
    b.tensors[-1].is_extreme = True


def duplicates(b):
    table = b.data([300], "float32")
    x = b.input([300], "float32")
    b.op("Sub", b.op("Sub", x, b.constant(table)), b.constant(table if b.chance(0.7) else -table))


MOTIFS = (
    arithmetic,
    logic,
    clips,
    duplicates,
    *(constant_expressions, convolutions, pools, matmuls, activations, normalizations, attention) * 2,
    softmaxes,
)
