import subprocess
import sys

import pytest

import fnopt
from fnopt.testing import conformance, model_text

test_conformance = conformance(
    "onnxsim",
    expected_failures={
        "bn-fp16-folded-weight-overflows": "the folded float16 weight is infinite",
        "constants-signed-zero": "it takes 0.0 and -0.0 for one constant",
        "cse-random-draws": "it merges two independent random draws",
        "dim-written-as-minus-one": "it folds a size of -1 into a Shape",
        "function-named-like-builtin": "it takes a local function for the standard operator of that name",
        "initializer-overridable": "it removes an input that has a default",
        "overridable-default-is-one": "it removes an input that has a default",
        "stale-value-info": "it believes an outdated note on a shape",
    },
)

FOLDABLE = model_text("(float[2] x) => (float[2] y) <float[2] c = {1, 2}> { n = Neg(c)  y = Mul(x, n) }")
MISREAD = model_text("""(float[N,3] x) => (int64[2] y) <float[1,3] t> { t = Abs(x)  y = Shape(t) }""")


def test_options_are_passed_through(fnopt_runner):
    def operators(**options):
        return fnopt_runner.result("onnxsim", FOLDABLE, options=options).report.after.operators

    assert operators() == {"Mul": 1}
    assert operators(skip_constant_folding=True) == {"Mul": 1, "Neg": 1}
    with pytest.raises(fnopt.UsageError, match=r"no option 'speed'.*skip_constant_folding"):
        operators(speed=11)


def test_results_are_cached(fnopt_use_pass, fnopt_cache):
    fnopt_use_pass("onnxsim")
    assert [fnopt.optimize(FOLDABLE).report.cached for _ in range(2)] == [False, True]


def test_a_wrong_result_is_stopped(fnopt_use_pass, fnopt_cache):
    """An outdated note says that the batch is 1, and the result gives 1 for every batch."""
    fnopt_use_pass("onnxsim")
    with pytest.raises(fnopt.VerificationError, match="'y' differs"):
        fnopt.optimize(MISREAD)
    with pytest.warns(fnopt.PassSkippedWarning):
        kept = fnopt.optimize(MISREAD, on_error="keep")
    assert kept.report.after == kept.report.before


def test_the_command_ends_in_silence(tmp_path, fnopt_cache):
    """Its bindings report each object that is still alive at exit."""
    (tmp_path / "m.onnx").write_bytes(FOLDABLE)
    command = [sys.executable, "-m", "fnopt", "optimize", tmp_path / "m.onnx", "--pass", "onnxsim", "--quiet"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
