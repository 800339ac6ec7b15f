"""A plugin's runtime: what it gets, how it is checked, and how `auto` chooses."""

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.testing import RuntimeContract
from tests.support import assert_close, parse, run

TEXT = "(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  b = Sin(a)  y = MatMul(b, w) }"
FEEDS = [{"x": each} for each in np.random.default_rng(0).normal(size=(6, 4, 64)).astype(np.float32)]


class Interpreting(fnopt.Runtime):
    """A runtime on fnopt's interpreter, with the faults that a test asks for."""

    def __init__(self, name="mine", lacks=(), errors=None):
        self.name, self.lacks, self.errors = name, lacks, errors or {}

    def lower_precisions(self):
        return [each for each in self.errors if each != "float32"]

    def open(self, model, precision, threads):
        proto = onnx.load(model)
        if any(node.op_type in self.lacks for node in proto.graph.node):
            raise NotImplementedError
        executable, error = fnopt.InterpreterExecutable(proto), self.errors.get(precision, 0)

        def run(inputs):
            feed = {each.name: array for each, array in zip(executable.get_inputs(), inputs, strict=True)}
            return [each + error * np.roll(each, 1) if error else each for each in executable.run(None, feed)]

        return run


class Lossy:
    name, lossy = "lossy", True

    def run(self, model, context):
        pass


class TestInterpreting(RuntimeContract):
    @pytest.fixture
    def runtime(self):
        return Interpreting()


def model():
    return parse(TEXT, w=np.random.default_rng(1).normal(0, 0.1, (64, 64)).astype(np.float32))


def installing(monkeypatch, *runtimes):
    for module in ("jobs.auto", "jobs.request", "runtime.vendor_plugins"):
        monkeypatch.setattr(f"fnopt.{module}.installed_runtimes", lambda: {each.name: each for each in runtimes})


def test_the_nodes_that_it_lacks_go_to_onnx_runtime():
    executable = fnopt.compile(model(), runtime=Interpreting(lacks=["Sin"]))
    assert [each.where for each in executable.placement] == ["mine", "onnxruntime", "mine"]
    assert executable.report.runtime_check.outcome == "verified"
    assert_close(executable.run(None, FEEDS[0]), run(model(), FEEDS[0]))
    assert "part 1 in mine" in executable.profile_nodes(FEEDS[0]).table()


def test_wrong_results_are_not_served():
    with pytest.raises(fnopt.VerificationError, match=r"the runtime 'mine' gives other results .* 'y' differs"):
        fnopt.compile(model(), runtime=Interpreting(errors={"float32": 0.004}))


def test_results_that_cannot_be_compared_are_not_served():
    noisy = parse("(float[8] x) => (float[8] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    with pytest.raises(fnopt.VerificationError, match="cannot be checked: the output 'y' is random"):
        fnopt.compile(noisy, runtime=Interpreting())


def test_only_a_budget_allows_a_lower_precision_and_it_takes_the_first_that_holds():
    runtime = Interpreting(errors={"int4": 0.5, "bfloat16": 0.004})
    assert fnopt.compile(model(), runtime=runtime, feeds=FEEDS).report.precision == "float32"
    report = fnopt.compile(model(), runtime=runtime, passes=Lossy(), feeds=FEEDS).report
    assert (report.precision, report.runtime_check.outcome) == ("bfloat16", "within_budget")


def test_auto_reports_each_runtime_takes_the_fastest_right_one_and_remembers_it(monkeypatch):
    installing(monkeypatch, Interpreting("slow"), Interpreting("wrong", errors={"float32": 1}), Interpreting("quick"))
    times = iter([3, 4, 1])
    monkeypatch.setattr("fnopt.jobs.auto._seconds", lambda *_: next(times))
    for _ in range(2):
        report = fnopt.compile(model(), runtime="auto", feeds=FEEDS).report
        found = [(each.name, each.seconds) for each in report.runtime_trials]
        assert (report.runtime, found) == ("quick", [("onnxruntime", 3), ("slow", 4), ("wrong", None), ("quick", 1)])
        assert "gives other results" in report.runtime_trials[2].problem


def test_a_wrong_choice_gets_the_right_ones():
    with pytest.raises(fnopt.UsageError, match="'tensorrt' is not installed; the choices are 'onnxruntime', 'auto'"):
        fnopt.compile(model(), runtime="tensorrt")
    with pytest.raises(fnopt.UsageError, match="only compile can choose"):
        fnopt.optimize(model(), runtime="auto")
