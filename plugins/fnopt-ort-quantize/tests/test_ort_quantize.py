import numpy as np
import onnx
import pytest

import fnopt
from fnopt.testing import model_text

RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(0, 1, (64, 64)).astype(np.float32)
FEEDS = [{"x": RNG.normal(0, 1, (8, 64)).astype(np.float32)} for _ in range(12)]


def embedding(weight):
    model = onnx.parser.parse_model(model_text("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }").decode())
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def quantized(model, feeds, **options):
    # Without VNNI, the sums of full-range weights clamp.
    options = {"reduce_range": True, **options}
    return fnopt.optimize(model, passes="ort-quantize", feeds=feeds, quality="features", options=options, cache=False)


@pytest.mark.parametrize(("mode", "operator"), [("dynamic", "MatMulInteger"), ("static", "DequantizeLinear")])
def test_an_even_model_stays_within_the_budget(mode, operator):
    report = quantized(embedding(WEIGHT), FEEDS, mode=mode).report
    assert operator in report.after.operators
    assert report.verification.outcome == "within_budget"
    assert report.verification.performance.bytes_after < report.verification.performance.bytes_before / 3


@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_the_budget_stops_it_where_one_outlier_channel_takes_the_whole_range(mode):
    """The float results are the same as above, since the weight undoes the channel's scale."""
    scales = np.float32([300, *[1] * 63])
    feeds = [{"x": feed["x"] * scales} for feed in FEEDS]
    with pytest.raises(fnopt.VerificationError, match=r"as features, below its floor of 0\.995"):
        quantized(embedding(WEIGHT / scales[:, None]), feeds, mode=mode)


def test_without_real_inputs_it_changes_nothing_and_says_so():
    report = quantized(embedding(WEIGHT), None).report
    assert (report.after.operators, report.verification.outcome) == ({"MatMul": 1}, "verified")
    assert "needs real inputs" in report.notes[0]
