"""Each form, on each way in which a model can hold a layer."""

from collections import Counter

import numpy as np
import onnx
import pytest

from tests.passes.tune.support import (
    RNG,
    cosine,
    forms,
    normal_feeds,
    perceptron,
    prefer,
    residual_block,
    tune,
    weights,
)
from tests.support import operators, parse, run

PRODUCT_FORMS = ["int8", "int8, by row", "int8, blocks of 64", "int8 storage"]
X = "(float[N,128] x) => (float[N,64] y)"
W, BIAS = weights(128, 64), weights(64) * 8


def assert_close_on(feed, result, model, least=0.999):
    tuned = result.to_proto()
    onnx.checker.check_model(tuned)
    assert (tuned.graph.input, tuned.graph.output) == (model.graph.input, model.graph.output)
    for actual, expected in zip(run(tuned, feed), run(model, feed), strict=True):
        assert cosine(actual, expected) > least
    return tuned


@pytest.mark.parametrize("form", PRODUCT_FORMS)
@pytest.mark.parametrize(
    "model",
    [
        parse(X + "{ p = MatMul(x, w)  y = Add(b, p) }", w=W, b=BIAS),
        parse(X + "{ y = Gemm<transB=1, beta=0.5>(x, w, b) }", 13, w=W.T, b=BIAS[None]),
        parse(X + "{ p = MatMul(x, w)  q = MatMul(x, v)  y = Mul(p, q) }", 11, w=W, v=weights(128, 64)),
        perceptron(),
    ],
    ids=["bias", "Gemm", "one input for two", "after a norm"],
)
def test_a_product_takes_each_form(model, form, monkeypatch):
    prefer(monkeypatch, form)
    result = tune(model, normal_feeds(8, 128))
    assert set(forms(result)) == {form}
    tuned = assert_close_on(normal_feeds(50, 128, seed=2)[0], result, model)
    assert tuned.ByteSize() < 0.45 * model.ByteSize()
    assert run(tuned, {"x": np.zeros((0, 128), np.float32)})[0].shape[0] == 0


def test_the_balance_of_uneven_channels_is_folded_into_the_norm(monkeypatch):
    prefer(monkeypatch, "int8")
    result = tune(perceptron(), normal_feeds(64, 128))
    assert operators(result.to_proto().graph)[:3] == [
        "LayerNormalization",
        "DynamicQuantizeLinear",
        "MatMulIntegerToFloat",
    ]
    assert result.report.verification.quality.outputs["y"].mean > 0.9995


@pytest.mark.parametrize("settings", ["", "<strides=[2]>", "<pads=[2,1], dilations=[2], strides=[3]>"])
def test_a_convolution_in_one_dimension_runs_as_a_product(settings, monkeypatch):
    prefer(monkeypatch, "int8")
    text = f"(float[N,32,L] x) => (float[N,64,?] y) {{ y = Conv{settings}(x, w, b) }}"
    model = parse(text, w=weights(64, 32, 3), b=BIAS)
    result = tune(model, normal_feeds(2, 32, 40))
    assert "Conv" not in operators(assert_close_on(normal_feeds(3, 32, 17)[0], result, model).graph)


def test_a_network_of_convolutions_stays_in_integers_from_end_to_end(monkeypatch):
    prefer(monkeypatch, "int8, fixed ranges")
    result = tune(model := residual_block(), normal_feeds(2, 3, 16, 16), "features:0.99")
    tuned = assert_close_on(normal_feeds(1, 3, 24, 20, seed=2)[0], result, model, 0.998)
    expected = "QuantizeLinear QLinearConv MaxPool QLinearConv QLinearConv QLinearAdd QLinearConv DequantizeLinear"
    assert operators(tuned.graph) == expected.split()


@pytest.mark.parametrize("form", PRODUCT_FORMS)
def test_a_table_that_is_also_the_last_layer_is_stored_once(form, monkeypatch):
    prefer(monkeypatch, form)
    text = """(int64[N] ids) => (float[N,512] y) {
        e = Gather(table, ids)  h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t) }"""
    model = parse(text, table=weights(512, 128))
    feeds = [{"ids": RNG.integers(512, size=8)} for _ in range(12)]
    result = tune(model, feeds)
    assert forms(result) == [form, form]
    assert assert_close_on({"ids": np.arange(512)}, result, model).ByteSize() < 0.32 * model.ByteSize()


BRANCHES = """(float[N,128] x, bool c) => (float[N,64] y) {
    y = If<then_branch = t () => (float[N,64] a) { s = Sin(x)  a = MatMul(s, w) },
           else_branch = e () => (float[N,64] b) { b = MatMul(x, @) }>(c) }"""


def test_a_weight_that_two_branches_share_stays_shared(monkeypatch):
    prefer(monkeypatch, "int8")
    model = parse(BRANCHES.replace("@", "w"), w=W)
    feeds = [feed | {"c": np.array(index % 2 == 0)} for index, feed in enumerate(normal_feeds(16, 128))]
    tuned = assert_close_on(feeds[0], result := tune(model, feeds), model)
    assert_close_on(feeds[1], result, model)
    assert Counter(operators(tuned.graph))["MatMulIntegerToFloat"] == 2
    assert tuned.ByteSize() < 0.4 * model.ByteSize()


def test_a_branch_that_no_sample_takes_stays_exact(monkeypatch):
    prefer(monkeypatch, "int8")
    model = parse(BRANCHES.replace("@", "v"), w=W, v=weights(128, 64))
    result = tune(model, normal_feeds(16, 128, c=np.array(True)))
    feed = normal_feeds(4, 128, c=np.array(False))[0]
    np.testing.assert_array_equal(run(result.to_proto(), feed), run(model, feed))
    assert forms(result) == ["int8"]
    assert any("no sample reaches them" in note for note in result.report.notes)


def test_a_weight_inside_a_loop_is_quantized(monkeypatch):
    prefer(monkeypatch, "int8")
    model = parse("""(float[N,128] x, int64 n) => (float[N,128] y) {
        y = Loop<body = b (int64 i, bool c, float[N,128] s) => (bool d, float[N,128] t) {
            d = Identity(c)  p = MatMul(s, w)  t = Tanh(p) }>(n, "", x) }""")
    model.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(weights(128, 128), "w"))
    feeds = normal_feeds(16, 128, n=np.array(3))
    assert "MatMul" not in operators(assert_close_on(feeds[0], tune(model, feeds), model).graph)


@pytest.mark.parametrize(
    ("model", "shape"),
    [(perceptron(256), (64, 256)), (residual_block(64), (1, 3, 16, 16))],
    ids=["products", "convolutions"],
)
def test_the_goal_of_size_spends_the_budget_on_fewer_bits(model, shape):
    feeds = normal_feeds(*shape)
    loose, tight = (tune(model, feeds, f"features:{floor}", options={"goal": "size"}) for floor in (0.9, 0.9998))
    assert "int4 storage" in forms(loose)
    assert "int4 storage" not in forms(tight)
    small, large = assert_close_on(feeds[0], loose, model, 0.95), assert_close_on(feeds[0], tight, model)
    assert small.ByteSize() < large.ByteSize() < 0.7 * model.ByteSize()
    assert not any(node.domain for node in small.graph.node)


def test_float16_keeps_the_interface_and_what_would_overflow():
    text = """(float[N,128] x) => (float[N,64] y) {
        big = Mul(x, thousand)  square = Mul(big, big)  mean = ReduceMean(square, last)  root = Sqrt(mean)
        unit = Div(big, root)  p = MatMul(unit, w)  masked = Add(p, mask)  y = Softmax(masked) }"""
    mask = np.where(np.arange(64) % 2, np.float32(-3e38), 0).astype(np.float32)
    model = parse(text, thousand=np.float32(1000), last=[-1], w=W, mask=mask)
    result = tune(model, feeds := normal_feeds(8, 128), options={"precision": "float16", "exact": True})
    by_operator = {row["operator"]: row["form"] for row in result.report.details}
    assert [by_operator[op] for op in ("ReduceMean", "MatMul", "Add")] == ["float32", "float16", "float32"]
    tuned = assert_close_on(feeds[0], result, model, 0.99999)
    onnx.checker.check_model(tuned, full_check=True)
    assert tuned.ByteSize() < 0.56 * model.ByteSize()
