"""A final slash means a folder, and an archive without arrays is no request for generated inputs."""

import json
import os

import numpy as np
import pytest

import fnopt
from tests.model.files import weighted, write
from tests.support import cli, parse


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "m.onnx")


@pytest.mark.parametrize(("source", "target"), [("m.onnx", "new/"), ("m.onnx", "new/deep/."), (".", "new.onnx/")])
def test_optimize_writes_into_a_new_folder(source, target):
    assert cli("optimize", source, "--no-verify", "-o", target).returncode == 0
    assert os.listdir(target) == ["m.onnx"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimize", "m.onnx", "-o", "m.onnx/"], "is not a folder"),
        (["optimize", "m.onnx", "-o", "new/../"], "would replace m.onnx"),
        (["optimize", "absent.onnx", "-o", "new/"], "No such file"),
        (["run", "m.onnx", "-o", "new/"], "names a folder"),
        (["run", "m.onnx", "--trace", "new/"], "names a folder"),
        (["run-pass", "standard", "m.onnx", "-o", "new/"], "names a folder"),
    ],
)
def test_a_command_that_cannot_use_the_folder_writes_nothing(arguments, message):
    done = cli(*arguments)
    assert (done.returncode != 0, message in done.stderr, os.listdir()) == (True, True, ["m.onnx"])


@pytest.mark.parametrize("target", ["new/", "new/.", "m.onnx/"])
def test_save_needs_the_name_of_a_file(target):
    with pytest.raises(fnopt.SaveError, match="names a folder"):
        fnopt.optimize(weighted(), verify=False).save(target)
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize(
    "arguments", ["run m.onnx --no-verify", "optimize m.onnx", "verify m.onnx m.onnx", "compare m.onnx --pass standard"]
)
def test_an_empty_archive_lacks_the_inputs(arguments):
    np.savez("empty.npz")
    done = cli(*arguments.split(), "--inputs", "empty.npz")
    assert (done.returncode, "the input 'x' is missing" in done.stderr) == (2, True)


def test_an_empty_archive_suits_a_model_without_inputs(tmp_path):
    np.savez("empty.npz")
    write(tmp_path / "m.onnx", parse("() => (float[2] y) { y = Neg(w) }", w=(2,)))
    assert json.loads(cli("run", "m.onnx", "-i", "empty.npz", "--json").stdout)["inputs"] == "given"
