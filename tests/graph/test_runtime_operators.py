import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fnopt
from fnopt.rules import RulePass, rule
from tests.kernels.derived_shapes import assert_claims_hold, inferred
from tests.support import assert_becomes, assert_same_results, optimize_unverified, parse, run, sample_feed

MS = "com.microsoft."
X, Q = "float[B,S,16] x", "uint8[B,2,S,3] x"
TENSORS = {
    "g": (16,),
    "w": (16, 48),
    "w40": (16, 40),
    "b": (48,),
    "b40": (40,),
    "k": (4, 2, 2, 2),
    "table": (9, 16),
    "cache": (9, 4),
    "wq": np.ones((16, 48), np.uint8),
    "packed": np.ones((48, 1, 8), np.uint8),
    "rows": np.ones((9, 16), np.uint8),
    "row_scales": (9, 2),
    "byte_scales": (9, 1),
    "lstm_w": np.ones((2, 16, 12), np.uint8),
    "lstm_r": np.ones((2, 3, 12), np.uint8),
    "two_s": (2,),
    "two_z": np.zeros(2, np.uint8),
    "s": np.float32(0.5),
    "z": np.uint8(1),
    "start": np.array([0]),
    "lengths": np.array([2, 2, 2], np.int32),
    "total": np.int32(3),
}
NODES = [
    *((X, f"y = {MS}{op}(x)") for op in ("Gelu", "FastGelu", "QuickGelu", "Trilu")),
    (X, f"y = {MS}BiasGelu(x, g)"),
    (X, "y = SimplifiedLayerNormalization(x, g)"),
    (X, "y = LayerNormalization(x, g)"),
    (X, f'y, "", "", y2 = {MS}SkipLayerNormalization(x, x, g)'),
    (X, f'y, "", "", y2 = {MS}SkipSimplifiedLayerNormalization(x, x, g)'),
    (X, f"y = {MS}RotaryEmbedding<num_heads=2>(x, start, cache, cache)"),
    (X, f"y = {MS}QuantizeLinear(x, s, z)"),
    (X, f"y = {MS}MatMulNBits<K=16, N=48, bits=4, block_size=16>(x, packed, b)"),
    (X, f"y = {MS}DynamicQuantizeMatMul(x, wq, s)"),
    (X, f"y = {MS}FusedMatMul<transB=1>(x, table)"),
    (X, f"y = {MS}FusedMatMul<transA=1>(x, x)"),
    (X, f"y = {MS}Attention<num_heads=2>(x, w, b)"),
    (X, f"y = {MS}Attention<num_heads=2, qkv_hidden_sizes=[16,16,8]>(x, w40, b40)"),
    (f"{X}, float[B,S,8] v", f"y = {MS}MultiHeadAttention<num_heads=2>(x, x, v)"),
    (f"{X}, float[B,2,5,8] v", f"y = {MS}MultiHeadAttention<num_heads=2>(x, v, v)"),
    (X, f'y = {MS}GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x, "", "", lengths, total)'),
    ("float[B,S,32] x", f'y = {MS}GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, "", "", "", "", lengths, total)'),
    (
        X,
        f'y, y2 = {MS}DynamicQuantizeLSTM<hidden_size=3, direction="bidirectional">'
        '(x, lstm_w, lstm_r, "", "", "", "", "", two_s, two_z, two_s, two_z)',
    ),
    ("float[B,16] x", f'y = {MS}FusedGemm<transB=1, activation="Relu">(x, table)'),
    ("float[B,2,S,5] x", f'y = {MS}FusedConv<activation="Relu", strides=[1,2]>(x, k)'),
    ("int32[B,S] x", f'y, mask, y2 = {MS}EmbedLayerNormalization(x, "", table, table, "", g, g)'),
    ("int64[B,S] x", f"y = {MS}GatherBlockQuantized<block_size=16>(rows, x, row_scales)"),
    ("int64[B,S] x", f"y = {MS}GatherBlockQuantized<block_size=16, bits=8>(rows, x, byte_scales)"),
    ("uint8[B,S,16] x", f"y = {MS}MatMulIntegerToFloat(x, wq, s, s)"),
    ("uint8[B,S,16] x", f"y = {MS}QAttention<num_heads=2>(x, wq, b, s, s)"),
    ("uint8[B,16] x", f'y = {MS}QGemm(x, s, z, wq, s, z, "", s, z)'),
    (Q, f"y = {MS}DequantizeLinear(x, s, z)"),
    *((Q, f"y = {MS}QLinear{op}(x, s, z, s, z)") for op in ("Sigmoid", "LeakyRelu", "Softmax<opset=13>")),
    *((Q, f"y = {MS}QLinearGlobalAveragePool<channels_last={last}>(x, s, z, s, z)") for last in (0, 1)),
    *((f"{Q}, uint8[2,1,1,1,1] v", f"y = {MS}QLinear{op}(x, s, z, v, s, z, s, z)") for op in ("Add", "Mul")),
    (Q, f"y = {MS}QLinearConcat<axis=-2>(s, z, x, s, z, x, s, z)"),
]


@pytest.mark.parametrize(("inputs", "node"), NODES)
def test_derived_shapes_are_those_of_a_real_run(inputs, node):
    outputs = "y, y2" if "y2" in node else "y"
    node = node.replace("y =", "y, keys, values =") if "GroupQuery" in node else node
    model = parse(f"({inputs}) => ({outputs}) {{ {node} }}", 14, **TENSORS)
    feed = sample_feed(model)
    assert_claims_hold(model, feed, run(model, feed))
    assert all(value.dtype and value.shape for value in inferred(model)[0].outputs)


def test_the_standard_pass_sees_through_them():
    text = f"(float[N,4] x) => (float[N,4] y) {{ a = {MS}Gelu(x)  s = Shape(x)  y = Reshape(a, s) }}"
    assert_becomes(text, "Gelu", by="remove_same_shape")


def test_the_standard_pass_does_not_fold_merge_or_mistake_them():
    body = f"a = {MS}Gelu(g)  b = {MS}Gelu(g)  c = LayerNormalization(g, g)  d = {MS}Trilu(w)  y = Sum(a, b, c, d, x)"
    model = parse(f"(float[4,4] x) => (float[4,4] y) {{ {body} }}", 14, g=(4,), w=(4, 4))
    assert list(optimize_unverified(model).to_proto().graph.node) == list(model.graph.node)


def applied(a_rule, model):
    return ir.to_proto(fnopt.PassRunner().run(RulePass("mine", a_rule), model))


@rule("Gelu")
def to_runtime_gelu(node, rewriter):
    rewriter.add("ai.onnx.ml.Binarizer", node.inputs[0])  # never used, so its domain must not be imported
    return rewriter.add(f"{MS}Gelu", node.inputs[0])


@pytest.mark.parametrize("call", ["Gelu", "local.Act"])
def test_building_one_imports_its_domain(call):
    model = parse(f"""<ir_version: 10, opset_import: ["" : 20, "local" : 1]>
        main (float[N] x) => (float[N] y) {{ y = {call}(x) }}
        <domain: "local", opset_import: ["" : 20]> Act (a) => (b) {{ b = Gelu(a) }}""")
    result = applied(to_runtime_gelu, model)
    (node,) = result.functions[0].node if result.functions else result.graph.node
    assert (node.domain, node.op_type) == ("com.microsoft", "Gelu")
    assert {entry.domain: entry.version for entry in result.opset_import} == {"": 20, "local": 1, "com.microsoft": 1}
    onnx.checker.check_model(result, full_check=True)
    assert_same_results(result, model)


def test_a_standard_node_that_replaces_one_has_the_default_domain():
    to_standard = rule(f"{MS}Gelu")(lambda node, rewriter: rewriter.add("Gelu", node.inputs[0]))
    model = parse(f"(float[N] x) => (float[N] y) {{ y = {MS}Gelu(x) }}", 20)
    assert [(node.domain, node.op_type) for node in applied(to_standard, model).graph.node] == [("", "Gelu")]


@pytest.mark.parametrize(
    ("op", "inputs", "parameters", "message"),
    [
        ("BiasGelu", 2, {}, "neither ONNX nor ONNX Runtime has an operator 'BiasGelu'.*write the domain"),
        (f"{MS}Nothing", 1, {}, "has an operator 'com.microsoft.Nothing'"),
        (f"{MS}MatMulNBits", 2, {"K": 1, "N": 1}, "MatMulNBits needs 'scales'.*'block_size'"),
        (f"{MS}QuickGelu", 1, {"beta": 1.0}, "has no parameter 'beta'; it has 'alpha'"),
        ("Relu", 2, {}, "Relu cannot have 2 inputs"),
    ],
)
def test_building_a_wrong_node_is_a_clear_error(op, inputs, parameters, message):
    wrong = rule("Neg")(lambda node, rewriter: rewriter.add(op, *node.inputs * inputs, **parameters))
    with pytest.raises(fnopt.Error, match=message):
        applied(wrong, parse("(float[N] x) => (float[N] y) { y = Neg(x) }"))


def test_an_unverified_job_on_standard_operators_does_not_import_onnxruntime(tmp_path):
    body = "s = HardSigmoid<alpha=0.16666667>(x)  h = Mul(x, s)  y = local.Other(h)"  # HardSwish needs a later opset
    onnx.save(parse(f"(float[N] x) => (float[N] y) {{ {body} }}", 13), path := tmp_path / "model.onnx")
    code = (
        "import sys, fnopt; fnopt.optimize(sys.argv[1], verify=False, cache=False); print('onnxruntime' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "False\n"
