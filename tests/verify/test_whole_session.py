"""The result must load and run as users deploy it."""

import numpy as np
import onnx_ir as ir
import pytest

import fnopt
from fnopt.edits.prepare import Prepared
from fnopt.verify import whole_session
from tests.support import no_pass, parse, run
from tests.verify.support import verdict, verification_of

PRODUCT = "(float[N,64] x) => (float[N,64] y) { i = Identity(x)  y = MatMul(i, w) }"


def test_a_small_result_runs_as_one_session():
    found = fnopt.optimize(parse(PRODUCT, w=(64, 64))).report.verification
    assert (found.outcome, found.session) == ("verified", "ran")
    assert "ran as one session" in found.reason


@pytest.fixture
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(whole_session, "MOST_SESSION_BYTES", -1)


@pytest.mark.usefixtures("every_model_is_large")
def test_a_large_result_is_only_loaded():
    found = fnopt.optimize(parse(PRODUCT, w=(64, 64))).report.verification
    assert (found.outcome, found.session) == ("verified", "loaded")
    assert "was not run as one session because its weights are over" in found.reason


@pytest.mark.parametrize("is_large", [False, True])
def test_a_result_that_the_runtime_refuses_is_a_mismatch(is_large, request):
    if is_large:
        request.getfixturevalue("every_model_is_large")
    found = verdict("y = Hardmax(x)", "d = Cast<to=11>(x)  e = Hardmax(d)  y = Cast<to=1>(e)")
    assert found.outcome == "mismatch"
    assert "ONNX Runtime loads the original, but not the result" in found.reason


def test_a_newer_ir_version_than_the_runtime_reads_is_a_mismatch():
    original, result = parse(PRODUCT, w=(64, 64)), parse(PRODUCT, ir_version=99, w=(64, 64))
    assert verification_of(original, result).outcome == "mismatch"


def test_a_result_that_fails_only_as_one_session_is_a_mismatch():
    """The runtime reuses a buffer for a tensor whose declared shape is the same."""
    text = """(float[N] x, float[M] z) => (float[?] y) <float[@] b, float[@] c> {
        a = Neg(x)  s = ReduceSum(a)  b = Mul(z, s)  c = Sin(b)  d = Add(c, b)  y = Cos(d) }"""
    found = verification_of(parse(text.replace("@", "M")), parse(text.replace("@", "N")))
    assert found.outcome == "mismatch"
    assert "as one session" in found.reason


def test_a_job_without_a_pass_checks_that_its_edits_load(monkeypatch):
    def break_it(model, *_):
        model.ir_version = 99
        return Prepared(model, has_new_batch=False)

    assert fnopt.optimize(parse(PRODUCT, w=(64, 64)), registry=no_pass()).report.verification.session == "loaded"
    monkeypatch.setattr("fnopt.jobs.job.prepare", break_it)
    with pytest.raises(fnopt.VerificationError, match="loads the original, but not the result"):
        fnopt.optimize(parse(PRODUCT, w=(64, 64)), registry=no_pass(), cache=False)


@pytest.mark.parametrize("verify", [True, False])
def test_a_stale_type_note_is_repaired_for_any_pass(verify):
    model = parse("""(float16[N,4] x) => (float16[N,4] y) <float16[N,4] up> {
        up = Cast<to=1>(x)  s = Softmax(up)  y = Cast<to=10>(s) }""")
    result = fnopt.optimize(model, registry=no_pass(), verify=verify)
    assert result.model.graph[0].outputs[0].dtype != ir.DataType.FLOAT16
    np.testing.assert_array_equal(run(result.to_proto(), {"x": np.zeros((1, 4), np.float16)})[0], [[0.25] * 4])
