import numpy as np
import pytest

from fnopt.passes.tune import tuning
from tests.passes.tune.support import RNG, prefer, tune, weights
from tests.support import operators, parse, run

ENCODER = """(int64[B,S] ids, int64[B,S] flags) => (float[] y) {
    e = Gather(table, ids)  q = MatMul(e, wq)  k = MatMul(e, wk)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)
    f = Cast<to=1>(flags)  off = Sub(one, f)  low = Mul(off, least)  bias = Unsqueeze(low, middle)  m = Add(s, bias)
    p = Softmax(m)  c = MatMul(p, e)  o = MatMul(c, wo)  r = Add(o, e)  n = LayerNormalization(r, gain)
    h = MatMul(n, up)  a = Tanh(h)  @ }"""
POOLING = "u = Unsqueeze(f, last)  z = Mul(a, u)  y = ReduceSum(z, middle)"
MASKS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6, [1] * 6])


def encoder(ending):
    matrices = {name: weights(64, 64) for name in ("wq", "wk", "wo", "up")}
    constants = {"one": np.float32(1), "least": np.float32(-3e38), "middle": [1], "last": [2], "zero": 0}
    return parse(ENCODER.replace("@", ending), table=weights(50, 64) * 7, gain=(64,), **matrices, **constants)


def samples():
    flags = (np.arange(20) < np.array([[20], [5], [9], [12]])).astype(np.int64)
    return [{"ids": RNG.integers(2, 50, (4, 20)), "flags": flags} for _ in range(8)]


@pytest.fixture(autouse=True)
def less_work_is_faster(monkeypatch):
    monkeypatch.setattr(tuning, "speed_up", lambda before, after, feed: 2)


def results(model, result, mask=MASKS):
    feed = {"ids": RNG.integers(50, size=mask.shape), "flags": mask}
    return run(result.to_proto(), feed)[0], run(model, feed)[0]


@pytest.mark.parametrize(
    "mask", [MASKS, MASKS[4:], MASKS[3:4], MASKS[:0]], ids=["mixed", "full", "all padding", "empty"]
)
@pytest.mark.parametrize("ending", [POOLING, "y = Gather<axis=1>(a, zero)"], ids=["mean", "first"])
def test_padding_is_skipped_where_no_result_changes(ending, mask):
    result = tune(model := encoder(ending), samples(), options={"precision": "float32"})
    assert "GatherND" in operators(result.to_proto().graph)
    np.testing.assert_allclose(*results(model, result, mask), atol=1e-4)


def test_results_at_padded_positions_change_only_with_the_users_word():
    model, options = encoder("y = Identity(a)"), {"precision": "float32"}
    careful = tune(model, samples(), options=options)
    np.testing.assert_allclose(*results(model, careful), atol=1e-4)
    assert any("--ignore-padding" in note for note in careful.report.notes)
    actual, expected = results(model, tune(model, samples(), options=options, ignore_padding=True))
    np.testing.assert_allclose(actual[MASKS == 1], expected[MASKS == 1], atol=1e-4)
    assert not np.allclose(actual, expected, atol=1e-2)


def test_padding_that_reaches_the_real_results_is_not_skipped():
    result = tune(
        encoder("y = ReduceMean(a, middle)"), samples(), options={"precision": "float32"}, ignore_padding=True
    )
    assert "GatherND" not in operators(result.to_proto().graph)


def test_packed_layers_are_quantized_too(monkeypatch):
    prefer(monkeypatch, "int8")
    result = tune(model := encoder(POOLING), samples())
    assert {"GatherND", "MatMulIntegerToFloat"} <= set(operators(result.to_proto().graph))
    np.testing.assert_allclose(*results(model, result), atol=0.25)
