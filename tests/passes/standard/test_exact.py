"""Rewrites that change the last bits in ONNX Runtime although they regroup no arithmetic."""

import numpy as np
import pytest

from tests.support import optimize_unverified, parse, run, sample_feed

SWAP = "Transpose<perm=[0,2,1]>"
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


CASES = {
    "sum": ("move_transposes", "[8,64,300]", f"t = {SWAP}(x)  r = ReduceSum(t, a)  y = {SWAP}(r)", {"a": [1]}),
    "sine": ("move_transposes", "[1,3,5]", f"t = {SWAP}(x)  r = Sin(t)  y = {SWAP}(r)", {}),
    "parts": (
        "hoist_over_split",
        "[21]",
        "a, b, c = Split<num_outputs=3>(x)  p = Sin(a)  q = Sin(b)  r = Sin(c)  y = Sum(p, q, r)",
        {},
    ),
    "power": ("broadcast_instead", "[N]", "s = Shape(x)  e = Expand(k, s)  y = Pow(x, e)", {"k": np.float32(3)}),
    "siblings": (
        "merge_sibling_matmuls",
        "[1,300]",
        "p = MatMul(x, a)  q = MatMul(x, b)  r = MatMul(x, c)  y = Concat<axis=1>(q, p, r)",
        {name: normal(300, 20) for name in "abc"},
    ),
    "padding": (
        "absorb_pad",
        "[1,64,9,9]",
        "p = Pad(x, pads)  y = Conv(p, w)",
        {"pads": [0, 0, 1, 1] * 2, "w": normal(8, 64, 1, 1)},
    ),
    "folded sine": ("fold_constants", "[200]", "s = Sin(w)  y = Mul(x, s)", {"w": normal(200)}),
    "packed weights": ("fold_constants", "[1,300]", "t = Transpose(w)  y = MatMul(x, t)", {"w": normal(64, 300)}),
    "float16": (
        "remove_copy",
        "[200]",
        "h = Cast<to=10>(x)  e = Exp(h)  i = Identity(e)  t = Identity(i)  y = Sin(t)",
        {},
    ),
    "where": ("simplify_where", "[2]", "z = Mul(x, w)  y = Where(c, z, x)", {"w": np.float32(-0.0), "c": True}),
    "zero": (
        "remove_neutral_operand",
        "[1,1]",
        "p = MatMul(x, w)  y = Add(p, zero)",
        {"w": np.float32([[0, -0.0]]), "zero": np.float32(0)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_exact_keeps_every_bit(name):
    rule, shape, body, constants = CASES[name]
    model = parse(f"(float{shape} x) => (y) {{ {body} }}", **constants)
    exact = optimize_unverified(model, options={"exact": True})
    assert rule in optimize_unverified(model).report.rule_hits
    assert rule not in exact.report.rule_hits
    feed = sample_feed(model, size=100)
    assert run(exact.to_proto(), feed)[0].tobytes() == run(model, feed)[0].tobytes()


def test_exact_still_moves_and_folds_what_has_one_right_result():
    body = f"k = Div(w, three)  t = {SWAP}(x)  r = Mul(t, k)  y = {SWAP}(r)"
    model = parse(f"(float[1,3,5] x) => (float[1,3,5] y) {{ {body} }}", w=(3,), three=np.float32(3))
    assert optimize_unverified(model, options={"exact": True}).report.after.operators == {"Mul": 1}
