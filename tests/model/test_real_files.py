"""Files as people really have them give the same result as a clean one, through the command, cold and warm."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import fnopt
from tests.model.files import contents, weighted, write
from tests.support import FNOPT, assert_close, assert_same_results, cli, parse, run, sample_feed


def named(name, external=True):
    def make(folder):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        return write(path, external=external)

    return make


def relocated(location):
    """The data file is at `location`, as the model spells it."""

    def make(folder):
        model = onnx.load(write(folder / "m.onnx", external=True), load_external_data=False)
        (data := folder / location.replace("\\", "/")).parent.mkdir(exist_ok=True)
        (folder / "m.onnx.data").rename(data)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return folder / "m.onnx"

    return make


def name_that_is_no_utf8(folder):
    if sys.platform != "linux":
        pytest.skip("other systems have no such names")
    return write(folder / "m.onnx", external=True).rename(folder / os.fsdecode(b"caf\xe9.onnx"))


def hugging_face_cache(folder):
    (folder / "blobs").mkdir()
    (snapshot := folder / "snapshots" / "abc" / "onnx").mkdir(parents=True)
    write(snapshot / "model.onnx", external=True, location="model.onnx_data")
    for index, file in enumerate(list(snapshot.iterdir())):
        file.rename(folder / "blobs" / f"hash{index}")
        file.symlink_to(f"../../../blobs/hash{index}")
    return snapshot / "model.onnx"


def hard_links(folder):
    (folder / "store").mkdir()
    write(folder / "store" / "m.onnx", external=True)
    for name in ("m.onnx", "m.onnx.data"):
        (folder / name).hardlink_to(folder / "store" / name)
    return folder / "m.onnx"


def edited(edit):
    def make(folder):
        edit((model := weighted()).graph)
        return write(folder / "m.onnx", model)

    return make


def in_typed_fields(graph):
    for tensor in graph.initializer:
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, numpy_helper.to_array(tensor)))


def in_constant_nodes(graph):
    for tensor in graph.initializer:
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    graph.ClearField("initializer")


def as_text(prefix="", newline="\n", encoding="utf-8"):
    def make(folder):
        (folder / "m.onnxtxt").write_text(prefix + onnx.printer.to_text(weighted()), encoding, newline=newline)
        return folder / "m.onnxtxt"

    return make


LAYOUTS = {
    "spaces and accents": named("my models/Über 模型 (1).onnx"),
    "capitals": named("MODEL.ONNX"),
    "no suffix": named("model", external=False),
    "signs of shells and globs": named("a=b,c%d#[e]'.onnx"),
    "a name that is no UTF-8": name_that_is_no_utf8,
    "a file for each tensor": lambda folder: write(folder / "m.onnx", external=True, all_tensors_to_one_file=False),
    "a subfolder": relocated("weights/all.bin"),
    "a subfolder from Windows": relocated("weights\\all.bin"),
    "a leading dot": relocated("./all.bin"),
    "the Hugging Face cache": hugging_face_cache,
    "hard links": hard_links,
    "typed fields": edited(in_typed_fields),
    "Constant nodes": edited(in_constant_nodes),
    "unsorted nodes": edited(lambda graph: graph.node.reverse()),
    "text": as_text(),
    "text with CRLF and a comment": as_text("# déjà vu\n", "\r\n"),
    "text with a byte-order mark": as_text(encoding="utf-8-sig"),
}


def essence(model):
    nodes = [(node.op_type, node.input, node.output) for node in model.graph.node]
    return nodes, {tensor.name: numpy_helper.to_array(tensor).tobytes() for tensor in model.graph.initializer}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_what_the_clean_file_does(layout, tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    (out := tmp_path / "résultats 2").mkdir()
    monkeypatch.setenv("FNOPT_CACHE_DIR", str(tmp_path / "my café"))
    source, clean = LAYOUTS[layout](folder), fnopt.optimize(weighted(), cache=False).to_proto()
    before, target = contents(source.parent), out / f"{source.stem}.onnx"
    for is_warm in (False, True):
        done = cli("optimize", source, "-o", target, "--strict", errors="replace")
        assert (done.returncode, done.stderr, "from the cache" in done.stdout) == (0, "", is_warm)
        assert essence(onnx.load(target.rename(out / "result.onnx"))) == essence(clean)
    assert contents(source.parent) == before
    feed = sample_feed(clean)
    assert fnopt.verify_models(source, clean).outcome == "verified"
    for executable in (fnopt.compile(source), fnopt.compile(source), fnopt.InterpreterExecutable(source)):
        assert_close(executable.run(None, feed), run(weighted(), feed))


def test_optimizing_one_of_two_models_that_share_their_data_in_place(tmp_path):
    first = write(tmp_path / "first.onnx", external=True)
    (tmp_path / "second.onnx").write_bytes(first.read_bytes())
    assert cli("optimize", first, "-o", first).returncode == 0
    assert_same_results(first, weighted())
    assert_same_results(tmp_path / "second.onnx", weighted())


@pytest.mark.skipif(sys.platform != "linux", reason="needs setpriv, as root may write anywhere")
def test_a_read_only_source_folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    source = write(folder / "m.onnx", external=True)
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)

    def powerless(*arguments):
        prefix = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
        return subprocess.run([*prefix, FNOPT, *arguments], capture_output=True, text=True, check=False)

    assert powerless("optimize", source, "-o", tmp_path / "o.onnx").stderr == powerless("run", source).stderr == ""
    assert_same_results(tmp_path / "o.onnx", weighted())
    assert powerless("optimize", source).stderr == f"Error: {folder}/m.opt.onnx: not written: Permission denied\n"


def old():
    """In IR version 3 every initializer is an input too."""
    text = """(float[N,2,4,4] x, float[3,2,1,1] w, float[3] s, float[3] b) => (float[N,48] y) { c = Conv(x, w)
        n = BatchNormalization(c, s, b, b, s)  d = Dropout(n)  y = Flatten(d) }"""
    return parse(text, opset=7, ir_version=3, w=(3, 2, 1, 1), s=(3,), b=(3,))


def sparse():
    model = parse("(float[N,900] x) => (float[N,900] y) { i = Identity(x)  y = Mul(i, w) }")
    values, places = numpy_helper.from_array(np.float32([1, 2]), "w"), numpy_helper.from_array(np.array([3, 700]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [900]))
    return model


def forest():
    """Of 400 stumps, so that its lists are long ones. It ends in a ZipMap, as those from scikit-learn do."""
    model = parse(
        """<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 1]>
        g (float[N,3] x) => (int64[N] label, seq(map(int64, float[])) scores) { i = Identity(x)
            label, p = ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s = [4, 5, 6]>(i)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(p) }"""
    )
    trees, rng = range(400), np.random.default_rng(0)
    lists = {
        "nodes_treeids": np.repeat(trees, 3).tolist(),
        "nodes_nodeids": [0, 1, 2] * len(trees),
        "nodes_featureids": rng.integers(0, 3, 1200).tolist(),
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * len(trees),
        "nodes_values": rng.normal(size=1200).tolist(),
        "nodes_truenodeids": [1, 0, 0] * len(trees),
        "nodes_falsenodeids": [2, 0, 0] * len(trees),
        "class_treeids": np.repeat(trees, 2).tolist(),
        "class_nodeids": [1, 2] * len(trees),
        "class_ids": rng.integers(0, 3, 800).tolist(),
        "class_weights": (rng.random(800) / 400).tolist(),
    }
    model.graph.node[1].attribute.extend(helper.make_attribute(*pair) for pair in lists.items())
    return model


def contributed():
    text = """(float[N,5,8] x) => (float[N,5,8] y) { t = Transpose(w)  m = com.microsoft.FusedMatMul(x, t)
        g = com.microsoft.BiasGelu(m, b)  y = com.microsoft.SkipLayerNormalization(g, x, b, b) }"""
    return parse(text, w=(8, 8), b=(8,))


def quantized():
    text = """(float[N,40] x) => (float[N,40] y) <float s = {0.05}, int8 z = {0}> { q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, s, z)  i = Identity(v)  y = MatMul(d, i) }"""
    return parse(text, w=np.random.default_rng(0).integers(-9, 9, (40, 40), np.int8))


def narrow(name, dtype):
    text = f"""(float[N,40] x) => (float[N,32] y) {{ h = Cast<to = {getattr(onnx.TensorProto, name)}>(x)
        t = Transpose(w)  m = MatMul(h, t)  r = Relu(m)  y = Cast<to = 1>(r) }}"""
    return parse(text, w=np.random.default_rng(0).normal(size=(32, 40)).astype(dtype))


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (old(), "Conv Flatten"),
        (sparse(), "Mul"),
        (forest(), "TreeEnsembleClassifier ZipMap"),
        (contributed(), "FusedMatMul BiasGelu SkipLayerNormalization"),
        (quantized(), "QuantizeLinear DequantizeLinear DequantizeLinear MatMul"),
        (narrow("FLOAT16", np.float16), "Cast MatMul Relu Cast"),
        (narrow("BFLOAT16", ml_dtypes.bfloat16), "Cast MatMul Relu Cast"),
    ],
    ids=["opset 7", "sparse", "ai.onnx.ml", "com.microsoft", "quantized", "float16", "bfloat16"],
)
def test_a_kind_of_model_is_optimized_verified_and_run(model, left, tmp_path):
    source, target, feed = write(tmp_path / "m.onnx", model), tmp_path / "m.opt.onnx", sample_feed(model)
    assert cli("optimize", source, "--strict").returncode == cli("verify", source, target, "--strict").returncode == 0
    assert [node.op_type for node in onnx.load(target).graph.node] == left.split()
    np.savez(tmp_path / "in.npz", **feed)
    assert cli("run", target, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz").returncode == 0
    is_bfloat16 = any(tensor.data_type == onnx.TensorProto.BFLOAT16 for tensor in model.graph.initializer)
    expected = ReferenceEvaluator(model).run(None, feed) if is_bfloat16 else run(model, feed)
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_allclose(saved[model.graph.output[0].name], expected[0], rtol=2e-2, atol=1e-3)


def test_a_forest_keeps_its_lists_and_a_change_in_one_is_seen():
    model, feed = forest(), sample_feed(forest(), size=20)
    result = fnopt.optimize(model)
    assert result.to_proto().graph.node[0].attribute == model.graph.node[1].attribute
    assert result.model.graph[0].attributes["nodes_modes"].as_strings()[:2] == ("BRANCH_LEQ", "LEAF")
    (labels, scores), expected = fnopt.InterpreterExecutable(model).run(None, feed), run(model, feed)
    assert (labels.tolist(), scores) == (expected[0].tolist(), [pytest.approx(row, abs=1e-5) for row in expected[1]])
    wrong = forest()
    next(each for each in wrong.graph.node[1].attribute if each.name == "nodes_values").floats[900] = 1e9
    with pytest.raises(fnopt.VerificationError):
        fnopt.verify_models(model, wrong, feeds=feed)
