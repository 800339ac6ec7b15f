"""A hit gives what a miss would, and does none of the work."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fnopt
from fnopt.registry import registry_of
from tests.model.files import contents, weighted, write
from tests.support import FNOPT, assert_close, assert_same_results, metric, parse, run, sample_feed

FORMS = {
    "inline": lambda folder: write(folder / "m.onnx"),
    "external": lambda folder: write(folder / "m.onnx", external=True),
    "bytes": lambda folder: weighted().SerializeToString(),
    "proto": lambda folder: weighted(),
    "ir": lambda folder: ir.load(write(folder / "m.onnx", external=True)),
}


def runs():
    return metric("fnopt_pass_runs_total", pass_name="standard", outcome="success")


def verifications():
    return metric("fnopt_verifications_total", outcome="verified")


@pytest.mark.parametrize("external", [None, True, False])
@pytest.mark.parametrize("form", FORMS)
def test_a_hit_writes_the_same_files_and_report_as_no_cache(tmp_path, form, external):
    written, reports, before = [], [], (runs(), verifications())
    for name, cache in (("plain", False), ("cold", True), ("warm", True)):
        (tmp_path / name / "out").mkdir(parents=True)
        result = fnopt.optimize(FORMS[form](tmp_path / name), cache=cache)
        result.save(tmp_path / name / "out/m.onnx", external_data=external)
        written.append(contents(tmp_path / name / "out"))
        reports.append(result.report)
    assert written[0] == written[1] == written[2]
    assert [(report.cached, report.verification.cached) for report in reports] == [(False, False)] * 2 + [(True, True)]
    assert (runs(), verifications()) == (before[0] + 2, before[1] + 2)
    for field in ("before", "after", "rule_hits", "notes", "source_bytes"):
        assert getattr(reports[2], field) == getattr(reports[0], field)
    assert "cold" not in reports[2].source
    assert_same_results(result.to_proto(), weighted())


@pytest.mark.parametrize("form", ["file", "ir"])
@pytest.mark.parametrize("choice", ["standard", fnopt.proto_pass("copy", lambda model: model, cache_key="")])
def test_only_the_weights_that_changed_are_stored(tmp_path, fnopt_cache, choice, form):
    text = "(float[1,512] x) => (float[1,8] y) { a = MatMul(x, kept)  r = Relu(a)  t = Neg(w)  y = MatMul(r, t) }"
    path = write(tmp_path / "m.onnx", parse(text, kept=(512, 512), w=(512, 8)))
    fnopt.optimize(path if form == "file" else ir.load(path), registry=registry_of(choice), verify=False)
    assert 0 < fnopt_cache.usage().bytes <= 8 * 512 * 4 + 4096


@pytest.mark.parametrize("form", ["inline", "external", "ir"])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.complex64, np.complex128])
def test_a_weight_that_is_only_transposed_is_referred_to(tmp_path, fnopt_cache, monkeypatch, form, dtype):
    monkeypatch.setattr("fnopt.cache.graphs.LEAST_TRANSPOSED_BYTES", 50_000)
    matrix = np.random.default_rng(0).integers(-99, 99, (300, 170)).astype(dtype)
    path = write(tmp_path / "m.onnx", parse("() => (y) { y = Transpose(w) }", w=matrix), external=form != "inline")
    for is_warm in (False, True):
        result = fnopt.optimize(ir.load(path) if form == "ir" else path, verify=False)
        assert result.report.cached == is_warm
        for model in (onnx.load(result.save(tmp_path / "o.onnx").path), result.to_proto()):
            np.testing.assert_array_equal(onnx.numpy_helper.to_array(model.graph.initializer[0]), matrix.T, strict=True)
        np.testing.assert_array_equal(result.model.graph.initializers["y"].const_value.numpy(), matrix.T, strict=True)
    assert (fnopt_cache.usage().bytes <= 4096) == (dtype != np.complex128)


def test_a_model_from_the_cache_can_be_edited_and_saved_in_place(tmp_path):
    fnopt.optimize(path := write(tmp_path / "m.onnx"))
    fnopt.optimize(path).model.graph.name = "private"
    result = fnopt.optimize(path)
    result.model.doc_string = "edited"
    result.save(path)
    assert (result.report.cached, onnx.load(path).doc_string, result.to_proto().graph.name) == (True, "edited", "main")


def test_an_unverified_entry_spares_the_pass_but_not_the_verification():
    before = runs(), verifications()
    assert fnopt.optimize(weighted(), verify=False).report.verification is None
    report = fnopt.optimize(weighted()).report
    assert (report.cached, report.verification.cached, runs(), verifications()) == (
        *(True, False, before[0] + 1, before[1] + 1),
    )
    assert fnopt.optimize(weighted(), verify=False).report.verification is None


@pytest.mark.parametrize("job", [fnopt.optimize, fnopt.compile])
def test_a_wrong_graph_is_caught_although_it_is_cached_and_no_fallback_is_stored(job, fnopt_cache):
    def spoil(model):
        model.graph[1].op_type = "Neg"

    registry = registry_of(fnopt.ir_pass("spoil", spoil, cache_key=""))
    job(weighted(), registry=registry, verify=False)
    with pytest.raises(fnopt.VerificationError):
        job(weighted(), registry=registry)
    fnopt_cache.prune(0)
    for _ in range(2):
        with pytest.warns(fnopt.PassSkippedWarning):
            assert not job(weighted(), registry=registry, on_error="keep").report.cached
    assert fnopt_cache.usage().entries == 0


@pytest.mark.parametrize("jit_level", [0, 1, 2])
def test_a_warm_executable_is_like_a_cold_one(tmp_path, jit_level):
    path, feed = write(tmp_path / "m.onnx"), sample_feed(weighted())
    cold, warm = (fnopt.compile(path, jit_level=jit_level) for _ in range(2))
    assert (cold.report.cached, warm.report.cached, warm.report.verification.outcome) == (False, True, "verified")
    assert (warm.get_inputs(), warm.get_outputs()) == (cold.get_inputs(), cold.get_outputs())
    assert [place.op for place in warm.placement] == [node.op_type for node in warm.model.graph]
    assert_close(warm.run(None, feed), run(weighted(), feed))
    with pytest.raises(fnopt.InputError, match="must be float32"):
        warm.run(None, {"x": feed["x"].astype(np.float64)})


def test_sessions_that_differ_only_in_their_weights_each_get_their_own():
    layers = " ".join(f"m{i} = MatMul(v{i}, w{i})  v{i + 1} = local.Half(m{i})" for i in range(3))
    model = parse(f"(float[1,32] v0) => (float[1,32] v3) {{ {layers} }}", **{f"w{i}": (32, 32) for i in range(3)})
    kernels, feed = [fnopt.host_kernel("local", "Half", cache_key="")(lambda x: x / 2)], sample_feed(model)
    fnopt.compile(model, host_kernels=kernels)
    before = metric("fnopt_cache_hits_total", kind="session")
    results = fnopt.compile(model, host_kernels=kernels).run(None, feed)
    assert metric("fnopt_cache_hits_total", kind="session") == before + 3
    assert_close(results, fnopt.InterpreterExecutable(model, kernels).run(None, feed))


@pytest.mark.parametrize("external", [False, True])
def test_a_hit_imports_no_onnx(tmp_path, external):
    path = write(tmp_path / "m.onnx", external=external)
    script = (
        f"import fnopt; e = fnopt.compile({str(path)!r}); import numpy; e.run(None, dict(x=numpy.ones((1, 64), 'f')))"
    )
    for arguments, spared in (([FNOPT, "optimize", path], {"numpy", "onnxruntime"}), (["-c", script], set())):
        for _ in range(2):
            command = [sys.executable, "-X", "importtime", *arguments]
            lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        assert not {"onnx", "onnx_ir", "filelock", *spared} & {line.rpartition("|")[2].strip() for line in lines}


def test_later_jobs_use_the_new_factory_and_earlier_executables_go_on(tmp_path, fnopt_cache):
    early, feed, default = fnopt.compile(weighted()), sample_feed(weighted()), fnopt.get_cache_factory()
    caches = [fnopt.DiskCache(tmp_path / str(number)) for number in range(8)]

    def swap_and_work(cache):
        fnopt.set_cache_factory(lambda: cache)
        return fnopt.compile(weighted()).run(None, feed)

    fnopt_cache.prune(0)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(swap_and_work, caches):
            assert_close(results, early.run(None, feed))
    assert (fnopt_cache.usage().entries, any(cache.usage().entries for cache in caches)) == (0, True)
    fnopt.set_cache_factory(None)
    assert fnopt.get_cache_factory() is default
    with pytest.raises(fnopt.UsageError, match="a function or a class"):
        fnopt.set_cache_factory(caches[0])


def test_the_bypasses_leave_the_cache_empty(tmp_path, fnopt_cache):
    fnopt.compile(path := write(tmp_path / "m.onnx"), cache=False)
    fnopt.PassRunner().run("standard", path)
    for command in ("optimize", "run"):
        subprocess.run([FNOPT, command, path, "--no-cache"], check=True)
    assert not any(fnopt_cache.folder.iterdir())
