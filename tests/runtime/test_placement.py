import os
import subprocess
import sys

import numpy as np
import pytest

import fnopt
from fnopt.model.load import load
from fnopt.runtime.interpreter import PlanContext
from fnopt.runtime.ort.sessions import Sessions
from fnopt.runtime.planner import plan
from tests.model.files import weighted, write
from tests.support import assert_close, no_pass, parse, run, sample_feed


@fnopt.host_kernel("local", "Twice")
def twice(x):
    return x * 2


def places(executable):
    return {p.node: p.where if p.session is None else p.session for p in executable.placement}


def compiled(text, **constants):
    return fnopt.compile(parse(text, **constants), host_kernels=[twice], registry=no_pass())


def test_a_model_that_onnx_runtime_takes_is_one_session():
    assert set(places(fnopt.compile(weighted())).values()) == {0}
    assert set(places(fnopt.compile(weighted(), jit_level=0)).values()) == {"interpreter"}


def test_a_type_without_a_kernel_is_interpreted_between_sessions():
    executable = compiled("(double[2] x) => (double[2] y) { a = Neg(x)  b = Acosh(a)  y = Abs(b) }")
    assert places(executable) == {"a": 0, "b": "interpreter", "y": 1}
    assert "no kernel" in next(p.reason for p in executable.placement if p.node == "b")
    assert_close(executable.run(None, {"x": np.float64([-1, -2])}), [np.arccosh([1, 2])])


def test_only_the_nodes_of_a_newer_opset_leave_onnx_runtime():
    executable = compiled("(float[2] x) => (float[2] y) { a = Abs(x)  y = Log1p(a) }", opset=29)
    assert places(executable) == {"a": 0, "y": "interpreter"}


def test_parallel_branches_share_sessions():
    branches = " ".join(f"a{i} = Elu<alpha={i}.0>(x)  b{i} = local.Twice(a{i})  c{i} = Neg(b{i})" for i in range(3))
    executable = compiled(f"(float[2] x) => (float[2] y) {{ {branches}  y = Sum(c0, c1, c2) }}")
    assert set(places(executable).values()) == {0, 1, "host kernel"}
    assert executable.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-6, -12]


BODIES = {
    "If": """y = If<then_branch = t () => (float[2] p) {{ a = Mul(x, w)  b = {}  p = Neg(b) }},
        else_branch = e () => (float[2] q) {{ q = Identity(x) }}>(yes)""",
    "Loop": """y = Loop<body = l (int64 i, bool c, float[2] s) => (bool d, float[2] p) {{
        d = Identity(c)  a = Mul(s, x)  b = {}  p = Sub(b, w) }}>(three, yes, x)""",
    "Scan": """y = Scan<num_scan_inputs = 1, body = l (float[2] s, float[2] r) => (float[2] p) {{
        a = Mul(s, r)  b = {}  p = Sub(b, x) }}>(x, rows)""",
}


@pytest.mark.parametrize("op", BODIES)
def test_a_body_with_a_host_kernel_has_sessions_of_its_own(op):
    constants = {"w": (2,), "rows": (3, 2), "yes": True, "three": 3}
    text = f"(float[2] x) => (float[2] y) {{{{ {BODIES[op]} }}}}"
    executable, plain = (
        compiled(text.format("local.Twice(a)"), **constants),
        parse(text.format("Add(a, a)"), **constants),
    )
    found = places(executable)
    assert (found["y"], found["b"], found["p"] - found["a"]) == ("interpreter", "host kernel", 1)
    assert_close(executable.run(None, sample_feed(plain)), run(plain, sample_feed(plain)))


def test_a_host_kernel_inside_a_kept_function():
    text = """(float[2] x) => (float[2] y) { y = local.F(x) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]> F (a) => (b) { t = local.Twice(a)  b = Neg(t) }"""
    executable = fnopt.compile(parse(text), host_kernels=[twice], options={"keep_functions": True})
    assert executable.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-2, -4]


def test_the_types_behind_an_operator_of_onnx_runtimes_own_are_found():
    executable = compiled("(float[2] x) => (float[2] y) { a = com.microsoft.Gelu(x)  b = local.Twice(a)  y = Neg(b) }")
    assert places(executable) == {"a": 0, "b": "host kernel", "y": 1}


@pytest.mark.parametrize("jit_level", [0, 2])
def test_a_control_node_runs(jit_level):
    model = parse("(float[2] x, int64 i) => (float[2] y) { [guard] g = Gather(x, i)  y = Neg(x) }")
    feed = {"x": np.float32([1, 2]), "i": np.array(5)}
    assert len(fnopt.compile(model, jit_level=jit_level).run(None, feed)) == 1
    executable = fnopt.compile(model, jit_level=jit_level, control_rets=["guard"])
    assert len(executable.run(None, feed | {"i": np.array(0)})) == 1
    with pytest.raises(fnopt.RunError, match="guard"):
        executable.run(None, feed)


def test_an_absent_device_is_an_error():
    for device in ("tpu", "cpu:3", "gpu:99"):
        with pytest.raises(fnopt.CompileError, match="absent"):
            fnopt.compile(weighted(), devices=[device])
    with pytest.raises(fnopt.UsageError, match="gpu"):
        fnopt.compile(weighted(), devices=["gpu"], jit_level=0)


def python(script, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | variables
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True).strip()


SETTING_AT_IMPORT = """
import os, sys, fnopt
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)  # before it can act on the setting
sys.addaudithook(watch)
fnopt.InterpreterExecutable(sys.argv[1])
fnopt.compile(sys.argv[1], jit_level=0, verify=False)
fnopt.optimize(sys.argv[1], verify=False, opset=23).to_proto()
print("so far without it,", end=" ")
fnopt.compile(sys.argv[1])
"""


def test_onnx_runtime_is_imported_only_when_needed_and_with_telemetry_off_unless_the_user_chose(tmp_path):
    path = write(tmp_path / "m.onnx")
    assert python(SETTING_AT_IMPORT, path) == "so far without it, 1"
    assert python(SETTING_AT_IMPORT, path, ORT_DISABLE_TELEMETRY="0") == "so far without it, 0"


RESIDENT_GROWTH = """
import gc, os, sys, fnopt, onnxruntime, numpy as np
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
import fnopt.jobs.job, fnopt.runtime.planner
kernel = fnopt.host_kernel("local", "Twice")(lambda x: x * 2)
before = resident()
executable = fnopt.compile(sys.argv[1], host_kernels=[kernel], verify=False)
executable.run(None, {"v0": np.ones((1, 4096), np.float32)})
gc.collect()
print(resident() - before, len({p.session for p in executable.placement}) - 1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_weight_that_several_sessions_read_is_in_memory_once(tmp_path):
    layers = " ".join(f"m{i} = MatMul(v{i}, w)  v{i + 1} = local.Twice(m{i})" for i in range(5))
    path = write(tmp_path / "m.onnx", parse(f"(float[1,4096] v0) => (float[1,4096] v5) {{ {layers} }}", w=(4096, 4096)))
    growth, sessions = map(int, python(RESIDENT_GROWTH, path, ORT_DISABLE_TELEMETRY="1").split())
    assert sessions == 5
    assert growth < 2 * 4096 * 4096 * 4


@pytest.mark.parametrize("host_kernels", [{}, {("local", "Twice"): twice}], ids=["whole", "in parts"])
def test_a_device_that_fails_to_start_is_an_error(host_kernels):
    class Failing(Sessions):
        def _start(self, *arguments):
            raise fnopt.CompileError("the device failed") from RuntimeError("out of memory")

    last = "local.Twice" if host_kernels else "Abs"
    model = load(parse(f"(float[2] x) => (float[2] y) {{ a = Neg(x)  y = {last}(a) }}")).to_model()
    context = PlanContext(model, host_kernels, Failing(["cpu"], 2))
    with pytest.raises(fnopt.CompileError, match=r"^the device failed$"):
        plan(context)
    assert not context.placement


RECURRENT = {
    "directly": "y = {op}<hidden_size = 2>(x, w, r)",
    "after views": "f = Reshape(x, rows)  v = Unsqueeze(f, zero)  y = {op}<hidden_size = 2>(v, w, r)",
    "after a host kernel": "t = local.Twice(x)  y = {op}<hidden_size = 2>(t, w, r)",
    "in a branch": """y = If<then_branch = t () => (float[1,1,?,2] p) {{ p = {op}<hidden_size = 2>(x, w, r) }},
        else_branch = e () => (float[1,1,?,2] q) {{ q = Identity(w) }}>(c)""",
}


@pytest.mark.parametrize("place", RECURRENT)
@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_an_empty_batch_in_a_recurrent_layer_is_an_error_and_does_not_end_the_process(op, gates, place):
    text = f"(float[1,N,2] x, bool c) => (float[1,1,?,2] y) {{ {RECURRENT[place].format(op=op)} }}"
    model = parse(text, w=(1, 2 * gates, 2), r=(1, 2 * gates, 2), rows=[-1, 2], zero=[0])
    executable = fnopt.compile(model, host_kernels=[twice], registry=no_pass(), verify=False)
    feed = {"x": np.ones((1, 3, 2), np.float32), "c": np.array(True)}
    with pytest.raises(fnopt.RunError, match=f"cannot run the {op} node .* on an empty input"):
        executable.run(None, feed | {"x": feed["x"][:, :0]})
    assert_close(executable.run(None, feed), fnopt.InterpreterExecutable(model, [twice]).run(None, feed))


def test_an_lstm_still_takes_an_empty_sequence():
    text = "(float[S,1,2] x) => (float[S,1,1,2] y) { y = LSTM<hidden_size = 2>(x, w, w) }"
    assert compiled(text, w=(1, 8, 2)).run(None, {"x": np.ones((0, 1, 2), np.float32)})[0].shape == (0, 1, 1, 2)


def test_a_fusion_that_the_runtime_fails_in_is_left_out():
    model = parse("(int32[N] x) => (int32[N] y) { r = Relu(x)  y = Clip(r, low) }", low=np.int32(1))
    executable = fnopt.compile(model, passes=(), verify=False)
    assert executable.run(None, {"x": np.int32([-3, 5])})[0].tolist() == [1, 5]
