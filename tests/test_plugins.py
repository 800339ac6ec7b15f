import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fnopt
from tests.model.files import write
from tests.support import cli, install, parse


@pytest.fixture(autouse=True)
def installed(plugin_site, monkeypatch):
    monkeypatch.syspath_prepend(plugin_site)


def test_only_the_chosen_entry_point_is_imported_and_no_onnx(plugin_site):
    script = "import sys, fnopt; fnopt.global_registry().load('rename'); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(plugin_site)}
    modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert "rename_pass" in modules
    assert not {"failing_pass", "misspelled_pass", "fnopt.passes.standard", "onnx", "onnxruntime", "numpy"} & set(
        modules
    )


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
        ("unimportable", fnopt.PluginError, r"'fnopt.test.broken'.*the vendor library is missing; reinstall"),
        ("exiting", fnopt.PluginError, r"'fnopt.test.broken'.*no licence; --pass"),
        ("misspelled", fnopt.PluginError, r"unknown hook 'fnopt_passes': rename it to one of 'fnopt_\w+'"),
        ("undecorated", fnopt.PluginError, r"'fnopt_pass' needs the decorator"),
        ("no-pass", fnopt.PluginError, r"'fnopt.test.broken'.*is a function, not a pass.*fnopt.proto_pass"),
        ("hookless", fnopt.PluginError, r"needs an @fnopt.hookimpl fnopt_pass"),
    ],
)
def test_a_pass_that_cannot_be_had_says_why_and_leaves_the_choice_open(name, kind, message):
    registry = fnopt.PassRegistry()
    with pytest.raises(kind, match=message):
        registry.load(name)
    registry.load_default()
    assert registry.pass_name == "standard"


def test_a_pass_that_returns_no_model_is_named_with_its_package():
    with pytest.raises(fnopt.PassError, match=r"'fnopt.test.broken' returned a bool: run\(\) must return"):
        fnopt.PassRunner().run("no-model", parse("(float x) => (float y) { y = Neg(x) }"))


def test_an_extension_adds_a_rule_that_can_be_skipped_and_is_blamed_for_its_failure():
    model = parse("(float[2] x) => (float[2] y) { s = Sinh(x)  a = Asinh(s)  y = Neg(a) }")
    assert fnopt.optimize(model).report.rule_hits == {"cancel_sinh": 1}
    assert fnopt.optimize(model, options={"skip": "cancel_sinh"}).report.rule_hits == {}
    message = r"'fnopt.test.extension'.*'cancel_sinh' failed on the Asinh node 'y'.*SKIP_EXTENSIONS=doubling"
    with pytest.raises(fnopt.PassError, match=message):
        fnopt.optimize(parse("(float[2] x) => (float[2] y) { y = Asinh(x) }"))


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        ("rule('Neg')(lambda node, rewriter: None)", "must return a list"),
        ("[lambda node, rewriter: None]", "is no rule: decorate it"),
        ("[rule(lambda node, rewriter: None)]", "names its operators"),
        ("[rule('Rleu')(lambda node, rewriter: None)]", "'Rleu', which is no known operator"),
        ("[rule('Neg')(lambda node, rewriter: node)]", "where a Value or None is wanted"),
        ("[rule('Neg')(lambda n, r: None), rule('Abs')(lambda n, r: None)]", "is called '<lambda>' too"),
    ],
)
def test_a_broken_extension_is_named_with_the_switch_that_skips_it(tmp_path, offer, message):
    module = f"import fnopt\nfrom fnopt.rules import rule\n@fnopt.hookimpl\ndef fnopt_rules(): return {offer}"
    site = install(tmp_path, {"my_plugin.py": module}, "fnopt.extensions", "mine = my_plugin")
    model = write(tmp_path / "m.onnx", parse("(float x) => (float y) { y = Neg(x) }"))
    done = cli("optimize", model, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 1
    assert re.search(rf"'mine' of the package 'my-plugin'.*{message}.*FNOPT_SKIP_EXTENSIONS=mine", done.stderr)


def test_the_listing_shows_what_is_chosen_skipped_and_broken(plugin_site):
    environment = os.environ | {"PYTHONPATH": str(plugin_site), "FNOPT_PASS": "rename"}
    found = {each["name"]: each for each in json.loads(cli("plugins", "--json", env=environment).stdout)["plugins"]}
    assert [name for name, each in found.items() if each["kind"] == "pass" and each["active"]] == ["rename"]
    assert (found["rename"]["version"], found["rename"]["error"]) == ("1", None)
    assert found["doubling"]["provides"] == ["kernel local.Twice", "rule cancel_sinh"]
    assert "each have a pass" in found["contested"]["error"]
    text = cli("plugins", env=environment | {"BREAK_DOUBLING": "1"}).stdout
    assert re.search(r"^doubling +fnopt.test.extension +1 +BROKEN$", text, re.MULTILINE)
    assert re.search(r"^example-rules .* skipped$", text, re.MULTILINE)
    assert "FNOPT_SKIP_EXTENSIONS=doubling skips it" in text
