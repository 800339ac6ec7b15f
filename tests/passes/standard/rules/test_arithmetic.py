"""Arithmetic identities, clips and pads."""

import numpy as np
import pytest

from tests.support import assert_becomes, assert_stays, parse

f32 = np.float32


def unary(body, dtype="float", opset=18, **constants):
    return parse(f"({dtype}[N,3] x) => ({dtype}[N,3] y) {{ {body}  y = Abs(t) }}", opset, **constants)


@pytest.mark.parametrize(
    ("node", "c"),
    [
        ("Mul(c, x)", 1),
        ("Mul(x, c)", [1, 1, 1]),
        ("Div(x, c)", 1),
        ("Sub(x, c)", 0.0),
        ("Add(x, c)", -0.0),
        ("Pow(x, c)", 1),
    ],
)
def test_a_neutral_operand_goes(node, c):
    assert_becomes(unary(f"t = {node}", c=f32(c)), "Abs", by="remove_neutral_operand")


@pytest.mark.parametrize(
    ("node", "c"),
    [
        ("Add(x, c)", 0.0),
        ("Sub(x, c)", -0.0),
        ("Sub(c, x)", 0.0),
        ("Div(c, x)", 1),
        ("Mul(x, c)", 0.0),
        ("Mul(x, c)", [1, 1, 2]),
    ],
)
def test_what_only_looks_neutral_stays(node, c):
    assert_stays(unary(f"t = {node}", c=f32(c)))


def test_adding_zero_goes_where_the_sign_of_a_zero_cannot_matter():
    assert_becomes(unary("t = Add(x, c)", "int64", c=0), "Abs")
    assert_becomes(unary("a = Add(x, c)  t = Softmax(a)", c=f32(0)), "Softmax Abs")


def test_negations_and_roundings():
    assert_becomes(unary("a = Neg(x)  t = Neg(a)"), "Abs", by="cancel_negations")
    assert_becomes(unary("a = Exp(x)  b = Neg(a)  t = Add(b, x)"), "Exp Sub Abs", by="absorb_negation")
    assert_becomes(unary("a = Floor(x)  t = Ceil(a)"), "Floor Abs", by="remove_repeated")
    assert_stays(unary("a = Exp(x)  b = Neg(a)  t = Sub(b, x)"))


def test_multiplying_by_a_reciprocal_divides_floats_only():
    assert_becomes(unary("a = Exp(x)  b = Div(c, a)  t = Mul(x, b)", c=f32(1)), "Exp Div Abs", by="divide_directly")
    assert_stays(unary("a = Add(x, c)  b = Div(c, a)  t = Mul(x, b)", "int64", c=1))


def test_constants_merge_unless_floats_would_round_or_overflow_differently():
    assert_becomes(unary("a = Add(x, c)  t = Add(d, a)", "int64", c=3, d=4), "Add Abs", by="merge_constant_operands")
    assert_becomes(unary("a = Mul(x, c)  t = Mul(a, d)", c=f32(3), d=f32(4)), "Mul Abs")
    assert_stays(unary("a = Add(x, c)  t = Add(a, d)", c=f32(2**23), d=f32(-(2**23))))
    assert_stays(unary("a = Mul(x, c)  t = Mul(a, d)", c=f32(1e38), d=f32(1e-38)))


def test_a_comparison_is_inverted_for_integers_only():
    text = "({0}[3] a, {0}[3] b) => (bool[3] y) {{ c = Less(a, b)  y = Not(c) }}"
    assert_becomes(text.format("int64"), "GreaterOrEqual", by="invert_comparison")
    assert_stays(text.format("float"))


def test_where():
    text = "(bool[3] c, float[3] a, float[3] b) => (float[3] y) { n = Not(c)  y = Where(n, a, b) }"
    assert_becomes(text, "Where", by="simplify_where")
    assert_becomes(unary("e = Exp(x)  t = Where(c, e, x)", c=False), "Abs")
    assert_stays("(bool[2,3] c, float[3] a) => (float[2,3] y) { y = Where(c, a, a) }")


def test_clips_merge():
    assert_becomes(unary("a = Relu(x)  t = Clip(a, c, d)", c=f32(-1), d=f32(2)), "Clip Abs", by="merge_clips")
    assert_becomes(unary("a = Relu(x)  t = Relu(a)"), "Relu Abs")
    assert_becomes(unary("a = Max(x, c)  t = Min(a, d)", c=f32(-1), d=f32(2)), "Clip Abs", by="clip_min_max")


def test_a_clip_without_an_upper_bound_is_no_relu_as_it_clips_infinity():
    assert_becomes(unary("a = Relu(x)  t = Clip(a, c)", c=f32(0)), "Clip Abs")


def test_disjoint_clips_that_meet_at_zero_keep_its_sign():
    assert_stays(unary("a = Clip(x, c, c)  t = Relu(a)", c=f32(-1)))


def padded(node, fill=0.0, pads=(0, 0, 1, 0, 0, 1), length=5):
    text = f"(float[N,2,{length}] x) => (float[?,?,?] y) {{ t = Pad(x, p, v)  y = {node} }}"
    return parse(text, p=list(pads), v=f32(fill), w=(3, 2, 3))


@pytest.mark.parametrize(
    ("node", "fill"),
    [("Conv<pads=[1,0]>(t, w)", 0), ("AveragePool<kernel_shape=[3]>(t)", 0), ("MaxPool<kernel_shape=[3]>(t)", -np.inf)],
)
def test_padding_goes_into_the_operator(node, fill):
    feeds = [{"x": -np.arange(10, dtype=f32).reshape(1, 2, 5)}]
    assert_becomes(padded(node, fill), node.partition("<")[0], by="absorb_pad", feeds=feeds)


@pytest.mark.parametrize(
    "model",
    [
        padded("Conv(t, w)", fill=1),
        padded("Conv(t, w)", pads=(0, 0, -1, 0, 0, 1)),
        padded("Conv(t, w)", pads=(1, 0, 0, 0, 0, 0)),
        padded("Conv(t, w)", pads=(0, 0, 2, 0, 0, 2), length="L"),
        padded('Conv<auto_pad="SAME_UPPER">(t, w)'),
        padded("MaxPool<kernel_shape=[3]>(t)"),
        padded("AveragePool<kernel_shape=[2]>(t)", pads=(0, 0, 2, 0, 0, 0)),
        padded("AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(t)"),
    ],
)
def test_other_padding_stays(model):
    assert_stays(model)


def test_pads_merge_with_one_fill_only():
    text = "(float[N] x) => (float[?] y) { t = Pad(x, p, a)  y = Pad(t, p, b) }"
    assert_becomes(parse(text, p=[1, 2], a=f32(3), b=f32(3)), "Pad", by="merge_pads")
    assert_stays(parse(text, p=[1, 2], a=f32(0.0), b=f32(-0.0)))
