"""The search, and the pass as users meet it."""

import ast
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.passes.tune import choices, search
from fnopt.passes.tune.forms.base import Form
from fnopt.passes.tune.planning import Planner, expected_error
from fnopt.passes.tune.rounding import Precision, round_weights
from fnopt.verify.budget.budget import Budget
from tests.passes.tune.support import RNG, forms, normal_feeds, perceptron, prefer, residual_block, tune, weights
from tests.support import cli, operators, parse, run

FEEDS = normal_feeds(32, 128)


def test_only_the_sensitive_layer_stays_in_floats(monkeypatch):
    prefer(monkeypatch, "int8")
    text = """(float[N,128] x) => (float[N,128] y) { s = Sin(x)  c = Cos(x)
        [calm] p = MatMul(s, a)  [touchy] q = MatMul(c, b)  steep = Mul(q, hundred)
        wave = Sin(steep)  y = Add(p, wave) }"""
    model = parse(text, a=weights(128, 128), b=weights(128, 128), hundred=np.float32(100))
    result = tune(model, FEEDS, options={"exact": True})
    by_layer = {row["layer"]: row["form"] for row in result.report.details}
    assert by_layer["calm"] == "int8"
    assert by_layer["touchy"] in ("float16 storage", "float32")


def test_there_is_a_plan_that_spends_nearly_all_the_error_on_one_huge_layer():
    def choice(seconds, error):
        group = SimpleNamespace(kind="product", depth=1, width=1)
        exact, integer = Form(group), Form(group)
        exact.seconds, integer.seconds, integer.error, integer.computes_in_integers = seconds, seconds / 2, error, True
        return choices.Choice(group, [exact, integer], None, sensitivity=1)

    head, *others = choice(50, 0.6), *(choice(5, error) for error in np.linspace(0.02, 0.05, 10))
    ladder = Planner([head, *others], lambda form: True).ladder()
    best = next(plan for plan in ladder if expected_error(plan) < 0.7)
    assert best[head].computes_in_integers


def test_a_floor_that_nothing_lossy_keeps_ends_in_the_exact_model():
    result = tune(model := perceptron(), FEEDS, "values:0.999999")
    assert result.report.verification.outcome == "within_budget"
    assert set(forms(result)) <= {"float32"}
    np.testing.assert_allclose(run(result.to_proto(), FEEDS[0]), run(model, FEEDS[0]), atol=1e-4)


def test_inputs_kept_back_that_are_unlike_the_others_make_it_back_off_and_not_fail(monkeypatch):
    prefer(monkeypatch, "int8, fixed ranges")
    answers, real = [], Budget.accepts
    monkeypatch.setattr(Budget, "accepts", lambda self, model: answers.append(real(self, model)) or answers[-1])
    feeds, seen = normal_feeds(1, 3, 16, 16), []
    fnopt.optimize(residual_block(), passes=Spy(seen), feeds=feeds, quality="features", cache=False)
    feeds = [feed if feed["x"].sum() in seen else {"x": feed["x"] * 30} for feed in feeds]
    answers.clear()
    result = tune(residual_block(), feeds, "values:0.9")
    assert not answers[0]
    assert result.report.verification.outcome == "within_budget"


class Spy:
    name, lossy = "spy", True

    def __init__(self, seen):
        self._seen = seen

    def run(self, model, context):
        self._seen += [feed["x"].sum() for feed in context.samples]
        assert [context.quality.accepts(model) for _ in range(4)] == [True, True, True, False]


def test_integer_layers_are_given_up_if_the_whole_model_is_no_faster(monkeypatch):
    prefer(monkeypatch, "int8")
    monkeypatch.setattr(search.Search, "_is_faster", lambda self, model: False)
    assert set(forms(tune(perceptron(), FEEDS))) == {"int8 storage"}


def test_a_form_that_is_slower_than_floats_is_not_taken(monkeypatch):
    monkeypatch.setattr(choices.Chooser, "_time", lambda self, form: 1 + form.computes_in_integers)
    assert set(forms(tune(perceptron(), FEEDS))) == {"int8 storage"}


def test_without_inputs_it_is_exact_and_says_what_inputs_would_give():
    report = fnopt.optimize(perceptron(), passes="tune").report
    assert report.verification.outcome == "verified"
    assert any("--inputs" in note for note in report.notes)


def test_a_model_is_not_quantized_twice(monkeypatch):
    prefer(monkeypatch, "int8")
    once = tune(perceptron(), FEEDS).to_proto()
    twice = tune(once, FEEDS)
    assert operators(twice.to_proto().graph) == operators(once.graph)
    assert any("already quantized" in note for note in twice.report.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": "fame"}, "one of 'speed', 'size'"),
        ({"gaol": "size"}, "no option 'gaol'.*'goal'"),
        ({"goal": "size", "precision": "float16"}, "does not go with"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(fnopt.UsageError, match=message):
        tune(perceptron(), FEEDS, options=options)


def test_a_control_node_and_the_metadata_survive(monkeypatch):
    prefer(monkeypatch, "int8")
    text = "(float[N,128] x) => (float[N,128] y) { [log] unused = MatMul(x, a)  y = MatMul(x, b) }"
    model = parse(text, a=weights(128, 128), b=weights(128, 128))
    model.metadata_props.add(key="licence", value="MIT")
    tuned = tune(model, FEEDS, control_rets=["log"]).to_proto()
    assert ("log", "MatMul") in [(node.name, node.op_type) for node in tuned.graph.node]
    assert tuned.metadata_props == model.metadata_props


def test_the_command_tunes_explains_and_caches(tmp_path):
    onnx.save(perceptron(256), source := tmp_path / "model.onnx")
    (samples := tmp_path / "samples").mkdir()
    for index, feed in enumerate(normal_feeds(64, 256)):
        np.savez(samples / f"{index}.npz", **feed)
    command = "optimize", source, "-o", tmp_path / "fast.onnx", "--pass", "tune", "--inputs", samples
    first = cli(*command, "--quality", "features", "--explain")
    assert first.returncode == 0, first.stderr
    assert all(word in first.stdout for word in ("int8", "ms saved", "rms error"))
    assert (tmp_path / "fast.onnx").stat().st_size < 0.3 * source.stat().st_size
    again = json.loads(cli(*command, "--quality", "features", "--json").stdout)
    assert (again["cached"], again["verification"]["outcome"]) == (True, "within_budget")


@pytest.mark.parametrize("has_inputs", [False, True])
def test_no_pair_of_weights_can_be_clamped(has_inputs):
    matrix, inputs = np.abs(weights(130, 40)), RNG.standard_normal((500, 1), np.float32) + weights(500, 130) * 3
    precision = Precision(8, keeps_pairs_small=True)
    integers = round_weights(matrix, np.ones(130, np.float32), precision, inputs if has_inputs else None).integers
    assert 120 < np.abs(integers[::2].astype(int) + integers[1::2]).max() <= 128


def test_compensated_rounding_errs_less_on_inputs_that_it_has_not_seen():
    matrix, mixing, ones = weights(128, 64), weights(16, 128), np.ones(128, np.float32)
    seen, unseen = (weights(1000, 16) @ mixing + weights(1000, 128) / 10 for _ in range(2))
    plain, compensated = (
        np.square(unseen @ (round_weights(matrix, ones, Precision(4, 32), inputs).values(slice(None)) - matrix)).mean()
        for inputs in (None, seen)
    )
    assert compensated < plain / 2


RUN_BOTH = """
import sys, numpy, onnxruntime
feed = dict(numpy.load(sys.argv[1]))
numpy.savez(sys.argv[2], *(onnxruntime.InferenceSession(path).run(None, feed)[0] for path in sys.argv[3:]))
"""


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="It needs qemu-user on x86."
)
def test_the_result_is_right_on_a_cpu_without_vnni(tmp_path, monkeypatch):
    """Large inputs and weights of one sign clamp at once, unless the weights are kept safe."""
    prefer(monkeypatch, "int8", "int8, fixed ranges")
    text = """(float[N,3,8,8] x) => (float[N,64] y) {
        c = Conv(x, odd)  d = Conv(c, even)  f = Flatten(d)  y = MatMul(f, w) }"""
    model = parse(text, odd=(16, 3, 3, 3), even=(16, 16, 3, 3), w=(256, 64))
    feeds = [{"x": RNG.uniform(0.8, 1, (4, 3, 8, 8)).astype(np.float32)} for _ in range(8)]
    paths = [tmp_path / "any.onnx", tmp_path / "this.onnx"]
    monkeypatch.setattr(search.Search, "_usage", lambda self, plan: 0)  # This machine may itself lack VNNI.
    monkeypatch.setattr(Budget, "accepts", lambda self, model: True)
    for path in paths:
        tune(model, feeds, options={"cpu": path.stem, "exact": True}, verify=False).save(path)
    np.savez(tmp_path / "feed.npz", **feeds[0])
    arguments = "-c", RUN_BOTH, tmp_path / "feed.npz", tmp_path / "out.npz", *paths
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, *arguments], check=True, capture_output=True)
    with np.load(tmp_path / "out.npz") as outputs:
        safe, unsafe = (np.abs(each / run(model, feeds[0])[0] - 1).max() for each in outputs.values())
    assert safe < 0.02 < unsafe


def test_it_uses_only_the_public_api():
    files = Path(search.__file__).parent.rglob("*.py")
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    imported = {f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names}
    foreign = {name for name in imported if name.startswith("fnopt.") and not name.startswith("fnopt.passes.tune.")}
    assert {name for name in foreign if not name.startswith("fnopt.rules.")} == {"fnopt.passes.standard"}
