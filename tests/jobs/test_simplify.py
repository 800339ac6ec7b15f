"""fnopt.simplify, called as onnxsim's users call theirs."""

import onnx
import pytest

import fnopt
from fnopt.jobs.simplify import _FOLDING, _RULES_OF_OPTIMIZERS
from tests.support import assert_same_results, operators, parse

TEXT = """(float[N,2,4,4] x) => (float[N,2,4,4] y, int64[4] s) { c = Conv(x, w)
    y = BatchNormalization(c, p, p, p, p)  s = Shape(x) }"""


def model():
    return parse(TEXT, w=(2, 2, 1, 1), p=(2,))


def test_it_returns_the_model_and_the_verdict():
    simplified, ok = fnopt.simplify(model(), check_n=3, dynamic_input_shape=True)
    assert ok is True and isinstance(simplified, onnx.ModelProto)
    assert_same_results(simplified, model())


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, "Conv Shape"),
        ({"skip_fuse_bn": True}, "BatchNormalization Conv Shape"),
        ({"skipped_optimizers": ["fuse_bn_into_conv"]}, "BatchNormalization Conv Shape"),
        ({"perform_optimization": False}, "BatchNormalization Conv Shape"),
        ({"unused_output": ["s"]}, "Conv"),
        ({"overwrite_input_shapes": {None: [1, 2, 4, 4]}}, "Conv"),
    ],
)
def test_the_keywords_of_onnxsim(keywords, expected):
    found = set(operators(fnopt.simplify(model(), **keywords)[0].graph)) - {"Constant", "Identity"}
    assert sorted(found) == expected.split()


def test_every_optimizer_stands_for_rules_that_exist():
    named = {name for names in (*_RULES_OF_OPTIMIZERS.values(), _FOLDING) for name in names}
    assert fnopt.simplify(model(), skipped_optimizers=sorted(named))[1]


def test_a_result_that_differs_is_not_handed_out():
    with pytest.warns(fnopt.PassSkippedWarning):
        simplified, ok = fnopt.simplify(model(), check_rtol=0, check_atol=0)
    assert not ok and "BatchNormalization" in operators(simplified.graph)


def test_an_unknown_keyword_is_refused():
    with pytest.raises(fnopt.UsageError, match="does not take 'skip_everything'"):
        fnopt.simplify(model(), skip_everything=True)
