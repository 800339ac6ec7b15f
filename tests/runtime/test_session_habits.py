"""An executable in the place of an InferenceSession."""

import importlib.metadata
import json

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest

import fnopt
from tests.model.files import write
from tests.support import assert_close, cli, parse

CPU = "CPUExecutionProvider"
# Importing this package would switch every child process to protobuf's slow implementation.
(LIBRARY,) = (
    str(file.locate())
    for file in importlib.metadata.files("onnxruntime-extensions")
    if "_extensions_pydll." in file.name and file.suffix != ".pyi"
)
FEED = {"x": np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)}
WHOLE = "(float[N,64] x) => (float[N,64] y) { m = MatMul(x, w)  y = Relu(m) }"
SPLIT = """(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  b = local.Twice(a)  c = Tanh(b)  d = local.Twice(c)
    y = MatMul(d, w) }"""
CUSTOM = """<ir_version: 8, opset_import: ["" : 17, "ai.onnx.contrib" : 1]> main (float[N,64] x) => (float[N,64] y) {
    t = Transpose(w)  m = MatMul(x, t)  low, high = ai.onnx.contrib.NegPos(m)  s = Sub(high, low)  y = Identity(s) }"""


@fnopt.host_kernel("local", "Twice", cache_key="1")
def twice(x):
    return x + x


def whole(*arguments, **keywords):
    return fnopt.compile(parse(WHOLE, w=(64, 64)), *arguments, **keywords)


def split(*arguments, **keywords):
    return fnopt.compile(parse(SPLIT, w=(64, 64)), *arguments, host_kernels=[twice], **keywords)


def options(entries=(), **attributes):
    made = ort.SessionOptions()
    for key in entries:
        made.add_session_config_entry(key, "1")
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def test_it_describes_itself_as_a_session_does_cold_and_warm(tmp_path):
    model = parse(WHOLE, w=(64, 64))
    model.producer_name, model.doc_string, model.domain = "an exporter", "It reads lines.", "org.example"
    onnx.helper.set_model_props(model, {"character": "a\nb\n\u4e2d"})
    session = ort.InferenceSession(path := write(tmp_path / "m.onnx", model), providers=[CPU])
    for is_warm in (False, True):
        executable = fnopt.compile(path, None, [CPU])
        meta = vars(executable.get_modelmeta())
        assert executable.report.cached == is_warm
        assert meta == {name: getattr(session.get_modelmeta(), name) for name in meta}
        assert (executable.get_providers(), executable.get_provider_options()) == ([CPU], {CPU: {}})


@pytest.mark.parametrize("compile_", [whole, split])
def test_options_reach_the_sessions_cold_and_warm_and_stay_as_they_were(compile_):
    given = options(intra_op_num_threads=3, enable_cpu_mem_arena=False)
    given.add_session_config_entry("session.set_denormal_as_zero", "0")
    for _ in range(2):
        executable = compile_(given, providers=[(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
        used = executable.get_session_options()
        assert (used.intra_op_num_threads, used.enable_cpu_mem_arena) == (3, False)
        assert used.get_session_config_entry("session.set_denormal_as_zero") == "0"
        assert_close(executable.run(None, FEED), compile_().run(None, FEED))
    assert executable.report.cached and not executable.report.cache_notes[1:]
    assert given.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert ort.InferenceSession(parse(WHOLE, w=(64, 64)).SerializeToString(), given).run(None, FEED)


def test_a_cached_session_is_not_used_for_other_optimizations(tmp_path):
    model = parse("(float[2,64] x) => (float[2,64] y) { g = Gemm(x, w)  y = Relu(g) }", w=(64, 64))

    def operators_run(**keywords):
        executable = fnopt.compile(model, options(**keywords, enable_profiling=True, profile_file_prefix=prefix))
        executable.run(None, FEED)
        with open(executable.end_profiling()) as profile:
            return {event["args"]["op_name"] for event in json.load(profile) if event["cat"] == "Node"}

    prefix = f"{tmp_path}/profile"
    assert operators_run() == operators_run() == {"FusedGemm"}
    assert operators_run(graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC) == {"Gemm", "Relu"}


def test_an_entry_that_changes_the_graph_is_heeded_with_a_warm_cache(tmp_path):
    whole(options())
    assert "disable_quant_qdq" in whole(options(["session.disable_quant_qdq"])).report.cache_notes[-1]
    whole(options(optimized_model_filepath=str(tmp_path / "optimized.onnx")))
    assert_close(ort.InferenceSession(tmp_path / "optimized.onnx").run(None, FEED), whole().run(None, FEED))
    with pytest.raises(fnopt.UsageError, match="several parts"):
        split(options(optimized_model_filepath=str(tmp_path / "optimized.onnx")))


@pytest.mark.parametrize("compile_", [whole, split])
def test_one_thread_starts_no_others(compile_):
    compile_(verify=False)
    before = {thread.id for thread in psutil.Process().threads()}
    executable = compile_(threads=1, verify=False)
    executable.run(None, FEED)
    assert {thread.id for thread in psutil.Process().threads()} <= before
    assert compile_(threads=3, verify=False).get_session_options().intra_op_num_threads == 3


@pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="It needs a build without CUDA.")
def test_a_provider_that_is_absent_is_passed_over():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        executable = whole(providers=["CUDAExecutionProvider", CPU], provider_options=[{"device_id": 0}, {}])
    assert executable.get_providers() == [CPU]


def test_a_provider_that_fails_to_start_is_passed_over(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", CPU])
    with pytest.warns(fnopt.ProviderWarning, match="could not start 'CUDAExecutionProvider'"):
        assert split(providers=["CUDAExecutionProvider"]).get_providers() == [CPU]


@pytest.mark.parametrize("compile_", [whole, split])
def test_run_options_can_stop_a_run(compile_):
    executable, run_options = compile_(), ort.RunOptions()
    assert_close(executable.run(None, FEED, run_options), executable.run(None, FEED))
    run_options.terminate = True
    with pytest.raises(fnopt.RunError, match="terminate"):
        executable.run(None, FEED, run_options=run_options)


def test_inputs_and_outputs_are_bound_where_the_model_is_one_session():
    binding = (executable := whole()).io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_output("y")
    executable.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), expected := executable.run(None, FEED))
    (value,) = executable.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(FEED["x"])})
    assert_close([value.numpy()], expected)
    with pytest.raises(fnopt.UsageError, match=r"I/O binding needs .* the Twice node 'b' runs elsewhere"):
        split().io_binding()


@pytest.mark.parametrize("way", ["sess_options", "custom_ops"])
def test_a_library_of_operators_runs_and_is_verified(way):
    model = parse(CUSTOM, w=(64, 64))
    assert fnopt.optimize(model).report.verification.outcome == "not_verifiable"
    given = options()
    given.register_custom_ops_library(LIBRARY)
    for _ in range(2):
        executable = fnopt.compile(model, **{way: given if way == "sess_options" else LIBRARY})
        assert (executable.report.verification.outcome, executable.report.verification.session) == ("verified", "ran")
        assert_close(executable.run(None, FEED), ort.InferenceSession(model.SerializeToString(), given).run(None, FEED))
    with pytest.raises(fnopt.CompileError, match="NegPos"):
        fnopt.compile(model)


def test_the_commands_take_a_library_of_operators(tmp_path):
    source, result = write(tmp_path / "m.onnx", parse(CUSTOM, w=(64, 64))), tmp_path / "o.onnx"
    for arguments in (["optimize", source, "-o", result, "--strict"], ["verify", source, result, "--strict"]):
        assert cli(*arguments, "--custom-ops", LIBRARY).returncode == 0
    assert cli("run", result, "--custom-ops", LIBRARY, "--threads", 1).returncode == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_threads": 2}, "compile has no keyword 'num_threads'; did you mean 'threads'"),
        ({"threads": 0}, "from 1 up"),
        ({"sess_options": {}}, "must be an onnxruntime.SessionOptions"),
        ({"sess_options": options(), "threads": 2}, "set the threads"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "same length"),
        ({"providers": [CPU], "devices": ["gpu"]}, "not both"),
        ({"custom_ops": __file__}, "is no library of custom operators"),
    ],
)
def test_a_wrong_setting_names_its_cause(keywords, message):
    with pytest.raises(fnopt.UsageError, match=message):
        whole(**keywords)
