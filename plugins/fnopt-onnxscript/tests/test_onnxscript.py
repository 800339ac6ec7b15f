import pytest

import fnopt
from fnopt.testing import conformance, model_text

test_conformance = conformance(
    "onnxscript",
    expected_failures={
        "add-tiny-epsilon": "it takes a tiny addend for zero",
        "bn-fp16-folded-weight-overflows": "the folded float16 weight is infinite",
        "clip-attributes-opset-9": "it writes a Clip in a later opset's spelling",
        "clip-disjoint-ranges": "it merges two Clips whose ranges do not meet",
        "dim-written-as-minus-one": "it folds a size of -1 into a Shape",
        "expand-inputs-sharing-dim-name": "it believes that dimensions of one name have one size",
        "flatten-empty-batch": "its Reshape fails on an empty batch",
        "graph-without-nodes": "it renames an input that is also an output",
        "overridable-default-is-one": "it takes a default for a constant",
        "reshape-around-matmul-regroups": "it removes Reshapes that regroup a product's rows",
        "reshape-runtime-target-opset-13": "it writes an attribute that the opset lacks",
        "stale-value-info": "it believes an outdated note on a shape",
    },
)

FOLDABLE = model_text("(float[2] x) => (float[2] y) <float[2] c = {1, 2}> { n = Neg(c)  y = Mul(x, n) }")
MISREAD = model_text(
    """(float[N] x) => (float[N] y) <float tiny = {1e-9}> { r = Relu(x)  a = Add(r, tiny)  y = Log(a) }"""
)


def test_options_are_passed_through(fnopt_runner):
    def operators(**options):
        return fnopt_runner.result("onnxscript", FOLDABLE, options=options).report.after.operators

    assert operators() == {"Mul": 1}
    assert operators(input_size_limit=1) == {"Mul": 1, "Neg": 1}
    with pytest.raises(fnopt.UsageError, match=r"no option 'speed'.*input_size_limit"):
        operators(speed=11)


def test_results_are_cached(fnopt_use_pass, fnopt_cache):
    fnopt_use_pass("onnxscript")
    assert [fnopt.optimize(FOLDABLE).report.cached for _ in range(2)] == [False, True]


def test_a_wrong_result_is_stopped(fnopt_use_pass, fnopt_cache):
    """It drops the epsilon that guards the logarithm, which then gives -inf."""
    fnopt_use_pass("onnxscript")
    with pytest.raises(fnopt.VerificationError, match="'y' differs"):
        fnopt.optimize(MISREAD)
    with pytest.warns(fnopt.PassSkippedWarning):
        kept = fnopt.optimize(MISREAD, on_error="keep")
    assert kept.report.after == kept.report.before
