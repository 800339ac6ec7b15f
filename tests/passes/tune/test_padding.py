import numpy as np
import pytest

from fnopt.passes.tune import tuning
from fnopt.verify.budget.budget import Budget
from tests.passes.tune.support import RNG, cosine, prefer, tune, weights
from tests.support import operators, parse, run

ENCODER = """(int64[B,S] ids, int64[B,S] flags) => (float[] y) {
    e = Gather(table, ids)  q = MatMul(e, wq)  k = MatMul(e, wk)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)
    f = Cast<to=1>(flags)  off = Sub(one, f)  low = Mul(off, least)  bias = Unsqueeze(low, middle)  m = Add(s, bias)
    p = Softmax(m)  c = MatMul(p, e)  o = MatMul(c, wo)  r = Add(o, e)  n = LayerNormalization(r, gain)
    h = MatMul(n, up)  a = Tanh(h)  @ }"""
POOLING = "u = Unsqueeze(f, last)  z = Mul(a, u)  y = ReduceSum(z, middle)"
MASKS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6, [1] * 6])


def encoder(ending, *edits):
    matrices = {name: weights(64, 64) for name in ("wq", "wk", "wo", "up")}
    constants = {"one": np.float32(1), "least": np.float32(-3e38), "middle": [1], "last": [2], "zero": 0}
    text = ENCODER.replace("@", ending)
    for old, new in edits:
        text = text.replace(old, new)
    return parse(text, table=weights(50, 64) * 7, gain=(64,), **matrices, **constants)


def samples():
    flags = (np.arange(20) < np.array([[20], [5], [9], [12]])).astype(np.int64)
    return [{"ids": RNG.integers(2, 50, (4, 20)), "flags": flags} for _ in range(8)]


@pytest.fixture(autouse=True)
def less_work_is_faster(monkeypatch):
    monkeypatch.setattr(tuning, "speed_up", lambda *arguments: 2)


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
    assert result.report.verification.outcome == "verified"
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
    assert cosine(*results(model, result)) > 0.995


def packed_only(model, feeds, **keywords):
    return tune(model, feeds, options={"precision": "float32"}, verify=False, **keywords)


def is_packed(result):
    return "GatherND" in operators(result.to_proto().graph)


def test_a_mask_that_is_one_at_the_padding_is_left_alone():
    model = encoder("y = Identity(a)", ("off = Sub(one, f)", "off = Mul(one, f)"))
    assert not is_packed(packed_only(model, [f | {"flags": 1 - f["flags"]} for f in samples()], ignore_padding=True))


def test_segment_ids_are_not_taken_for_the_mask():
    inputs = "int64[B,S] ids,", "int64[B,S] ids, int64[B,S] kinds,"
    model = encoder(POOLING, inputs, ("e = Gather(table, ids)", "both = Add(ids, kinds)  e = Gather(table, both)"))
    feeds = [feed | {"ids": feed["ids"] - 1, "kinds": feed["flags"] * (np.arange(20) > 2)} for feed in samples()]
    result = packed_only(model, feeds)
    assert is_packed(result)
    np.testing.assert_allclose(run(result.to_proto(), feeds[0]), run(model, feeds[0]), atol=1e-4)


def test_a_causal_model_of_a_fixed_shape_is_packed():
    causal = "m = Add(s, bias)", "flat = Sub(s, s)  all = Add(flat, least)  future = Trilu(all, middle_one)"
    model = encoder(POOLING, ("[B,S]", "[4,20]"), (causal[0], f"{causal[1]}  b = Min(future, bias)  m = Add(s, b)"))
    model.graph.initializer.extend(parse("() => () {}", middle_one=1).graph.initializer)
    result = packed_only(model, feeds := samples())
    assert is_packed(result)
    np.testing.assert_allclose(run(result.to_proto(), feeds[0]), run(model, feeds[0]), atol=1e-4)


def test_padding_that_matters_only_in_long_rows_is_not_skipped():
    model = encoder("far = Slice(a, start, end, middle)  y = ReduceSum(far, middle)")
    model.graph.initializer.extend(parse("() => () {}", start=[30], end=[99]).graph.initializer)
    feeds = [{name: value.repeat(2, axis=1) for name, value in feed.items()} for feed in samples()]
    assert not is_packed(packed_only(model, feeds))


def test_positions_that_the_budget_counts_are_not_skipped(monkeypatch):
    """It takes an input for a mask by its name or by padding at one end, and these flags have neither."""
    prefer(monkeypatch, "int8")
    feeds = [feed | {"flags": feed["flags"] * (np.arange(20) != 2)} for feed in samples()]
    result = tune(encoder("y = Identity(a)"), feeds, ignore_padding=True, verify=False)
    assert not is_packed(result)
    assert "MatMulIntegerToFloat" in operators(result.to_proto().graph)


def test_packing_that_the_inputs_kept_back_refuse_is_undone(monkeypatch):
    monkeypatch.setattr(Budget, "accepts", lambda self, model: False)
    result = packed_only(encoder(POOLING), samples())
    assert not is_packed(result)
    assert not any("padding" in note for note in result.report.notes)


def test_a_column_of_flags_is_no_mask():
    feeds = [{name: value[:, 7:8] for name, value in feed.items()} for feed in samples()]
    assert not is_packed(packed_only(encoder("y = ReduceMean(a, middle)"), feeds))


def test_an_empty_sample_does_not_stop_the_packing():
    empty = {"ids": np.zeros((0, 30), np.int64), "flags": np.zeros((0, 30), np.int64)}
    assert is_packed(packed_only(encoder(POOLING), [empty, *samples()]))


def test_a_mask_that_is_broadcast_gives_the_original_s_results():
    result = packed_only(model := encoder("y = Identity(a)"), samples(), ignore_padding=True)
    assert is_packed(result)
    for rows, masks in ((3, 1), (1, 3)):
        feed = {"ids": RNG.integers(50, size=(rows, 6)), "flags": MASKS[:masks]}
        np.testing.assert_allclose(run(result.to_proto(), feed), run(model, feed), atol=1e-4)


def test_ignoring_padding_is_no_exact_result():
    result = tune(encoder("y = Identity(a)"), samples(), options={"precision": "float32"}, ignore_padding=True)
    assert result.report.verification.outcome == "within_budget"


def test_inputs_of_other_shapes_do_not_stop_the_packing():
    inputs = "int64[B,S] ids,", "float[B,S,64] e, float[B,T,64] queries, float gate,"
    ending = POOLING.replace("y =", "pooled =")
    ending += "  asked = MatMul(queries, wq)  both = Add(asked, pooled)  y = Mul(both, gate)"
    model = encoder(ending, inputs, ("e = Gather(table, ids)", ""))
    others = {"e": weights(4, 20, 64), "queries": weights(4, 19, 64), "gate": np.array(2, np.float32)}
    result = packed_only(model, feeds := [others | {"flags": feed["flags"]} for feed in samples()])
    assert is_packed(result)
    np.testing.assert_allclose(run(result.to_proto(), feeds[0]), run(model, feeds[0]), atol=1e-4)
