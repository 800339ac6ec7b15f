"""Models whose derived shapes were wrong, or took too long to derive."""

import cProfile
import pstats

import numpy as np
import pytest

from tests.kernels.derived_shapes import assert_claims_hold, inferred
from tests.support import assert_same_results, optimize_unverified, parse, run


@pytest.mark.parametrize("equation", ["...ij,...jk->...ik", "...ij,...jk", "bij,bjk->bik"])
def test_an_einsum_need_not_have_the_size_of_its_first_operand(equation):
    model = parse(
        f"""(float[N,2,3] a, float[M,3,5] b) => (int64[3] s) {{
        e = Einsum<equation="{equation}">(a, b)  s = Shape(e) }}"""
    )
    feeds = [
        {"a": np.ones((n, 2, 3), np.float32), "b": np.ones((m, 3, 5), np.float32)} for n, m in ((1, 4), (4, 1), (2, 2))
    ]
    assert_same_results(optimize_unverified(model).to_proto(), model, feeds)


@pytest.mark.parametrize("length", [10, 30, "L"])
@pytest.mark.parametrize("scale", [0.7, 0.9, 1.3, 0.5, 2])
def test_the_shape_of_a_resize_is_not_folded_to_another_than_the_kernel_makes(length, scale):
    text = f"(float[1,1,{length}] x) => (float[?,?,?] y, int64[3] n) {{ y = Resize(x, , s)  n = Shape(y) }}"
    model, feed = parse(text, s=np.float32([1, 1, scale])), {"x": np.ones((1, 1, 30 if length == 30 else 10), "f")}
    assert_same_results(optimize_unverified(model).to_proto(), model, [feed])


def sum_of_inputs(count):
    inputs = ", ".join(f"float[B,8] x{k}" for k in range(count))
    sums = " ".join(f"v{k} = Add(v{k - 1}, x{k})" for k in range(1, count))
    return parse(f"({inputs}) => (float[B,8] v{count - 1}) {{ v0 = Sin(x0) {sums} }}")


def test_broadcasting_many_dynamic_inputs_takes_linear_work():
    def calls(count):
        model = sum_of_inputs(count)
        with cProfile.Profile() as profile:
            inferred(model)
        return pstats.Stats(profile).total_calls

    assert calls(800) < 2.5 * calls(400)


@pytest.mark.parametrize("longest", [0, 127, 128, 199])
def test_any_of_many_inputs_can_set_the_size_of_their_broadcast(longest):
    model = sum_of_inputs(200)
    feed = {f"x{k}": np.ones((3 if k == longest else 1, 8), np.float32) for k in range(200)}
    assert_claims_hold(model, feed, run(model, feed))
