"""The interpreter against ONNX Runtime, where ONNX's node tests do not reach: old opsets, and random attributes."""

import math
import random

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.graph.operators import RANDOM
from fnopt.kernels import find_kernel
from tests.node_cases import feed_and_results, node_cases
from tests.passes.standard.fuzz.graphs import random_graph
from tests.passes.standard.fuzz.test_random_graphs import accepted_feeds
from tests.support import assert_close, no_pass, operators, optimize_unverified, parse, run, sample_feed


def at_earlier_opsets(case):
    """A one-node case under each older version of its operator."""
    (node,) = case.model.graph.node
    newest = case.model.opset_import[0].version
    for version in sorted(
        {
            onnx.defs.get_schema(node.op_type, v).since_version
            for v in range(7, newest)
            if onnx.defs.has(node.op_type, v)
        }
    ):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.opset_import[0].version, model.ir_version = max(version, 7), 10
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        yield model


def is_for_onnx_runtime_to_judge(model):
    """It is not where it departs from the specification."""
    return all(each.where == "onnxruntime" for each in fnopt.compile(model, verify=False, registry=no_pass()).placement)


# The older opsets have no such reduction, and ONNX Runtime leaves the epsilon out of this normalization.
NOT_AT_OLD_OPSETS = ("test_scatter_elements_mean", "test_scatternd_mean", "test_mvn_zero_variance")
INVALID_BUT_TOLERATED = {
    85: "concatenates an empty tensor of another shape",
    282: "reduces a scalar along its last axis",
    480: "concatenates an empty tensor of another shape",
}


def test_old_opsets_mean_what_they_meant():
    failures, count = {}, 0
    for case in node_cases():
        nodes, feed = case.model.graph.node, feed_and_results(case)[0]
        if (
            len(nodes) > 1
            or case.name.startswith(NOT_AT_OLD_OPSETS)
            or nodes[0].domain
            or nodes[0].op_type in RANDOM
            or not all(o.type.HasField("tensor_type") for o in case.model.graph.output)
        ):
            continue
        for model in at_earlier_opsets(case):
            try:
                expected = run(model, feed)
                if not is_for_onnx_runtime_to_judge(model):
                    continue
            except Exception:
                continue
            count += 1
            try:
                assert_close(fnopt.InterpreterExecutable(model).run(None, feed), expected)
            except Exception as error:
                failures[f"{case.name} at {model.opset_import[0].version}"] = " ".join(str(error).split())[:150]
    assert count > 500
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())


def test_random_graphs_give_what_onnx_runtime_gives():
    failures = {}
    for seed in range(600):
        builder, model, outputs = random_graph(random.Random(seed))
        if outputs and 0 in (accepted := accepted_feeds(builder, model)) and is_for_onnx_runtime_to_judge(model):
            try:
                actual = fnopt.InterpreterExecutable(model).run(None, builder.feeds[0])
                for tensor, *pair in zip(outputs, actual, accepted[0], strict=True):
                    if not tensor.is_extreme:
                        assert_close(*pair)
            except Exception as error:
                failures[seed] = " ".join(str(error).split())[:150]
    assert failures.keys() == INVALID_BUT_TOLERATED.keys(), "\n".join(
        f"{name}: {failure}" for name, failure in failures.items()
    )


def test_max_roi_pool_gives_what_onnx_runtime_gives():
    rois = np.float32([[0, 0, 0, 13, 9], [1, 3, 1, 6, 16], [1, 5, 5, 5, 5], [0, -4, 30, 2, 40]])
    model = parse(
        "(float[2,3,7,8] x) => (float[4,3,2,3] y) { y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, r) }",
        r=rois,
    )
    feed = {"x": np.random.default_rng(0).standard_normal((2, 3, 7, 8), np.float32)}
    assert_close(fnopt.InterpreterExecutable(model).run(None, feed), run(model, feed))


def test_multinomial_draws_by_the_given_probabilities():
    (draws,) = find_kernel("Multinomial", 22, {"sample_size": 20_000, "seed": 1.0})(np.log([[1.0, 3.0, 6.0]]))
    np.testing.assert_allclose(np.bincount(draws[0]) / 20_000, [0.1, 0.3, 0.6], atol=0.01)


def test_erf_is_within_a_few_ulps():
    x = np.concatenate([np.linspace(-6, 6, 100_001), np.logspace(-30, 0, 1000), [np.inf, -np.inf]]).astype(np.float32)
    (result,) = find_kernel("Erf", 13, {})(x)
    np.testing.assert_allclose(result, [math.erf(number) for number in x], rtol=1e-6)


@pytest.mark.parametrize("depth", [1, 258, 259, 3000])
def test_integer_products_are_exact_at_the_extremes(depth):
    a, b = np.full((2, depth), 255, np.uint8), np.full((depth, 3), -128, np.int8)
    (result,) = find_kernel("MatMulInteger", 10, {})(a, b, np.array(0, np.uint8), np.array(127, np.int8))
    np.testing.assert_array_equal(result, np.full((2, 3), -255 * 255 * depth, np.int32), strict=True)


def test_an_infinity_spoils_its_whole_row_of_a_log_softmax():
    with np.errstate(all="ignore"):
        (result,) = find_kernel("LogSoftmax", 13, {})(np.float32([[1, np.inf, 2], [0, -np.inf, 0]]))
    np.testing.assert_allclose(result, [[np.nan] * 3, [-np.log(2), -np.inf, -np.log(2)]], rtol=1e-6)


def test_a_seeded_dropout_draws_anew_at_each_run_and_alike_at_each_level():
    model = parse('(float[99] x, bool t) => (float[99] y) { y = Dropout<seed=3>(x, "", t) }')
    feed = {"x": np.ones(99, np.float32), "t": np.array(True)}
    executables = (fnopt.compile(model, jit_level=level) for level in (0, 2))
    interpreted, compiled = ([each.run(None, feed)[0].tolist() for _ in range(2)] for each in executables)
    assert interpreted == compiled
    assert compiled[0] != compiled[1]


@pytest.mark.parametrize("opset", [18, 19])
@pytest.mark.parametrize("more", ["", ", ceil_mode=1", ", pads=[1, 0]"])
def test_a_lone_window_that_overhangs_is_averaged_as_onnx_runtime_does(opset, more):
    node = f"AveragePool<kernel_shape=[4], strides=[3], count_include_pad=1{more}>(x)"
    model = parse(f"(float[1,1,2] x) => (float[] y) {{ y = {node} }}", opset)
    assert_close(fnopt.InterpreterExecutable(model).run(None, sample_feed(model)), run(model, sample_feed(model)))


def test_a_float16_softmax_is_rounded_once():
    x = np.random.default_rng(0).normal(0, 3, (50, 200)).astype(np.float16)
    exact = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True)
    (result,) = find_kernel("Softmax", 13, {})(x)
    assert (np.abs(result - exact) <= 0.501 * np.spacing(result).astype(float)).all()


@pytest.mark.parametrize(("length", "scale", "expected"), [(10, 0.7, 7), (10, 0.9, 9), (10, 1.3, 13), (3, 0.5, 1)])
def test_a_resized_length_is_rounded_as_onnx_runtime_rounds_it(length, scale, expected):
    text = f"(float[1,1,{length}] x) => (float[?,?,?] y, int64[3] n) {{ y = Resize(x, , s) n = Shape(y) }}"
    model = parse(text, s=np.float32([1, 1, scale]))
    resized, shape = fnopt.compile(model, jit_level=0).run(None, sample_feed(model))
    assert resized.shape[2] == shape[2] == expected


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Relu<slope=2.0>(x)", "version 14 of Relu has no attribute 'slope'"),
        ("Softmax<axes=[1]>(x)", "no attribute 'axes'"),
        ("Acos<fast=1>(x)", "no attribute 'fast'"),
        ("AveragePool<kernel_shape=[1], dilations=[2]>(x)", "version 11 of AveragePool has no attribute 'dilations'"),
        ("MaxPool(x)", "lacks the attribute 'kernel_shape'"),
        ('Conv<auto_pad="SAME">(x, x)', "auto_pad is 'SAME', which is not one of 'NOTSET'"),
        ('RNN<hidden_size=1, activations=["Swish"]>(x, x, x)', "the activation 'Swish' is not implemented"),
        ('GridSample<mode="area">(x, x)', "mode is 'area'"),
    ],
)
def test_what_is_not_implemented_is_refused(node, message):
    with pytest.raises(fnopt.CompileError, match=message):
        fnopt.InterpreterExecutable(parse(f"(float[1,1,1] x) => (float[] y) {{ y = {node} }}"))


def test_what_is_not_implemented_is_not_folded():
    model = parse('() => (float[3] y) { y = Pad<mode="symmetric">(x, p) }', x=np.float32([1, 2]), p=[1, 0])
    assert operators(optimize_unverified(model).to_proto().graph) == ["Pad"]


@pytest.mark.parametrize("op", ["Split", "SplitToSequence"])
def test_parts_that_do_not_add_up_are_refused(op):
    with pytest.raises(ValueError, match="do not add up to 1"):
        find_kernel(op, 18, {}, 2)(np.ones(1), np.array([1, 2]))
