import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fnopt.cli import main
from fnopt.hookspecs import HOOKS
from fnopt.passes.standard import StandardPass
from tests.model.files import weighted, write
from tests.support import cli, install, sample_feed

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "name",
    [
        "api",
        "batches",
        "budget",
        "cache",
        "edits",
        "metrics",
        "plugins",
        "rules",
        "running",
        "runtimes",
        "testing",
        "tuning",
        "verification",
    ],
)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "model.onnx")
    examples = re.findall(r"```python\n(.*?)```", page(f"docs/{name}.md"), re.DOTALL)
    assert examples
    namespace = {}
    for example in examples:
        exec(example, namespace)


def test_the_example_cache_keeps_the_contract(pytester):
    first, second = re.findall(r"```python\n(.*?)```", page("docs/cache.md"), re.DOTALL)
    pytester.makepyfile(first.partition("fnopt.set_cache_factory")[0] + second)
    pytester.runpytest_subprocess().assert_outcomes(passed=6)


def test_the_tutorial_builds_the_example_and_its_commands_print_what_it_says():
    folder, tutorial = ROOT / "plugins/fnopt-example", page("docs/tutorial.md")
    shown = dict(re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", tutorial, re.DOTALL))
    files = [
        *folder.glob("*.cfg"),
        *folder.glob("*.toml"),
        *folder.glob("fnopt_example/*.py"),
        *folder.glob("tests/*.*"),
    ]
    assert shown == {path.relative_to(folder).as_posix(): path.read_text() for path in files}
    sessions = re.findall(r"```console\n\$ fnopt (.*?)\n(.*?)```", tutorial, re.DOTALL)
    assert sessions
    for arguments, output in sessions:
        assert cli(*arguments.split(), cwd=folder, env=os.environ | {"FNOPT_SKIP_EXTENSIONS": ""}).stdout == output


def test_each_hook_example_works_as_an_installed_plugin(tmp_path, monkeypatch):
    """Each section has the hook's module, and then the code of a user who has it installed."""
    sections = dict(re.findall(r"^## (fnopt_\w+)\n(.*?)(?=^## |\Z)", page("docs/hooks.md"), re.DOTALL | re.MULTILINE))
    assert sorted(sections) == sorted(HOOKS)
    for hook, section in sections.items():
        module, usage = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
        (entry_points,) = re.findall(r"```ini\n\[options.entry_points\]\n(\S+) =\n(.*?)```", section, re.DOTALL)
        site = install(tmp_path / hook, {"my_plugin.py": module}, *entry_points)
        subprocess.run([sys.executable, "-c", usage], env=os.environ | {"PYTHONPATH": str(site)}, cwd=site, check=True)


def test_the_commands_in_the_manual_run(tmp_path):
    write(tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", **sample_feed(weighted()))
    moving = page("docs/migrating.md")
    lines = re.findall(r"^fnopt (.+)", page("docs/cli.md") + moving, re.MULTILINE)
    assert len(lines) == 5
    for line in lines:
        assert cli(*line.split(), cwd=tmp_path).returncode == 0, line
    last_cells = " ".join(re.findall(r"^\|.*\|(.+)\|$", moving, re.MULTILINE))
    flags = set(re.findall(r"`(--.+?)`", last_cells))
    assert len(flags) > 15
    for flag in flags:
        assert cli("optimize", "model.onnx", *flag.split(), cwd=tmp_path).returncode == 0, flag


def test_links_lead_somewhere():
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*.md"), *ROOT.glob("plugins/*/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page(path)):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            titles = re.findall(r"^#+ (.+)", page(target), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], (
                path,
                anchor,
            )


def test_the_table_of_rules_is_complete():
    table = page("docs/optimizations.md").partition("## Rules")[2]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == set(StandardPass().rule_names())


def test_every_option_is_described():
    options = [
        option for command in main.commands.values() for parameter in command.params for option in parameter.opts
    ]
    assert [option for option in options if option.startswith("-") and f"`{option}" not in page("docs/cli.md")] == []
