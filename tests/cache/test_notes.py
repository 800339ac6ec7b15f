"""Wherever a job goes without the cache, its report says why."""

import importlib
import json
import warnings

import onnx
import pytest

import fnopt
from fnopt.registry import registry_of
from fnopt.runtime.ort.sessions import Sessions
from tests.model.files import weighted, write
from tests.support import cli, parse


def with_pass(function, key=""):
    return {"registry": registry_of(fnopt.ir_pass("mine", function, cache_key=key))}


def idle(model, **options):
    pass


def fail(*_, **__):
    raise OSError("it broke")


class Forgetful(fnopt.DiskCache):
    def put(self, key, write):
        pass


class Unreachable(fnopt.DiskCache):
    get = put = fail


def notes(job, model=None, **keywords):
    with warnings.catch_warnings(action="ignore"):
        report = job(model or weighted(), **keywords).report
    assert report.to_dict()["cache_notes"] == report.cache_notes
    return report.cache_notes


CASES = {
    "the cache is turned off": lambda: {"cache": False},
    "its size is 0": lambda: {"cache": fnopt.DiskCache(capacity=0)},
    "is over its size of 100": lambda: {"cache": fnopt.DiskCache(capacity=100)},
    "the cache failed: OSError: it broke": lambda: {"cache": Unreachable()},
    "did not take the entry": lambda: {"cache": Forgetful()},
    "the pass 'mine' has no cache_key": lambda: with_pass(idle, None),
    "in the cache_key of the pass 'mine', a value of the type object": lambda: with_pass(idle, object),
    "in the options, a value of the type object": lambda: with_pass(idle) | {"options": {"it": object()}},
    "<lambda> is in no file": lambda: with_pass(eval("lambda model: None", {})),
    "on which the pass has failed": lambda: with_pass(fail) | {"on_error": "keep"},
    "the host kernel 'Op' has no cache_key": lambda: {"host_kernels": [fnopt.host_kernel("local", "Op")(idle)]},
}


@pytest.mark.parametrize("job", [fnopt.optimize, fnopt.compile])
@pytest.mark.parametrize("reason", CASES)
def test_each_reason_is_given_once(job, reason):
    (note,) = notes(job, **CASES[reason]())
    assert reason in note


@pytest.mark.parametrize("job", [fnopt.optimize, fnopt.compile])
def test_a_miss_and_a_hit_need_no_reason(job):
    assert [notes(job), notes(job)] == [[], []]


def test_a_factory_that_fails():
    fnopt.set_cache_factory(fail)
    assert notes(fnopt.optimize) == ["the cache failed: OSError: it broke"]


def test_a_reason_is_not_stored_for_later_jobs():
    class Flaky(fnopt.DiskCache):
        get = fail

    assert notes(fnopt.compile, cache=Flaky())
    report = fnopt.compile(weighted()).report
    assert (report.cached, report.cache_notes) == (True, [])


def test_code_that_changes_under_the_job(tmp_path, monkeypatch):
    (module := tmp_path / "edits_itself.py").write_text("def run(model): open(__file__, 'a').write('#')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "fnopt.cache.file_watch._earliest_import", lambda name: 1 << 70
    )  # as if it was there at the start
    keywords = with_pass(importlib.import_module(module.stem).run)
    for _ in ("during the job", "before the job"):
        (note,) = notes(fnopt.optimize, **keywords)
        assert f"{module} has changed" in note


def test_external_data_that_the_key_cannot_cover(tmp_path):
    write(tmp_path / "m.onnx", external=True)
    (tmp_path / "m.onnxtxt").write_text(onnx.printer.to_text(onnx.load(tmp_path / "m.onnx", load_external_data=False)))
    (note,) = notes(fnopt.compile, tmp_path / "m.onnxtxt")
    assert "external data of ONNX text" in note


@pytest.mark.parametrize(("step", "reason"), [("export", "cannot save"), ("reopen", "cannot read back")])
def test_a_session_that_cannot_be_kept(monkeypatch, step, reason):
    monkeypatch.setattr(Sessions, step, fail)
    (note,) = notes(fnopt.compile)
    assert reason in note and "it broke" in note


def test_a_session_on_another_device(monkeypatch):
    monkeypatch.setattr("fnopt.runtime.ort.sessions.ON_THE_CPU", ["CPUExecutionProvider"])
    model = parse("(float[2] x) => (float[2] y) { y = Sin(x) }")
    try:
        found = notes(fnopt.compile, model, devices=["azure", "cpu"])
    except fnopt.CompileError:
        pytest.skip("this build of ONNX Runtime lacks the one other provider that needs no hardware")
    assert found == ["sessions are kept only for the CPU"]


def test_the_commands_print_it(tmp_path):
    path, line = write(tmp_path / "m.onnx"), "Not cached: the cache is turned off."
    for arguments in (["optimize", path], ["run", path], ["optimize", tmp_path, "-o", tmp_path / "out", "-j1"]):
        assert cli(*arguments, "--no-cache", "--no-verify").stdout.splitlines().count(line) == 1
    assert json.loads(cli("run", path, "--no-cache", "--json").stdout)["cache_notes"] == ["the cache is turned off"]
