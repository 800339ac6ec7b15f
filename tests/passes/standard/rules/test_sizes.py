import numpy as np
import onnx
import pytest

from tests.support import assert_becomes, assert_same_results, assert_stays, optimize_unverified, parse

INDICES = {"i0": 0, "i1": 1, "v0": [0], "v1": [1], "v2": [2], "rest": [-1]}


def target_of(model):
    (reshape,) = (node for node in model.graph.node if node.op_type == "Reshape")
    return next(onnx.numpy_helper.to_array(t).tolist() for t in model.graph.initializer if t.name == reshape.input[1])


def test_fixed_sizes_become_constants():
    text = "(float[N,6] x) => (int64 y) { s = Shape(x)  d = Gather(s, i1)  y = Mul(d, d) }"
    assert_becomes(parse(text, **INDICES), "", by="fold_known_sizes")


def test_a_target_of_the_inputs_own_sizes_becomes_zeros():
    text = """(float[B,S,6] x) => (float[B,S,2,3] y) {
        s = Shape(x)  b = Gather(s, v0)  n = Gather(s, v1)  t = Concat<axis=0>(b, n, heads)  y = Reshape(x, t) }"""
    assert target_of(assert_becomes(parse(text, heads=[2, 3], **INDICES), "Reshape")) == [0, 0, 2, 3]


def test_a_product_of_sizes_becomes_minus_one_beside_sizes_that_cannot_be_zero():
    text = """(float[B,S,6] x) => (float[?,6] y) {
        s = Shape(x)  b = Gather(s, v0)  n = Gather(s, v1)  m = Mul(b, n)  t = Concat<axis=0>(m, six)
        y = Reshape<allowzero=1>(x, t) }"""
    assert target_of(assert_becomes(parse(text, six=[6], **INDICES), "Reshape")) == [-1, 6]


def test_a_target_stays_computed_where_minus_one_would_stand_beside_a_zero():
    text = """(float[B,S,6] x) => (float[?,?,6] y) {
        s = Shape(x)  b = Gather(s, v0)  n = Gather(s, v1)  t = Concat<axis=0>(n, b, six)
            y = Reshape<allowzero=1>(x, t) }"""
    assert_becomes(parse(text, six=[6], **INDICES), "Shape Gather Reshape")


def test_the_expand_idiom_of_pytorch_is_seen_through():
    text = """(float[B,3] x) => (float[B,1,4] y) {
        s = Shape(x)  b = Gather(s, v0)  t = Concat<axis=0>(b, rest, rest)  n = Shape(t)
        ones = ConstantOfShape<value=int64[1] {1}>(n)  m = Mul(ones, rest)  e = Equal(t, m)  u = Where(e, ones, t)
        y = Expand(token, u) }"""
    assert_becomes(parse(text, token=(1, 1, 4), **INDICES), "Shape Concat Expand")


def test_each_size_is_computed_once():
    text = """(float[B,4] x) => (float[?] y, float[?] z) {
        a = MatMul(x, w)  sa = Shape(a)  na = Gather(sa, v0)  ta = Add(na, v1)  y = ConstantOfShape(ta)
        b = Softmax(a)  sb = Shape(b)  nb = Gather(sb, v0)  tb = Add(v1, nb)
            z = ConstantOfShape<value=float[1] {2}>(tb) }"""
    assert_becomes(parse(text, w=(4, 5), **INDICES), "Shape Add ConstantOfShape ConstantOfShape", by="reuse_sizes")


def test_sizes_flow_through_a_range():
    text = """(float[N] x) => (int64[1] y) {
        n = Size(x)  r = Range(i0, n, i1)  m = Shape(r)  s = Shape(x)  y = Sub(m, s) }"""
    assert_becomes(parse(text, **INDICES), "")


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_size_that_may_be_negative_is_not_divided_as_if_it_rounded_down(op):
    text = f"(float[N] x) => (int64[1] y) {{ s = Shape(x)  d = Sub(s, four)  y = {op}(d, v2) }}"
    assert_becomes(parse(text, four=[4], **INDICES), f"Shape Sub {op}")


def test_data_is_not_taken_for_a_size():
    text = "(int64[1] n) => (bool[1] y) { m = Add(n, v1)  y = Greater(m, n) }"
    assert_stays(parse(text, **INDICES), feeds=[{"n": np.array([2**63 - 1])}])


def test_nothing_is_learned_from_a_branch_that_need_not_run():
    text = """(float[N] x, bool c) => (float[?] y, int64[1] n) {
        y = If<then_branch = a () => (float[?] p) { p = Reshape(x, v2) }, else_branch = b () => (float[?] q) {
            q = Neg(x) }>(c)
        n = Shape(x) }"""
    feeds = [{"x": np.ones(5, np.float32), "c": np.array(False)}]
    assert_becomes(parse(text, **INDICES), "If Reshape Neg Shape", feeds=feeds)


def test_a_size_that_minus_one_finds_beside_a_zero_does_not_rule_out_empty_inputs():
    text = """(float[B,S,2,3] x, float[B,T] mask) => (float[?,?,?] y, bool[4] empty) {
        dims = Shape(x)  empty = Equal(dims, zero)
        lead = Shape(mask)  target = Concat<axis=0>(lead, rest)
        r = Reshape<allowzero=1>(x, target)  y = MatMul(r, w) }"""
    model = parse(text, rest=[-1], zero=0, w=(6, 4))
    assert_same_results(optimize_unverified(model).to_proto(), model)
