import re
from pathlib import Path

import pytest

from fnopt.cli import main
from fnopt.standard.standard_pass import RULE_NAMES
from tests.model.files import write

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["docs/api.md", "docs/plugins.md", "docs/running.md", "docs/verification.md"])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "model.onnx")
    examples = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    assert examples
    namespace = {}
    for example in examples:
        exec(example, namespace)


def test_the_table_of_rules_is_complete():
    table = page("docs/optimizations.md").partition("## Rules")[2]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == set(RULE_NAMES)


def test_every_option_is_described():
    options = [
        option for command in main.commands.values() for parameter in command.params for option in parameter.opts
    ]
    assert [option for option in options if option.startswith("-") and f"`{option}" not in page("docs/cli.md")] == []
