"""Raising the opset of models that are more than one sample of a standard operator."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import fnopt
from fnopt.runtime.ort.support import LAST_RUNNABLE_OPSET_BY_TYPE
from tests.edits.raising import check_against_the_schemas, raised
from tests.support import assert_close, assert_same_results, no_pass, operators, parse, run, sample_feed, session

NOTHING = np.float32([])


def assert_raises_well(model, *opsets, feeds=None, **keywords):
    """Alone, and through the whole job with its verification. Returns the last result of raising alone."""
    for opset in opsets:
        result = raised(model, opset, **keywords)
        assert result.opset_import[0].version == opset
        assert_same_results(result, model, feeds)
        assert_same_results(fnopt.optimize(model, opset=opset, cache=False, **keywords).to_proto(), model, feeds)
    return result


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def test_equal_names_in_two_branches():
    model = parse(
        """(float[2,3,4] x, bool c) => (float[2,3,4] y) { y = If<
        then_branch = a () => (float[2,3,4] p) { p = Softmax<axis=1>(x) },
        else_branch = b () => (float[2,3,4] p) { p = Softmax<axis=2>(x) }>(c) }""",
        11,
    )
    assert_raises_well(model, 13, 18, feeds=[{"x": counting(2, 3, 4) / 9, "c": np.array(c)} for c in (True, False)])


def test_a_loop_body_is_converted_for_the_shapes_of_every_iteration():
    model = parse(
        """(float[2,3,1] x) => (float[2,3,?] y) { n = Constant<value=int64 {2}>()  go = Constant<value=bool {1}>()
        y = Loop<body = b (int64 i, bool c, float[2,3,?] v) => (bool d, float[2,3,?] w) {
            d = Identity(c)  s = Softmax(v)  w = Concat<axis=2>(s, v) }>(n, go, x) }""",
        11,
    )
    assert_raises_well(model, 13, 17)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_softmax_keeps_its_meaning_also_on_empty_tensors(op, axis):
    model = parse(f"(float[A,B,C] x) => (float[?,?,?] y) {{ y = {op}<axis={axis}>(x) }}", 11)
    shapes = [(2, 3, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0)]
    assert_raises_well(model, 13, 21, feeds=[{"x": counting(*shape) / 9} for shape in shapes])


@pytest.mark.parametrize("shape", ["N,5", "N,5,1,1", "N,1,5"])
def test_a_softmax_over_one_axis_stays_one_node(shape):
    model = parse(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Softmax(x) }}", 9)
    assert operators(assert_raises_well(model, 13).graph) == ["Softmax"]


@pytest.mark.parametrize("op", ["Relu", "com.microsoft.Gelu"])
def test_declared_shapes_are_not_believed(op):
    model = parse(f"(float[2,3,N] x) => (float[?,?,?] y) <float[2,3,1] t> {{ t = {op}(x)  y = Softmax(t) }}", 11)
    feed = {"x": counting(2, 3, 4) / 9}
    as_deployed = ort.InferenceSession(assert_raises_well(model, 13, 18).SerializeToString())
    assert_close(as_deployed.run(None, feed), run(model, feed))


@pytest.mark.parametrize("opset", [23, 28])
def test_an_output_that_is_declared_too_long(opset):
    pool = "AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[2], strides=[3]>"
    assert_raises_well(parse(f"(float[1,1,6] x) => (float[1,1,3] y) {{ y = {pool}(x) }}", 20), opset)


@pytest.mark.parametrize("channels", ["4", "C"])
def test_group_normalization_gets_a_scale_for_each_channel(channels):
    text = f"(float[N,{channels},3] x) => (float[N,{channels},3] y) {{ y = GroupNormalization<num_groups=2>(x, s, b) }}"
    model, x = parse(text, s=np.float32([2, -1]), b=np.float32([0.5, 3])), counting(2, 4, 3) ** 2
    groups = x.reshape(2, 2, 6)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    expected = (normal * [[2], [-1]] + [[0.5], [3]]).reshape(x.shape).astype(np.float32)
    assert_close(run(fnopt.optimize(model, opset=21).to_proto(), {"x": x}), [expected])


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    "node", ["Clip<min=0.25>(u)", "Clip<min=-1.0, max=1.5>(u)", "Pad<pads=[0,1,0,2], value=2.5>(u)"]
)
def test_attributes_become_inputs_of_a_type_that_is_unknown(dtype, node):
    model = parse(f"({dtype}[N,4] x) => ({dtype}[N,?] y) {{ u = com.microsoft.Gelu(x)  v = {node}  y = Neg(v) }}", 10)
    assert_raises_well(model, 11, 14, 18, feeds=[sample_feed(model, size) for size in (3, 1)])


@pytest.mark.parametrize(
    ("opset", "dtype", "node"),
    [
        (9, np.float64, "Pad<pads=[1,0], value=2.0>(x)"),
        (9, np.float16, "Clip<min=0.5>(x)"),
        (13, np.float16, "ReduceLogSumExp(x)"),
        (18, np.int64, "ReduceLogSum(x)"),
        (19, np.float16, "QuantizeLinear(x, step)"),
    ],
)
def test_steps_that_depend_on_the_type(opset, dtype, node):
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    model = parse(f"({name}[N] x) => (y) {{ y = {node} }}", opset, step=np.float16(0.07))
    feed = {"x": np.append(np.linspace(0, 17, 4000), np.inf if "Clip" in node else 99).astype(dtype)}
    target = 28 if dtype == np.int64 else 23
    assert_close(run(raised(model, target, exact=True), feed), run(model, feed))


def test_resize_10_with_any_scales():
    model = parse("(float[H,W] x, float[2] s) => (float[?,?] y) { y = Resize(x, s) }", 10)
    pairs = list(itertools.product([0.3, 0.5, 0.6, 1, 1.2, 1.5, 3], repeat=2))
    feeds = [{"x": counting(*shape), "s": np.float32(pair)} for pair in pairs for shape in ((4, 4), (7, 10))]
    assert_raises_well(model, 11, 19, feeds=feeds)
    for scales, count in (([0.6, 1], 1), ([1, 1.5], 1), ([0.6, 1.2], 2)):
        model = parse("(float[4,4] x) => (float[?,?] y) { y = Resize(x, s) }", 10, s=np.float32(scales))
        assert operators(assert_raises_well(model, 13).graph).count("Resize") == count


def test_resize_10_with_scales_that_are_computed_from_shapes():
    model = parse(
        """(float[1,2,H,W] x) => (float[1,2,H,W] y) { p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        big = Shape(x)  small = Shape(p)  b = Cast<to=1>(big)  s = Cast<to=1>(small)  scales = Div(b, s)
        u = Resize(p, scales)  y = Add(u, x) }""",
        10,
    )
    assert_raises_well(model, 13, feeds=[{"x": counting(1, 2, 8, 12)}, {"x": counting(1, 2, 6, 4)}])
    fixed = fnopt.optimize(model, opset=13, input_shapes={"x": (1, 2, 8, 12)}, strict=True).to_proto()
    assert operators(fixed.graph) == ["MaxPool", "Resize", "Add"]


@pytest.mark.parametrize(
    "mode",
    [
        *(f'nearest_mode="{way}"' for way in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
        *('mode="linear"', 'mode="cubic"'),
    ],
)
def test_resize_with_the_coordinates_that_opset_13_dropped(mode):
    node = f'Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", {mode}>'
    text = "(float[1,1,H,W] x, {}[4] s) => (float[1,1,?,?] y) {{ y = {}(x, nothing, {}) }}"
    x = counting(1, 1, 4, 10)
    by_sizes = parse(text.format("int64", node, "nothing, s"), 11, nothing=NOTHING)
    sizes = itertools.product([1, 2, 3, 4, 7, 8, 12], [3, 5, 9, 10, 15, 20, 25])
    result = assert_raises_well(by_sizes, 13, 18, feeds=[{"x": x, "s": np.int64([1, 1, *pair])} for pair in sizes])
    assert b"tf_half_pixel" not in result.SerializeToString()
    assert (operators(result.graph) == ["Resize"]) == ("floor" in mode)
    by_scales = parse(text.format("float", node, "s"), 11, nothing=NOTHING)
    scales = itertools.product([0.5, 0.55, 0.75, 1, 1.5, 2], [0.3, 0.52, 1, 1.05, 1.8, 3])
    assert_raises_well(by_scales, 13, feeds=[{"x": x, "s": np.float32([1, 1, *pair])} for pair in scales])


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (14, "LayerNormalization<axis=-1, epsilon=1e-6>(x, g, g)"),
        (14, "LayerNormalization<unheard_of=1>(x, g)"),
        (14, "LayerNormalization(x, half)"),
        (14, "SimplifiedLayerNormalization<axis=-1, epsilon=1e-6, stash_type=1>(x, g)"),
        (9, "MeanVarianceNormalization(x)"),
        (8, "MeanVarianceNormalization(x)"),
        (8, "MeanVarianceNormalization<across_channels=1, normalize_variance=1>(x)"),
        (8, "MeanVarianceNormalization<across_channels=0, normalize_variance=0>(x)"),
        (9, "ThresholdedRelu<alpha=0.5>(x)"),
        (9, "Affine<alpha=2.0, beta=3.0>(x)"),
        (9, "Scale<scale=2.0>(x)"),
        (9, "ScaledTanh<alpha=2.0, beta=0.3>(x)"),
        (9, "ParametricSoftplus<alpha=2.0, beta=3.0>(x)"),
        (8, "ImageScaler<scale=0.5, bias=[1.0, 2.0]>(x)"),
        (9, "Crop<border=[1,2,0,1]>(x)"),
        (9, "Crop<border=[1,2,0,0], scale=[1,2]>(x)"),
        (9, "DynamicSlice(x, one, three, one)"),
    ],
)
def test_operators_that_onnx_runtime_has_in_the_default_domain(opset, node):
    tensors = {"g": (4,), "half": np.float16([1, 2, 3, 4]), "one": [1], "three": [3]}
    dtype = "float16" if "half" in node else "float"
    model = parse(f"(float[N,2,5,4] x) => ({dtype}[?,?,?,?] y) {{ t = {node}  y = Neg(t) }}", opset, **tensors)
    result = assert_raises_well(model, 17, 21, feeds=[sample_feed(model)])
    if "Simplified" not in node:
        check_against_the_schemas(result)


def test_an_unknown_operator_stays_until_an_opset_takes_its_name():
    model = parse("(float[2] x) => (float[2] y) { [own] y = Gelu<fast=1>(x) }", 13)
    assert operators(raised(model, 19).graph) == ["Gelu"]
    with pytest.raises(fnopt.ModelError, match="from opset 13 to 20: the Gelu node 'own' is not a standard operator"):
        fnopt.optimize(model, opset=20)


def with_functions(body, functions, opset=11):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    own = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]>'
    text = f"{header} main (float[2,3,4] x) => (float[?,?,?] y) {{ {body} }}"
    return parse(text + "".join(f" {own} {function}" for function in functions))


MEAN = "Mean<over>(a) => (b) { b = ReduceMean<axes: ints = @over>(a) }"
OUTER = "Outer<along>(a) => (b) { m = local.Mean<over: ints = @along>(a)  b = Softmax(m) }"


def test_functions_stay_if_their_conversion_does_not_depend_on_their_calls():
    model = with_functions("y = local.F(x)", ["F(a) => (b) { b = ReduceMean<axes=[1]>(a) }"], 17)
    (function,) = assert_raises_well(model, 18).functions
    assert function.opset_import[0].version == 18


def test_other_functions_are_inlined():
    model = with_functions("m = local.Mean<over=[0]>(x)  y = local.Outer<along=[2]>(m)", [MEAN, OUTER])
    assert not assert_raises_well(model, 18).functions


def test_a_call_that_is_a_control_node_stays_a_call():
    model = with_functions("m = local.Mean<over=[0]>(x)  [call] y = local.Outer<along=[2]>(m)", [MEAN, OUTER])
    result = assert_raises_well(model, 13, 18, control_rets=["call"])
    assert [node.op_type for node in result.graph.node if node.name == "call"] == ["Outer"]


def test_a_function_whose_name_an_opset_takes_keeps_its_meaning():
    model = with_functions("y = local.Gelu(x)", ["Gelu(a) => (b) { b = Neg(a) }"], 18)
    model.functions[0].domain = model.graph.node[0].domain = ""
    assert_close(run(raised(model, 20), {"x": counting(2, 3, 4)}), [-counting(2, 3, 4)])


def test_a_control_node_keeps_its_name_through_its_conversion():
    model = parse("(float[2,3,4] x) => (float[2,3,4] y) { y = Neg(x)  [side] s = Softmax(x) }", 11)
    graph = fnopt.optimize(model, opset=18, control_rets=["side"]).to_proto().graph
    assert [node.op_type for node in graph.node if node.name == "side"] == ["Softmax"]


def test_metadata_and_quantization_annotations_survive():
    model = parse("(float[2,3] x) => (float[?,?] y) { [mean] t = ReduceMean<axes=[1]>(x)  y = Neg(t) }", 13, scale=())
    model.graph.node[0].doc_string = "a note"
    model.graph.node[0].metadata_props.add(key="from", value="here")
    model.graph.quantization_annotation.add(tensor_name="t").quant_parameter_tensor_names.add(key="S", value="scale")
    graph = fnopt.optimize(model, opset=18, registry=no_pass()).to_proto().graph
    assert (graph.node[0].name, graph.node[0].doc_string) == ("mean", "a note")
    assert graph.node[0].metadata_props == model.graph.node[0].metadata_props
    assert graph.quantization_annotation == model.graph.quantization_annotation
    assert "scale" in [tensor.name for tensor in graph.initializer]


@pytest.mark.parametrize(("op", "is_refused"), [("Neg", False), ("ReduceMean", True)])
def test_training_info_is_kept_unless_it_would_have_to_change(op, is_refused):
    model = parse("(float[2] x) => (float[1] y) { t = Mul(x, w)  y = ReduceMean(t) }", 17, w=(2,))
    model.training_info.add().algorithm.node.append(onnx.helper.make_node(op, ["t"], ["new"]))
    if is_refused:
        with pytest.raises(fnopt.ModelError, match="its training info has a ReduceMean node"):
            raised(model, 18)
    else:
        assert assert_raises_well(model, 18).training_info == model.training_info


@pytest.mark.parametrize("shape", ["[2,3,4,5]", "[]"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_first_broadcasting_starts_at_an_axis(axis, shape):
    x = counting(2, 3, 4, 5)
    w = counting(*x.shape[axis : axis + 2])
    text = f"(float{shape} x) => (y) {{ r = Relu(x)  y = Sub<broadcast=1, axis={axis}>(r, w) }}"
    result = raised(parse(text, 6, w=w), 13)
    assert_close(run(result, {"x": x}), [x - w.reshape(w.shape + (1,) * (2 - axis))])
    assert (operators(result.graph) == ["Relu", "Unsqueeze", "Sub"][:: 1 + (axis == 2)]) == (shape != "[]")


X = counting(2, 3, 3) - 7


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (6, "y = PRelu(x, w)", np.where(X < 0, X * np.float32([[1], [2], [3]]), X)),
        (1, "y = Tile(x, two, one)", np.tile(X, (1, 2, 1))),
        (1, "n = Abs(two)  a = Abs(one)  y = Tile(x, n, a)", np.tile(X, (1, 2, 1))),
        (1, "n = Abs(parts)  z, y = Split<axis=1>(x, n)", X[:, 1:]),
        (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "y = GlobalLpPool<p=1.5>(x)", (np.abs(X) ** 1.5).sum(2, keepdims=True) ** (1 / 1.5)),
    ],
)
def test_the_oldest_operators_follow_their_specifications(opset, node, expected):
    tensors = {"w": np.float32([1, 2, 3]), "one": np.float32(1), "two": np.float32(2), "parts": np.float32([1, 2])}
    result = raised(parse(f"(float[2,3,3] x) => (y) {{ {node} }}", opset, **tensors), 13)
    assert_close(run(result, {"x": X}), [expected])


def test_the_first_dropout_can_be_in_training_mode():
    model = parse("(float[400] x) => (float[400] y) { y = Dropout<is_test=0>(x) }", 6)
    assert set(run(raised(model, 12), {"x": np.ones(400, np.float32)})[0]) == {0, 2}
    with pytest.raises(fnopt.ModelError, match="Dropout node 'y' is in training mode, which only opset 12 has again"):
        raised(model, 11)


def test_scan_8_with_lengths_directions_and_captured_values():
    model = parse(
        """(float[3,2] s, float[3,4,2] x) => (float[3,2] y, float[3,4,2] z) { k = Neg(w)
        y, z = Scan<num_scan_inputs=1, directions=[1], body = b (float[2] p, float[2] q) => (float[2] t, float[2] u) {
            t = Add(p, q)  u = Mul(t, k) }>(n, s, x) }""",
        8,
        w=(2,),
        n=[2, 4, 1],
    )
    assert_raises_well(model, 9, 21)
    untyped = onnx.ModelProto.FromString(model.SerializeToString())
    body = next(attribute.g for attribute in untyped.graph.node[1].attribute if attribute.name == "body")
    for value in (*body.input, *body.output):
        value.ClearField("type")
    feed = sample_feed(model)
    assert_close(run(raised(untyped, 9), feed)[1][:, :1], run(model, feed)[1][:, :1])
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.int64([0, 0, 0]), "n"))
    feed = {"s": counting(3, 2), "x": counting(3, 4, 2)}
    assert_close(run(raised(model, 9), feed), [feed["s"], feed["x"] * 0])


def test_a_mask_with_one_column_goes_on_being_broadcast():
    text = "(float[1,1,3,2] x, float[3,{}] mask) => (y) {{ y = Attention(x, x, x, mask) }}"
    x = counting(1, 1, 3, 2) / 4
    expected = run(parse(text.format(3), 23), {"x": x, "mask": np.zeros((3, 3), np.float32)})
    result = raised(parse(text.format(1), 23), 24)
    assert_close(run(result, {"x": x, "mask": np.zeros((3, 1), np.float32)}), expected)


@pytest.mark.parametrize(("op", "dtype"), LAST_RUNNABLE_OPSET_BY_TYPE)
def test_the_opset_stops_where_onnx_runtime_loses_a_kernel_for_the_type(op, dtype):
    def model(name):
        node = "PRelu(x, x)" if op == "PRelu" else f"{op}(x)"
        return parse(f"({name}[2,2,2,2] x, {dtype.name.lower()}[2] other) => (y) {{ y = {node} }}", last)

    last = LAST_RUNNABLE_OPSET_BY_TYPE[op, dtype]
    limited = model(dtype.name.lower())
    assert_same_results(raised(limited, 23), limited, [sample_feed(limited)])
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session(raised(limited, 23, exact=True))
    assert raised(model("float"), 23).opset_import[0].version == 23


@pytest.mark.parametrize("node", ["Pad(x)", "TopK(x)", "Slice<starts=[0], ends=[1], sideways=1>(x)", "Upsample(x)"])
def test_a_node_that_is_not_valid_gets_a_plain_error(node):
    with pytest.raises(fnopt.ModelError, match=r"cannot be raised from opset 7 to 13: the \w+ node 'y' "):
        fnopt.optimize(parse(f"(float[2] x) => (float[2] y) {{ y = {node} }}", 7), opset=13)


def test_the_default_domain_may_go_by_its_long_name():
    model = parse("(float[2,3] x) => (float[?,?] y) { y = ReduceMean<axes=[1]>(x) }", 13)
    original = onnx.ModelProto.FromString(model.SerializeToString())
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    result = raised(model, 18)
    assert [each.version for each in result.opset_import if each.domain in ("", "ai.onnx")] == [18]
    assert_same_results(result, original)


def test_a_converted_node_keeps_its_sharding():
    model = parse("(float[2,3] x) => (float[?,?] y) { y = ReduceMean<axes=[1]>(x) }", 13, 11)
    model.configuration.add(name="pair", num_devices=2)
    sharding = model.graph.node[0].device_configurations.add(configuration_id="pair")
    sharding.sharding_spec.extend(onnx.ShardingSpecProto(tensor_name=name, device=[0, 1]) for name in "xy")
    assert list(raised(model, 18).graph.node[0].device_configurations) == [sharding]


def test_a_function_of_an_older_opset_than_the_model_is_raised_from_its_own():
    model = with_functions("y = local.F(x)", ["F(a) => (b) { b = Softmax(a) }"])
    expected = run(model, {"x": counting(2, 3, 4)})
    model.opset_import[0].version = 13
    assert_close(run(raised(model, 18), {"x": counting(2, 3, 4)}), expected)


def test_calls_that_stay_and_differ_in_an_attribute_get_functions_of_their_own():
    body = "[a] m = local.Mean<over=[0]>(x)  [b] n = local.Outer<along=[2]>(x)  [c] o = local.Mean<over=[0]>(n)"
    model = with_functions(f"{body}  y = Add(m, o)", [MEAN, OUTER])
    result = assert_raises_well(model, 18, control_rets=["a", "b", "c"])
    assert sorted(function.name for function in result.functions) == ["Mean", "Mean_1", "Outer"]
