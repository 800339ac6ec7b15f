"""What a result offers the tool that reads it next: shapes, names, and quantizers in their places."""

import numpy as np
import onnx
import pytest

import fnopt
from tests.support import assert_becomes, assert_stays, cli, operators, optimize_unverified, parse

GRID = """(float[1,1,H,W] x) => (float[1,1,H,W] y) { s = Shape(x)  n = Gather(s, three)  r = Range(zero, n, one)
    f = Cast<to=1>(r)  e = Expand(f, s)  t = Transpose<perm=[0,1,3,2]>(e)  g = Concat<axis=2>(e, t)
    d = Concat<axis=2>(x, x)  a = Add(d, g)  y = MaxPool<kernel_shape=[2,1], strides=[2,1]>(a) }"""
FLATTENED = "d = Shape(a)  n = Gather(d, first)  t = Concat<axis=0>(n, rest)  y = Reshape(a, t)"


def notes(model):
    shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
    return {name: [dim.dim_param or dim.dim_value for dim in dims] for name, dims in shapes.items()}


def test_every_tensor_is_declared():
    text = """(float[B,n,4] x) => (float[B,?,4] y) { q = MatMul(x, w)  k = MatMul(x, v)  c = Concat<axis=1>(q, k, x)
        y = Tanh(c) }"""
    optimized = fnopt.optimize(model := parse(text, w=(4, 4), v=(4, 4))).to_proto()
    assert notes(optimized).keys() == {name for node in optimized.graph.node for name in node.output} - {"y"}
    assert notes(optimized)["c"] == ["B", "3*n", 4]
    assert not fnopt.optimize(model, options={"value_info": False}).to_proto().graph.value_info


def test_a_false_note_of_the_source_is_not_passed_on():
    model = parse("(float[N] x) => (float[?] y) <float[7] c> { c = Concat<axis=0>(x, x)  y = Tanh(c) }")
    assert notes(optimize_unverified(model).to_proto()) == {"c": ["2*N"]}


def test_the_note_on_an_unknown_operator_stays_and_is_trusted_on_request():
    text = f"(float[1,2,3] x) => (float[1,6] y) <float[1,2,3] a> {{ a = local.Deform(x)  {FLATTENED} }}"
    plain = fnopt.optimize(model := parse(text, first=[0], rest=[-1])).to_proto()
    assert notes(plain)["a"] == [1, 2, 3] and "Shape" in operators(plain.graph)
    trusting = fnopt.optimize(model, options={"trust_value_info": True}).to_proto()
    assert "Shape" not in operators(trusting.graph)


def test_sizes_are_known_behind_a_quantized_operator_of_the_runtime():
    text = f"(uint8[1,2,3] x) => (uint8[1,6] y) {{ a = com.microsoft.QLinearAdd(x, s, z, x, s, z, s, z)  {FLATTENED} }}"
    model = parse(text, first=[0], rest=[-1], s=np.float32(0.1), z=np.uint8(3))
    assert "Shape" not in operators(fnopt.optimize(model).to_proto().graph)


@pytest.mark.parametrize(("growth", "folds"), [(0, False), ("1MB", True)])
def test_max_growth_lets_a_grid_become_a_constant(growth, folds):
    model, shapes = parse(GRID, zero=0, one=1, three=3), {"x": [1, 1, 80, 80]}
    optimized = fnopt.optimize(model, input_shapes=shapes, options={"max_growth": growth}).to_proto()
    assert ("Expand" not in operators(optimized.graph)) == folds


def test_a_wrong_max_growth_is_refused():
    with pytest.raises(fnopt.UsageError, match="max_growth"):
        fnopt.optimize(parse(GRID, zero=0, one=1, three=3), options={"max_growth": "much"})


def test_a_new_node_has_a_name_and_a_fused_one_that_of_its_main_node():
    text = """(float[N,4] x) => (float[N,4] y, float[N,4] z) { [dense] m = MatMul(x, w)  [bias] a = Add(m, b)
        [first] y = Relu(a)  [second] z = Relu(a) }"""
    names = {
        node.op_type: node.name
        for node in assert_becomes(parse(text, w=(4, 4), b=(4,)), "Gemm Relu Identity").graph.node
    }
    assert (names["Gemm"], names["Relu"]) == ("dense", "first") and names["Identity"]


def test_each_reader_keeps_its_own_quantizers():
    text = """(float[1,2,4,4] x) => (float[1,2,4,4] y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        q2 = QuantizeLinear(x, s, z)  d2 = DequantizeLinear(q2, s, z)
        wq = QuantizeLinear(w, s, z)  wd = DequantizeLinear(wq, s, z)  c = Conv(d, wd)  y = Add(c, d2) }"""
    model = parse(text, s=np.float32(0.05), z=np.int8(0), w=(2, 2, 1, 1))
    assert_stays(model, [{"x": np.ones((1, 2, 4, 4), np.float32)}])


def test_explain_says_why_nodes_were_not_fused_and_what_would_allow_it(tmp_path):
    text = """(float[1,2,4,4] x, float[2,2,1,1] w) => (float[1,2,4,4] y) { c = Conv(x, w)
        [norm] y = BatchNormalization(c, p, p, p, p) }"""
    onnx.save(model := parse(text, w=(2, 2, 1, 1), p=(2,)), tmp_path / "m.onnx")
    (miss,) = fnopt.optimize(model).report.near_misses
    assert (miss.rule, miss.node, miss.remedy) == ("fold_into_layer", "norm", "--freeze-defaults")
    shown = cli("optimize", tmp_path / "m.onnx", "-o", tmp_path / "o.onnx", "--explain").stdout
    assert "its weights are not constants" in shown
    frozen = fnopt.optimize(model, freeze_defaults=True)
    assert not frozen.report.near_misses and operators(frozen.to_proto().graph) == ["Conv"]
