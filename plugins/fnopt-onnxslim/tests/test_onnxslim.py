import pytest

import fnopt
from fnopt.testing import conformance, model_text

test_conformance = conformance(
    "onnxslim",
    expected_failures={
        "bn-fp16-folded-weight-overflows": "the folded float16 weight is infinite",
        "constants-signed-zero": "it takes 0.0 and -0.0 for one constant",
        "dropout-training-on": "it removes a Dropout that is training",
        "function-body-foldable": "it leaves a function whose types do not agree",
        "function-named-like-builtin": "it takes a local function for the standard operator of that name",
        "gemm-scaled-with-second-reader": "it scales a product that another node reads",
        "initializer-overridable": "it removes an input that has a default",
        "mul-ones-broadcasts": "it fixes a dynamic dimension of an input",
        "optional-input-absent": "it raises on an input of an optional type",
        "overridable-default-is-one": "it removes an input that has a default",
        "reshape-chain-allowzero": "it declares a wrong shape for an empty output",
        "unused-input-kept": "it removes an input that nothing reads",
    },
)

FOLDABLE = model_text("(float[2] x) => (float[2] y) <float[2] c = {1, 2}> { n = Neg(c)  y = Mul(x, n) }")
MISREAD = model_text(
    """(float[2] x) => (float[2] y) <float[2] a = {0, -0.0}, float[2] b = {-0.0, 0}>
    { p = Div(x, a)  q = Div(x, b)  y = Sub(p, q) }"""
)


def test_options_are_passed_through(fnopt_runner):
    def operators(**options):
        return fnopt_runner.result("onnxslim", FOLDABLE, options=options).report.after.operators

    assert operators() == {"Mul": 1}
    assert operators(skip_optimizations=["constant_folding"]) == {"Mul": 1, "Neg": 1}
    with pytest.raises(fnopt.UsageError, match=r"no option 'speed'.*skip_optimizations"):
        operators(speed=11)


def test_results_are_cached(fnopt_use_pass, fnopt_cache):
    fnopt_use_pass("onnxslim")
    assert [fnopt.optimize(FOLDABLE).report.cached for _ in range(2)] == [False, True]


def test_a_wrong_result_is_stopped(fnopt_use_pass, fnopt_cache):
    """It takes the two constants for one, and infinities become NaN."""
    fnopt_use_pass("onnxslim")
    with pytest.raises(fnopt.VerificationError, match="'y' differs"):
        fnopt.optimize(MISREAD)
    with pytest.warns(fnopt.PassSkippedWarning):
        kept = fnopt.optimize(MISREAD, on_error="keep")
    assert kept.report.after == kept.report.before
