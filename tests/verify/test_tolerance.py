"""Differences that a careless comparison would let pass."""

import numpy as np
import pytest

from tests.support import parse
from tests.verify.support import verdict_on_change, verification_of

f32 = np.float32
FEED = {"x": np.random.default_rng(0).standard_normal((2, 9, 16), f32)}


@pytest.mark.parametrize(("dtype", "factor"), [("float16", 1.008), ("float32", 1.00008)])
def test_small_errors_that_add_up_are_a_mismatch(dtype, factor):
    steps, kind = " ".join(f"v{k + 1} = Mul(v{k}, c)" for k in range(50)), dtype.removesuffix("32")
    text = f"({kind}[4] v0) => ({kind}[4] v50) {{ {steps} }}"
    found = verification_of(parse(text, c=np.array(1, dtype)), parse(text, c=np.array(factor, dtype)))
    assert found.outcome == "mismatch"
    assert "rounding alone moves it by only" in found.reason


@pytest.mark.parametrize("feeds", [None, FEED])
@pytest.mark.parametrize("fill", ["-1e4", "-1e9", "-3e38"])
def test_a_mask_does_not_hide_the_scores_beside_it(fill, feeds):
    text = f"""(float[B,S,16] x) => (float[B,S,S] y) {{
        t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  n = Shape(s)
        full = ConstantOfShape<value=float[1]{{{fill}}}>(n)  m = Trilu(full, one)  u = @  y = Add(u, m) }}"""
    found = verdict_on_change(text, "Identity(s)", "Mul(s, k)", constants={"one": 1, "k": f32(1.01)}, feeds=feeds)
    assert found.outcome == "mismatch"


@pytest.mark.parametrize("feeds", [None, FEED])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_boxes_in_pixels_do_not_hide_the_scores_beside_them(axis, feeds):
    text = f"""(float[B,S,16] x) => (float[?,?,?] y) {{
        p = Sigmoid(x)  b = Mul(p, side)  s = @  y = Concat<axis={axis}>(b, s) }}"""
    constants = {"k": f32(1.03), "side": f32(640)}
    assert verdict_on_change(text, "Identity(p)", "Mul(p, k)", constants=constants, feeds=feeds).outcome == "mismatch"


def test_a_length_that_rounding_changes_is_reported_with_both_figures():
    text = """(float[N,4] x) => (float[?] y) {
        t = @  u = Mul(t, big)  s = Sin(u)  d = Mul(s, s)  e = Mul(d, ten)  total = ReduceSum<keepdims=0>(e)
        y = Range(zero, total, one) }"""
    constants = {"three": f32(3), "third": f32(1 / 3), "big": f32(1e7), "ten": f32(10), "zero": f32(0), "one": f32(1)}
    found = verdict_on_change(text, "Div(x, three)", "Mul(x, third)", constants=constants)
    assert found.outcome == "verified"
    assert "the size of 'y' differs by" in found.reason
    assert "Rounding alone changes its size by" in found.reason
