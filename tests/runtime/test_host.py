import numpy as np
import pytest

import fnopt
from fnopt import TensorSpec
from tests.model.files import write
from tests.support import cli, parse

X = {"x": np.float32([3, -1, 2, 0])}


@pytest.fixture(params=[fnopt.compile, fnopt.InterpreterExecutable])
def build(request):
    return lambda text, *kernels, **constants: request.param(parse(text, **constants), host_kernels=kernels)


class Positives(fnopt.HostKernel):
    domain, op_type = "local", "Positives"

    def run(self, x, *, most):
        return x[x > 0], np.int64((x > 0).sum())

    def outputs(self, x, *, most):
        return TensorSpec(x.dtype, [None]), TensorSpec(np.int64, [])

    def bounds(self, *, most):
        return {0: {0: most}}


def test_a_class_with_attributes_several_outputs_and_a_bound(build):
    text = "(float[N] x) => (float[?] y, int64 n) { p, n = local.Positives<most=2>(x)  y = Neg(p) }"
    executable = build(text, Positives)
    assert [each.tolist() for each in executable.run(None, X)] == [[-3, -2], 2]
    with pytest.raises(fnopt.RunError, match="size 3 on axis 0 of output 0, past its bound of 2"):
        executable.run(None, {"x": np.ones(3, np.float32)})


@fnopt.host_kernel(
    "local",
    "Repeat",
    constant_inputs=[1],
    outputs=lambda x, times: TensorSpec(x.dtype, [x.shape[0] * times.value.item()]),
)
def repeat(x, times):
    return x.repeat(times)


def test_a_constant_input_decides_the_shape(build):
    assert build("(float[N] x) => (float[?] y) { y = local.Repeat(x, k) }", repeat, k=2).run(None, X)[0].shape == (8,)
    with pytest.raises(fnopt.CompileError, match="'k' to be a constant"):
        build("(float[N] x, int64 k) => (float[?] y) { y = local.Repeat(x, k) }", repeat)


def test_the_pass_may_be_what_makes_it_constant():
    model = parse("(float[N] x) => (float[?] y) { k = Add(one, one)  y = local.Repeat(x, k) }", one=1)
    executable = fnopt.compile(model, host_kernels=[repeat])
    assert (executable.report.verification.outcome, executable.run(None, X)[0].shape) == ("verified", (8,))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(np.float64), "float64 for output 0, but declares float32"),
        (lambda x: x[:1], r"shape \(1,\) for output 0, but declares \(4,\)"),
        (lambda x: 1.0, "a float for output 0"),
        (lambda x: None, "0 of 1 outputs"),
        (lambda x: x.fill(0), "read-only"),
    ],
)
def test_each_result_is_checked(build, function, message):
    executable = build(
        "(float[N] x) => (float[N] y) { [mine] y = local.Op(x) }", fnopt.host_kernel("local", "Op")(function)
    )
    with pytest.raises(fnopt.RunError, match=f"'mine' failed: .*{message}"):
        executable.run(None, X)


def test_an_exception_fails_that_run_alone_and_keeps_its_cause(build):
    @fnopt.host_kernel("local", "Root")
    def root(x):
        if x.min() < 0:
            raise ArithmeticError("negative")
        return np.sqrt(x)

    executable = build("(float[N] x) => (float[N] y) { [root] y = local.Root(x) }", root)
    with pytest.raises(fnopt.RunError, match=r"local\.Root node 'root' failed: ArithmeticError") as caught:
        executable.run(None, X)
    assert isinstance(caught.value.__cause__, ArithmeticError)
    assert executable.run(None, {"x": np.float32([4])}) == [2]


def test_an_operator_that_nobody_implements_fails_at_compile_time(build):
    with pytest.raises(
        fnopt.CompileError, match=r"local\.Op node 'mine'.*\(float32, int64\).*host_kernel\('local', 'Op'\)"
    ):
        build("(float[N] x) => (float[N] y) { [mine] y = local.Op(x, k) }", k=1)


def test_the_pass_neither_rewrites_an_overridden_operator_nor_makes_one(build):
    negate = fnopt.host_kernel("", "Neg")(lambda x: x + 1)
    assert build("(float[4] x) => (float[4] y) { a = Neg(x)  y = Neg(a) }", negate).run(None, X)[0].tolist() == [
        5,
        1,
        4,
        2,
    ]
    subtract = fnopt.host_kernel("", "Sub")(lambda a, b: a)
    assert not build("(float[4] x) => (float[4] y) { a = Neg(x)  y = Add(x, a) }", subtract).run(None, X)[0].any()


def test_a_control_node_without_outputs_runs_for_its_effect():
    seen = []
    model = parse("(float[4] x) => (float[4] y) { [log] unused = local.Log(x)  y = Neg(x) }")
    model.graph.node[0].ClearField("output")
    log = fnopt.host_kernel("local", "Log")(lambda x: seen.append(x.sum()))
    fnopt.compile(model, host_kernels=[log], control_rets=["log"], verify=False).run(None, X)
    assert seen == [4]


@pytest.mark.parametrize("kernels", [[np.abs], [fnopt.HostKernel], [Positives, Positives]])
def test_what_is_no_set_of_kernels(build, kernels):
    with pytest.raises(fnopt.UsageError, match="host kernel"):
        build("(float x) => (float y) { y = Neg(x) }", *kernels)


def test_an_installed_extension_supplies_kernels_and_can_be_skipped(plugin_site, tmp_path, monkeypatch):
    path = write(tmp_path / "m.onnx", parse("(float[2] x) => (float[2] y) { y = local.Twice(x) }"))
    monkeypatch.setenv("PYTHONPATH", str(plugin_site))
    assert "1 in host kernel" in cli("run", path).stdout
    monkeypatch.setenv("BREAK_DOUBLING", "1")
    assert "FNOPT_SKIP_EXTENSIONS=doubling skips it" in cli("run", path).stderr
    monkeypatch.setenv("FNOPT_SKIP_EXTENSIONS", "doubling")
    assert "nothing implements" in cli("run", path).stderr


def test_the_pass_relies_on_declared_shapes_only_where_they_are_checked():
    model = parse("(float[2,3] x) => (int64[2] y) { t = local.Twice(x)  y = Shape(t) }")
    kernel = fnopt.host_kernel("local", "Twice")(lambda x: x * 2)
    assert "Shape" not in fnopt.compile(model, host_kernels=[kernel]).report.after.operators
    assert "Shape" in fnopt.optimize(model, host_kernels=[kernel]).report.after.operators
