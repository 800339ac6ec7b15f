"""Random graphs, made of motifs that feed one another, some of them inside subgraphs."""

import contextlib

import numpy as np

from tests.passes.standard.fuzz import compute_motifs, fusion_motifs, layout_motifs
from tests.passes.standard.fuzz.builder import Builder, InvalidError


def grow(b, count):
    for _ in range(count):
        with contextlib.suppress(InvalidError):  # the nodes that it did add stay
            b.choose(*layout_motifs.MOTIFS, *compute_motifs.MOTIFS, *fusion_motifs.MOTIFS, branches, loop)(b)


def branches(b):
    x = b.pick()
    size = b.op("Size", x)
    condition = b.choose(b.input([], "bool"), b.constant(b.chance(0.5)), b.op("Greater", size, b.ints(b.choose(-1, 3))))

    def branch():
        start = len(b.tensors)
        grow(b, b.choose(0, 1))
        return [next((t for t in reversed(b.tensors[start:]) if (t.dtype, t.rank) == (x.dtype, x.rank)), x)]

    (first, read, (a,)), (second, more, (c,)) = b.subgraph(branch), b.subgraph(branch)
    b.op(
        "Shape",
        b.op(
            "If", condition, then_branch=first, else_branch=second, captured=read + more, rounds=a.rounded or c.rounded
        ),
    )


def loop(b):
    x = b.pick("fi", ranks=range(1, 4))
    arguments = [
        type(x)(b.name(), arrays, x.rounded)
        for arrays in ([np.array(0)] * len(x.arrays), [np.array(True)] * len(x.arrays), x.arrays)
    ]

    def step(_count, going, carried):
        grown = b.op("Concat", carried, x, axis=0) if b.chance(0.5) else b.op("Neg", carried)
        return [going, layout_motifs.a_slice(b, grown) if b.chance(0.3) else grown, b.op("Shape", carried)]

    body, read, _ = b.subgraph(step, arguments)
    last, _ = b.op("Loop", b.ints(b.choose(1, 2, 3)), b.constant(True), x, body=body, captured=read, outputs=2)
    b.op("Shape", last)


def random_graph(random):
    """The builder, the model and its outputs."""
    b = Builder(random)
    grow(b, b.choose(1, 1, 2, 3, 5))
    return b, *b.model()
