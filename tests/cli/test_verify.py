import json

import numpy as np
import pytest

from tests.model.files import contents, write
from tests.support import cli, parse

MODEL = "(float[N] x) => (float[N] y) {{ a = Abs(x)  t = {}(a)  y = Neg(t) }}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name, op in (("sin", "Sin"), ("tanh", "Tanh"), ("unknown", "local.Op")):
        write(tmp_path / f"{name}.onnx", parse(MODEL.format(op)))


def test_a_mismatch_names_the_tensor_and_saves_inputs_that_show_it_again():
    done = cli("verify", "sin.onnx", "tanh.onnx", "--json")
    found = json.loads(done.stdout)["verification"]
    assert (done.returncode, found["outcome"], found["tensor"]) == (1, "mismatch", "t")
    assert found["inputs_path"] in done.stderr
    assert cli("verify", "sin.onnx", "tanh.onnx", "--inputs", found["inputs_path"]).returncode == 1


def test_given_inputs_and_tolerances_are_what_counts():
    np.save("small.npy", np.float32([0.1]))
    assert cli("verify", "sin.onnx", "tanh.onnx", "--inputs", "small.npy").returncode == 1
    done = cli("verify", "sin.onnx", "tanh.onnx", "--inputs", "small.npy", "--rtol", "0", "--atol", "1e-3")
    assert done.returncode == 0
    assert done.stdout.startswith("Verified: the results agree on 1 given input.")


def test_what_is_not_verifiable_is_written_and_said_unless_strict(tmp_path):
    before = contents(tmp_path)
    assert cli("optimize", "unknown.onnx", "--strict").returncode == 1
    assert contents(tmp_path) == before
    for flags, stream in (([], "stdout"), (["--quiet"], "stderr")):
        done = cli("optimize", "unknown.onnx", *flags)
        assert done.returncode == 0
        assert "NOT VERIFIABLE: nothing implements 'local.Op'" in getattr(done, stream)


def test_a_wrong_pass_writes_nothing_unless_verification_is_off(tmp_path, plugin_site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(plugin_site))
    arguments = "optimize", "sin.onnx", "-o", "out.onnx", "--pass", "rename", "--option", "last_op=Abs"
    done = cli(*arguments)
    assert (done.returncode, done.stderr.count("\n"), (tmp_path / "out.onnx").exists()) == (1, 1, False)
    assert "Not verified" in cli(*arguments, "--no-verify").stdout
