"""Groups of nodes that move data about. Each is what some rule looks for, or nearly."""

import itertools
import math

import numpy as np
from onnx import helper

from tests.passes.standard.fuzz.builder import DTYPES, InvalidError

BIG = 2**63 - 1


def axis_of(b, x):
    if not x.rank:
        raise InvalidError
    return b.random.randrange(-x.rank if b.opset >= 11 else 0, x.rank)


def size_of(b, x, axis):
    """One dimension as a vector, in the ways that exporters get it."""
    if b.opset >= 15 and b.chance(0.3):
        return b.op("Shape", x, start=axis, end=axis + 1)
    if b.chance(0.3):
        return b.op("Slice", b.op("Shape", x), starts=[axis], ends=[axis + 1])
    size = b.op("Gather", b.op("Shape", x), b.ints(axis))
    if b.chance(0.2):
        size = b.op("Cast", b.op("Cast", size, to=6), to=7)
    return b.op("Unsqueeze", size, axes=[0])


def view(b, x):
    kind = b.choose("Reshape", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "computed", "computed")
    if kind == "Unsqueeze":
        return b.op(
            kind,
            x,
            axes=b.random.sample(range(-1 if b.opset >= 11 else 0, x.rank + 1), b.choose(1, 1, min(2, x.rank + 1))),
        )
    if kind == "Squeeze":
        return b.op(kind, x, axes=[axis for axis in range(x.rank) if x.shape[axis] == 1 and b.chance(0.7)] or None)
    if kind == "Flatten":
        return b.op(kind, x, axis=b.random.randint(0, x.rank))
    allowzero = b.choose(None, None, 1) if b.opset >= 14 else None
    cut = b.random.randint(0, x.rank)
    rest = math.prod(x.shape[cut:])
    tail = b.choose([-1], [rest], [1, -1], [2, -1], [-1, 2], [2, rest // 2], list(x.shape[cut:]))
    if kind == "Reshape":
        return b.op(
            "Reshape",
            x,
            shape=b.choose([0] * cut, list(x.shape[:cut])) + tail,
            allowzero=allowzero if -1 not in tail else None,
        )
    source = b.pick(ranks=[x.rank]) if b.chance(0.15) and x.rank < 5 else x
    head = [size_of(b, source, axis) for axis in range(cut)]
    if len(head) > 1 and b.chance(0.4):
        head = b.choose([head[1], head[0]], [b.op("Mul", head[0], head[1])]) + head[2:]
    target = b.op("Concat", *head, b.ints(tail), axis=0)
    return b.op("Reshape", x, target, allowzero=allowzero if -1 not in tail else None)


def views(b):
    x = b.pick()
    for _ in range(b.choose(1, 2, 3)):
        x = view(b, x)
        if b.chance(0.2):
            x = b.op(b.choose("Abs", "Neg", "Identity"), x)


def shape_arithmetic(b):
    x, y = b.pick(ranks=range(1, 5)), b.pick(ranks=range(1, 5))
    sizes = [size_of(b, x, b.random.randrange(x.rank)), size_of(b, y, b.random.randrange(y.rank))]
    for _ in range(b.choose(1, 2, 3)):
        op = b.choose("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where", "Neg", "Abs")
        left, right = b.choose(*sizes), b.choose(*sizes, b.ints([b.choose(-2, -1, 0, 1, 2, 3)]))
        if op == "Where":
            test = b.op(b.choose("Equal", "Less", "Greater", "LessOrEqual"), left, right)
            sizes.append(b.op(op, b.op("Not", test) if b.chance(0.3) else test, left, b.choose(*sizes)))
        elif op in ("Div", "Mod"):
            sizes.append(b.op(op, left, b.ints([b.choose(1, 2, 3, -2)])))
        else:
            sizes.append(b.op(op, left) if op in ("Neg", "Abs") else b.op(op, left, right))
    size, axis = sizes[-1], b.random.randrange(x.rank)
    match b.choose("Range", "Slice", "Slice", "ConstantOfShape", "Expand", "Tile", "Pad", "Size", "table"):
        case "Range":
            counted = b.op("Range", b.ints(b.choose(0, 0, 1, 5)), b.op("Squeeze", size), b.ints(b.choose(1, 1, 2, -1)))
            result = b.op("Gather", x, counted, axis=axis) if b.chance(0.5) else counted
        case "Slice":
            bounds = b.choose((b.ints([0]), size), (size, b.ints([BIG])), (sizes[0], size))
            result = b.op("Slice", x, starts=bounds[0], ends=bounds[1], axes=[axis], steps=[b.choose(1, 1, 2, -1)])
        case "ConstantOfShape":
            result = b.op("ConstantOfShape", b.op("Concat", size, sizes[0], axis=0))
        case "Expand":
            result = b.op("Expand", x, b.op("Concat", size, b.ints([1] * (x.rank - 1)), axis=0))
        case "Tile":
            result = b.op("Tile", x, b.op("Concat", size, b.ints([1] * (x.rank - 1)), axis=0))
        case "Pad":
            result = b.op("Pad", x, pads=b.op("Concat", size, b.ints([0] * (2 * x.rank - 1)), axis=0))
        case "Size":
            result = b.op("Add", b.op("Size", x), b.op("ReduceProd", b.op("Shape", y), keepdims=0))
        case _:
            pairs = b.op("Reshape", b.op("Concat", *sizes[-3:], b.ints([7]), axis=0), shape=[-1, 2])
            result = b.op("Reshape", b.op("Transpose", pairs), shape=[-1])
    b.op("Shape", result)


def transposes(b):
    x = b.pick(ranks=range(2, 5))
    order = b.random.sample(range(x.rank), x.rank)
    y = b.op("Transpose", x, perm=b.choose(order, order, order, None))
    for _ in range(b.choose(0, 1, 2, 3)):
        match b.choose("unary", "constant", "twin", "Concat", "reduce", "Pad", "self"):
            case "unary":
                y = b.op(b.choose("Abs", "Neg", "Relu"), y)
            case "constant":
                dims = [dim if y.is_fixed(axis) and b.chance(0.6) else 1 for axis, dim in enumerate(y.shape)]
                y = b.op(b.choose("Add", "Sub"), y, b.weight(dims[b.random.randrange(y.rank) :], y.dtype))
            case "twin":
                y = b.op("Sub", y, b.op("Transpose", b.op("Abs", x), perm=order))
            case "Concat":
                y = b.op("Concat", y, b.op("Neg", y), axis=axis_of(b, y))
            case "reduce":
                y = b.op("ReduceSum", y, axes=[axis_of(b, y)], keepdims=b.choose(1, 1, 0), rounds=True)
            case "Pad":
                y = b.op("Pad", y, pads=[b.choose(0, 0, 1, 2) for _ in range(2 * y.rank)])
            case _:
                y = b.op("Add", y, b.op("Abs", y))
    b.op("Transpose", y, perm=b.choose(np.argsort(order).tolist(), b.random.sample(range(y.rank), y.rank)))


def a_slice(b, x):
    if not x.rank:
        raise InvalidError
    axes = b.random.sample(range(x.rank), b.choose(1, 1, min(2, x.rank)))
    bounds = (0, 0, 1, 2, 3, -1, -2, -9, 9, BIG, -BIG)
    starts, ends = ([b.choose(*bounds) for _ in axes] for _ in range(2))
    steps = [b.choose(1, 1, 2, -1, -2) for _ in axes] if b.opset >= 10 and b.chance(0.5) else None
    return b.op("Slice", x, starts=starts, ends=b.choose(ends, [BIG] * len(axes)), axes=axes, steps=steps)


def slices(b):
    x = a_slice(b, b.pick(ranks=range(1, 5)))
    b.choose(a_slice, a_slice, view)(b, x)


def parts(b):
    """Cut a tensor up, do like things to the parts, and perhaps join them again."""
    x = b.pick(ranks=range(1, 5))
    axis = axis_of(b, x)
    length = x.shape[axis]
    edges = sorted({0, length, *(b.random.randint(0, length) for _ in range(2))})
    spans = list(itertools.pairwise(edges))
    if len(spans) < 2:
        raise InvalidError
    if b.chance(0.5):
        pieces = b.op("Split", x, axis=axis, split=[end - start for start, end in spans], outputs=len(spans))
    elif b.chance(0.3):
        pieces = b.op("Split", x, axis=axis, outputs=2, num_outputs=2 if b.opset >= 18 else None)
    else:
        pieces = [b.op("Slice", x, starts=[start], ends=[end], axes=[axis]) for start, end in spans]
    order, scalar = b.random.sample(range(x.rank), x.rank), b.input([], x.dtype)
    for step in b.random.sample(["Abs", "Add", "Mul", "Transpose", "Unsqueeze", "", "", ""], 2):
        for index, piece in enumerate(pieces):
            dims = [dim if place == axis % x.rank and b.chance(0.8) else 1 for place, dim in enumerate(piece.shape)]
            if step in ("Add", "Mul") and b.chance(0.9):
                operand = b.weight(dims, x.dtype)
                pieces[index] = b.op(
                    step, piece, b.op("Mul", scalar, operand) if step == "Mul" and b.chance(0.7) else operand
                )
            elif step == "Transpose":
                pieces[index] = b.op(step, piece, perm=order if b.chance(0.8) else None)
            elif step == "Unsqueeze":
                pieces[index] = b.op(
                    "Reshape", piece, shape=[0] * (axis % x.rank) + [-1, 1, *piece.shape[axis % x.rank + 1 :]]
                )
            elif step == "Abs":
                pieces[index] = b.op(step, piece)
    if b.chance(0.5):
        b.op("Concat", *(pieces if b.chance(0.8) else pieces[::-1]), axis=axis)


def concats(b):
    x = b.pick(ranks=range(1, 4))
    axis = axis_of(b, x)
    empty = b.op("Slice", x, starts=[0], ends=[0], axes=[axis]) if b.chance(0.3) else x
    inner = b.op("Concat", x, b.op("Identity", empty), axis=axis)
    outer = b.op("Concat", *b.choose([inner, x], [x, inner], [inner]), axis=b.choose(axis, axis, axis_of(b, x)))
    length = x.shape[axis]
    if b.chance(0.4):
        b.op("Slice", outer, starts=[b.choose(0, length)], ends=[b.choose(length, 2 * length)], axes=[axis])
    elif b.chance(0.4):
        b.op("Split", inner, axis=axis, split=[length, inner.shape[axis] - length], outputs=2)


def gathers(b):
    x = b.pick(ranks=range(1, 4))
    axis = b.random.randrange(x.rank)
    if b.chance(0.3):
        x = b.op("Concat", b.op("Unsqueeze", x, axes=[axis]), b.op("Unsqueeze", b.op("Abs", x), axes=[axis]), axis=axis)
    for _ in range(b.choose(1, 2)):
        if x.rank > axis and x.shape[axis]:
            count = x.shape[axis]
            x = b.op(
                "Gather",
                x,
                b.ints(b.choose(list(range(count)), b.random.randrange(-count, count), [count - 1, 0], [[0]])),
                axis=axis,
            )
    if b.chance(0.5):
        view(b, x)


def repeat(b, x, axis, times):
    spread = b.op("Unsqueeze", x, axes=[axis + 1])
    counts = [times if place == axis + 1 else 1 for place in range(spread.rank)]
    spread = b.op(b.choose("Expand", "Expand", "Tile"), spread, b.ints(counts))
    sizes = [b.ints([x.shape[axis] * times]) if place == axis else size_of(b, x, place) for place in range(x.rank)]
    return b.op(
        "Reshape", spread, b.op("Concat", *sizes, axis=0), allowzero=b.choose(None, 1) if b.opset >= 14 else None
    )


def repeats(b):
    repeat(b, b.input([b.choose("N", 2), 2, b.choose("M", 3), 8]), b.choose(1, 1, 0, 2), b.choose(2, 3))


def expansions(b):
    x = b.pick("fi")
    dims = [dim if x.is_fixed(axis) and b.chance(0.5) else 1 for axis, dim in enumerate(x.shape)]
    target = b.choose(
        b.op("Shape", x), b.ints([2, *dims]), b.ints(dims), b.op("Concat", b.ints([2]), b.op("Shape", x), axis=0)
    )
    if b.chance(0.3):
        wide = b.op(
            "ConstantOfShape",
            target,
            value=helper.make_tensor("", helper.np_dtype_to_tensor_dtype(x.dtype), [1], [b.choose(0, 1, 2)]),
        )
    else:
        wide = b.op("Expand", b.choose(x, b.input(dims, x.dtype)), target)
    b.op("Expand", wide, target) if b.chance(0.2) else b.op(
        b.choose("Add", "Sub", "Mul"), *b.choose((x, wide), (wide, x))
    )


def casts(b):
    x = b.pick(exact=True)
    for _ in range(b.choose(1, 2, 2, 3)):
        dtype = np.dtype(b.choose(*DTYPES, x.dtype, "uint32", "int16"))
        # A float that does not fit an integer type has no defined result.
        if (
            x.dtype.kind == "f"
            and dtype.kind in "iu"
            and not all(a is None or ((a >= 0) & (a < 100)).all() for a in x.arrays)
        ):
            continue
        like = b.opset >= 15 and b.chance(0.2)
        x = (
            b.op("CastLike", x, b.input([], dtype))
            if like
            else b.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
        )


def copies(b):
    x = b.pick()
    op = b.choose("Identity", "Dropout", "Sum", "Tile", "Pad", "Resize", "twice")
    if op == "twice":
        y = b.pick(dtype=x.dtype)
        b.op("Sub", b.op("Add", x, y), b.op(b.choose("Add", "Sub"), y, x))
    elif op == "Resize":
        scales = b.constant([b.choose(1, 1, 1, 2, 1.2) for _ in x.shape], np.float32)
        b.op(op, x, scales=scales, roi=b.constant([], np.float32) if b.opset in (11, 12) else None)
    else:
        pads = [b.choose(0, 0, 0, 1, -1) for _ in range(2 * x.rank)]
        b.op(op, x, **{"Tile": {"repeats": [b.choose(1, 1, 2) for _ in x.shape]}, "Pad": {"pads": pads}}.get(op, {}))


def sequences(b):
    if b.opset < 11:
        raise InvalidError
    x = b.pick(ranks=range(1, 4))
    y, index, size = b.op("Identity", x), b.ints(b.choose(0, 1, -1)), b.ints(b.choose(1, 2, [1, x.shape[0] - 1]))
    start, sequence, result = b.name(), b.name(), b.name()
    makers = b.choose(
        [
            helper.make_node(
                "SplitToSequence", [x.name, *b.choose([], [size.name])], [sequence], keepdims=b.choose(0, 1, 1)
            )
        ],
        [helper.make_node("SequenceConstruct", [x.name, y.name], [sequence])],
        [
            helper.make_node("SequenceConstruct", [x.name], [start]),
            helper.make_node("SequenceInsert", [start, y.name], [sequence]),
        ],
    )
    # ONNX Runtime stacks parts of unequal shapes without complaint, and leaves the rest of the result uninitialized.
    may_stack = makers[0].op_type != "SplitToSequence" or len(makers[0].input) == 1
    reader = b.choose(
        *[helper.make_node("SequenceAt", [sequence, index.name], [result])] * 2,
        helper.make_node("SequenceLength", [sequence], [result]),
        helper.make_node(
            "ConcatFromSequence", [sequence], [result], axis=b.choose(0, -1), new_axis=b.choose(0, int(may_stack))
        ),
    )
    b.sequence_ops([*makers, reader], [x, y, index, size], result)


def split_heads(b):
    """A target of two computed sizes, one of which ONNX Runtime's optimizer would replace by -1."""
    x, z = b.input(["N", 2, 4], "float32"), b.input(["M", 2], "float32")
    two = b.op("Max", b.op("Min", size_of(b, z, 0), b.ints([2])), b.ints([2]))
    b.op("Reshape", x, b.op("Concat", size_of(b, x, 0), b.ints([2]), two, b.ints([2]), axis=0))


MOTIFS = (
    split_heads,
    views,
    views,
    shape_arithmetic,
    shape_arithmetic,
    transposes,
    slices,
    parts,
    concats,
    gathers,
    repeats,
    expansions,
    casts,
    copies,
    sequences,
)
