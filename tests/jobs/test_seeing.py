"""Looking into a model: inspect, the profile of nodes, and the differences at inner tensors."""

import json

import numpy as np
import onnx
import pytest

import fnopt
from tests.model.files import write
from tests.support import cli, parse

MODEL = """(float[batch,n,64] x) => (float[batch,?,32] y) { [pad] p = Pad(x, pads)  [join] c = Concat<axis=1>(p, x)
    [dense] m = MatMul(c, w)  [curve] y = Tanh(m) }"""


def model():
    made = parse(MODEL, pads=[0, 1, 0, 0, 0, 0], w=(64, 32))
    onnx.helper.set_model_props(made, {"author": "a team"})
    return made


def test_inspect_derives_shapes_and_counts_work_at_given_sizes():
    info = fnopt.inspect(model(), tensors="concat")
    assert [(each.name, each.shape, each.node) for each in info.tensors] == [("c", ["batch", "2*n+1", 64], "join")]
    assert (info.opsets["ai.onnx"], info.metadata["author"], info.nodes) == (18, "a team", 4)
    assert (info.weights[0].name, info.weights[0].bytes, info.parameters) == ("w", 64 * 32 * 4, 64 * 32 + 6)
    assert {each.op: each.multiply_adds for each in info.operators}["MatMul"] is None
    (product,) = (each for each in fnopt.inspect(model(), dims={"batch": 2, "n": 3}).operators if each.op == "MatMul")
    assert (product.multiply_adds, product.bytes) == (14 * 64 * 32, 4 * (14 * 64 + 64 * 32 + 14 * 32))


def test_the_command_reads_no_weights(tmp_path):
    path = write(tmp_path / "m.onnx", model(), external=True)
    shown = cli("inspect", path, "--tensors").stdout
    assert "[batch, 2*n+1, 64]" in shown and "--dim batch=N --dim n=N" in shown
    (data,) = (each for each in tmp_path.iterdir() if each.is_file() and each != path)
    data.write_bytes(b"\xff" * data.stat().st_size)
    assert cli("inspect", path, "--tensors").stdout == shown
    as_json = json.loads(cli("inspect", path, "--json", "--input-shape", "x:1,2,64").stdout)
    assert as_json["outputs"] == [fnopt.inspect(path, dims={"batch": 1, "n": 2}).to_dict()["outputs"][0]]
    assert as_json["outputs"][0]["shape"] == [1, 5, 32]


def test_the_profile_has_each_node_under_its_name_in_the_source():
    executable, feed = fnopt.compile(model()), {"x": np.ones((2, 3, 64), np.float32)}
    profile = executable.profile_nodes(feed)
    inside = {event.name: event.op for event in profile.events if event.op != "ONNX Runtime"}
    assert inside == {"pad": "Pad", "join": "Concat", "dense": "MatMul", "curve": "Tanh"}
    np.testing.assert_array_equal(profile.outputs[0], executable.run(None, feed)[0])
    assert "session" not in profile.table() and "MatMul" in profile.operator_table()
    assert "dense" in {event["name"] for event in profile.chrome_trace()["traceEvents"]}


def test_the_differences_show_where_two_models_part(tmp_path):
    other = model()
    other.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.zeros((64, 32), np.float32), "w"))
    with pytest.raises(fnopt.VerificationError) as raised:
        fnopt.verify_models(model(), other, tensors=True)
    found = raised.value.verification.tensors
    assert [(each.name, each.relative) for each in found] == [("p", 0), ("c", 0), ("m", 1), ("y", 1)]
    done = cli("verify", write(tmp_path / "a.onnx", model()), write(tmp_path / "b.onnx", other), "--tensors")
    assert done.returncode and [line.split()[0] for line in done.stdout.splitlines()[1:5]] == list("pcmy")
