"""Changing a batch that was fixed, judged by the original run row by row."""

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.edits.batch import follower
from tests.support import assert_close, parse, run

WEIGHTS = {"w": (4, 4), "kernel": (4, 2, 3, 3), "token": (1, 1, 4), "lstm_w": (1, 8, 4), "lstm_r": (1, 8, 2)}
INTS = {"flat": [1, -1], "rows": [6, 4], "back": [1, 6, 4], "heads": [1, 6, 2, 2], "merged": [2, 6, 2], "zero": [0]}
INTS |= {"one": [1], "first": 0, "places": [[0, 5, 2]], "image": [1, 2, 3, 4], "larger": [1, 2, 6, 8]}
INTS |= {"wide": [1, 3, 6, 4], "turned": [6, 1, 4]}
FOLLOWED = {
    "a fixed reshape": "i = Reshape(x, image)  c = Conv(i, kernel)  y = Reshape(c, flat)",
    "rows merged for a Gemm": "r = Reshape(x, rows)  g = Gemm(r, w)  y = Reshape(g, back)",
    "heads merged with the batch": """h = Reshape(x, heads)  t = Transpose<perm=[0,2,1,3]>(h)  q = Reshape(t, merged)
        k = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, k)  p = Softmax(s)  o = MatMul(p, q)  y = Reshape(o, back)""",
    "the batch in the middle": "t = Transpose<perm=[1,0,2]>(x)  r = Reshape(t, rows)  g = MatMul(r, w)"
    "  b = Reshape(g, turned)  y = Transpose<perm=[1,0,2]>(b)",
    "a class token": "y = Concat<axis=1>(token, x)",
    "a squeezed batch": "s = Squeeze(x, zero)  m = MatMul(s, w)  y = Unsqueeze(m, zero)",
    "a computed shape": "s = Shape(x)  f = Flatten(x)  y = Reshape(f, s)",
    "an expansion": "u = Unsqueeze(x, one)  y = Expand(u, wide)",
    "sizes for a resize": "i = Reshape(x, image)  y = Resize(i, , , larger)",
    "a gather and a reduction": "g = Gather<axis=1>(x, places)  y = ReduceMax(g, one)",
    "a state that starts at zero": """t = Transpose<perm=[1,0,2]>(x)  z = Constant<value=float[1,1,2] {0, 0}>()
        a, h = LSTM<hidden_size=2>(t, lstm_w, lstm_r, , , z, z)  y = Transpose<perm=[1,0,2]>(h)""",
}
REFUSED = {
    "y = Softmax<axis=0>(x)": "Softmax node 'y'",
    "y = ReduceSum(x)": "ReduceSum node 'y'",
    "y = Concat<axis=0>(x, x)": "Concat node 'y'",
    "q, s, z = DynamicQuantizeLinear(x)  y = Cast<to=1>(q)": "before quantizing",
    "n = NonZero(x)  y = Cast<to=1>(n)": "NonZero node 'n'",
}


def model_of(body):
    model = parse(f"(float[1,6,4] x) => (float[] y) {{ {body} }}", **WEIGHTS, **INTS)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


@pytest.mark.parametrize("batch", [4, "batch"])
@pytest.mark.parametrize("name", FOLLOWED)
def test_each_row_gets_what_the_original_gives_for_it(name, batch):
    result = fnopt.optimize(model := model_of(FOLLOWED[name]), input_shapes={"x": [batch, 6, 4]})
    assert result.report.verification.outcome == "verified"
    assert "row by row" in result.report.verification.reason
    assert fnopt.inspect(result.to_proto()).outputs[0].shape[0] == batch
    for size in (4,) if batch == 4 else (1, 2, 5):
        x = np.random.default_rng(size).normal(size=(size, 6, 4)).astype(np.float32)
        expected = np.concatenate([run(model, {"x": row[None]})[0] for row in x])
        assert_close(run(result.to_proto(), {"x": x}), [expected])


@pytest.mark.parametrize("body", REFUSED)
def test_a_node_that_mixes_the_rows_is_named(body):
    with pytest.raises(fnopt.UsageError, match=f"the batch cannot change from 1 to batch: .*{REFUSED[body]}"):
        fnopt.optimize(model_of(body), input_shapes={"x": ["batch", 6, 4]}, verify=False)


def test_a_batch_of_two_becomes_three():
    text = "(float[2,6,4] x) => (float[2,24] y) { r = Reshape(x, rows)  g = Gemm(r, w)  y = Reshape(g, back) }"
    model, x = parse(text, w=(4, 4), rows=[12, 4], back=[2, 24]), np.arange(72, dtype=np.float32).reshape(3, 6, 4)
    result = fnopt.optimize(model, input_shapes={"x": [3, 6, 4]}).to_proto()
    assert_close(run(result, {"x": x})[0][1:], run(model, {"x": x[1:]})[0])


def test_the_check_by_rows_catches_a_wrong_edit(monkeypatch):
    monkeypatch.setitem(follower.RULES, "Softmax", follower.RULES["Relu"])
    with pytest.raises(fnopt.VerificationError, match="row by row"):
        fnopt.optimize(model_of("y = Softmax<axis=0>(x)"), input_shapes={"x": ["batch", 6, 4]}, cache=False)
