import json

import numpy as np
import pytest

from tests.model.files import write
from tests.support import cli, parse


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        "(double[N] a, double[N] b) => (double[N] file, seq(double[?]) q)"
        "{ s = Add(a, b)  file = Acosh(s)  q = SequenceConstruct(a, s) }"
    )
    write(tmp_path / "m.onnx", parse(text))
    np.savez("both.npz", a=[1.0], b=[2.0])
    np.save("one.npy", [1.5])


@pytest.mark.parametrize("inputs", [["-i", "both.npz"], ["-i", "a=one.npy", "-i", "b=one.npy"]])
@pytest.mark.parametrize("level", ["0", "2"])
def test_inputs_and_outputs_in_files(inputs, level):
    assert cli("run", "m.onnx", *inputs, "-o", "out.npz", "--jit-level", level, "--quiet").returncode == 0
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["file", "q/0", "q/1"]
        np.testing.assert_allclose(outputs["file"], np.arccosh([3]))


def test_generated_inputs_placement_and_profile():
    done = cli("run", "m.onnx", "--placement", "--profile", "--trace", "trace.json")
    assert all(part in done.stdout for part in ("no kernel", "Operator", "output bytes", "generated inputs"))
    with open("trace.json") as trace:
        kinds = {event["cat"] for event in json.load(trace)["traceEvents"]}
    assert kinds == {"ONNX Runtime", "Acosh", "Add", "SequenceConstruct"}
    report = json.loads(cli("run", "m.onnx", "--json", "--input-shape", "a:7 b:7").stdout)
    assert report["outputs"][0] == {"name": "file", "dtype": "float64", "shape": [7]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-i", "absent.npz"], "absent.npz: No such file"),
        (["-i", "m.onnx"], "not an .npz"),
        (["-i", "a=one.npy"], "'b' is missing"),
        (["-i", "one.npy"], "its inputs are 'a', 'b'"),
        (["-o", "m.onnx"], "would be replaced"),
        (["--device", "tpu"], "absent"),
    ],
)
def test_failures_are_one_line(arguments, message):
    done = cli("run", "m.onnx", *arguments)
    assert done.returncode in (1, 2)
    assert done.stderr.count("\n") == 1
    assert message in done.stderr
