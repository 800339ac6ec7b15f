"""Groups of nodes that compute. Each is what some rule looks for, or nearly."""

import math

import numpy as np

from tests.passes.standard.fuzz.builder import DTYPES
from tests.passes.standard.fuzz.layout_motifs import size_of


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


def rows(b):
    x = b.input([b.choose(2, "N"), b.choose(4, "M"), 32], "float32")
    y = b.op("MatMul", x, b.weight([32, 32]), rounds=True)
    for _ in range(b.choose(0, 1, 2)):
        match b.choose("residual", "other", "Tanh", "Softmax", "Transpose", "mean"):
            case "residual":
                y = b.op("Add", y, x)
            case "other":
                y = b.op("Mul", y, b.input([b.choose(1, "M"), 1], "float32"))
            case "Transpose":
                y = b.op("Transpose", y, perm=b.choose([1, 0, 2], [0, 2, 1]))
            case "mean":
                y = b.op("Sub", y, b.op("ReduceMean", y, axes=[b.choose(1, 2, 2)]))
            case op:
                y = b.op(op, y, axis=b.choose(1, 2, -1) if op == "Softmax" else None)
    start = b.choose(0, 1, -1, -2)
    if b.chance(0.5):
        b.op("Gather", y, b.ints(b.choose(start, [start], [0, start])), axis=b.choose(0, 1, 1))
    else:
        b.op("Slice", y, starts=[start], ends=[b.choose(start + 1, 2**62)], axes=[b.choose(0, 1, 1)])


MOTIFS = (arithmetic, logic, clips, duplicates, rows, *(constant_expressions, convolutions, pools, matmuls) * 2)
