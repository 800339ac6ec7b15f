import numpy as np
import pytest

from tests.support import assert_becomes, assert_stays, optimize_unverified, parse


@pytest.mark.parametrize("copy", ["Identity(x)", "Sum(x)", "Max(x)", "Concat<axis=0>(x)", "Dropout(x)"])
def test_copies_go(copy):
    assert_becomes(f"(float[N,2] x) => (float[N,2] y) {{ t = {copy}  y = Neg(t) }}", "Neg")


def test_dropout_stays_for_its_mask_or_a_mode_given_at_run_time():
    assert_stays("(float[2] x) => (float[2] y, bool[2] m) { y, m = Dropout(x) }")
    assert_stays("(float[2] x, bool on) => (float[2] y) <float r = {0}> { y = Dropout(x, r, on) }")


@pytest.mark.parametrize(
    ("node", "operands"),
    [
        ("Reshape(x, a)", {"a": [0, 3]}),
        ("Expand(x, a)", {"a": [1, 3]}),
        ("Tile(x, a)", {"a": [1, 1]}),
        ("Pad(x, a)", {"a": [0, 0, 0, 0]}),
        ("Slice(x, a, b)", {"a": [0], "b": [2**63 - 1]}),
    ],
)
def test_what_keeps_the_shape_goes(node, operands):
    model = parse(f"(float[N,3] x) => (float[N,3] y) {{ t = {node}  y = Neg(t) }}", **operands)
    assert_becomes(model, "Neg", by="remove_same_shape")


def test_reversing_and_shifting_keep_the_shape_but_stay():
    assert_stays(parse("(float[3] x) => (float[3] y) { y = Slice(x, a, b, c, a) }", a=[-1], b=[-9], c=[0]))
    assert_stays(parse("(float[3] x) => (float[3] y) { y = Pad(x, p) }", p=[1, -1]))


def test_resize_goes_only_at_scale_one():
    text = '(float[1,1,4] x) => (float[1,1,4] y) { t = Resize<mode="linear">(x, "", s)  y = Neg(t) }'
    assert_becomes(parse(text, s=np.float32([1, 1, 1])), "Neg", by="remove_resize")
    assert_stays(parse(text, s=np.float32([1, 1, 1.2])))


def test_twins_merge_whatever_their_operand_order_and_spelled_defaults():
    assert_becomes(
        """(float[2] a, float[2] b) => (float[2] y) { p = Add(a, b)  q = Add(b, a)  r = Elu(p)
            s = Elu<alpha=1.0>(q)  y = Mul(r, s) }""",
        "Add Elu Mul",
        by="merge_common_subexpressions",
    )


@pytest.mark.parametrize(
    "pair",
    [("Sub(a, b)", "Sub(b, a)"), ("LeakyRelu<alpha=0.0>(a)", "LeakyRelu<alpha=-0.0>(a)"), ("Max(a, b)", "Max(b, a)")],
)
def test_near_twins_stay(pair):
    assert_stays(f"(float[2] a, float[2] b) => (float[2] y, float[2] z) {{ y = {pair[0]}  z = {pair[1]} }}")


def test_unknown_operators_are_not_merged_but_go_when_dead():
    text = "(float[2] x) => (float[2] y) { a = local.Draw(x)  b = local.Draw(x)  c = local.Log(x)  y = Sub(a, b) }"
    assert optimize_unverified(parse(text)).report.after.operators == {"local.Draw": 2, "Sub": 1}


def test_equal_weights_are_stored_once():
    table = np.arange(2000, dtype=np.float32)
    almost = np.where(table == 1999, 0, table).astype(np.float32)
    text = "(float[2000] x) => (float[2000] y) { p = Sub(x, a)  q = Sub(b, p)  y = Sub(q, c) }"
    optimized = assert_becomes(parse(text, a=table, b=table, c=almost), "Sub Sub Sub", by="merge_duplicate_weights")
    assert [tensor.name for tensor in optimized.graph.initializer] == ["a", "c"]
