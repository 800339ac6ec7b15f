import json
import os
import pickle
from dataclasses import dataclass
from typing import Literal

import pytest
from prometheus_client import generate_latest

import fnopt
from fnopt.rules import RulePass, rule
from tests.model.files import write
from tests.support import cli, metric, parse
from tests.test_registry import Pass

MODEL = parse("(float[N] x) => (float[N] y) { a = Abs(x)  i = Identity(a)  s = Sin(i)  y = Exp(s) }")


@rule("Sin")
def ignore_abs(node, rewriter):
    inner = node.inputs[0].made_by("Abs")
    return inner and rewriter.add("Sin", inner.inputs[0])


@rule("Exp")
def never(node, rewriter):
    return None


class Append:
    def __init__(self, name, key=""):
        self.name, self.key = name, key

    def run(self, model, context):
        model.graph.name += self.name + fnopt.check_options(context.options, ["suffix"]).get("suffix", "")
        context.details.append({"stage": self.name, "nodes": len(model.graph)})

    def cache_key(self):
        return self.key


def test_stages_run_in_order_with_their_own_options_and_leave_the_global_registry_alone():
    before = fnopt.global_registry().pass_name
    passes = [Append("a"), fnopt.PassSequence("none,standard", Append("a.b"))]
    result = fnopt.optimize(MODEL, passes=passes, options={"a.suffix": "1", "a.b.suffix": "2"})
    report = result.report
    assert (result.model.graph.name, report.pass_name) == ("maina1a.b2", "a,standard,a.b")
    assert [(stage.nodes_before, stage.nodes_after) for stage in report.stages] == [(4, 4), (4, 3), (3, 3)]
    assert report.details == [{"stage": "a", "nodes": 4}, {"stage": "a.b", "nodes": 3}]
    assert fnopt.global_registry().pass_name == before


def test_each_stage_is_timed_and_the_sequence_has_no_series():
    runs = metric("fnopt_pass_runs_total", pass_name="standard", outcome="success")
    report = fnopt.compile(MODEL, passes=["standard", Append("timed")]).report
    assert metric("fnopt_pass_runs_total", pass_name="standard", outcome="success") == runs + 1
    assert 0 < metric("fnopt_pass_seconds_total", pass_name="timed") <= report.stages[1].seconds
    assert metric("fnopt_nodes_before_total", pass_name="timed") == 3
    assert b"standard,timed" not in generate_latest()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"options": {"suffix": "1"}},
            "which of the stages 'standard', 'a' the option 'suffix' is for, as in a.suffix",
        ),
        ({"options": {"b.suffix": "1"}}, "the option 'b.suffix'"),
        ({"options": {"a.prefix": "1"}}, "in the stage 'a', the pass has no option 'prefix'; it has 'suffix'"),
        ({"options": {"skip": "absent"}}, "there is no rule 'absent'"),
        ({"registry": fnopt.PassRegistry()}, "passes or a registry"),
    ],
)
def test_an_option_that_reaches_no_stage_is_an_error(keywords, message):
    with pytest.raises(fnopt.UsageError, match=message):
        fnopt.optimize(MODEL, passes=["standard", Append("a")], **keywords)


def test_a_skipped_rule_is_found_in_whichever_stage_has_it():
    passes = ["standard", RulePass("mine", ignore_abs), Append("a")]
    assert "ignore_abs" not in fnopt.optimize(MODEL, passes=passes, options={"skip": "ignore_abs"}).report.rule_hits


@pytest.mark.parametrize("later", [[], [Append("last")]])
def test_a_mismatch_names_its_stage_and_rule(later):
    passes = ["standard", RulePass("mine", never, ignore_abs), *later]
    with pytest.raises(
        fnopt.VerificationError, match=r"stage 'mine' causes it; --option mine\.skip=ignore_abs"
    ) as caught:
        fnopt.optimize(MODEL, passes=passes)
    assert (caught.value.verification.stage, caught.value.verification.rules) == ("mine", ["ignore_abs"])
    assert fnopt.optimize(MODEL, passes=passes, options={"mine.skip": "ignore_abs"}).report.after.nodes == 3


def test_a_lone_pass_of_rules_has_its_rule_named():
    with pytest.raises(fnopt.VerificationError, match="--skip ignore_abs avoids it"):
        fnopt.optimize(
            parse("(float[N] x) => (float[N] y) { a = Abs(x)  y = Sin(a) }"), passes=RulePass("r", ignore_abs)
        )


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda model, context: 1 / 0, "'faulty' failed: ZeroDivisionError"),
        (lambda model, context: model.graph.remove(model.graph[2]), "'faulty' left a graph that is not well formed"),
        (lambda model, context: setattr(model.graph[2], "op_type", "Cos"), "the stage 'faulty' causes it"),
    ],
)
def test_a_failure_is_charged_to_its_stage_and_not_to_the_next(run, message):
    before = metric("fnopt_pass_fallbacks_total", pass_name="faulty")
    with pytest.warns(fnopt.PassSkippedWarning, match=message):
        fnopt.optimize(MODEL, passes=[Append("a"), Pass("faulty", run), "standard"], on_error="keep")
    assert metric("fnopt_pass_fallbacks_total", pass_name="faulty") == before + 1


@pytest.mark.parametrize("key", ["standard.trust-names", "trust_names"])
def test_a_promise_to_one_stage_reaches_the_verifier(key):
    model = parse("(float[N] x, float[N] z) => (int64[1] y) { a = Shape(x)  b = Shape(z)  y = Sub(a, b) }")
    report = fnopt.optimize(model, passes=[Append("a"), "standard"], options={key: True}).report
    assert (report.verification.outcome, "Sub" in report.after.operators) == ("verified", False)


def test_a_renamed_control_node_reaches_the_next_stage():
    def rename(model, context):
        model.graph.node("log").name = "renamed"
        context.control_rets = ["renamed"]

    model = parse("(float[2] x) => (float[2] y) { [log] t = Abs(x)  y = Neg(x) }")
    result = fnopt.optimize(model, passes=[Pass("renamer", rename), "standard"], control_rets=["log"])
    assert (result.control_rets, result.report.after.nodes) == (["renamed"], 2)


def test_the_key_covers_each_stage_s_key_place_and_options():
    def report(*passes, **options):
        return fnopt.optimize(MODEL, passes=passes, options=options, verify=False).report

    a, b = Append("a"), Append("b")
    different = [
        report(a, b),
        report(b, a),
        report(a, b, a),
        report(a, Append("b", "2")),
        report(a, b, **{"b.suffix": "!"}),
    ]
    assert not any(each.cached for each in different)
    again = report(a, b)
    assert (again.cached, [stage.name for stage in again.stages]) == (True, ["a", "b"])
    assert report(a, Append("b", None)).cache_notes == ["the pass 'b' has no cache_key"]


def test_a_sequence_fills_the_one_slot_and_can_be_pickled(monkeypatch):
    monkeypatch.setenv("FNOPT_PASS", "standard, standard")
    registry = fnopt.PassRegistry()
    registry.load_default()
    assert pickle.loads(pickle.dumps(registry.held)).name == registry.pass_name == "standard,standard"
    with pytest.raises(fnopt.PassAlreadyRegisteredError):
        registry.load("standard")


def test_the_command_runs_every_pass_in_a_batch(tmp_path, plugin_site):
    sources = [write(tmp_path / name, MODEL) for name in ("a.onnx", "b.onnx")]
    arguments = ["--pass", "standard", "--pass", "rename", "-j", "1", "--json", "--no-verify"]
    done = cli(
        "optimize", *sources, "-o", tmp_path / "out", *arguments, env=os.environ | {"PYTHONPATH": str(plugin_site)}
    )
    stages = [[stage["name"] for stage in item["report"]["stages"]] for item in json.loads(done.stdout)["models"]]
    assert stages == [["standard", "rename"]] * 2


@dataclass
class Options:
    goal: Literal["speed", "size"] = "speed"
    least_gain: float | None = None
    layers: frozenset[str] = frozenset()
    rounds: int = 1


def test_options_are_parsed_by_their_annotations():
    given = {"goal": "size", "least-gain": 2, "layers": "a, b"}
    assert fnopt.parse_options(given, Options) == Options("size", 2.0, frozenset("ab"))
    wrong = {"goal": "one of 'speed', 'size'", "least_gain": "a number, or null", "rounds": "an integer"}
    for key, wanted in wrong.items():
        with pytest.raises(fnopt.UsageError, match=f"the option '{key}' is {wanted}, not 'x'"):
            fnopt.parse_options({key: "x"}, Options)


def graphs_seen_by(*stages, options=None):
    """Run the stages between two that record the working graph that they are given."""
    seen = []

    @rule("Exp")
    def spy(node, rewriter):
        seen.append(rewriter.working)

    passes = [RulePass("first", spy), *stages, RulePass("last", spy)]
    result = fnopt.optimize(MODEL, passes=passes, options=options, verify=False, cache=False)
    return len(set(seen)), result


def test_adjacent_stages_of_rules_share_one_working_graph_and_are_reported_apart():
    count, result = graphs_seen_by("standard", RulePass("mine", ignore_abs))
    assert count == 1
    assert [node.op_type for node in result.model.graph] == ["Sin", "Exp"]
    assert [(stage.name, stage.rule_hits) for stage in result.report.stages] == [
        ("first", {}),
        ("standard", {"remove_copy": 1}),
        ("mine", {"ignore_abs": 1}),
        ("last", {}),
    ]


def test_a_stage_with_other_promises_gets_a_working_graph_of_its_own():
    assert graphs_seen_by(options={"first.nonempty": True})[0] == 2


def test_an_edit_between_stages_of_rules_is_not_lost():
    class Editing(RulePass):
        def run(self, model, context):
            super().run(model, context)
            model.graph[0].op_type = "Neg"

    count, result = graphs_seen_by(Editing("editing", never))
    assert (count, result.model.graph[0].op_type) == (2, "Neg")
