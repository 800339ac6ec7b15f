"""What makes a verification quick must not change what it sees."""

import numpy as np
import pytest

import fnopt
from fnopt.model.load import load
from fnopt.verify.noise import Noise
from fnopt.verify.pair import Pair
from fnopt.verify.runs import Run
from fnopt.verify.work import Work
from tests.support import parse, run

LAYER = """
    s{k} = Shape(x{k})  i{k} = Constant<value_ints=[{axis}]>()  n{k} = Gather(s{k}, i{k})
    m{k} = Mod<fmod={fmod}>(minus, n{k})  f{k} = Cast<to=1>(m{k})  x{next} = Mul(x{k}, f{k})"""


def layers(last_axis=1, last_fmod=0):
    body = [LAYER.format(k=k, next=k + 1, axis=1, fmod=0) for k in range(3)]
    body.append(LAYER.format(k=3, next=4, axis=last_axis, fmod=last_fmod))
    return parse(f"(float[N,M] x0) => (float[N,M] x4) <int64[1] minus = {{-13}}> {{ {' '.join(body)} }}")


def planned(model):
    return Pair(*(load(model).to_model() for _ in range(2)), {}, is_bitwise=False).reference


def test_repeated_arithmetic_on_shapes_runs_once_and_counts_as_the_same_work():
    model, feeds = planned(layers()), [{"x0": np.ones(shape, np.float32)} for shape in ((2, 5), (3, 7))]
    quick_work, full_work, calls = Work(), Work(), []
    full = Run(model, feeds, [0, 1], work=full_work)
    for step in list(full.advance()):
        step.kernel = lambda *arguments, kernel=step.kernel: calls.append(kernel) or kernel(*arguments)
    quick = Run(model, feeds, [0, 1], work=quick_work).finish()
    assert len(calls) == 2 * (4 + 4)  # One layer's four nodes on shapes and every layer's Mul, on each feed.
    assert quick_work == full_work
    for index, feed in enumerate(feeds):
        np.testing.assert_array_equal(quick.results(index)["x4"], run(layers(), feed)[0])


@pytest.mark.parametrize("change", [{"last_axis": 0}, {"last_fmod": 1}])
def test_a_layer_with_another_constant_or_attribute_is_no_repeat(change):
    with pytest.raises(fnopt.VerificationError, match="mismatch"):
        fnopt.verify_models(layers(), layers(**change), rtol=1e-4)


@pytest.mark.parametrize(
    ("op", "left", "right"),
    [
        ("Add", (1100, 1, 64), (16, 64)),
        ("MatMul", (2, 1, 600, 64), (3, 64, 300)),
        ("MatMul", (1 << 20, 2), (2,)),
        ("Add", (1100, 1000), (999,)),
        ("MatMul", (1100, 64), (65, 1000)),
    ],
)
def test_a_large_result_is_what_a_plain_session_gives(op, left, right):
    model, rng = parse(f"(float[] a, float[] b) => (float[] y) {{ y = {op}(a, b) }}"), np.random.default_rng(0)
    feed = {"a": rng.random(left[::-1], np.float32).T, "b": rng.random(right, np.float32)}
    done = Run(planned(model), [feed], [0]).finish()
    if 999 in right or 65 in right:
        assert op in done.failures[0]
    else:
        np.testing.assert_allclose(done.results(0)["y"], run(model, feed)[0], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_noise_changes_the_last_bits_all_through_a_large_tensor_but_no_whole_number(dtype):
    value = np.tile(np.array([0.3, 2], dtype), (100_000, 1))
    noisy = Noise().added(value)
    assert (noisy[:, 0] != value[:, 0]).all()
    assert (noisy[:, 1] == 2).all()
    np.testing.assert_allclose(noisy, value, rtol=8 * np.finfo(dtype).eps)
