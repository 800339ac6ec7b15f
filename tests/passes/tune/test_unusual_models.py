"""Models, samples and jobs that are unlike a transformer's or an image classifier's."""

import gc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fnopt
from fnopt.passes.tune.calibration import Calibration
from fnopt.passes.tune.equalizing import equalize
from fnopt.passes.tune.forms.dynamic import IntegerWeights
from fnopt.passes.tune.layers import find_groups
from fnopt.verify.budget.budget import Budget
from tests.passes.tune.support import RNG, cosine, forms, normal_feeds, perceptron, prefer, tune, weights
from tests.support import metric, operators, parse, run

X = "(float[N,64] x) => (float[N,64] y)"
W, V, BIAS = weights(64, 64), weights(64, 64), weights(64)
FEEDS = normal_feeds(16, 64, count=6)
FIXED = "int8, fixed ranges"


@pytest.fixture(autouse=True)
def integers_are_quickest(monkeypatch):
    prefer(monkeypatch, "int8", FIXED)


def tuned_and_close(model, feeds, quality="features:0.98", **keywords):
    """The job's own verdict is left out, as it takes seconds to time both models."""
    result = tune(model, feeds, quality, verify=False, **keywords)
    onnx.checker.check_model(proto := result.to_proto())
    assert proto.graph.output == model.graph.output
    for actual, expected in zip(run(proto, feeds[-1]), run(model, feeds[-1]), strict=True):
        assert np.shape(actual) == np.shape(expected)
        assert cosine(actual, expected) > 0.99 if expected.dtype.kind == "f" else (actual == expected).mean() > 0.7
    return result


def notes(result):
    return " ".join(result.report.notes)


NESTED = """(float[N,64] x, bool c) => (float[N,64] y) { y = If(c) <
    then_branch = t () => (float[N,64] a) { a = If(c) <
        then_branch = u () => (float[N,64] b) { p = MatMul(x, w)  b = Tanh(p) },
        else_branch = v () => (float[N,64] b) { p = Cast<to=7>(x)  b = Cast<to=1>(p) }> },
    else_branch = e () => (float[N,64] a) { p = Sin(x)  a = MatMul(p, w) }> }"""
SCAN = """(float[N,64] x) => (float[64] y, float[N,64] z) { y, z = Scan(b, x) <num_scan_inputs = 1,
    body = g (float[64] s, float[64] r) => (float[64] t, float[64] o) {
        p = MatMul(s, w)  q = Add(p, r)  t = Tanh(q)  o = MatMul(r, v) }> }"""
FUNCTION = f"""{X} {{ h = local.Layer(x, w)  y = local.Layer(h, v) }}
    <domain: "local", opset_import: ["" : 18]> Layer (a, m) => (b) {{ p = MatMul(a, m)  b = Tanh(p) }}"""
SEQUENCE = "(seq(float[?,64]) s) => (float[?,64] y) { x = ConcatFromSequence<axis=0>(s)  y = MatMul(x, w) }"
PRODUCTS = {
    "inputs and weights as outputs": parse(
        "(float[N,64] x) => (float[N,64] x, float[64,64] v, float[N,64] p, float[N,64] y) "
        "{ p = MatMul(x, w)  q = Add(p, b)  y = MatMul(q, v) }",
        w=W,
        v=V,
        b=BIAS,
    ),
    "a value read twice": parse(X + "{ p = MatMul(x, w)  q = Add(p, p)  y = Mul(q, q) }", w=W),
    "a second bias": parse(X + "{ p = Gemm(x, w, b)  q = Add(p, b)  y = Add(q, p) }", w=W, b=BIAS),
    "a residual sum": parse(
        X + "{ n = LayerNormalization(x, b)  p = MatMul(n, w)  r = Add(p, n)  y = Gemm(r, v, r) }", w=W, v=V, b=BIAS
    ),
    "nested branches": parse(NESTED, w=W),
    "Scan": parse(SCAN, w=W, v=V, b=BIAS),
    "a function": parse(FUNCTION, w=W, v=V),
    "opset 7": parse(X + "{ y = Gemm(x, w, b) }", 7, 4, w=W, b=BIAS),
    "opset 25": parse(X + "{ y = Gemm(x, w, b) }", 25, 12, w=W, b=BIAS),
    "labels alone": parse("(float[N,64] x) => (int64[N,1] y) { p = MatMul(x, w)  y = ArgMax<axis=1>(p) }", w=W),
    "a sequence": parse(SEQUENCE, w=W),
}


@pytest.mark.parametrize("precision", ["int8", "float16"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, precision):
    feeds = {
        "nested branches": [feed | {"c": np.array(True)} for feed in FEEDS],
        "a sequence": [{"s": [feed["x"], feed["x"][:3]]} for feed in FEEDS],
    }.get(name, FEEDS)
    quality = "classes:0.5" if name == "labels alone" else "features:0.98"
    assert precision in forms(tuned_and_close(PRODUCTS[name], feeds, quality, options={"precision": precision}))


@pytest.mark.parametrize("form", ["int8", "int8, blocks of 64"])
def test_a_product_of_a_vector(form, monkeypatch):
    prefer(monkeypatch, form)
    model = parse("(float[64] x) => (float[64] y) { p = MatMul(x, w)  y = Add(p, b) }", w=W, b=BIAS)
    assert forms(tuned_and_close(model, normal_feeds(64))) == [form]


@pytest.mark.parametrize(
    ("settings", "kernel", "between"),
    [
        ('auto_pad="SAME_LOWER", strides=[2,2]', (8, 8, 3, 2), "m = Clip(c, low, high)"),
        ("group=2, dilations=[2,1]", (8, 4, 3, 3), 'm = Resize(c, "", twice)'),
        ("pads=[1,0,0,1,0,0]", (8, 8, 2, 1, 2), "s = Sigmoid(c)  m = Mul(c, s)"),
        ('auto_pad="SAME_UPPER"', (8, 8, 3), "m = Add(c, c)"),
        (
            "pads=[1,1,1,1]",
            (8, 8, 3, 3),
            'm = Resize<coordinate_transformation_mode="tf_crop_and_resize">(c, beyond, twice)',
        ),
    ],
    ids=["Clip", "Resize", "three dimensions", "one dimension", "a crop"],
)
def test_convolutions(settings, kernel, between):
    dims = ",".join("?" * (len(kernel) - 2))
    text = f"(float[N,8,{dims}] x) => (float[N,8,{dims}] y) {{ c = Conv<{settings}>(x, a)  {between}  y = Conv(m, b) }}"
    first = weights(*kernel, fan_in=np.prod(kernel[1:]))
    first[0] = 0  # a dead channel
    floats = {"low": -1, "high": 2, "twice": [1, 1, 2, 2], "beyond": [0, 0, -0.5, -0.5, 1, 1, 1.5, 1.5]}
    constants = {name: np.float32(value) for name, value in floats.items() if name in between}
    model = parse(text, a=first, b=weights(8, 8, *[1] * (len(kernel) - 2)), **constants)
    assert forms(tuned_and_close(model, normal_feeds(2, 8, *[8] * (len(kernel) - 2), count=6))) == [FIXED, FIXED]


@pytest.mark.parametrize(
    "body",
    [
        "[kept] r = Relu(c)  j = Add(r, c)  d = Conv(j, b)  e = Conv(c, f)  y = Add(d, e)",
        "r = Relu(c)  d = Conv(r, b)  e = Conv(r, f)  s = SequenceConstruct(d, e)  "
        "t = SequenceMap(s) <body = g (float[N,8,8,8] i) => (float[N,8,8,8] o) { o = Mul(i, r) }>  "
        "y = ConcatFromSequence<axis=0>(t)",
    ],
    ids=["a control node", "a reader in SequenceMap"],
)
def test_balancing_channels_changes_no_result(body):
    uneven = weights(8, 8, 1, 1) * np.geomspace(0.1, 10, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    text = f"(float[N,8,8,8] x) => (float[?,8,8,8] y) {{ c = Conv(x, a)  {body} }}"
    proto = parse(text, a=uneven, b=weights(8, 8, 1, 1), f=weights(8, 8, 1, 1))
    model, feeds = ir.from_proto(proto), normal_feeds(1, 8, 8, 8, count=2)
    context = fnopt.PassContext(control_rets=["kept"], samples=feeds)
    balanced = equalize(model, find_groups(model, ["kept"])[0], context) or model
    np.testing.assert_allclose(run(ir.to_proto(balanced), feeds[0]), run(proto, feeds[0]), rtol=1e-3, atol=1e-3)


def test_a_branch_that_no_sample_takes_stays_exact_though_it_shares_an_input():
    text = """(float[N,64] x, bool c) => (float[N,64] y) { y = If(c) <
        then_branch = t () => (float[N,64] a) { a = MatMul(x, w) },
        else_branch = e () => (float[N,64] b) { b = MatMul(x, v) }> }"""
    result = tuned_and_close(model := parse(text, w=W, v=V), [feed | {"c": np.array(True)} for feed in FEEDS])
    feed = FEEDS[0] | {"c": np.array(False)}
    np.testing.assert_array_equal(run(result.to_proto(), feed), run(model, feed))
    assert forms(result) == ["int8"]


def test_the_rows_of_an_unrolled_loop_do_not_grow_with_its_length(monkeypatch):
    counts, rows = [], Calibration.rows

    def counting(self, group, *, fitted_to):
        counts.append(sum(len(each.values) for each in rows(self, group, fitted_to=fitted_to)))
        return rows(self, group, fitted_to=fitted_to)

    monkeypatch.setattr(Calibration, "rows", counting)
    steps = " ".join(f"p{i} = MatMul(h{i}, w)  h{i + 1} = Add(p{i}, x)" for i in range(16))
    tuned_and_close(parse(f"{X} {{ h0 = Sin(x) {steps} y = Sin(h16) }}", w=W / 4), normal_feeds(2048, 64, count=2))
    assert 4096 < max(counts) < 10_000


@pytest.mark.parametrize("has_layer", [False, True])
def test_a_constant_that_float16_would_spoil_stays(has_layer):
    phases = RNG.uniform(5000, 9000, (16, 64)).astype(np.float32)
    ending = "y = MatMul(s, w)" if has_layer else "y = Abs(s)"
    model = parse(f"{X} {{ a = Add(x, phases)  s = Sin(a)  {ending} }}", phases=phases, w=W)
    assert forms(tuned_and_close(model, FEEDS)) == ["int8"] * has_layer


def test_random_numbers_are_not_taken_for_a_loss():
    text = X + "{ n = RandomNormalLike(x)  s = Add(x, n)  y = MatMul(s, w) }"
    assert forms(tune(parse(text, w=W), FEEDS, verify=False)) == ["int8"]


@pytest.mark.parametrize("precision", ["int8", "float16"])
@pytest.mark.parametrize(
    "model",
    [
        parse(X.replace("float", "double") + "{ y = MatMul(x, w) }", w=W.astype(float)),
        parse(X.replace("float", "float16") + "{ y = MatMul(x, w) }", w=W.astype(np.float16)),
        parse(f'<ir_version: 10, opset_import: ["ai.onnx.ml" : 3]> g {X} {{ y = ai.onnx.ml.Normalizer(x) }}'),
    ],
    ids=["double", "float16", "no standard operator"],
)
def test_a_model_with_nothing_to_lower_stays_exact(model, precision):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    feeds = [{"x": feed["x"].astype(dtype)} for feed in FEEDS]
    result = tuned_and_close(model, feeds, options={"precision": precision})
    assert operators(result.to_proto().graph) == operators(model.graph)
    assert "only exact work" in notes(result)
    assert "budget" not in notes(result)


def test_a_weight_that_a_caller_may_override_stays():
    model = parse("(float[N,64] x, float[64,64] w) => (float[N,64] y) { p = MatMul(x, w)  y = MatMul(p, v) }", w=W, v=V)
    assert forms(tuned_and_close(model, [*FEEDS, FEEDS[0] | {"w": V}])) == ["int8"]


def test_maps_and_strings_are_judged_too():
    text = """<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
        g (float[N,64] x) => (string[N] label, seq(map(int64, float)) odds) {
            h = MatMul(x, w)  p = MatMul(h, v)  s = Softmax(p)  best = ArgMax<axis=1, keepdims=0>(s)
            label = Gather(names, best)  odds = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(s) }"""
    model = parse(text, w=W, v=V[:, :2], names=np.array(["no", "yes"], object))
    assert forms(tune(model, FEEDS, "classes:0.8", verify=False)) == ["int8"]


@pytest.mark.parametrize("precision", ["int8", "float16"])
@pytest.mark.parametrize(
    ("feeds", "is_lowered"),
    [
        (FEEDS[:2], True),
        ([{"x": FEEDS[0]["x"][:0]}, *FEEDS], True),
        ([{"x": np.zeros((4, 64), np.float32)}] * 2 + FEEDS, True),
        ([{"x": feed["x"] * np.float32(np.nan)} for feed in FEEDS[:2]] + FEEDS, False),
        ([{"x": feed["x"] * np.float32(1e25)} for feed in FEEDS], False),
    ],
    ids=["two", "an empty one", "zeros", "NaN", "huge"],
)
def test_odd_samples(feeds, is_lowered, precision):
    model = parse(X + "{ p = MatMul(x, w)  y = Add(p, b) }", w=W, b=BIAS)
    assert (precision in forms(tuned_and_close(model, feeds, options={"precision": precision}))) == is_lowered


def test_a_sample_that_the_model_fails_on_is_named():
    model = parse("(int64[N] ids) => (float[N,64] y) { y = Gather(w, ids) }", w=W)
    feeds = [{"ids": np.array([99 if index == 10 else index])} for index in range(12)]
    with pytest.raises(fnopt.InputError, match=r"feeds\[10\]: the original fails on it"):
        tune(model, feeds)


def test_a_refusal_makes_it_back_off_even_if_the_samples_show_no_loss(monkeypatch):
    monkeypatch.setattr(Budget, "accepts", lambda self, model: all(not node.domain for node in model.graph))
    result = tune(perceptron(64), FEEDS, lambda feed, expected, actual: 1, verify=False)
    assert forms(result)
    assert "int8" not in forms(result)


def test_an_ignored_output_does_not_hold_it_back():
    text = "(float[N,64] x) => (float[N,64] y, float[N,64] z) { y = MatMul(x, w)  s = Mul(y, k)  z = Sin(s) }"
    model = parse(text, w=W, k=np.float32(1e4))
    assert forms(tune(model, FEEDS, {"y": "features", "z": "ignore"}, verify=False)) == ["int8"]


def test_host_kernels_run_if_they_are_trusted():
    double = fnopt.host_kernel("local", "Double")(lambda x: x * 2)
    model = parse(X + "{ d = local.Double(x)  y = MatMul(d, w) }", w=W)
    assert "trust_host_kernels" in notes(tune(model, FEEDS, host_kernels=[double], verify=False))
    keywords = {"passes": "tune", "feeds": FEEDS, "quality": "features", "verify": False, "cache": False}
    executable = fnopt.compile(model, host_kernels=[double], **keywords)
    assert forms(executable) == ["int8"]
    assert cosine(executable.run(None, FEEDS[0]), FEEDS[0]["x"] @ W) > 0.999


def test_an_operator_that_a_host_kernel_overrides_is_not_replaced():
    shifted = fnopt.host_kernel("", "MatMul")(lambda x, w: x @ w + 1e-3)
    result = tune(parse(X + "{ y = MatMul(x, w) }", w=W), FEEDS, host_kernels=[shifted], verify=False)
    assert operators(result.to_proto().graph) == ["MatMul"]
    assert "overrides the operator MatMul" in notes(result)


def test_a_tuned_model_can_be_interpreted():
    keywords = {"passes": "tune", "feeds": FEEDS, "quality": "features", "verify": False, "cache": False}
    executable = fnopt.compile(parse(X + "{ y = MatMul(x, w) }", w=W), jit_level=0, **keywords)
    assert forms(executable) == ["int8 storage"]
    assert cosine(executable.run(None, FEEDS[0]), FEEDS[0]["x"] @ W) > 0.999


def test_it_runs_in_a_sequence_on_external_data(tmp_path):
    onnx.save(perceptron(64), path := tmp_path / "model.onnx", save_as_external_data=True)
    keywords = {"feeds": FEEDS, "quality": "features", "verify": False, "cache": False}
    fnopt.optimize(path, passes="standard,tune,standard", **keywords).save(fast := tmp_path / "fast.onnx")
    assert "MatMulIntegerToFloat" in operators(onnx.load(fast).graph)
    assert cosine(run(str(fast), FEEDS[0]), run(str(path), FEEDS[0])) > 0.99


def test_a_run_leaves_no_weights_behind_and_no_trials_in_the_metrics(monkeypatch):
    def counts():
        calls = metric("fnopt_host_kernel_calls_total", operator="ai.fnopt.tune.Tap")
        return calls, metric("fnopt_compile_duration_seconds_count", outcome="built")

    prefer(monkeypatch, "int8, blocks of 64")
    before = counts()
    assert set(forms(tune(perceptron(64), FEEDS, verify=False))) == {"int8, blocks of 64"}
    assert counts() == before
    gc.collect()
    assert not any(type(each) is IntegerWeights for each in gc.get_objects())
