import numpy as np
import onnx
import pytest

import fnopt
from tests.support import assert_becomes, operators, parse, run

MODEL = """(float[batch,3,width] x, float[batch,1,1] z) => (float[batch,flat] y, int64[3] s) {
    sum = Add(x, z)  s = Shape(sum)  y = Flatten(sum) }"""


def shapes(values):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values
    }


@pytest.mark.parametrize("pass_name", ["standard", "none"])
@pytest.mark.parametrize(
    "keywords",
    [{"input_shapes": {"x": (2, 3, 5), "z": [2, None, -1]}}, {"dims": {"batch": 2, "width": np.int64(5)}}],
)
def test_fixed_sizes_reach_the_outputs_whichever_pass_follows(keywords, pass_name):
    registry = fnopt.PassRegistry()
    registry.load(pass_name)
    graph = fnopt.optimize(parse(MODEL), registry=registry, **keywords).to_proto().graph
    assert shapes([*graph.input, *graph.output]) == {"x": [2, 3, 5], "z": [2, 1, 1], "y": [2, 15], "s": [3]}
    assert ("Shape" in operators(graph)) == (pass_name == "none")


def test_what_is_not_fixed_stays_dynamic():
    graph = fnopt.optimize(parse(MODEL), dims={"width": 5}).to_proto().graph
    assert shapes(graph.output)["y"] == ["batch", 15]


def test_outputs_are_kept_and_exposed_with_their_types():
    optimized = fnopt.optimize(parse(MODEL), outputs=["sum", "s"]).to_proto()
    onnx.checker.check_model(optimized, full_check=True)
    assert operators(optimized.graph) == ["Add", "Shape"]
    total, shape = run(optimized, {"x": np.ones((1, 3, 2), np.float32), "z": np.ones((1, 1, 1), np.float32)})
    assert (total.sum(), shape.tolist()) == (12, [1, 3, 2])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input_shapes": {"w": [1]}}, "no input 'w'; its inputs are 'x', 'z'"),
        ({"input_shapes": {"": [1]}}, "which input"),
        ({"input_shapes": {"x": [1, 3]}}, r"\[batch,3,width\]"),
        ({"input_shapes": {"x": [1.5, 3, 5]}}, "1.5 is no size"),
        ({"input_shapes": {"x": "1,3,5"}}, "list of sizes"),
        ({"dims": {"height": 1}}, "'height'; the named ones are 'batch', 'width'"),
        ({"dims": {"batch": -1}}, "cannot have the size"),
        ({"outputs": ["summ"]}, "no tensor 'summ'; its outputs are 'y', 's'.*'sum'"),
        ({"outputs": []}, "empty"),
        ({"opset": 10}, "opset 18 can be set to one from 11 to"),
    ],
)
def test_a_wrong_request_gets_the_right_choices(keywords, message):
    with pytest.raises(fnopt.UsageError, match=message):
        fnopt.optimize(parse(MODEL), **keywords)


DEFAULT = "(float[2] x, float[2] k) => (float[2] y) { t = Sqrt(k)  y = Sub(x, t) }"


def test_defaults_can_be_frozen_and_the_report_says_so():
    model = parse(DEFAULT, k=(2,))
    assert "--freeze-defaults" in fnopt.optimize(model).report.notes[0]
    assert len(assert_becomes(model, "Sub", freeze_defaults=True).graph.input) == 1


@pytest.mark.parametrize("opset", [None, 13])
def test_before_ir_version_4_listed_initializers_are_constants(opset):
    assert len(assert_becomes(parse(DEFAULT, 8, 3, k=(2,)), "Sub", opset=opset).graph.input) == 1


def test_the_opset_stops_where_onnx_runtime_would_stop_running_the_model():
    model = parse("(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
    result = fnopt.optimize(model, opset=23)
    assert result.report.after.opset == 21
    assert "RandomNormalLike" in result.report.notes[0]
    assert run(result.to_proto(), {"x": np.ones(2, np.float32)})[0].shape == (2,)
    report = fnopt.optimize(model, opset=23, exact_opset=True).report
    assert (report.after.opset, report.verification.outcome) == (23, "not_verifiable")
