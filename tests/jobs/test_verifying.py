import pickle

import onnx_ir as ir
import pytest
from prometheus_client import REGISTRY

import fnopt
from fnopt.jobs.blame import rules_to_blame
from fnopt.passes.standard import rule_set
from fnopt.rewrite.rule import rule
from fnopt.testing import assert_unchanged
from tests.support import assert_same_results, parse
from tests.test_registry import Pass, registry_of

MODEL = "(float[N] x) => (float[N] y) { a = Abs(x)  i = Identity(a)  s = Sin(i)  n = Neg(s)  m = Neg(n)  y = Exp(m) }"


def counted(outcome):
    return REGISTRY.get_sample_value("fnopt_verifications_total", {"outcome": outcome}) or 0


def swap_the_operator(model, context):
    model.graph[2].op_type = "Cos"


def drop_a_node(model, context):
    model.graph.remove(model.graph[2])


def reorder(model, context):
    model.graph.append(model.graph[0])


def add_an_attribute(model, context):
    model.graph[2].attributes.add(ir.AttrInt64("axis", 1))


def rename_the_output(model, context):
    model.graph.outputs[0].name = "z"


def drop_metadata(model, context):
    model.metadata_props.clear()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (swap_the_operator, "first tensor that differs is 's'"),
        (add_an_attribute, "not well formed.*axis"),
        (rename_the_output, "its outputs are 'z'"),
        (drop_metadata, "metadata 'licence'"),
    ],
)
def test_no_wrong_model_is_returned(run, message):
    model, registry, before = parse(MODEL), registry_of(Pass("wrong", run)), counted("mismatch")
    model.metadata_props.add(key="licence", value="MIT")
    for job in (fnopt.optimize, fnopt.compile):
        with pytest.raises(fnopt.VerificationError, match=message) as caught:
            job(model, registry=registry)
    assert counted("mismatch") == before + 2
    assert pickle.loads(pickle.dumps(caught.value)).verification == caught.value.verification
    with pytest.warns(fnopt.PassSkippedWarning, match=message):
        assert fnopt.optimize(model, registry=registry, on_error="keep").to_proto().graph.node == model.graph.node


def close_a_cycle(model, context):
    model.graph[0].replace_input_with(0, model.graph[2].outputs[0])


def reuse_a_name(model, context):
    model.graph[0].outputs[0].name = "s"


def leave_out_the_data(model, context):
    model.graph.initializers["w"] = ir.Value(name="w")


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (drop_a_node, "'s' is undefined"),
        (reorder, "not sorted"),
        (close_a_cycle, "cycle"),
        (reuse_a_name, "'s' is defined twice"),
        (leave_out_the_data, "'w' has no data"),
    ],
)
def test_a_broken_graph_is_the_pass_s_error_with_or_without_verification(run, cause):
    model, broken = parse(MODEL), Pass("broken", run)
    for job in (
        lambda: fnopt.optimize(model, registry=registry_of(broken)),
        lambda: fnopt.compile(model, registry=registry_of(broken), verify=False),
        lambda: assert_unchanged(broken, MODEL),
    ):
        with pytest.raises(fnopt.PassError, match=f"'broken' left a graph that is not well formed.*{cause}"):
            job()
    with pytest.warns(fnopt.PassSkippedWarning, match=cause):
        kept = fnopt.optimize(model, registry=registry_of(broken), verify=False, on_error="keep")
    assert kept.to_proto().graph.node == model.graph.node


@pytest.mark.parametrize("body", ["r = Reshape(x, a)  y = Exp(r)", "y = Reshape(x, a)", "y = Reshape(w, a)"])
def test_an_output_that_was_declared_wrongly_is_not_held_against_the_pass(body):
    model = parse(f"(float[2,3] x) => (float[2,4] y) {{ s = Shape(x)  a = Abs(s)  {body} }}", w=(6,))
    result = fnopt.optimize(model, strict=True)
    assert "Reshape" not in result.report.after.operators
    assert_same_results(result.to_proto(), model)


def test_each_outcome_is_counted_and_reported():
    for text, outcome in ((MODEL, "verified"), (MODEL.replace("Sin", "local.Op"), "not_verifiable")):
        before = counted(outcome)
        assert fnopt.optimize(parse(text)).report.to_dict()["verification"]["outcome"] == outcome
        assert counted(outcome) == before + 1
    assert fnopt.optimize(parse(MODEL), verify=False).report.verification is None


def test_the_wrong_rule_of_the_standard_pass_is_found_not_the_one_that_cleared_its_way(monkeypatch):
    @rule("Sin")
    def ignore_abs(node, rewriter):
        inner = node.inputs[0].made_by("Abs")
        return inner and rewriter.add("Sin", inner.inputs[0])

    monkeypatch.setattr(rule_set, "RULES", (*rule_set.RULES, ignore_abs))
    with pytest.raises(fnopt.VerificationError, match="--skip ignore_abs avoids it"):
        fnopt.optimize(parse(MODEL))
    assert_same_results(fnopt.optimize(parse(MODEL), options={"skip": "ignore_abs"}).to_proto(), parse(MODEL))


@pytest.mark.parametrize("wrong", ["a", "d", "h", "bg", "abh", "z"])
def test_blame_falls_on_all_the_wrong_rules_and_no_others(wrong):
    assert rules_to_blame("abcdefgh", lambda skipped: set(wrong) <= set(skipped)) == list(wrong.strip("z"))


def test_the_reference_is_the_model_before_its_opset_was_raised(monkeypatch):
    monkeypatch.setattr(
        "fnopt.edits.prepare.convert_opset", lambda model, *_, **__: model.opset_imports.update({"": 13}) or model
    )
    with pytest.raises(fnopt.VerificationError, match="'y' differs"):
        fnopt.optimize(parse("(float[2,2,2] x) => (float[2,2,2] y) { y = Softmax(x) }", 11), opset=13, on_error="keep")
