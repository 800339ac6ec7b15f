import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest

import fnopt
from tests.model.files import weighted, write
from tests.support import parse


def refused(path, message):
    with pytest.raises(fnopt.ModelError, match=message) as caught:
        fnopt.optimize(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n", "git lfs pull"),
        (pickle.dumps({"weights": [1]}), "pickle"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        (b"\x1c\0\0\0TFL3" + bytes(99), "TensorFlow Lite"),
        (b'\x10\0\0\0\0\0\0\0{"a": {}}', "safetensors"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b'{"error": "not found"}', "it is text"),
        (bytes(5000), "not an ONNX model"),
        (onnx.numpy_helper.from_array(np.ones(3), "w").SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_content_is_named(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    refused(tmp_path / "m.onnx", message)


def test_what_is_no_readable_model_file(tmp_path):
    refused(tmp_path / "absent.onnx", "No such file")
    refused(tmp_path, "folder")
    with zipfile.ZipFile(tmp_path / "m.onnx", "w") as archive:
        archive.writestr("data.pkl", "")
    refused(tmp_path / "m.onnx", "PyTorch")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    model = weighted()
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in [*range(1, 200), *range(200, len(whole), 97), *range(len(whole) - 150, len(whole))]:
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        refused(tmp_path / "m.onnx", "truncated")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float x) => (float y) { a = Add(x, b)  b = Neg(a)  y = Abs(b) }", "cycle.*'[ab]', '[ab]'"),
        ("(float x) => (float y) { y = Add(x, y) }", "cycle"),
        ("(float x) => (float y) { y = Add(x, ghost) }", "'ghost' is undefined"),
        ("(float x) => (float y) { z = Neg(x) }", "output 'y'.*undefined"),
        ("(float x) => (float y) { y = Neg(x)  y = Abs(x) }", "'y' is defined twice"),
        (
            """(bool c) => (float y) { y = If<then_branch = a () => (float p) { p = Neg(ghost) },
                else_branch = b () => (float q) { q = Neg(c) }>(c) }""",
            "'ghost'",
        ),
        (
            """(bool c) => (float y) { y = If<then_branch = a () => (float p) { p = Neg(y) },
                else_branch = b () => (float q) { q = Neg(c) }>(c) }""",
            "cycle",
        ),
        (
            """(float x) => (float y) { y = local.F(x) }
            <domain: "local", opset_import: ["local" : 1]> F (a) => (b) { b = local.G(a) }
            <domain: "local", opset_import: ["local" : 1]> G (a) => (b) { b = local.F(a) }""",
            "recursive: '[FG]' -> '[FG]' -> ",
        ),
    ],
)
def test_a_graph_that_makes_no_sense(tmp_path, text, message):
    refused(write(tmp_path / "m.onnx", parse(text)), message)


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("typed", [False, True])
def test_a_tensor_with_less_data_than_its_shape_needs(tmp_path, size, typed):
    model = parse("(float[?] x) => (float[?] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.helper.make_tensor("w", 1, [size], np.ones(size, np.float32), raw=not typed))
    model.graph.initializer[0].dims[0] += 1
    refused(write(tmp_path / "m.onnx", model), "'w'")


def test_missing_and_short_external_data(tmp_path):
    path, data = write(tmp_path / "m.onnx", external=True), tmp_path / "m.onnx.data"
    os.truncate(data, data.stat().st_size - 1)
    refused(path, r"'m\.onnx\.data' is too short")
    data.unlink()
    refused(path, r"'m\.onnx\.data'.*No such file")


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("{outside}", "absolute"),
        ("../m.onnx.data", r"'\.\.'"),
        ("a\\..\\..\\m.onnx.data", r"'\.\.'"),
        ("link", "outside"),
        ("up/m.onnx.data", "outside"),
    ],
)
def test_a_data_location_may_not_lead_elsewhere(tmp_path, monkeypatch, location, message):
    model = onnx.load(write(tmp_path / "m.onnx", external=True), load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(outside=tmp_path / "m.onnx.data")
    (inner := tmp_path / "inner").mkdir()
    (inner / "link").symlink_to(tmp_path / "m.onnx.data")
    (inner / "up").symlink_to(tmp_path)
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(inner)
    refused("m.onnx", message)


def test_a_proto_whose_data_is_elsewhere_asks_for_the_path(tmp_path):
    model = onnx.load(write(tmp_path / "m.onnx", external=True), load_external_data=False)
    with pytest.raises(fnopt.ModelError, match="give the model's path"):
        fnopt.optimize(model)


def test_unsorted_nodes_are_sorted():
    model = parse("(float[2] x) => (float[2] y) { y = Sub(b, a)  b = Exp(a)  a = Abs(x) }")
    optimized = fnopt.optimize(model).to_proto()
    assert [node.op_type for node in optimized.graph.node] == ["Abs", "Exp", "Sub"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('() => (string[2] y) { y = Constant<value = string[2] {"a"}>() }', "1 strings"),
        ("(undefined[2] x) => (float[2] y) { y = Neg(x) }", "'x' has no element type"),
        (f"(uint8[2000] x) => (uint8[] y) <uint8[2000] w = {{{'1,' * 1998}1}}> {{ y = Add(x, w) }}", "does not fit"),
    ],
    ids=["strings", "input", "varints"],
)
def test_data_and_types_that_are_missing(text, message):
    model = parse(text.replace("undefined", "int8"))
    for value in model.graph.input if "undefined" in text else ():
        value.type.tensor_type.ClearField("elem_type")
    with pytest.raises(fnopt.ModelError, match=message):
        fnopt.InterpreterExecutable(model)


@pytest.mark.parametrize(
    "text",
    [
        "(float[2,3] x) => (float[] y) <float[2] s = {0.5, 2.5}> { r = Reshape(x, s)  y = Add(r, x) }",
        """(bool c) => (float[] y) { y = If<then_branch = a () => () { p = Not(c) },
            else_branch = b () => () { q = Not(c) }>(c) }""",
    ],
)
def test_a_node_that_cannot_run_stays_and_is_named(text):
    verification = fnopt.optimize(parse(text)).report.verification
    assert verification.outcome == "not_verifiable"
    assert "the Reshape node" in verification.reason or "the If node" in verification.reason
