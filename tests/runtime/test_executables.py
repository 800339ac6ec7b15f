"""What holds for every executable, however its nodes are placed."""

import asyncio
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fnopt
from tests.model.files import weighted, write
from tests.support import assert_close, no_pass, parse, run, sample_feed, session


@fnopt.host_kernel("", "Relu")
def relu(x):
    return np.maximum(x, 0)


@pytest.fixture(params=["interpreter", "level 0", "level 1", "level 2", "split"])
def build(request):
    if request.param == "interpreter":
        return fnopt.InterpreterExecutable
    keywords = {"host_kernels": [relu]} if request.param == "split" else {"jit_level": int(request.param[-1])}
    return lambda model: fnopt.compile(model, **keywords)


def test_it_stands_in_for_an_inference_session(build):
    model = parse(
        "(float[N,2] x, float[2] k) => (float[N,2] y, int64[?] s) { r = Relu(x)  y = Mul(r, k)  s = Shape(y) }", k=(2,)
    )
    executable, reference, feed = build(model), session(model), sample_feed(model)
    for method in ("get_inputs", "get_overridable_initializers"):
        described = [[(a.name, a.type, a.shape) for a in getattr(each, method)()] for each in (executable, reference)]
        assert described[0] == described[1]
    assert [(a.name, a.type) for a in executable.get_outputs()] == [(a.name, a.type) for a in reference.get_outputs()]
    for names, extra in ((None, {}), (["s"], {}), (["s", "y"], {"k": np.float32([5, 7])})):
        assert_close(executable.run(names, feed | extra), reference.run(names, feed | extra))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "the input 'x' is missing"),
        (None, {"x": np.ones((1, 64), np.float32), "z": 1}, "no input 'z'; its inputs are 'x'"),
        (None, {"x": np.ones((1, 64))}, "'x' must be float32, not float64"),
        (None, {"x": np.ones((1, 65), np.float32)}, r"'x' must have the shape \['N', 64\], not \[1, 65\]"),
        (None, {"x": np.ones(64, np.float32)}, r"not \[64\]"),
        (None, {"x": "text"}, "'x' must be float32, not str"),
        (["z"], {"x": np.ones((1, 64), np.float32)}, "no output 'z'; its outputs are 'y'"),
        (None, [np.ones((1, 64), np.float32)], "must be a dict"),
    ],
)
def test_wrong_arguments_are_named(build, names, feed, message):
    with pytest.raises(fnopt.InputError, match=message):
        build(weighted()).run(names, feed)


def test_a_failing_node_is_named_and_the_executable_goes_on(build):
    executable = build(parse("(float[N] x, int64 i) => (float y) { r = Relu(x)  [pick] y = Gather(r, i) }"))
    x = np.float32([1, 2])
    with pytest.raises(fnopt.RunError, match="pick"):
        executable.run(None, {"x": x, "i": np.array(9)})
    assert executable.run(None, {"x": x, "i": np.array(1)}) == [2]


def test_outputs_are_the_callers_to_change(build):
    text = (
        "(float[4] x) => (float[2,2] a, float[600] b, float[4] c) { a = Reshape(x, s)  b = Identity(w)  c = Relu(x) }"
    )
    executable, feed = build(parse(text, s=[2, 2], w=(600,))), {"x": np.ones(4, np.float32)}
    first = executable.run(None, feed)
    expected = [array.copy() for array in first]
    for array in first:
        array[...] = -1
    assert_close(executable.run(None, feed), expected)


def test_threads_share_it(build):
    model = weighted()
    executable, feeds = build(model), [sample_feed(model, size, seed=size) for size in range(1, 33)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: executable.run(None, feed), feeds * 4))
    assert_close(results, [run(model, feed) for feed in feeds] * 4)


def test_it_does_not_need_its_files(build, tmp_path):
    executable = build(write(tmp_path / "m.onnx", external=True))
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    feed = sample_feed(weighted())
    assert_close(executable.run(None, feed), run(weighted(), feed))


def test_strings_sequences_and_optionals(build):
    text = """(string[2] s, seq(float[?]) q, optional(float[1]) o) => (bool[2] e, seq(float[?]) r, bool h)
        <string k = {"é"}> {
        e = Equal(s, k)  t = SequenceAt(q, i)  u = Relu(t)  r = SequenceInsert(q, u)  h = OptionalHasElement(o) }"""
    feed = {"s": np.array(["é", "e"], object), "q": [np.float32([-1, 2])]}
    executable = build(parse(text, 19, i=0))
    assert_close(
        executable.run(None, feed),
        [np.array([True, False]), [np.float32([-1, 2]), np.float32([0, 2])], np.array(False)],
    )
    assert executable.run(["h"], feed | {"o": np.float32([1])}) == [True]


def test_the_profile(build, tmp_path):
    model = weighted()
    profile = build(model).profile(sample_feed(model, 5))
    assert profile.events[-1].output_bytes == profile.outputs[0].nbytes == 5 * 48 * 4
    assert len(profile.table().splitlines()) == len(profile.events) + 1
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["name"], event["ph"]) for event in events] == [(event.name, "X") for event in profile.events]


def test_run_async_leaves_the_event_loop_free():
    started, released = threading.Event(), threading.Event()

    @fnopt.host_kernel("local", "Wait")
    def wait(x):
        started.set()
        assert released.wait(30)
        return x

    async def main():
        executable = fnopt.InterpreterExecutable(parse("(float x) => (float y) { y = local.Wait(x) }"), [wait])
        task = asyncio.create_task(executable.run_async(None, {"x": np.float32(3)}))
        while not started.is_set():
            await asyncio.sleep(0.001)
        released.set()
        return await task

    assert asyncio.run(main()) == [3]


def test_the_interpreter_frees_each_value_after_its_last_use():
    chain = " ".join(f"v{i + 1} = Sin(v{i})  dead{i} = Cos(v{i})" for i in range(20))
    executable = fnopt.InterpreterExecutable(parse(f"(float[N] v0) => (float[N] v20) {{ {chain} }}"))
    x = np.ones(1 << 18, np.float32)
    tracemalloc.start()
    executable.run(None, {"v0": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * x.nbytes


def test_a_function_with_an_opset_of_its_own_keeps_its_meaning():
    text = """(float[2,2,2] x) => (float[2,2,2] y) { y = local.F(x) }
    <domain: "local", opset_import: ["" : 11]> F (a) => (b) { b = Softmax(a) }"""
    feed = {"x": np.zeros((2, 2, 2), np.float32)}
    for executable in (fnopt.InterpreterExecutable(parse(text)), fnopt.compile(parse(text), registry=no_pass())):
        assert (executable.run(None, feed)[0] == 0.25).all()


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ((onnx.TensorProto.INT4, [3, 3]), 5),
        ((ir.DataType.UINT2, [5]), 2),
        ((ml_dtypes.bfloat16, (2, 0)), 0),
        ((np.float64, ()), 8),
        ((onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT4E2M1, [7]),), 4),
        ((onnx.helper.make_tensor_type_proto(onnx.TensorProto.BOOL, [7]),), 7),
        ((fnopt.TensorSpec(np.int16, (3,)),), 6),
    ],
)
def test_shape_size_bytes(arguments, size):
    assert fnopt.shape_size_bytes(*arguments) == size


@pytest.mark.parametrize("arguments", [(np.float32, ["N"]), (np.float32, [-1]), (onnx.TensorProto.STRING, [1])])
def test_what_has_no_fixed_size(arguments):
    with pytest.raises(fnopt.UsageError, match="no fixed size"):
        fnopt.shape_size_bytes(*arguments)


def test_a_python_integer_that_does_not_fit_is_refused():
    executable = fnopt.InterpreterExecutable(parse("(uint8[1] x) => (uint8[1] y) { y = Identity(x) }"))
    assert executable.run(None, {"x": [255]})[0].tolist() == [255]
    with pytest.raises(fnopt.InputError, match="must be uint8"):
        executable.run(None, {"x": [300]})


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Add(a, a, b)", "does not take 3 inputs"),
        ("Add(a)", "does not take 1 input$"),
        ("Add(a, k)", "of one type, and are float and int64"),
        ("Max(a, b, k)", "of one type, and are float and int64"),
    ],
)
def test_an_invalid_node_is_refused_although_numpy_would_compute_something(node, cause):
    model = parse(f"(float[2] x, int64[2] k) => (float[2] y) {{ a = Exp(x)  b = Sin(x)  c = {node}  y = Sub(c, b) }}")
    for make in (fnopt.InterpreterExecutable, fnopt.compile):
        with pytest.raises(fnopt.ModelError, match=f"node 'c' is not valid: .*{cause}"):
            make(model)
