import contextlib
import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from prometheus_client import REGISTRY

import fnopt
from tests.model.files import weighted
from tests.support import assert_same_results, parse
from tests.test_registry import Pass, registry_of

LOGGED = "(float[2] x) => (float[2] y) { i = Identity(x)  [log] t = Identity(i)  y = Neg(x) }"


def vandalize(model, context):
    for value in list(model.graph.initializers.values()):
        with contextlib.suppress(ValueError):
            value.const_value.numpy()[...] = 0
        value.const_value.metadata_props["seen"] = "yes"
        value.name += "_renamed"
    for node in model.graph:
        node.attributes.clear()
    context.control_rets.clear()
    raise RuntimeError("oops")


def test_the_callers_model_is_intact_whatever_the_pass_does():
    proto = weighted()
    proto.graph.initializer.append(onnx.helper.make_tensor("small", 1, [2], [1, 2]))
    model = ir.from_proto(weighted())
    for name, size in (("small", 2), ("large", 900)):
        model.graph.register_initializer(ir.val(name, const_value=ir.tensor(np.ones(size, np.float32), name=name)))
    before = proto.SerializeToString(), ir.to_proto(model)
    for argument in (proto, model):
        with pytest.raises(fnopt.PassError, match="oops"):
            fnopt.optimize(argument, registry=registry_of(Pass("vandal", vandalize)))
    assert (proto.SerializeToString(), ir.to_proto(model)) == before


def test_keep_goes_on_with_the_prepared_model_and_warns_and_counts():
    model = weighted()
    model.graph.node[0].name = "first"
    with pytest.warns(fnopt.PassSkippedWarning, match="oops"):
        result = fnopt.optimize(
            model,
            registry=registry_of(Pass("quitter", vandalize)),
            on_error="keep",
            dims={"N": 3},
            control_rets=["first"],
        )
    assert REGISTRY.get_sample_value("fnopt_pass_fallbacks_total", {"pass_name": "quitter"}) == 1
    assert "oops" in result.report.pass_error
    assert result.control_rets == ["first"]
    assert result.model.graph.inputs[0].shape == [3, 64]
    assert result.to_proto().graph.initializer == model.graph.initializer


def test_the_pass_gets_its_context():
    seen = []
    registry = registry_of(Pass("curious", lambda model, context: seen.append(context)))
    fnopt.optimize(
        parse(LOGGED), registry=registry, devices=["gpu:1", "cpu"], jit_level=1, options={"a": 1}, control_rets="log"
    )
    assert seen == [fnopt.PassContext(("gpu:1", "cpu"), 1, {"a": 1}, ["log"])]


def test_a_pass_may_serialize_its_model_with_onnx_ir():
    registry = registry_of(Pass("round trip", lambda model, context: ir.from_proto(ir.to_proto(model))))
    assert_same_results(fnopt.optimize(weighted(), registry=registry).to_proto(), weighted())


def test_a_control_node_survives_with_what_it_needs():
    result = fnopt.optimize(parse(LOGGED), control_rets=["log"])
    assert [(node.name, node.inputs[0].name) for node in result.model.graph] == [("log", "x"), ("", "x")]
    assert not result.control_rets_updated
    assert fnopt.optimize(parse(LOGGED)).report.after.nodes == 1


def test_a_renamed_control_node_is_reported_and_the_callers_list_is_not_edited():
    def rename(model, context):
        model.graph.node("log").name = context.control_rets[0] = "trace"

    given = ["log"]
    result = fnopt.optimize(parse(LOGGED), registry=registry_of(Pass("renamer", rename)), control_rets=given)
    assert (result.control_rets, result.control_rets_updated, given) == (["trace"], True, ["log"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"control_rets": ["lag"]}, "no node 'lag'.*'log'"),
        ({"on_error": "ignore"}, "on_error"),
        ({"options": {"colour": 1}, "on_error": "keep"}, "no option 'colour'.*'skip'"),
        ({"options": {"skip": "fold"}}, "no rule 'fold'.*fold_constants"),
        ({"options": {"nonempty": "yes"}}, "true or false"),
    ],
)
def test_a_wrong_keyword_is_explained(keywords, message):
    with pytest.raises(fnopt.UsageError, match=message):
        fnopt.optimize(parse(LOGGED), **keywords)


def test_the_report(tmp_path):
    result = fnopt.optimize(weighted())
    result.save(tmp_path / "o.onnx")
    report = json.loads(json.dumps(result.report.to_dict()))
    assert report["before"] == {"nodes": 4, "operators": {"MatMul": 2, "Relu": 1, "Transpose": 1}, "opset": 18}
    assert report["rule_hits"] == {"fold_constants": 1}
    assert report["saved"]["path"] == str(tmp_path / "o.onnx")
    assert 0 < report["pass_seconds"] < report["seconds"]
