"""Folding into weights, forming Gemm, and merging sibling products."""

import numpy as np
import pytest

from tests.support import assert_becomes, assert_stays, optimize_unverified, parse

NORM = {"g": (4,), "b": (4,), "m": (4,), "v": (4,)}


@pytest.mark.parametrize(
    ("x", "layer", "weights"),
    [
        ("N,4,5", "Conv<group=2>(x, w)", (4, 2, 3)),
        ("N,4,5", "ConvTranspose<group=2>(x, w, c)", (4, 2, 3)),
        ("N,3", "Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, c)", (4, 3)),
        ("N,3", "Gemm(x, w)", (3, 4)),
        ("N,4,5", "InstanceNormalization(x, w, c)", (4,)),
    ],
)
def test_batch_norm_folds(x, layer, weights):
    dims = ",".join("?" * len(x.split(",")))
    text = f"(float[{x}] x) => (float[{dims}] y) {{ t = {layer}  y = BatchNormalization(t, g, b, m, v) }}"
    model = parse(text, w=weights, c=(4,), **NORM)
    assert_becomes(model, layer.replace("(", "<").partition("<")[0], by="fold_into_layer")


def test_batch_norm_stays_in_training_mode_and_where_a_constant_would_not_be_finite():
    text = "(float[2,4,5] x) => (float[2,4,5] y) {{ t = Conv(x, w)  {} }}"
    training = "y, p, q = BatchNormalization<training_mode=1>(t, g, b, m, v)"
    assert_stays(parse(text.format(training), w=(4, 4, 1), **NORM))
    no_variance = NORM | {"v": np.zeros(4, np.float32)}
    assert_stays(parse(text.format("y = BatchNormalization<epsilon=0.0>(t, g, b, m, v)"), w=(4, 4, 1), **no_variance))


def test_a_scale_stays_where_sixteen_bit_weights_would_lose_their_digits():
    text = "(float16[1,1,2] x) => (float16[1,1,2] y) { t = Conv(x, w)  y = Mul(t, s) }"
    assert_stays(parse(text, w=np.float16([[[3e-4]]]), s=np.float16(3e-4)))


def test_a_scale_and_a_shift_fold_through_the_bias_of_a_matmul():
    text = "(float[2,N,3] x) => (float[2,N,4] y) { a = MatMul(x, w)  t = Add(b, a)  u = Div(t, g)  y = Sub(m, u) }"
    assert_becomes(parse(text, w=(3, 4), **NORM), "MatMul Add", by="fold_into_layer")


def test_a_scale_of_the_rows_does_not_fold():
    assert_stays(parse("(float[4,3] x) => (float[4,4] y) { a = MatMul(x, w)  y = Mul(a, s) }", w=(3, 4), s=(4, 1)))


def test_a_scalar_finds_the_weights_upstream():
    text = """(float[N,3] x, float[N,5] z) => (float[4,5] y) {
        a = Gemm(x, w)  t = Transpose(a)  u = Unsqueeze(t, i)  p = MatMul(u, z)  q = Squeeze(p, i)  y = Div(q, c) }"""
    model = parse(text, w=(3, 4), i=[0], c=np.float32(3))
    assert_becomes(model, "Gemm Transpose Unsqueeze MatMul Squeeze", by="fold_scalar_upstream")


def test_a_scale_before_a_layer_folds_but_a_shift_only_where_there_is_no_padding():
    assert_becomes(
        parse(
            "(float[N,4] x) => (float[N,3] y) { t = BatchNormalization(x, g, b, m, v)  y = Gemm(t, w) }",
            w=(4, 3),
            **NORM,
        ),
        "Gemm",
    )
    conv = "(float[N,4,5] x) => (float[N,2,5] y) {{ t = {}  y = Conv<pads=[1,1]>(t, w) }}"
    assert_becomes(parse(conv.format("Mul(x, s)"), w=(2, 4, 3), s=(4, 1)), "Conv", by="fold_input_scale")
    assert_stays(parse(conv.format("BatchNormalization(x, g, b, m, v)"), w=(2, 4, 3), **NORM))


def test_shared_weights_are_not_copied_to_fold_into_them():
    text = "(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  s = Mul(a, c)  r = Relu(s)  y = MatMul(r, w) }"
    assert_stays(parse(text, w=(64, 64), c=(64,)))


def test_gemm_takes_the_bias_and_the_transposes_of_floats_only():
    text = "({0}[3,N] x, {0}[3,4] w, {0}[4] c) => ({0}[N,4] y) {{ t = Transpose(x)  a = MatMul(t, w)  y = Add(c, a) }}"
    assert_becomes(text.format("float"), "Gemm", by="form_gemm")
    assert_stays(text.format("int64"))


def test_a_gemm_between_reshapes_becomes_a_matmul():
    text = """(float[B,S,3] x) => (float[B,S,4] y) {
        f = Flatten<axis=2>(x)  p = Gemm<transB=1>(f, w, c)  s = Shape<end=2>(x)  t = Concat<axis=0>(s, four)
        y = Reshape<allowzero=1>(p, t) }"""
    assert_becomes(parse(text, w=(4, 3), c=(4,), four=[4]), "MatMul Add", by="unflatten_matmul")


def projections(finish):
    body = " ".join(f"{n}0 = MatMul(x, w{n})  {finish.format(n=n)}" for n in "qkv")
    weights = {f"w{n}": (8, 6) for n in "qkv"} | {f"b{n}": (6,) for n in "qkv"}
    return parse(
        f"(float[B,S,8] x) => (float[?,?,?,?] q, float[?,?,?,?] k, float[?,?,?,?] v) {{ {body} }}",
        s=[0, 0, 2, 3],
        **weights,
    )


def test_sibling_projections_share_one_product_bias_reshape_and_transpose():
    model = projections("{n}1 = Add({n}0, b{n})  {n}2 = Reshape({n}1, s)  {n} = Transpose<perm=[0,2,1,3]>({n}2)")
    assert_becomes(model, "MatMul Add Reshape Transpose Split", by="hoist_over_split")


def test_two_bare_siblings_stay_as_the_split_would_cost_what_is_saved():
    assert_stays(
        parse(
            "(float[N,8] x) => (float[N,4] y, float[N,4] z) { y = MatMul(x, a)  z = MatMul(x, b) }", a=(8, 4), b=(8, 4)
        )
    )


def test_rounding_does_not_change_before_a_quantizer_unless_that_is_allowed():
    text = "(float[N,3] x) => (uint8[N,4] y) { a = MatMul(x, w)  t = Mul(a, g)  y, s, z = DynamicQuantizeLinear(t) }"
    model = parse(text, w=(3, 4), **NORM)
    report = optimize_unverified(model).report
    assert report.after.nodes == 3
    assert "requantize=true" in report.notes[0]
    assert optimize_unverified(model, options={"requantize": True}).report.after.nodes == 2


def test_exact_forbids_what_changes_rounding():
    assert_stays(
        parse("(float[N,3] x) => (float[N,4] y) { a = MatMul(x, w)  y = Mul(a, g) }", w=(3, 4), **NORM),
        options={"exact": True},
    )
