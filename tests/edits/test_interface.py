"""The edits of a model's inputs and outputs: sizes, cuts, constants and names."""

import json

import numpy as np
import onnx
import pytest

import fnopt
from tests.support import assert_close, cli, operators, parse, run, sample_feed

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DETECTOR = """(float[1,2,4,4] image, float[1,2] scale) => (float[1,16,2] boxes) {
    c = Conv(image, w)  r = Reshape(c, rows)  raw = Transpose<perm=[0,2,1]>(r)  boxes = Div(raw, scale) }"""
VOICE = """(float[N,T] audio, int64 rate) => (float[N,1] y) { is_wide = Equal(rate, wide)
    y = If<then_branch = t () => (float[N,1] p) { p = MatMul(audio, w16) },
           else_branch = e () => (float[N,1] q) { q = MatMul(audio, w8) }>(is_wide) }"""


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def detector():
    return parse(DETECTOR, w=(2, 2, 1, 1), rows=[1, 2, 16])


def edited(model, *flags):
    """Edit a model with the command, and check that `verify` accepts the result under the same flags."""
    onnx.save(model, "m.onnx")
    done = cli("optimize", "m.onnx", "-o", "o.onnx", "--json", *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["verification"]["outcome"] == "verified"
    assert cli("verify", "m.onnx", "o.onnx", *flags).returncode == 0
    onnx.checker.check_model(result := onnx.load("o.onnx"), full_check=True)
    return result


def interface(model):
    info = fnopt.inspect(model)
    return [{each.name: each.shape for each in side} for side in (info.inputs, info.outputs)]


def test_convolutions_take_another_resolution():
    text = "(float[1,2,64,64] x) => (float[1,4,32,32] y) { c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  y = Relu(c) }"
    model, x = parse(text, w=(4, 2, 3, 3)), np.random.default_rng(0).normal(size=(1, 2, 32, 32)).astype(np.float32)
    expected = run(model, {"x": np.pad(x, [(0, 0), (0, 0), (0, 32), (0, 32)])})[0][..., :16, :16]
    assert_close(run(result := edited(model, "--input-shape", "x:1,2,32,32"), {"x": x}), [expected])
    assert interface(result)[1] == {"y": [1, 4, 16, 16]}
    dynamic = fnopt.optimize(model, input_shapes={"x": [1, 2, "height", "width"]}).to_proto()
    assert_close(run(dynamic, {"x": x}), [expected])


@pytest.mark.parametrize("shape", [[1, 2, 8, 8], [1, 2, "height", 4]])
def test_a_size_that_is_built_into_a_node_cannot_change(shape):
    with pytest.raises(fnopt.UsageError, match="Reshape node 'r'"):
        fnopt.optimize(detector(), input_shapes={"image": shape})


def test_a_cut_drops_the_input_that_it_leaves_unread():
    result = edited(model := detector(), "--outputs", "raw", "--drop-unused-inputs")
    assert interface(result) == [{"image": [1, 2, 4, 4]}, {"raw": [1, 16, 2]}]
    feed = sample_feed(result)
    assert_close(run(result, feed), run(model, feed | {"scale": np.ones((1, 2), np.float32)}))


def test_a_model_starts_at_an_inner_tensor():
    result = edited(detector(), "--start-at", "raw")
    assert interface(result)[0] == {"raw": [1, 16, 2], "scale": [1, 2]}
    feed = sample_feed(result)
    assert_close(run(result, feed), [feed["raw"] / feed["scale"]])


def test_a_cut_behind_an_operator_of_the_runtime_has_a_type():
    text = "(float[N,4] x) => (float[N,4] y) { g = com.microsoft.Gelu(x)  h = Relu(g)  y = Neg(h) }"
    assert interface(edited(parse(text, 13), "--outputs", "h"))[1] == {"h": ["N", 4]}


@pytest.mark.parametrize("keyword", ["outputs", "start_at"])
def test_a_cut_behind_an_unknown_operator_needs_a_type(keyword):
    model = parse("(float[N] x) => (float[N] y) { g = local.Unknown(x)  y = local.Unknown(g) }")
    with pytest.raises(fnopt.UsageError, match="as in g:float32"):
        fnopt.optimize(model, **{keyword: ["g"]})
    graph = fnopt.optimize(model, **{keyword: ["g:float16"]}).to_proto().graph
    (cut,) = graph.output if keyword == "outputs" else graph.input
    assert (cut.name, cut.type.tensor_type.elem_type) == ("g", onnx.TensorProto.FLOAT16)


def test_a_constant_input_takes_its_branch():
    model = parse(VOICE, wide=16000, w16=(16, 1), w8=(8, 1))
    result = edited(model, "--set-input", "rate=8000")
    assert (operators(result.graph), len(result.graph.initializer)) == (["MatMul"], 1)
    feed = {"audio": np.ones((2, 8), np.float32)}
    assert_close(run(result, feed), run(model, feed | {"rate": np.array(8000)}))


@pytest.mark.parametrize("value", ["2", "[[2, 2]]", "scale.npy"])
def test_a_constant_is_a_number_a_list_or_a_file(value):
    np.save("scale.npy", np.full((1, 2), 2.0))
    feed = sample_feed(result := edited(model := detector(), "--set-input", f"scale={value}"))
    assert_close(run(result, feed), run(model, feed | {"scale": np.full((1, 2), 2, np.float32)}))


def test_names_swap_and_push_an_inner_tensor_aside():
    result = edited(model := detector(), "--rename", "image=scale", "--rename", "scale=image", "--rename", "boxes=raw")
    assert interface(result) == [{"scale": [1, 2, 4, 4], "image": [1, 2]}, {"raw": [1, 16, 2]}]
    feed = sample_feed(model)
    assert_close(run(result, {"scale": feed["image"], "image": feed["scale"]}), run(model, feed))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"start_at": ["rav"]}, "no tensor 'rav'.*'raw'"),
        ({"start_at": ["c", "raw"]}, "no output depends on 'c'"),
        ({"set_inputs": {"scales": 1}}, "no input 'scales'; its inputs are 'scale', 'image'"),
        ({"set_inputs": {"scale": [1, 2, 3]}}, r"has the shape \[1,2\], not \[3\]"),
        ({"set_inputs": {"scale": 1e99}}, "cannot hold"),
        ({"set_inputs": {"scale": "large"}}, "is no number"),
        ({"rename": {"raw": "y"}}, "no input or output 'raw' to rename; it has 'image', 'scale', 'boxes'"),
        ({"rename": {"image": "boxes"}}, "would be called 'boxes'"),
        ({"rename": ["image"]}, "must be a dict"),
    ],
)
def test_a_wrong_edit_names_its_cause(keywords, message):
    with pytest.raises(fnopt.UsageError, match=message):
        fnopt.optimize(detector(), **keywords)


def test_the_cache_tells_edits_apart():
    onnx.save(detector(), "m.onnx")
    results = [fnopt.optimize("m.onnx", set_inputs={"scale": np.full((1, 2), each)}) for each in (2, 4, 2)]
    assert [each.report.cached for each in results] == [False, False, True]
    feed = sample_feed(results[0].to_proto())
    assert_close(run(results[0].to_proto(), feed)[0], 2 * run(results[1].to_proto(), feed)[0])
