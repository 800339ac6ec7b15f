import numpy as np
import pytest

from tests.support import assert_becomes, assert_same_results, operators, optimize_unverified, parse

CACHED = """(float[1,2,8] q0, float[1,2,8] k0, float[1,2,8] v0, float[1,2,@,4] pk, float[1,2,@,4] pv)
    => (float[1,2,8] y, float[1,2,?,4] keys, float[1,2,?,4] values) {
    q1 = Reshape(q0, heads)  k1 = Reshape(k0, heads)  v1 = Reshape(v0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
    k = Transpose<perm=[0,2,1,3]>(k1)  v = Transpose<perm=[0,2,1,3]>(v1)
    keys = Concat<axis=2>(pk, k)  values = Concat<axis=2>(pv, v)  o = Attention(q, keys, values)
    r = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(r, merged) }"""
WAVES = """(float[1,1,L] x) => (float[1,?,?,4] y) {
    a = Conv<strides=[5]>(x, first)  b = Conv<strides=[2]>(a, second)  t = Transpose<perm=[0,2,1]>(b)
    length = Shape<start=2>(x)  fifth = Div(length, five)  less = Sub(fifth, four)  half = Div(less, two)
    frames = Add(half, one)  target = Concat<axis=0>(one, frames, rest)  y = Reshape(t, target) }"""


def cached(past="3", *edit):
    return parse(CACHED.replace("@", past).replace(*edit or ("", "")), 23, heads=[1, 2, 2, 4], merged=[1, 2, 8])


def test_a_cache_is_joined_by_the_attention_itself():
    assert_becomes(cached(), "Attention", by="attend_over_cache")


@pytest.mark.parametrize(
    "model",
    [cached("P"), cached("3", "Attention(", "Attention<is_causal=1>("), cached("3", "(pk, k)", "(k, pk, k)")],
    ids=["a cache that may be empty", "causal", "three parts"],
)
def test_a_cache_stays_apart_where_the_operator_would_treat_it_otherwise(model):
    assert "attend_over_cache" not in optimize_unverified(model).report.rule_hits


def test_float16_with_a_float32_softmax_is_fused():
    text = """(float16[2,2,3,4] q, float16[2,2,4,3] k, float16[2,2,3,4] v) => (float16[2,2,3,4] y) {
        s = MatMul(q, k)  wide = Cast<to=1>(s)  w = Softmax(wide)  p = Cast<to=10>(w)  y = MatMul(p, v) }"""
    (attention,) = (n for n in assert_becomes(parse(text, 23), "Transpose Attention").graph.node if len(n.input) > 1)
    assert {each.name: each.i for each in attention.attribute}["softmax_precision"] == 1


def test_scores_that_are_computed_in_float32_keep_that_precision():
    text = """(float[2,2,3,4] q, float[2,2,4,3] k, float16[2,2,3,4] v) => (float16[2,2,3,4] y) {
        s = MatMul(q, k)  w = Softmax(s)  p = Cast<to=10>(w)  y = MatMul(p, v) }"""
    assert_becomes(parse(text, 23), "MatMul Softmax Cast MatMul")


@pytest.mark.parametrize("mask", ["6,3,3", "3,3", "6,1,3"])
def test_heads_that_are_part_of_the_batch_are_fused(mask):
    text = f"""(float[6,3,4] q, float[6,4,3] k, float[6,3,4] v, float[{mask}] m) => (float[6,3,4] y) {{
        s = MatMul(q, k)  t = Add(s, m)  p = Softmax(t)  y = MatMul(p, v) }}"""
    optimized = optimize_unverified(model := parse(text, 23)).to_proto()
    assert "Attention" in operators(optimized.graph)
    assert_same_results(optimized, model)


@pytest.mark.parametrize(("less", "is_proved"), [(4, True), (3, False)])
def test_a_length_that_the_exporter_computes_is_seen_to_be_that_of_the_convolutions(less, is_proved):
    numbers = {"five": [5], "four": [less], "two": [2], "one": [1], "rest": [-1, 4]}
    model = parse(WAVES, first=(8, 1, 10), second=(8, 8, 3), **numbers)
    optimized = optimize_unverified(model).to_proto()
    assert ("Div" not in operators(optimized.graph)) == is_proved
    lengths = range(20, 45) if is_proved else [20, 24]
    assert_same_results(optimized, model, [{"x": np.ones((1, 1, length), np.float32)} for length in lengths])


@pytest.mark.parametrize(("settings", "rows"), [("", 1), (", is_causal=1", 5)])
def test_only_the_queries_that_are_read_attend(settings, rows):
    text = f"""(float[2,5,64] x, float[5,5] m) => (float[2,64] y) {{ q = MatMul(x, a)
        o = Attention<q_num_heads=2, kv_num_heads=2{settings}>(q, x, x, m)
        p = MatMul(o, b)  y = Gather<axis=1>(p, last) }}"""
    optimized = optimize_unverified(model := parse(text, 23, a=(64, 64), b=(64, 64), last=-1)).to_proto()
    assert_same_results(
        optimized, model, [{"x": np.eye(10, 64, dtype="f").reshape(2, 5, 64), "m": np.eye(5, dtype="f")}]
    )
    order = operators(optimized.graph)
    assert (order.index("Gather") < order.index("Attention")) == (rows == 1)
