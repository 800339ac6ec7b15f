"""Names come from models, and stay text wherever they are written."""

import json
import os
import zipfile

import numpy as np
import onnx
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import fnopt
from tests.model.files import write
from tests.support import cli, parse

ODD = '\x1b]0;title\x07\x1b[2J\r\nError: forged\u202e\x9b"\\{0}%s é模'


def oddly_named(*, custom=False, factor=2):
    """Each name, of a value, a node, a dimension or an operator, ends in ODD."""
    last = "local.Op(m)" if custom else "LogSoftmax(m)"
    model = parse(f"(float[N,2] x) => (float[N,2] y) {{ i = Identity(x)  m = Mul(i, w)  y = {last} }}")
    graph = model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32([factor, 1]), "w"))
    for named in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        named.name += ODD
    for node in graph.node:
        node.name, node.op_type = node.op_type + ODD, node.op_type + ODD * bool(node.domain)
        node.input[:], node.output[:] = ([name + ODD for name in names] for names in (node.input, node.output))
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = ODD
    return model


@pytest.mark.parametrize(
    "command",
    [
        "optimize custom.onnx --explain",
        "optimize m.onnx --outputs absent",
        "optimize m.onnx --input-shape 1,3",
        "optimize m.onnx custom.onnx -o out",
        "verify m.onnx other.onnx",
        "run m.onnx --placement --profile",
        "run custom.onnx",
        "run-pass standard m.onnx --diff",
        "compare custom.onnx --pass standard",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_in_a_terminal(command, encoding, tmp_path):
    models = {"m": oddly_named(), "custom": oddly_named(custom=True), "other": oddly_named(factor=3)}
    for name, model in models.items():
        write(tmp_path / f"{name}.onnx", model)
    done = cli(*command.split(), cwd=tmp_path, text=False, env=os.environ | {"PYTHONIOENCODING": encoding})
    lines = (done.stdout + done.stderr).decode(encoding).replace(os.linesep, "\n").split("\n")
    assert all(line.isprintable() and not line.startswith(("Error: forged", "Traceback")) for line in lines)
    assert any("forged" in line for line in lines)


def test_in_what_a_library_logs(tmp_path):
    model = oddly_named()
    model.graph.output[0].type.tensor_type.ClearField("elem_type")
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = ODD
    warnings = cli("optimize", write(tmp_path / "m.onnx", model)).stderr
    assert ("forged" in warnings, "\x1b" in warnings) == (True, False)


def test_in_json_a_trace_and_a_label(tmp_path):
    path = write(tmp_path / "m.onnx", oddly_named())
    report = json.loads(cli("run", path, "--jit-level", 0, "--json", "--trace", tmp_path / "trace.json").stdout)
    assert report["outputs"][0]["name"] == f"y{ODD}"
    events = json.loads((tmp_path / "trace.json").read_text(encoding="utf-8"))["traceEvents"]
    assert f"LogSoftmax{ODD}" in [event["name"] for event in events]
    fnopt.compile(oddly_named(custom=True), host_kernels=[fnopt.host_kernel("local", f"Op{ODD}")(np.abs)])
    samples = (s for family in text_string_to_metric_families(generate_latest().decode()) for s in family.samples)
    assert f"local.Op{ODD}" in [sample.labels.get("operator") for sample in samples]


def test_in_the_members_of_an_archive(tmp_path):
    names = [
        "../../up",
        "/model/Add_output_0",
        "a\\b",
        "nul\0a",
        "nul\0b",
        "C:x",
        "file",
        "y.npy",
        "y",
        "%2F",
        "nul%00a",
    ]
    model = parse("() => () {}")
    for index, name in enumerate(names):
        model.graph.input.append(onnx.helper.make_tensor_value_info(f"{name}.in", 1, [1]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, [1]))
        model.graph.node.append(onnx.helper.make_node("Elu", [f"{name}.in"], [name], alpha=index + 1.0))
    path = write(tmp_path / "m.onnx", model)
    model.graph.node[0].op_type = "Neg"
    model.graph.node[0].ClearField("attribute")
    with pytest.raises(fnopt.VerificationError) as caught:
        fnopt.verify_models(path, model)
    saved, feed = caught.value.verification.inputs_path, caught.value.verification.feed
    assert cli("run", path, "-i", saved, "-o", tmp_path / "out.npz").returncode == 0
    with np.load(tmp_path / "out.npz") as outputs, zipfile.ZipFile(tmp_path / "out.npz") as archive:
        members = archive.namelist()
        np.testing.assert_array_equal([outputs[member] for member in members], fnopt.compile(path).run(None, feed))
        assert {"/model/Add_output_0", "file", "y"} <= set(outputs)
    assert not [member for member in members if ".." in member.split("/")]


@pytest.mark.parametrize("victim", [b"node", b"inner", b"given", b"weight", b"batch", b"Relu", b"main"])
def test_a_name_that_is_no_utf8_is_refused(victim, tmp_path):
    model = parse(
        "(float[batch] given) => (float[?] y) { [node] inner = Mul(given, weight)  y = Relu(inner) }", weight=(1,)
    )
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(victim, b"\xff" + victim[1:]))
    with pytest.raises(fnopt.ModelError, match="UTF-8"):
        fnopt.optimize(tmp_path / "m.onnx")


def test_a_doc_string_that_is_no_utf8_is_kept_in_escapes():
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.node[0].doc_string = "C:/Users/Andr?/net.py"
    optimized = fnopt.optimize(model.SerializeToString().replace(b"?", b"\xe9")).to_proto()
    assert optimized.graph.node[0].doc_string == r"C:/Users/Andr\xe9/net.py"
