import json

import numpy as np
import onnx
import pytest

from fnopt.graph.listing import unified_diff
from tests.model.files import weighted, write
from tests.support import assert_same_results, cli, operators, parse

TEXT = """# A comment.
<ir_version: 10, opset_import: ["" : 18]>
main (float[2] x) => (float[2] y) <float third = {0.33333334}> {
  a = Neg(x)
  b = Neg(a)
  c = Identity(b)
  y = Mul(c, third)
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, plugin_site):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(plugin_site))


@pytest.mark.parametrize("content", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")], ids=["lf", "crlf"])
def test_text_goes_through_a_pipe_as_text(content):
    model = onnx.parser.parse_model(cli("run-pass", "standard", input=content, text=False).stdout.decode())
    assert operators(model.graph) == ["Mul"]
    assert onnx.numpy_helper.to_array(model.graph.initializer[0]) == np.float32(1 / 3)


def test_binary_goes_through_a_pipe_as_binary_whatever_the_pass_prints():
    arguments = ["run-pass", "rename", "-", "--cpus", "1", "--gpus", "2", "--jit-level", "0", "--option", "to=7"]
    done = cli(*arguments, "--option", "chatty=true", input=weighted().SerializeToString(), text=False)
    assert onnx.ModelProto.FromString(done.stdout).graph.name == "7"
    assert done.stderr.decode().strip() == "('cpu:0', 'gpu:0', 'gpu:1') 0"


def test_a_file_is_text_by_its_name_and_keeps_every_weight(tmp_path):
    write(tmp_path / "m.onnx", external=True, size_threshold=0)
    assert cli("run-pass", "none", "m.onnx", "-o", "m.onnxtxt").returncode == 0
    assert (tmp_path / "m.onnxtxt").read_text().startswith("<")
    model = onnx.ModelProto.FromString(cli("run-pass", "none", "m.onnxtxt", "--binary", text=False).stdout)
    for pair in zip(model.graph.initializer, weighted().graph.initializer, strict=True):
        np.testing.assert_array_equal(*map(onnx.numpy_helper.to_array, pair))
    assert_same_results(model, weighted())


def test_what_text_cannot_hold_is_refused(tmp_path):
    write(tmp_path / "m.onnx", parse("() => (complex64[1] y) { y = Identity(c) }", c=np.complex64([1j])))
    done = cli("run-pass", "none", "m.onnx", "-o", "m.onnxtxt")
    assert (done.returncode, "cannot hold" in done.stderr, (tmp_path / "m.onnxtxt").exists()) == (1, True, False)


def test_the_diff_of_one_rule_shows_only_its_work():
    lines = cli("run-pass", "standard", "--rule", "cancel_negations", "--diff", input=TEXT).stdout.splitlines()
    changed = ["-   a = Neg (x)", "-   b = Neg (a)", "-   c = Identity (b)", "+   c = Identity (x)"]
    assert [line for line in lines[2:] if line[0] in "+-"] == changed
    report = json.loads(cli("run-pass", "none", "--diff", "--json", input=TEXT).stdout)
    assert (report["diff"], report["after"]["nodes"]) == ([], 4)


@pytest.mark.parametrize(
    ("arguments", "text", "status", "message"),
    [
        (["absent"], TEXT, 2, "no pass is called 'absent'"),
        (["contested"], TEXT, 1, "each have a pass"),
        (["standard", "--rule", "absent"], TEXT, 2, "there is no rule 'absent'"),
        (["standard", "--gpus", "-1"], TEXT, 2, "number of GPUs"),
        (["standard", "-o", "-", "--diff"], TEXT, 2, "no room"),
        (
            ["standard"],
            TEXT.replace("(a)", "(a"),
            1,
            ") not found. [ParseError at position (line: 6",
        ),
        (["standard"], "", 1, "it is empty"),
    ],
)
def test_a_failure_names_its_cause_and_prints_no_model(arguments, text, status, message):
    done = cli("run-pass", *arguments, input=text)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_a_long_diff_leads_from_one_listing_to_the_other():
    before = [f"line {number}" for number in range(3000)]
    after = [f"{line} changed" if number % 3 else line for number, line in enumerate(before) if number % 7]
    lines = list(unified_diff(before, after))[3:]
    assert [line[1:] for line in lines if line[0] != "+"] == before
    assert [line[1:] for line in lines if line[0] != "-"] == after
    assert sum(line[0] == " " for line in lines) == len({*before} & {*after})
