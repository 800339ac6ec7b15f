import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fnopt


@pytest.fixture(autouse=True)
def installed(plugin_site, monkeypatch):
    monkeypatch.syspath_prepend(plugin_site)


def test_only_the_chosen_entry_point_is_imported_and_no_onnx(plugin_site):
    script = "import sys, fnopt; fnopt.global_registry().load('rename'); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(plugin_site)}
    modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert "rename_pass" in modules
    assert not {"failing_pass", "misspelled_pass", "fnopt.standard", "onnx", "onnxruntime", "numpy"} & set(modules)


@pytest.mark.parametrize(("variable", "chosen"), [("", "standard"), ("rename", "rename"), ("none", None)])
def test_the_default_follows_the_environment_and_is_chosen_once(monkeypatch, variable, chosen):
    monkeypatch.setenv("FNOPT_PASS", variable)
    registry = fnopt.PassRegistry()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: registry.load_default(), range(8)))
    monkeypatch.setenv("FNOPT_PASS", "failing")
    registry.load_default()
    assert registry.pass_name == chosen


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("absent", fnopt.UnknownPassError, r"'absent'.*'none'.*'rename'.*'standard'"),
        ("contested", fnopt.AmbiguousPassError, r"'fnopt.test.good', 'fnopt.test.rival'"),
        ("misnamed", fnopt.PluginError, r"'misnamed'.*calls itself 'rename'"),
        ("unimportable", fnopt.PluginError, r"'fnopt.test.broken'.*the vendor library is missing"),
        ("misspelled", fnopt.PluginError, r"unknown hook 'fnopt_passes'"),
        ("hookless", fnopt.PluginError, r"needs an @fnopt.hookimpl fnopt_pass"),
    ],
)
def test_a_pass_that_cannot_be_had_says_why_and_leaves_the_choice_open(name, kind, message):
    registry = fnopt.PassRegistry()
    with pytest.raises(kind, match=message):
        registry.load(name)
    registry.load_default()
    assert registry.pass_name == "standard"
