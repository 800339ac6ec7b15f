"""The tools for plugin authors must fail when they should."""

import subprocess
import sys

import pytest

import fnopt
from fnopt.rules import rule
from fnopt.testing import assert_becomes, assert_unchanged, conformance

test_the_standard_pass_conforms = conformance("standard")

BEFORE = "(float[2] x) => (float[2] y) { a = Abs(x)  n = Neg(x)  m = Neg(n)  s = Softmax(m)  y = Sub(a, s) }"


def test_the_plugin_imports_nothing_into_other_test_runs(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test(pytestconfig): print(pytestconfig.pluginmanager.has_plugin('fnopt'), *sys.modules)"
    )
    command = [sys.executable, "-m", "pytest", "-sq", "-p", "no:hypothesispytest"]
    loaded, *modules = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert loaded == "True"
    assert {name for name in modules if name.startswith("fnopt")} == {"fnopt", "fnopt.pytest_plugin"}
    assert not {"numpy", "onnx", "prometheus_client"} & set(modules)


def test_the_global_pass_is_swapped_for_one_test(pytester):
    pytester.makepyfile("""
        import fnopt
        def test_swapped(fnopt_use_pass):
            fnopt_use_pass("standard")
            fnopt_use_pass(fnopt.ir_pass("mine", print))
            assert fnopt.global_registry().pass_name == "mine"
        def test_restored():
            assert fnopt.global_registry().pass_name is None
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


def test_names_order_and_spelled_out_defaults_do_not_count():
    assert_becomes("standard", BEFORE, "{ one = Softmax<axis = -1>(x)  two = Abs(x)  y = Sub(two, one) }")


@pytest.mark.parametrize(
    ("after", "line"),
    [
        ("{ s = Softmax(x)  a = Abs(x)  y = Sub(s, a) }", r"\+   %1 = Abs \(x\)"),
        ("{ s = Softmax<axis = 0>(x)  a = Abs(x)  y = Sub(a, s) }", r"-   %2 = Softmax <axis = 0>"),
        ("{ s = Softmax(x)  a = Abs(x)  dead = Exp(a)  y = Sub(a, s) }", r"-   %4 = Exp"),
    ],
)
def test_another_graph_is_shown_as_a_diff(after, line):
    with pytest.raises(AssertionError, match=line):
        assert_becomes("standard", BEFORE, after)


def test_the_expected_graph_must_also_give_the_same_results():
    drop_abs = rule("Abs")(lambda node, rewriter: node.inputs[0])
    model = "(float[2] x) => (float[2] y) { a = Abs(x)  y = Exp(a) }"
    with pytest.raises(AssertionError, match="mismatch"):
        assert_becomes(drop_abs, model, "{ y = Exp(x) }")
    with pytest.raises(AssertionError, match="another graph"):
        assert_unchanged(drop_abs, model)


def test_the_suite_finds_a_wrong_result_a_changed_interface_and_a_lost_control_node(pytester):
    pytester.makepyfile("""
        import fnopt.testing
        from onnx_ir.passes import common

        class Careless:
            name = "careless"

            def run(self, model, context):
                common.RemoveUnusedNodesPass()(model)
                model.graph.inputs[:] = [value for value in model.graph.inputs if value.name != "spare"]
                model.doc_string = None
                for node in model.graph:
                    if node.op_type == "Log":
                        node.op_type = "Sqrt"

        test_it = fnopt.testing.conformance(Careless(), expected_failures={"size-tile": "holds", "metadata-kept": "no"})
    """)
    outcome = pytester.runpytest_subprocess("-rf", "-k", "epsilon or unused or control or size-tile or metadata-kept")
    failed = {line.partition("[")[2].partition("]")[0] for line in outcome.outlines if line.startswith("FAILED")}
    assert failed == {"add-tiny-epsilon", "unused-input-kept", "control-node-unread", "size-tile"}
    assert outcome.parseoutcomes()["xfailed"] == 1


def test_an_unknown_case_is_refused():
    with pytest.raises(fnopt.UsageError, match="no case 'absent'"):
        conformance("standard", expected_failures={"absent": "?"})
