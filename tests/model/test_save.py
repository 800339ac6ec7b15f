import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import fnopt
from tests.model.files import contents, weighted, write
from tests.support import FNOPT, assert_close, assert_same_results, cli, no_pass, parse, run

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs resource limits and signals")


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_the_layout_is_the_sources_unless_asked(tmp_path, external, asked):
    (out := tmp_path / "out").mkdir()
    source = write(tmp_path / "m.onnx", external=external)
    saved = fnopt.optimize(source).save(out / "o.onnx", external_data=asked)
    for path in tmp_path.glob("m.*"):
        path.unlink()
    assert set(contents(out)) == ({"o.onnx", "o.onnx.data"} if (external if asked is None else asked) else {"o.onnx"})
    assert saved.bytes == sum(map(len, contents(out).values()))
    assert_same_results(saved.path, weighted())


@pytest.mark.parametrize("external", [False, True])
def test_in_place_again_and_again(tmp_path, external):
    path = write(tmp_path / "m.onnx", external=external)
    path.chmod(0o640)
    for _ in range(3):
        before = contents(tmp_path)
        result = fnopt.optimize(path)
        saved = result.save(path)
        assert all(contents(tmp_path)[name] == content for name, content in before.items() if name != "m.onnx")
        assert len(saved.superseded) == external
        assert saved.data_path not in saved.superseded
        assert_same_results(path, weighted())
        assert_same_results(result.to_proto(), weighted())
    assert path.stat().st_mode & 0o777 == 0o640


def test_data_that_another_model_reads_is_left_alone_and_named(tmp_path):
    target = write(tmp_path / "o.onnx", weighted(seed=1), external=True)
    (tmp_path / "copy.onnx").write_bytes(target.read_bytes())
    result = fnopt.optimize(write(tmp_path / "m.onnx", external=True))
    saved = result.save(target)
    assert saved.superseded == (tmp_path / "o.onnx.data",)
    assert_same_results(tmp_path / "copy.onnx", weighted(seed=1))
    assert_same_results(target, weighted())
    names = set(contents(tmp_path))
    again = result.save(target)
    assert (again.data_path, again.superseded, set(contents(tmp_path))) == (saved.data_path, (), names)


def test_a_link_is_replaced_and_its_file_is_not(tmp_path):
    blob = write(tmp_path / "blob")
    before = blob.read_bytes()
    (link := tmp_path / "m.onnx").symlink_to(blob)
    fnopt.optimize(link).save(link)
    assert blob.read_bytes() == before != link.read_bytes()


def test_concurrent_saves_leave_one_whole_model(tmp_path):
    results = [fnopt.optimize(weighted(seed)) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda result: result.save(tmp_path / "o.onnx", external_data=True), results))
    feed = {"x": np.ones((1, 64), np.float32)}
    assert any(np.allclose(run(tmp_path / "o.onnx", feed), run(weighted(seed), feed)) for seed in range(6))


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
@pytest.mark.parametrize("change", ["edit", "replace", "delete"])
def test_a_source_that_has_changed_is_not_saved(tmp_path, name, change):
    result = fnopt.optimize(write(tmp_path / "m.onnx", external=True))
    file = tmp_path / name
    status, content = file.stat(), file.read_bytes()
    if change != "edit":
        file.rename(tmp_path / "old")
    while change != "delete" and (not file.exists() or file.stat().st_ctime_ns == status.st_ctime_ns):
        file.write_bytes(content[::-1])
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    before = contents(tmp_path)
    with pytest.raises(fnopt.SaveError, match=f"{name} (has changed|cannot be read)"):
        result.save(tmp_path / "o.onnx")
    assert contents(tmp_path) == before


def test_targets_that_must_not_be_replaced(tmp_path):
    result = fnopt.optimize(write(tmp_path / "m.onnx", external=True))
    before = contents(tmp_path)
    for target, message in ((tmp_path / "m.onnx.data", "weights of the source"), (tmp_path, "not a regular file")):
        with pytest.raises(fnopt.SaveError, match=message):
            result.save(target)
    assert contents(tmp_path) == before


@posix_only
@pytest.mark.parametrize("external", [False, True])
def test_running_out_of_room_leaves_all_as_it_was(tmp_path, external):
    import resource

    path = write(tmp_path / "m.onnx", external=external)
    before = contents(tmp_path)
    done = cli("optimize", path, "-o", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))
    assert (done.returncode, done.stderr) == (1, f"Error: {path}: not written: File too large\n")
    assert contents(tmp_path) == before


KILLED_AT_STEP = """
import os, signal, sys, fnopt
path, steps = sys.argv[1], iter(range(int(sys.argv[2])))
result = fnopt.optimize(path, verify=False)
def step(event, arguments):
    if event in ("open", "os.rename", "os.chmod", "os.remove") and next(steps, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(step)
result.save(path)
os._exit(0)
"""


@posix_only
def test_a_kill_at_any_file_operation_leaves_a_whole_model(tmp_path):
    node_counts = set()
    for steps in range(100):
        (folder := tmp_path / str(steps)).mkdir()
        path = write(folder / "m.onnx", external=True)
        status = subprocess.run([sys.executable, "-c", KILLED_AT_STEP, path, str(steps)], check=False).returncode
        assert_same_results(path, weighted())
        if status == 0:
            break
        assert status == -signal.SIGKILL
        node_counts.add(len(onnx.load(path).graph.node))
    assert node_counts == {4, 3}


@pytest.fixture
def over_two_gigabytes(tmp_path):
    """Three weights of 0.8 GB, of which only the last rows are not holes in the file."""
    model = parse(
        "(int64[1] i) => (float[1,1000] y) { p = Gather(a, i)  q = Gather(b, i)  r = Gather(c, i)  y = Sum(p, q, r) }"
    )
    size = 200_000 * 1000 * 4
    with (tmp_path / "big.data").open("wb") as data:
        for index, name in enumerate("abc"):
            tensor = model.graph.initializer.add(name=name, data_type=1, dims=[200_000 + index, 1000], data_location=1)
            tensor.external_data.add(key="location", value="big.data")
            tensor.external_data.add(key="offset", value=str(data.tell()))
            data.seek(size + (index - 1) * 4000, os.SEEK_CUR)
            data.write(np.full(1000, 10**index, np.float32).tobytes())
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    yield tmp_path / "big.onnx"
    for path in tmp_path.iterdir():
        path.unlink()


PEAK_MEMORY = """import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(-1).ru_maxrss)"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_a_model_over_two_gigabytes_passes_through_in_little_memory(over_two_gigabytes):
    target = over_two_gigabytes.with_name("o.onnx")
    with pytest.raises(fnopt.SaveError, match="at most 2 GB"):
        fnopt.optimize(over_two_gigabytes, strict=True).save(target, external_data=False)
    command = [
        sys.executable,
        "-c",
        PEAK_MEMORY,
        FNOPT,
        "optimize",
        over_two_gigabytes,
        "-o",
        target,
        "--quiet",
        "--no-verify",
    ]
    assert int(subprocess.check_output(command)) < 150_000
    np.testing.assert_array_equal(run(target, {"i": np.array([-1])})[0], np.full((1, 1000), 111))


PIECES = "s = SplitToSequence(x, {})  y = ConcatFromSequence<axis=0, new_axis=1>(s)"
READ_BY_INFERENCE = {
    "int32 lengths": (f"{{ {PIECES.format('k')} }}", 18, np.full(300, 4, np.int32)),
    "through a copy": (f"{{ n = Identity(k)  {PIECES.format('n')} }}", 18, np.full(300, 4)),
    "indices": ("<int64[1] d = {3}, float[2] v = {0, 1}> { y = OneHot(k, d, v) }", 9, np.eye(30, dtype=np.int64)),
    "indices through a copy": (
        "<int64[1] d = {3}, float[2] v = {0, 1}> { n = Identity(k)  y = OneHot(n, d, v) }",
        9,
        np.eye(30, dtype=np.int64),
    ),
    "indices in a function": (
        """<int64[1] d = {3}, float[2] v = {0, 1}> { y = local.F(k, d, v) }
        <domain: "local", opset_import: ["" : 9]> F (a, b, c) => (r) { r = OneHot(a, b, c) }""",
        9,
        np.eye(30, dtype=np.int64),
    ),
    "a table": ("{ i = Shape(x)  t = Gather(k, i)  y = Cast<to=1>(t) }", 18, np.arange(20_000)),
}


@pytest.mark.parametrize("name", READ_BY_INFERENCE)
def test_a_constant_that_shape_inference_reads_stays_in_the_model_file(tmp_path, name):
    body, opset, constant = READ_BY_INFERENCE[name]
    model = parse(f"(float[N] x) => (float[] y) {body}", opset, k=constant, w=(1200,))
    model.graph.output.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [1200]))
    feed = {"x": np.arange(1200, dtype=np.float32)}
    saved = fnopt.optimize(model, registry=no_pass()).save(tmp_path / "o.onnx", external_data=True)
    written = onnx.load(saved.path, load_external_data=False)
    assert [tensor.name for tensor in written.graph.initializer if tensor.external_data] == ["w"]
    onnx.shape_inference.infer_shapes(written, strict_mode=True, data_prop=True)
    assert_close(ort.InferenceSession(saved.path).run(None, feed), run(model, feed))
    for _ in range(2):  # the second time from the cache
        executable = fnopt.compile(saved.path, registry=no_pass())
        assert {place.where for place in executable.placement} == {"onnxruntime"}
        assert_close(executable.run(None, feed), run(model, feed))
