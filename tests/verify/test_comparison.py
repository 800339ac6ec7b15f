import random
import re

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.testing.suite import TRAPS
from tests.passes.standard.fuzz.graphs import random_graph
from tests.support import parse
from tests.verify.support import verdict

f32 = np.float32


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_the_traps_raise_no_false_alarm(path):
    assert fnopt.optimize(onnx.parser.parse_model(path.read_text())).report.verification.outcome in (
        "verified",
        "not_verifiable",
    )


def test_random_graphs_raise_no_false_alarm():
    outcomes = [
        fnopt.optimize(graph[1]).report.verification.outcome
        for seed in range(150)
        if (graph := random_graph(random.Random(seed)))[2]
    ]
    assert outcomes.count("verified") > 0.8 * len(outcomes)


@pytest.mark.parametrize(
    "model",
    [
        parse(
            """(float[64] x) => (float[64] y) {
                v = Sub(x, three)  s = Add(three, v)  c = Clip(s, zero, six)  d = Div(v, six)  y = Mul(c, d) }""",
            three=f32(3),
            zero=f32(0),
            six=f32(6),
        ),
        parse(
            """(float[3,N] x) => (float[?,?] y) { a, b = Split<axis=1, num_outputs=2>(x)
                p = Transpose(a)  q = Transpose(b)  y = Concat<axis=1>(p, q) }"""
        ),
        parse(
            """(float[M,2] x) => (float[?,?] y, float[?,?] z) { a, b = Split<axis=1, split=[1,1]>(x)
                t = Transpose<perm=[0,1]>(a)  p = Sin(t)  q = Cos(b)  y = Concat<axis=1>(p, q)
                cut = Slice(t, one, before, zero)  z = Neg(cut) }""",
            10,
            one=[1],
            before=[-2],
            zero=[0],
        ),
    ],
    ids=["a sum that cancels", "an empty part that does not fit", "a Slice that keeps a name"],
)
def test_the_runtimes_own_quirks_raise_no_false_alarm(model):
    assert fnopt.optimize(model).report.verification.outcome == "verified"


def test_the_first_tensor_that_differs_is_named_with_how_much():
    found = verdict(
        "a = Abs(x)  b = Add(a, p)  y = Exp(b)",
        "a = Abs(x)  b = Add(a, q)  y = Exp(b)",
        constants={"p": f32(1), "q": f32(1.25)},
    )
    assert (found.outcome, found.tensor) == ("mismatch", "b")
    assert found.max_difference == pytest.approx(0.25)
    with np.load(found.inputs_path) as saved:
        np.testing.assert_array_equal(saved["x"], found.feed["x"])


def test_a_name_with_a_new_meaning_is_not_blamed():
    found = verdict("t = Neg(x)  a = Abs(t)  y = Sin(a)", "t = Identity(x)  a = Abs(t)  y = Tanh(a)")
    assert found.tensor == "y"


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("y = Identity(x)", "y = Reshape(x, three)", "the original runs, but"),
        ("y = Identity(x)", "y = Transpose(x)", "its shape is"),
        ("y = Sqrt(x)", "a = Abs(x)  y = Sqrt(a)", "not nan"),
        ("y = Div(x, zero)", "n = Neg(x)  y = Div(n, zero)", "inf"),
        ("y = Mul(x, tiny)", "y = Mul(x, zero)", "elements differ"),
        (
            "m = Less(x, zero)  y = Where(m, low, x)",
            "m = Less(x, zero)  t = Add(x, x)  y = Where(m, low, t)",
            "elements differ",
        ),
        (
            "a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)",
            "a = RandomNormalLike(x)  y = Sub(a, a)",
            "elements differ",
        ),
    ],
)
def test_kinds_of_difference(first, second, message):
    found = verdict(first, second, constants={"three": [3, 4], "zero": f32(0), "tiny": f32(1e-12), "low": f32(-3e38)})
    assert found.outcome == "mismatch"
    assert message in found.reason


def test_integers_are_compared_exactly():
    header = "(int64[N] x) => (int64[N] y)"
    assert (
        verdict("y = Add(x, a)", "y = Add(x, b)", header, constants={"a": 2**60, "b": 2**60 + 1}).outcome == "mismatch"
    )


def test_random_draws_are_matched_although_their_names_have_changed():
    assert (
        verdict("a = RandomUniformLike(x)  y = Add(a, x)", "b = RandomUniformLike(x)  y = Add(x, b)").outcome
        == "verified"
    )


ROUNDS_DIFFERENTLY = "t = Div(x, three)", "t = Mul(x, third)"
CONSTANTS = {"three": f32(3), "third": f32(1 / 3), "near": f32(1.01 / 3), "big": f32(1e7), "k": [1]}


@pytest.mark.parametrize(
    "amplifier", ["u = Mul(t, big)  y = Sin(u)", "u = Mul(t, big)  f = Floor(u)  y = Mod<fmod=1>(f, three)"]
)
def test_amplified_rounding_is_no_mismatch_but_a_fault_before_it_is(amplifier):
    first, second = (f"{start}  {amplifier}" for start in ROUNDS_DIFFERENTLY)
    found = verdict(first, second, constants=CONSTANTS)
    assert found.outcome == "verified"
    assert 0.01 < found.output_difference < 2 * found.rounding_difference
    assert re.search(r"differ by up to [\d.]+%. Rounding alone moves this model's outputs by [\d.]+%", found.reason)
    assert verdict(first, second.replace("third", "near"), constants=CONSTANTS).tensor == "t"
    assert verdict(first, second, constants=CONSTANTS, rtol=1e-3).outcome == "mismatch"


def test_a_fault_that_a_rounding_happens_to_hide_is_found():
    tail = "u = Mul(t, big)  s = Sin(u)  g = Sigmoid(x)  h = Mul(g, {})  c = Ceil(h)  y = Add(s, c)"
    first, second = (f"{start}  {tail}" for start in ROUNDS_DIFFERENTLY)
    assert verdict(first.format("third"), second.format("near"), constants=CONSTANTS).tensor == "h"


def test_amplified_rounding_with_no_name_in_common_is_not_verifiable():
    found = verdict(
        "t = Div(x, three)  u = Mul(t, big)  y = Sin(u)",
        "a = Mul(x, third)  b = Mul(a, big)  y = Sin(b)",
        constants=CONSTANTS,
    )
    assert found.outcome == "not_verifiable"


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        ("a = Abs(x)  u = local.Op(a)  y = Sin(u)", "a = Abs(x)  u = local.Op(a)  y = Sin(u)", "not_verifiable"),
        ("a = Abs(x)  u = local.Op(x, a)  y = Sin(u)", "a = Neg(x)  u = local.Op(x, a)  y = Sin(u)", "mismatch"),
        ("a = Abs(x)  u = local.Op(a)  y = Sin(u)", "a = Abs(x)  u = local.Op(a)  y = Cos(u)", "mismatch"),
        ("u = Abs(x)  y = Sin(u)", "u = local.Op(x)  y = Sin(u)", "not_verifiable"),
        ("u = Abs(x)  y = Sin(u)", "u = local.Op(x)  y = Cos(u)", "mismatch"),
    ],
)
def test_what_surrounds_an_operator_without_a_kernel_is_still_compared(first, second, outcome):
    assert verdict(first, second).outcome == outcome


def test_a_model_that_accepts_no_generated_input_says_what_to_do():
    header, body = "(float[997] x, int64[1] s) => (float[?] y)", "k = BitwiseXor(s, key)  y = Reshape(x, k)"
    found = verdict(body, body, header, constants={"key": 123456})
    assert found.outcome == "not_verifiable"
    assert "--inputs" in found.reason
    feed = {"x": np.ones(997, f32), "s": np.array([123456 ^ 997])}
    assert verdict(body, body, header, constants={"key": 123456}, feeds=feed).outcome == "verified"


def test_a_loop_that_does_not_end_is_given_up(monkeypatch):
    monkeypatch.setattr("fnopt.verify.monitor.MOST_LOOP_RUNS", 500)
    body = """y = Loop<body = b (int64 i, bool c, float[?,?] s)
        => (bool d, float[?,?] t) { d = Identity(c)  t = Neg(s) }>("", yes, x)"""
    found = verdict("y = Neg(x)", body, constants={"yes": True})
    assert found.outcome == "mismatch"
    assert "did not end within the limit of 500 iterations" in found.reason


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("(float[3,4] x) => (float[N,4] y)", "'x' has the shape"),
        ("(float[N,4] x, float z) => (float[N,4] y)", "its inputs are"),
        ("(double[N,4] x) => (double[N,4] y)", "tensor.double."),
        ("(float[N,4] x) => (float[3,4] y)", "declared as"),
    ],
)
def test_a_changed_interface(header, message):
    models = [parse(f"{each} {{ y = Neg(x) }}") for each in ("(float[N,4] x) => (float[N,4] y)", header)]
    with pytest.raises(fnopt.VerificationError, match=message):
        fnopt.verify_models(*models)


def test_a_cast_to_no_type_is_a_mismatch():
    text = "(float[2] x) => (float[2] y) {{ t = Cast<to={}>(x)  y = Neg(t) }}"
    with pytest.raises(fnopt.VerificationError, match="not well formed"):
        fnopt.verify_models(parse(text.format(1)), parse(text.format(0)))


def test_a_large_product_is_judged_on_each_feed():
    weight = np.random.default_rng(0).standard_normal((512, 513), f32)
    header, constants = (
        "(float[N,S,512] x) => (float[?,?,?] y)",
        {"w": weight, "t": weight.T, "off": weight * f32(1.01)},
    )
    plain = "y = MatMul(x, w)"
    assert verdict(plain, "v = Transpose(t)  y = MatMul(x, v)", header, constants=constants).outcome == "verified"
    assert verdict(plain, "y = MatMul(x, off)", header, constants=constants).outcome == "mismatch"
