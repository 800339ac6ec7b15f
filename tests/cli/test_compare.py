import json
import re

import numpy as np
import pytest

from tests.model.files import contents, weighted, write
from tests.support import cli, sample_feed


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, plugin_site):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(plugin_site))
    write(tmp_path / "m.onnx")


def test_a_pass_that_crashes_fails_or_is_wrong_costs_only_its_row(tmp_path):
    passes = "crashing,failing,unimportable,rename,standard"
    done = cli("compare", "m.onnx", "--pass", passes, "--option", "rename.last_op=Add", "--json")
    rows = {row["pass_name"]: row for row in json.loads(done.stdout)["passes"]}
    assert [row["verdict"] for row in rows.values()] == [
        *("original", "crashed", "failed", "failed", "mismatch", "verified")
    ]
    assert "SIGSEGV" in rows["crashing"]["reason"]
    assert (rows["none"]["nodes"], rows["standard"]["nodes"]) == (4, 3)
    assert all(rows["standard"][figure] > 0 for figure in ("seconds", "bytes", "latency"))
    assert list(contents(tmp_path)) == ["m.onnx"]


def test_real_inputs_give_each_pass_a_quality_and_a_speed_up(tmp_path):
    np.savez(tmp_path / "in.npz", **sample_feed(weighted()))
    done = cli("compare", "m.onnx", "--pass", "standard", "--inputs", "in.npz", "--json")
    original, row = json.loads(done.stdout)["passes"]
    assert (row["verdict"], row["quality"]) == ("verified", pytest.approx(1, abs=1e-4))
    assert row["speedup"] == pytest.approx(original["latency"] / row["latency"])


def test_the_table_explains_a_pass_that_ran_out_of_time():
    done = cli("compare", "m.onnx", "--pass", "rename", "--option", "rename.pause=600", "--timeout", "3")
    assert re.search(
        r"^rename( +-){6} +crashed\nLatency was measured at x \[32, 64\].*\nrename: it was stopped after 3 s$",
        done.stdout,
        re.MULTILINE,
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["m.onnx", "--pass", "absent"], 2, "no pass is called"),
        (["m.onnx", "--option", "exact=true"], 2, "say which pass"),
        (["m.onnx", "--pass", "standard", "--option", "other.exact=true"], 2, "options for 'other'"),
        (["absent.onnx"], 1, "absent.onnx: No such file"),
    ],
)
def test_a_wrong_call_ends_before_any_pass_runs(arguments, status, message):
    done = cli("compare", *arguments)
    assert (done.returncode, message in done.stderr) == (status, True)
