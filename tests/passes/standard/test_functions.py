import onnx
import pytest

import fnopt
from tests.support import assert_becomes, assert_same_results, operators, optimize_unverified, parse

HEAD = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
NESTED = f"""(float[N] x) => (float[N] y, float[N] z) {{ y, z = local.Outer<slope=0.5>(x) }}
    {HEAD} Outer <slope> (a, high) => (b, c) {{ i = Identity(a)  t = local.Inner<alpha: float = @slope>(i)
        b = Clip(t, "", high)  c = local.Inner(a) }}
    {HEAD} Inner <alpha> (a) => (b) {{ n = Neg(a)  m = Neg(n)  b = LeakyRelu<alpha: float = @alpha>(m) }}
    {HEAD} Unused (a) => (b) {{ b = Neg(a) }}"""


def test_calls_are_inlined_with_their_attributes_and_absent_inputs():
    assert not assert_becomes(NESTED, "LeakyRelu LeakyRelu Clip", by="inline_functions").functions


def test_kept_functions_are_optimized_and_unused_ones_go():
    optimized = assert_becomes(NESTED, "Outer", options={"keep_functions": True})
    assert {function.name: operators(function) for function in optimized.functions} == {
        "Outer": ["Inner", "Clip", "Inner"],
        "Inner": ["LeakyRelu"],
    }


def test_a_function_with_a_subgraph_is_inlined_twice():
    text = f"""(float[2] x, bool c) => (float[2] y) {{ t = local.F(x, c)  y = local.F(t, c) }}
    {HEAD} F (a, c) => (b) {{ b = If<then_branch = p () => (float[2] r) {{ r = Exp(a) }},
        else_branch = q () => (float[2] s) {{ s = Sin(a) }}>(c) }}"""
    assert_becomes(text, "If Exp Sin If Exp Sin")


def test_a_function_of_another_opset_is_inlined_only_if_it_means_the_same():
    text = """(float[2,2,2] x) => (float[2,2,2] y) {{ y = local.F(x) }}
    <domain: "local", opset_import: ["" : {}]> F (a) => (b) {{ b = Softmax(a) }}"""
    assert_becomes(text.format(13), "Softmax")
    assert optimize_unverified(parse(text.format(11))).report.after.operators == {"local.F": 1, "Softmax": 1}


def test_the_opset_is_raised_inside_functions_too():
    text = """(float[2,3,2] x) => (float[2,3,2] y) { y = local.F(x) }
    <domain: "local", opset_import: ["" : 11]> F (a) => (b) { b = Softmax(a) }"""
    raised = optimize_unverified(parse(text, 11), opset=18).to_proto()
    onnx.checker.check_model(raised, full_check=True)
    assert_same_results(raised, parse(text, 11))


OWN_OPSETS = """<ir_version: 10, opset_import: ["local" : 1]> main (float[2] x) => (float[2] y) { y = local.F(x) }
    <domain: "local", opset_import: ["" : 18, "ai.onnx.ml" : 1]>
    F (a) => (b) { n = Neg(a)  m = Neg(n)  b = ai.onnx.ml.Binarizer(m) }
    <domain: "local", opset_import: ["com.microsoft" : 1]> Unused (a) => (b) { b = com.microsoft.Gelu(a) }"""


@pytest.mark.parametrize(
    ("keep", "opsets"), [(True, {"local": 1}), (False, {"local": 1, "": 18, "ai.onnx.ml": 1})], ids=["kept", "inlined"]
)
def test_a_model_gains_only_the_opsets_of_the_calls_that_are_inlined(keep, opsets):
    result = fnopt.optimize(parse(OWN_OPSETS), options={"keep_functions": keep}, cache=False)
    optimized = result.to_proto()
    assert {entry.domain: entry.version for entry in optimized.opset_import} == opsets
    assert result.report.verification.outcome == "verified"
    assert "cancel_negations" in result.report.rule_hits
    assert_same_results(optimized, parse(OWN_OPSETS))
