import numpy as np
import pytest

from tests.verify.support import verdict_on_change

f32 = np.float32
CONSTANTS = {"w": (8, 2), "v": np.ones((8, 2), f32), "zeros": np.zeros((8, 2), f32), "key": 123456}
CONSTANTS |= {"rate": 16000, "zero": 0, "long": 200, "limit": f32(50), "never": False, "two": [2, 4]}


def branching(condition, inputs="float[N,8] x, int64 sr", then="a = MatMul(x, @)"):
    return f"""({inputs}) => (float[?,?] y) {{ {condition}
        y = If<then_branch = t () => (float[?,?] a) {{ {then} }},
               else_branch = e () => (float[?,?] b) {{ b = MatMul(x, v) }}>(c) }}"""


def verdict(text, right="w", wrong="zeros", **keywords):
    return verdict_on_change(text, right, wrong, constants=CONSTANTS, **keywords)


@pytest.mark.parametrize(
    "text",
    [
        branching("c = Equal(sr, rate)"),
        branching("c = Identity(flag)", "float[N,8] x, bool flag"),
        branching("s = Shape(x)  n = Gather(s, zero)  c = Greater(n, long)"),
        branching("m = ReduceMax<keepdims=0>(x)  c = Greater(m, limit)"),
        branching("k = BitwiseXor(sr, key)  c = Equal(k, rate)"),
    ],
    ids=["a setting", "a flag", "a size", "the data", "a condition that nothing meets"],
)
def test_a_fault_in_a_branch_is_a_mismatch(text):
    assert verdict(text).outcome == "mismatch"
    assert verdict(text, wrong="w").outcome == "verified"


def test_a_branch_that_only_long_inputs_take_is_also_run_on_a_batch():
    condition = "p = MaxPool<kernel_shape=[8], strides=[8]>(x)  s = Shape(p)  n = Gather(s, last)  c = Greater(n, long)"
    text = f"""(float[B,1,L] x) => (float[] y) {{ {condition}
        y = If<then_branch = t () => (float[] a) {{ top = ReduceMax(p, @)  a = Sub(p, top) }},
               else_branch = e () => (float[] b) {{ b = Neg(p) }}>(c) }}"""
    constants = {"last": 2, "long": 200, "own": [2], "all": [0, 2]}
    assert verdict_on_change(text, "own", "all", constants=constants).outcome == "mismatch"


def test_an_input_that_steers_a_branch_is_still_probed_past_its_other_limits():
    text = branching("c = Greater(sr, long)", then="p = MatMul(x, w)  n = @  f = Cast<to=1>(n)  a = Mul(p, f)")
    assert verdict(text, "Identity(sr)", "Min(sr, rate)").outcome == "mismatch"


def test_given_inputs_that_miss_a_changed_branch_do_not_verify_it():
    feed = {"x": np.ones((2, 8), f32), "sr": np.array(8000)}
    assert verdict(branching("c = Equal(sr, rate)"), feeds=feed).outcome == "mismatch"


def test_unreached_nodes_are_counted():
    found = verdict(branching("k = BitwiseXor(sr, key)  c = Equal(k, rate)"), wrong="w")
    assert (found.outcome, found.nodes_unreached) == ("verified", 1)
    assert "No input reached 1 of its nodes" in found.reason


def test_a_changed_branch_that_nothing_can_run_is_named():
    then = "j = BitwiseXor(sr, key)  row = Gather(@, j)  a = Mul(x, row)"
    found = verdict(branching("k = BitwiseXor(sr, key)  c = Equal(k, rate)", then=then))
    assert found.outcome == "not_verifiable"
    assert "no input reached the then_branch of" in found.reason


def test_a_dead_branch_may_change():
    assert verdict(branching("c = Identity(never)")).outcome == "verified"


def test_a_fault_in_a_loop_that_few_inputs_enter_is_a_mismatch():
    text = """(float[N,8] x, int64 sr) => (float[?,?] y) { c = Equal(sr, rate)  start = MatMul(x, v)
        y = Loop<body = b (int64 i, bool go, float[?,?] s) => (bool on, float[?,?] t) {
            on = Identity(never)  p = MatMul(x, @)  t = Add(s, p) }>("", c, start) }"""
    assert verdict(text).outcome == "mismatch"
