import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes import common

import fnopt
from tests.model.files import weighted
from tests.support import assert_same_results, operators, parse

MODEL = "(float[2] x) => (float[2] y) { a = Identity(x)  b = Neg(a)  c = Neg(b)  [watch] d = Exp(b)  y = Abs(c) }"


class Spy:
    name = "spy"

    def run(self, model, context):
        self.context = context
        model.graph[0].op_type = "Relu"


def test_the_pass_hears_of_devices_that_do_not_exist_and_nothing_else_is_touched(fnopt_use_pass):
    registry, spy, model = fnopt_use_pass("none"), Spy(), ir.from_proto(parse(MODEL))
    runner = fnopt.PassRunner()
    assert runner.devices == ("cpu",)
    result = runner.add_gpus(1).add_cpus(2).add_gpus(1).set_jit_level(1).run(spy, model, options={"a": 1})
    assert (spy.context.devices, spy.context.jit_level) == (("cpu:0", "cpu:1", "gpu:0", "gpu:1"), 1)
    assert (result.graph[0].op_type, model.graph[0].op_type, registry.pass_name) == ("Relu", "Identity", None)


@pytest.mark.parametrize("call", [lambda r: r.add_cpus(-1), lambda r: r.add_gpus(1.5), lambda r: r.set_jit_level(3)])
def test_a_wrong_setting_is_refused_at_once(call):
    with pytest.raises(fnopt.UsageError):
        call(fnopt.PassRunner())


def test_unknown_and_ambiguous_names_are_different_errors(plugin_site, monkeypatch, fnopt_runner):
    monkeypatch.syspath_prepend(plugin_site)
    with pytest.raises(fnopt.UnknownPassError):
        fnopt_runner.run("absent", parse(MODEL))
    with pytest.raises(fnopt.AmbiguousPassError):
        fnopt_runner.run("contested", parse(MODEL))


def test_one_rule_runs_alone(fnopt_runner):
    report = fnopt_runner.result("standard", parse(MODEL), options={"only": "cancel_negations"}).report
    assert (report.rule_hits, report.after.operators) == ({"cancel_negations": 1}, {"Identity": 1, "Abs": 1})


def drop_unused(proto):
    return ir.to_proto(common.RemoveUnusedNodesPass()(ir.from_proto(proto)).model)


@pytest.mark.parametrize(
    "adapted",
    [
        fnopt.ir_pass("instance", common.RemoveUnusedNodesPass()),
        fnopt.ir_pass("class", common.RemoveUnusedNodesPass),
        fnopt.proto_pass("function", drop_unused),
    ],
    ids=lambda adapted: adapted.name,
)
def test_an_adapted_optimizer_works_and_keeps_control_nodes_that_it_knows_nothing_of(adapted, fnopt_runner):
    assert "Exp" not in fnopt_runner.result(adapted, parse(MODEL)).report.after.operators
    kept = fnopt_runner.result(adapted, parse(MODEL), control_rets=["watch"]).to_proto()
    assert ("Exp" in operators(kept.graph), [value.name for value in kept.graph.output]) == (True, ["y"])
    with pytest.raises(fnopt.UsageError, match="has no option 'speed'"):
        fnopt_runner.run(adapted, parse(MODEL), options={"speed": 1})


def test_an_adapted_function_gets_its_options_and_real_weights_and_may_edit_in_place(fnopt_runner):
    def rename(proto, new_name):
        assert np.array_equal(*(onnx.numpy_helper.to_array(each.graph.initializer[0]) for each in (proto, weighted())))
        proto.graph.name = new_name

    result = fnopt_runner.result(fnopt.proto_pass("rename", rename), weighted(), options={"new-name": "it"})
    assert result.model.graph.name == "it"
    assert_same_results(result.to_proto(), weighted())


@pytest.mark.parametrize("adapt", [fnopt.ir_pass, fnopt.proto_pass])
def test_an_adapted_function_that_returns_no_model_is_told_so(adapt, fnopt_runner):
    with pytest.raises(fnopt.PassError, match="'pair' failed: its optimizer returned a tuple"):
        fnopt_runner.run(adapt("pair", lambda model: (model, True)), parse(MODEL))
