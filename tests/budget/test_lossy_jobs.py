import json
import weakref

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.verify.budget import deployed, original
from fnopt.verify.budget.samples import Samples
from tests.budget.support import CLASSIFIER, Round, feeds, save_feeds
from tests.support import cli, metric, parse

FINE, COARSE = Round(0.01), Round(1.0)


def test_a_small_loss_is_within_the_budget_and_is_reported_and_counted():
    counted = metric("fnopt_quality_score_count", kind="classes"), metric("fnopt_speedup_ratio_count")
    report = fnopt.optimize(CLASSIFIER, passes=["standard", FINE], feeds=feeds(12)).report
    verification = report.verification
    output = verification.quality.outputs["y"]
    assert (verification.outcome, verification.quality.inputs, report.details[0]["samples"]) == ("within_budget", 3, 9)
    assert (output.kind, output.floor) == ("classes", 0.97)
    assert 0.99 < output.mean < 1
    assert 0 < output.spread < 0.01
    assert verification.performance.speedup.median > 0
    assert json.loads(json.dumps(report.to_dict()))["verification"]["quality"]["inputs"] == 3
    assert metric("fnopt_quality_score_count", kind="classes") == counted[0] + 1
    assert metric("fnopt_speedup_ratio_count") == counted[1] + 1


def test_a_large_loss_is_a_mismatch_that_names_the_stage_unless_the_floor_allows_it():
    with pytest.raises(fnopt.VerificationError, match=r"below its floor of 0\.97.*stage 'round'"):
        fnopt.optimize(CLASSIFIER, passes=["standard", COARSE], feeds=feeds(12))
    allowed = fnopt.compile(CLASSIFIER, passes=COARSE, feeds=feeds(12), quality="y=classes:0.3")
    assert allowed.report.verification.outcome == "within_budget"


def test_without_real_inputs_a_lossy_pass_must_be_exact():
    with pytest.raises(fnopt.VerificationError, match="without real inputs"):
        fnopt.optimize(CLASSIFIER, passes=FINE)
    assert fnopt.optimize(CLASSIFIER, passes=Round(2.0**-30)).report.verification.outcome == "verified"


@pytest.mark.parametrize(("count", "kept_back"), [(1, 1), (2, 1), (3, 1), (4, 2), (8, 2), (32, 8)])
def test_about_a_quarter_is_kept_back_and_always_the_same(count, kept_back):
    seen, unseen = Samples.of(feeds(count)).split()
    assert (len(seen), len(unseen)) == (count - kept_back, kept_back)
    assert set(seen.labels).isdisjoint(unseen.labels)
    assert Samples.of(feeds(count)).split()[1].labels == unseen.labels


def test_too_few_inputs_are_said_to_be():
    verification = fnopt.optimize(CLASSIFIER, passes=FINE, feeds=feeds(2, batch=1)).report.verification
    assert "too few inputs to tell" in verification.reason
    assert not verification.is_conclusive_pass


@pytest.mark.parametrize(
    "wrong", [{"z": np.zeros((1, 16), np.float32)}, {"x": np.zeros((1, 15), np.float32)}, {"x": np.array([["a"] * 16])}]
)
def test_a_wrong_sample_is_an_error_before_the_pass_runs(wrong):
    runs = metric("fnopt_pass_runs_total", pass_name="round", outcome="success")
    with pytest.raises(fnopt.InputError, match=r"feeds\[8\]"):
        fnopt.optimize(CLASSIFIER, passes=FINE, feeds=[*feeds(8), wrong])
    assert metric("fnopt_pass_runs_total", pass_name="round", outcome="success") == runs


@pytest.mark.parametrize("quality", ["sharp", "classes:2", "classes:", "z=classes", "ignore", ["classes", "values"], 3])
def test_a_wrong_quality_is_a_usage_error(quality):
    with pytest.raises(fnopt.UsageError, match="quality"):
        fnopt.optimize(CLASSIFIER, passes=FINE, feeds=feeds(4), quality=quality)


def test_a_function_can_be_the_measure():
    def same_winner(feed, expected, actual):
        return expected["y"].argmax(1) == actual["y"].argmax(1)

    report = fnopt.optimize(CLASSIFIER, passes=FINE, feeds=feeds(8), quality=(same_winner, 0.9)).report
    assert (report.verification.quality.worst[1].kind, report.verification.quality.worst[1].mean) == ("custom", 1)
    with pytest.raises(fnopt.VerificationError):
        fnopt.optimize(CLASSIFIER, passes=Round(4.0), feeds=feeds(8), quality=same_winner)


def test_the_cache_key_covers_the_samples_and_the_budget(tmp_path):
    folder = save_feeds(tmp_path / "samples", 8)

    def report(**keywords):
        return fnopt.optimize(CLASSIFIER, passes=FINE, feeds=folder, **keywords).report

    first, second = report(), report()
    assert (first.cached, second.cached, second.verification.cached) == (False, True, True)
    assert second.verification.quality == first.verification.quality
    assert second.verification.performance == first.verification.performance
    assert not report(quality="classes:0.9").cached
    assert not report(ignore_padding=True).cached
    np.savez(folder / "0.npz", **feeds(9)[8])
    assert not report().cached


@pytest.mark.parametrize(("room", "sessions"), [(1 << 20, 1), (0, 2)])
def test_one_session_is_open_at_a_time_if_the_outputs_fit_in_a_file(room, sessions, monkeypatch):
    alive, counts, run = weakref.WeakSet(), [], deployed.DeployedModel.run

    def counting_run(self, feed):
        alive.add(self)
        counts.append(len(alive))
        return run(self, feed)

    monkeypatch.setattr(deployed.DeployedModel, "run", counting_run)
    monkeypatch.setattr(original, "_MOST_STORED_BYTES", room)
    assert fnopt.optimize(CLASSIFIER, passes=FINE, feeds=feeds(8)).report.verification.outcome == "within_budget"
    assert max(counts) == sessions


def test_a_batch_holds_each_model_to_the_budget_on_a_folder_of_npy_files(tmp_path):
    for index, feed in enumerate(feeds(4)):
        np.save(tmp_path / f"{index}.npy", feed["x"])
    onnx.save(CLASSIFIER, tmp_path / "a.onnx")
    (item,) = fnopt.optimize_many(tmp_path / "a.onnx", tmp_path / "out", passes=["standard", FINE], feeds=tmp_path)
    assert (item.report.pass_name, item.report.verification.outcome) == ("standard,round", "within_budget")


def test_a_model_that_needs_a_host_kernel_is_judged_too():
    @fnopt.host_kernel("local", "Twice", outputs=lambda x: x)
    def twice(x):
        return 2 * x

    model = parse("(float[N,16] x) => (float[N,64] y) { m = MatMul(x, w)  y = local.Twice(m) }", w=(16, 64))
    report = fnopt.optimize(model, passes=FINE, feeds=feeds(4), host_kernels=[twice]).report
    assert 0.999 < report.verification.quality.outputs["y"].mean < 1


def test_the_command_judges_any_two_models(tmp_path):
    save_feeds(tmp_path / "samples", 6)
    onnx.save(CLASSIFIER, tmp_path / "a.onnx")
    fnopt.optimize(CLASSIFIER, passes=FINE, verify=False).save(tmp_path / "b.onnx")
    arguments = ("verify", "a.onnx", "b.onnx", "--inputs", "samples", "--quality")
    printed = cli(*arguments, "auto", cwd=tmp_path).stdout
    assert all(part in printed for part in ("Size", "Latency", "Speed-up", "Quality", "Within budget: on 6 inputs"))
    assert cli(*arguments, "values:0.99999", cwd=tmp_path).returncode == 1
