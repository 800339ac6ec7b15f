import numpy as np
import pytest

from tests.support import (
    assert_becomes,
    assert_same_results,
    assert_stays,
    operators,
    optimize_unverified,
    parse,
    sample_feed,
)

f32 = np.float32
LOWEST = np.finfo(f32).min
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "root2": 2**0.5, "eps": 1e-3}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
CONSTANTS = {name: f32(number) for name, number in NUMBERS.items()}


def of_x(body, opset=24, **constants):
    return parse(f"(float[N,2,4] x) => (float[N,2,4] y) {{ {body} }}", opset, **CONSTANTS | constants)


ERF = "a = Div(x, root2)  b = Erf(a)  c = Add(b, one)"
TANH = "p = Pow(x, three)  q = Mul(p, cubic)  r = Add(x, q)  a = Mul(r, slope)  b = Tanh(a)  c = Add(b, one)"


@pytest.mark.parametrize("gate", [ERF, TANH])
@pytest.mark.parametrize(
    "product", ["d = Mul(x, c)  y = Mul(d, half)", "d = Mul(x, half)  y = Mul(c, d)", "d = Mul(half, c)  y = Mul(x, d)"]
)
def test_gelu(gate, product):
    assert_becomes(of_x(f"{gate}  {product}"), "Gelu")


@pytest.mark.parametrize(
    ("gate", "changed"), [(ERF, {"root2": f32(1.414)}), (TANH, {"cubic": f32(0.0447)}), (ERF, {"one": f32(2)})]
)
def test_nearly_gelu_stays(gate, changed):
    assert_stays(of_x(f"{gate}  d = Mul(x, c)  y = Mul(d, half)", **changed))


RAMP = "a = Add(x, three)  b = Clip(a, zero, six)"


def test_the_report_names_the_opset_that_would_pay():
    model = of_x(f"{RAMP}  c = Mul(x, b)  y = Div(c, six)", opset=13)
    assert_stays(model)
    assert optimize_unverified(model).report.notes == [
        "With --opset 14, groups of nodes would become standard operators: 1 HardSwish."
    ]
    assert_becomes(model, "HardSwish", opset=14)


@pytest.mark.parametrize(
    "body",
    [
        f"{ERF}  d = Mul(x, c)  y = Mul(d, half)",
        "b = Sigmoid(x)  y = Mul(x, b)",
        "a = Div(x, three)  b = Sigmoid(a)  y = Mul(x, b)",
        f"{RAMP}  c = Div(b, six)  y = Mul(x, c)",  # it becomes x * HardSigmoid(x), which is as fast as HardSwish
    ],
)
def test_the_report_names_no_opset_for_a_fusion_that_gains_no_time(body):
    assert optimize_unverified(of_x(body, opset=13)).report.notes == []


SHIFTED = "m = ReduceMax(x, last)  s = Sub(x, m)  e = Exp(s)"
AXES = {"last": np.int64([-1]), "middle": np.int64([1])}


def test_softmax_and_log_softmax():
    assert_becomes(of_x(f"{SHIFTED}  t = ReduceSum(e, last)  y = Div(e, t)", **AXES), "Softmax")
    assert_becomes(of_x(f"{SHIFTED}  t = ReduceSum(e, last)  l = Log(t)  y = Sub(s, l)", **AXES), "LogSoftmax")
    assert_stays(of_x(f"{SHIFTED}  t = ReduceSum(e, middle)  y = Div(e, t)", **AXES))
    assert_stays(of_x(f"{SHIFTED}  t = ReduceSum(e, last)  l = Log(t)  y = Sub(x, l)", **AXES))
    assert_stays(
        of_x("e = Exp(x)  t = ReduceSum(e, last)  y = Div(e, t)", **AXES)
    )  # it overflows where Softmax does not


def test_log_softmax_in_float64_stays_as_onnx_runtime_would_turn_nan_into_numbers():
    body = f"{SHIFTED}  t = ReduceSum(e, last)  l = Log(t)  y = Sub(s, l)"
    assert_stays(parse(f"(double[N,2,4] x) => (double[N,2,4] y) {{ {body} }}", last=AXES["last"]))


def test_hard_swish_and_hard_sigmoid():
    assert_becomes(of_x(f"{RAMP}  c = Mul(x, b)  y = Div(c, six)"), "HardSwish")
    assert_becomes(of_x("a = HardSigmoid<alpha=0.16666667>(x)  y = Mul(a, x)"), "HardSwish")
    assert_becomes(of_x(f"{RAMP}  y = Div(b, six)"), "HardSigmoid")
    assert_stays(of_x("a = HardSigmoid(x)  y = Mul(a, x)"))


def test_swish_only_at_the_opset_at_which_onnx_runtime_runs_it():
    body = "a = Div(x, three)  b = Sigmoid(a)  y = Mul(x, b)"
    assert_becomes(of_x(body), "Swish")
    assert_stays(of_x(body, opset=25))


@pytest.mark.parametrize("gate", ["b = Sigmoid(x)", "a = Mul(x, three)  b = Sigmoid(a)"])
def test_no_swish_where_onnx_runtime_has_a_faster_fusion(gate):
    assert_stays(of_x(f"{gate}  y = Mul(x, b)"))


RMS = "p = Pow({0}, two)  v = ReduceMean(p, axes)  e = Add(v, eps)  r = Sqrt(e)  n = Div({0}, r)"
LAYER_NORM = f"m = ReduceMean(x, axes)  d = Sub(x, m)  {RMS.format('d')}  s = Mul(n, g)  y = Add(s, b)"


@pytest.mark.parametrize(("axes", "shape"), [([-1], (4,)), ([1, 2], (2, 4)), ([2], (1, 1, 4))])
def test_layer_norm(axes, shape):
    assert_becomes(of_x(LAYER_NORM, axes=axes, g=shape, b=shape), "LayerNormalization")


def test_a_gain_that_varies_outside_the_normalized_axes_is_applied_after():
    assert_becomes(of_x(LAYER_NORM, axes=[2], g=(2, 1), b=(4,)), "LayerNormalization Mul Add")


def test_normalizing_an_inner_axis_stays():
    assert_stays(of_x(LAYER_NORM, axes=[1], g=(2, 1), b=(2, 1)))


def test_rms_norm():
    assert_becomes(of_x(f"{RMS.format('x')}  y = Mul(g, n)", axes=[-1], g=(4,)), "RMSNormalization")


def rotary(second_half, opset=23):
    text = f"""(float[B,2,3,8] x, float[1,1,3,4] t, float[1,1,3,4] u) => (float[B,2,3,8] y) {{
        angles = Concat<axis=-1>(t, {second_half})  c = Cos(angles)  s = Sin(angles)
        low = Slice(x, zero, four, last)  high = Slice(x, four, eight, last)  n = Neg(high)  r = Concat<axis=-1>(n, low)
        a = Mul(x, c)  b = Mul(r, s)  y = Add(a, b) }}"""
    return parse(text, opset, zero=[0], four=[4], eight=[8], last=[3])


@pytest.mark.parametrize(("second_half", "count"), [("t", 1), ("u", 0)])
def test_rotary_embedding_needs_tables_whose_halves_are_equal(second_half, count):
    model = rotary(second_half)
    optimized = optimize_unverified(model).to_proto()
    assert operators(optimized.graph).count("RotaryEmbedding") == count
    assert_same_results(optimized, model)


def attention(
    mask="float[1,1,1,4] mask", masking="m = Identity(mask)", guard="p = Identity(w)", batch="B", **constants
):
    heads = " ".join(f"{n}0 = MatMul(x, w{n})  {n}1 = Reshape({n}0, heads)" for n in "qkv")
    text = f"""(float[{batch},4,8] x, {mask}) => (float[?,4,8] y) {{ {heads}
        q = Transpose<perm=[0,2,1,3]>(q1)  k = Transpose<perm=[0,2,3,1]>(k1)  v = Transpose<perm=[0,2,1,3]>(v1)
        s = MatMul(q, k)  t = Div(s, three)  {masking}  u = Add(t, m)  w = Softmax(u)  {guard}  o = MatMul(p, v)
        r = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(r, merged) }}"""
    weights = {f"w{n}": (8, 8) for n in "qkv"}
    return parse(text, 23, heads=[0, 0, 2, 4], merged=[0, 0, 8], **weights, **CONSTANTS | constants)


def fused(model, feeds=None, **keywords):
    optimized = optimize_unverified(model, **keywords).to_proto()
    assert_same_results(optimized, model, feeds)
    return operators(optimized.graph)


@pytest.mark.parametrize(
    "row",
    [
        [0, 0, LOWEST, LOWEST],
        [LOWEST] * 4,
        [-np.inf] * 4,
        [LOWEST, -np.inf, LOWEST, -np.inf],
        [LOWEST, np.nextafter(LOWEST, f32(0))] * 2,
    ],
)
def test_attention_gives_what_adding_the_mask_gave_also_for_fully_masked_rows(row):
    model = attention(batch=2)
    feed = sample_feed(model) | {"mask": f32(row).reshape(1, 1, 1, 4)}
    left = fused(model, [feed])
    assert "Attention" in left
    assert not {"Softmax", "Transpose", "Reshape", "If"} & set(left)


def test_two_masks_whose_sum_is_minus_infinity_still_give_nan():
    model = attention("bool[4,4] mask", "c = Where(mask, zero, low)  m = Add(c, c)", batch=2, low=LOWEST)
    assert "Attention" in fused(model, [sample_feed(model) | {"mask": np.tri(4, k=-1, dtype=bool)}])


def test_attention_is_guarded_where_the_batch_may_be_empty():
    assert {"Attention", "If"} <= set(fused(attention()))
    assert "If" not in fused(attention(), [sample_feed(attention())], options={"nonempty": True})


def test_attention_stays_where_the_mask_may_widen_the_batch():
    model = attention(mask="float[B,1,1,4] mask")
    assert "Attention" not in fused(model)
    assert "trust_names" in optimize_unverified(model).report.notes[0]
    assert "Attention" in fused(model, options={"trust_names": True})


def test_the_nan_guard_of_pytorch_fuses():
    model = attention(
        "bool[4,4] mask", "m = Where(mask, zero, low)", "n = IsNaN(w)  p = Where(n, zero, w)", 2, low=f32(-np.inf)
    )
    mask = np.tril(np.ones((4, 4), bool), -1)
    left = fused(model, [sample_feed(model, special=special) | {"mask": mask} for special in (False, True)])
    assert "Attention" in left
    assert "IsNaN" not in left


def test_the_nan_guard_stays_where_the_mask_may_bring_nan():
    assert "Attention" not in fused(attention(guard="n = IsNaN(w)  p = Where(n, zero, w)", batch=2))
