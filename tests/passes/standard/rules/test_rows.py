import onnx
import pytest

from tests.support import assert_becomes, assert_stays, optimize_unverified, parse

X = "(float[B,S,32] x) => (float[?,?] y)"
LAYER = "p = MatMul(x, w)  t = Tanh(p)  r = Add(t, x)  n = LayerNormalization(r, gain)"
CONSTANTS = {"w": (32, 32), "gain": (32,), "zero": 0, "two": 2, "last": [-1], "end": [2**62], "one": [1], "half": [16]}


def model(body, header=X, **others):
    used = {name: value for name, value in (CONSTANTS | others).items() if name in body}
    return parse(f"{header} {{ {body} }}", **used)


@pytest.mark.parametrize("index", ["zero", "two"])
def test_a_layer_works_only_on_the_token_that_is_read(index):
    text = model(f"{LAYER}  y = Gather<axis=1>(n, {index})")
    result = assert_becomes(text, "Gather MatMul Tanh Add LayerNormalization Squeeze", by="select_rows_early")
    assert result.graph.node[0].op_type == "Gather"


def test_a_decoders_head_works_only_on_the_last_token():
    text = model("p = MatMul(x, w)  y = Slice(p, last, end, one)", X.replace("?,?", "?,?,?"))
    assert assert_becomes(text, "Slice MatMul", by="select_rows_early").graph.node[0].op_type == "Slice"


def test_attention_keeps_all_its_keys_and_only_one_query():
    body = """q = MatMul(x, w)  split = Reshape(q, heads)  qh = Transpose<perm=[0,2,1,3]>(split)
        kh = Transpose<perm=[0,2,3,1]>(keys)  scores = MatMul(qh, kh)  masked = Add(scores, mask)
        weights = Softmax(masked)  y = Gather<axis=2>(weights, zero)"""
    header = "(float[B,S,32] x, float[B,T,2,16] keys, float[B,1,Q,T] mask) => (float[?,?,?] y)"
    result = optimize_unverified(text := model(body, header, heads=[0, 0, 2, 16])).to_proto()
    assert {node.input[0] for node in result.graph.node if node.op_type == "Gather"} == {"x", "mask"}
    assert_becomes(text, " ".join(node.op_type for node in result.graph.node), by="select_rows_early")


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w)  s = Softmax<axis=1>(p)  y = Gather<axis=1>(s, zero)",
        "p = MatMul(x, w)  y = Gather<axis=2>(p, zero)",
        "t = Tanh(x)  y = Gather<axis=1>(t, zero)",
        "p = MatMul(x, w)  m = ReduceMax<keepdims=0>(p, one)  g = Gather<axis=1>(p, zero)  y = Add(g, m)",
    ],
    ids=["the rows meet", "a column", "nothing heavy", "another reader"],
)
def test_near_misses(body):
    assert_stays(model(body))


def test_a_middle_row_is_not_taken_from_an_operand_that_may_be_broadcast():
    header = "(float[B,S,32] x, float[B,T,32] z) => (float[?,?] y)"
    assert_stays(model("p = MatMul(x, w)  s = Add(p, z)  y = Gather<axis=1>(s, two)", header))


def test_rows_are_not_taken_from_a_type_that_gather_lacks():
    text = (
        "(float8e4m3fn[B,S,32] x) => (float[?,?] y) { c = Cast<to=1>(x)  p = MatMul(c, w)  y = Gather<axis=1>(p, i) }"
    )
    onnx.checker.check_model(optimize_unverified(parse(text, 19, w=(32, 32), i=0)).to_proto(), full_check=True)
