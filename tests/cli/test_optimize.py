import json
import os
import subprocess
import sys

import onnx
import pytest

from tests.model.files import contents, weighted, write
from tests.support import FNOPT, assert_same_results, cli, parse


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "my modèl.onnx")


@pytest.fixture
def with_plugins(plugin_site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(plugin_site))


def test_it_writes_the_model_and_a_table(source):
    done = cli("optimize", source, "-o", "out.onnx", "--explain")
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split() for line in done.stdout.splitlines()]
    for row in (["fold_constants", "1"], ["MatMul", "2"], ["Transpose", "1", "0"], ["Nodes", "4", "3"]):
        assert row in rows
    assert_same_results("out.onnx", weighted())


def test_json_and_quiet(source):
    assert (
        json.loads(cli("optimize", source, "--json", "--skip", "fold_constants,absorb_transposes").stdout)["after"][
            "nodes"
        ]
        == 4
    )
    done = cli("optimize", source, "--quiet")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_source_is_replaced_only_when_it_is_named(source):
    before = source.read_bytes()
    assert cli("optimize", source).returncode == 0
    assert cli("optimize", source, "-o", ".").returncode == 2
    assert source.read_bytes() == before
    assert cli("optimize", source, "-o", source).returncode == 0
    assert source.read_bytes() == source.with_name("my modèl.opt.onnx").read_bytes() != before


def test_several_shapes_may_follow_one_flag(source):
    write(source, parse("(float[N] a, float[M] b) => (float[?] y) { y = Concat<axis=0>(a, b) }"))
    assert cli("optimize", "--input-shape", "a:2", "b=3", source.name, "-o", "out.onnx").returncode == 0
    assert onnx.load("out.onnx").graph.output[0].type.tensor_type.shape.dim[0].dim_value == 5


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["absent.onnx"], 1, "absent.onnx: No such file or directory"),
        (["my modèl.onnx", "-o", "nowhere/out.onnx"], 1, "the folder nowhere does not exist"),
        (["my modèl.onnx", "--input-shape", "z:1,64"], 2, "its inputs are 'x'"),
        (["my modèl.onnx", "--pass", "absent"], 2, "'standard'"),
        (
            ["my modèl.onnx", "--pass", "failing"],
            1,
            "'fnopt-test-good' failed: RuntimeError: out of ideas",
        ),
        (["my modèl.onnx", "--pass", "unimportable"], 1, "vendor library"),
    ],
)
def test_a_failure_is_one_line_and_no_output(source, with_plugins, arguments, status, message):
    before = contents(source.parent)
    done = cli("optimize", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert message in done.stderr
    assert contents(source.parent) == before


def test_the_flag_outranks_the_variable_and_options_reach_the_pass(source, with_plugins, monkeypatch):
    monkeypatch.setenv("FNOPT_PASS", "failing")
    assert cli("optimize", source, "-o", "out.onnx", "--pass", "rename", "--option", "to=[1]").returncode == 0
    assert onnx.load("out.onnx").graph.name == "[1]"
    done = cli("optimize", source, "-o", "out.onnx", "--on-error", "keep", "--quiet")
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert done.stderr.startswith("Warning: ")
    assert_same_results("out.onnx", weighted())


def test_names_cannot_drive_the_terminal(source):
    model = parse("(float x) => (float y) { y = local.Op(x) }")
    model.graph.node[0].op_type = "Op\x1b[2J"
    assert r"Op\x1b[2J" in cli("optimize", write(source, model), "--explain").stdout


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fnopt", "optimize", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not {"onnx", "onnxruntime", "onnx_ir", "numpy"} & imported


def test_sympy_is_loaded_only_for_a_pass_that_needs_it():
    script = """
import sys
from fnopt.process import own_the_process
own_the_process()
import onnx_ir as ir
print("sympy.core" in sys.modules, ir.SymbolicDim("n") + 1)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False n + 1\n"


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_long_work_shows_progress_on_a_terminal_only(source, with_plugins):
    import pty
    import termios

    command = [FNOPT, "optimize", source, "--pass", "rename", "--option", "pause=1.5"]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    os.set_blocking(screen, False)
    assert b"Optimizing" in os.read(screen, 4096)
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
