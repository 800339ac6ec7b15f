"""Whatever can change a result must change its key, or else keep it out of the cache."""

import json
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fnopt
from fnopt.cache.code import code_digest
from fnopt.registry import registry_of
from tests.model.files import weighted, write
from tests.support import FNOPT, assert_close, cli, install, metric, parse, run, sample_feed

FEED = sample_feed(weighted())
STAMP = """
import fnopt

class Stamp:
    name = "stamp"

    def run(self, model, context):
        import helper
        model.graph.name = "one " + helper.WORD

    def cache_key(self):
        return ""

@fnopt.hookimpl
def fnopt_pass():
    return Stamp()
"""
JOB = """
import sys, fnopt
def job():
    result = fnopt.optimize(sys.argv[1], verify=False)
    print(result.report.cached, result.model.graph.name)
"""


def edit(path, old, new):
    """In place, with the size and the modification time kept."""
    status = path.stat()
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        at = content.find(old)
        assert at >= 0
        content[at : at + len(old)] = new
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def python(*arguments, path=None):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": str(path or "")}
    return subprocess.check_output([sys.executable, *map(str, arguments)], env=environment, text=True).splitlines()


@pytest.mark.parametrize("weight", [0, 1], ids=["kept", "turned"])
@pytest.mark.parametrize("external", [False, True])
def test_a_weight_changed_in_place_is_a_miss(tmp_path, external, weight):
    path = write(tmp_path / "m.onnx", external=external)
    fnopt.compile(path)
    edit(tmp_path / f"m.onnx{'.data' * external}", weighted().graph.initializer[weight].raw_data[:8], b"\0\0\x7fC" * 2)
    executable = fnopt.compile(path)
    assert not executable.report.cached
    assert_close(executable.run(None, FEED), run(onnx.load(path), FEED))


def test_an_array_changed_in_an_ir_model_is_a_miss():
    model = ir.from_proto(weighted())
    model.graph.initializers["turned"].const_value = ir.Tensor(array := np.ones((48, 32), np.float32), name="turned")
    assert [fnopt.optimize(model).report.cached for _ in range(2)] == [False, True]
    array[-1, -1] = 2
    assert not fnopt.optimize(model).report.cached


def test_external_data_that_only_loading_finds_is_not_cached(tmp_path):
    write(tmp_path / "m.onnx", external=True)
    (tmp_path / "m.onnxtxt").write_text(onnx.printer.to_text(onnx.load(tmp_path / "m.onnx", load_external_data=False)))
    assert [fnopt.optimize(tmp_path / "m.onnxtxt").report.cached for _ in range(2)] == [False, False]


@pytest.mark.parametrize(
    "keywords",
    [
        {"input_shapes": {"x": (1, 64)}},
        {"dims": {"N": 1}},
        {"outputs": ["r"]},
        {"freeze_defaults": True},
        {"opset": 21},
        {"exact_opset": True},
        {"options": {"skip": "fold_constants"}},
        {"devices": ["gpu"]},
        {"jit_level": 1},
        {"control_rets": ["watch"]},
        {"host_kernels": [fnopt.host_kernel("local", "Op", cache_key="")(np.copy)]},
        {"registry": registry_of("none")},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_each_keyword_of_the_graph_is_in_its_key(keywords):
    model = weighted()
    model.graph.node[0].name = "watch"
    assert [fnopt.optimize(model, verify=False, **each).report.cached for each in ({}, keywords, keywords)] == [
        *(False, False, True)
    ]


@pytest.mark.parametrize("job", [fnopt.optimize, fnopt.compile])
def test_each_keyword_of_the_verdict_is_in_its_key(job):
    other = {"x": FEED["x"] + 1}
    for keywords in ({}, {"feeds": FEED}, {"feeds": other}, {"rtol": 0.1}, {"atol": 0.1}, {"strict": True}):
        assert [job(weighted(), **keywords).report.verification.cached for _ in range(2)] == [False, True]


def test_a_verdict_is_about_one_graph_and_not_about_the_next_under_that_key(fnopt_cache):
    operators = iter(["Relu", "Neg"])

    def vary(model):
        model.graph[1].op_type = next(operators)

    registry = registry_of(fnopt.ir_pass("vary", vary, cache_key=""))
    fnopt.optimize(weighted(), registry=registry)
    max(fnopt_cache.folder.glob("*.fnopt"), key=lambda path: path.stat().st_size).unlink()
    with pytest.raises(fnopt.VerificationError):
        fnopt.optimize(weighted(), registry=registry)


def test_a_host_kernel_counts_by_its_key_and_without_one_is_never_vouched_for():
    model = parse("(float[2] x) => (float[2] y) { y = local.Scale(x) }")

    def hits(factor, key, job=fnopt.optimize):
        report = job(
            model, host_kernels=[fnopt.host_kernel("local", "Scale", cache_key=key)(lambda x: x * factor)]
        ).report
        return report.cached, report.verification.cached

    assert [hits(2, "2"), hits(2, "2"), hits(3, "3")] == [(False, False), (True, True), (True, False)]
    assert [hits(2, None), hits(2, None)] == [(True, False)] * 2
    assert [hits(2, None, fnopt.compile) for _ in range(2)] == [(False, False)] * 2  # its pass trusts the shapes


def test_a_pass_counts_by_its_key_and_by_which_code_it_is():
    def first(model, **options):
        pass

    def second(model):
        pass

    def is_hit(function, key, **keywords):
        registry = registry_of(fnopt.ir_pass("same", function, cache_key=key))
        return fnopt.optimize(weighted(), registry=registry, verify=False, **keywords).report.cached

    assert [is_hit(first, "a"), is_hit(first, "a"), is_hit(first, "b"), is_hit(second, "a")] == [
        False,
        True,
        False,
        False,
    ]
    in_no_file = eval("lambda model: None", {})
    for _ in range(2):
        assert not any([is_hit(first, None), is_hit(in_no_file, "a"), is_hit(first, "a", options={"it": object()})])


def test_another_cpu_shares_the_graph_but_not_the_session(monkeypatch):
    fnopt.compile(weighted())
    monkeypatch.setattr("fnopt.cache.job_keys.cpu", lambda: "another")
    before = metric("fnopt_cache_misses_total", kind="session")
    assert fnopt.compile(weighted()).report.cached
    assert metric("fnopt_cache_misses_total", kind="session") == before + 1


@pytest.mark.parametrize("installed", [True, False], ids=["installed", "script"])
def test_an_edited_pass_or_helper_is_a_miss(tmp_path, installed):
    choice = "fnopt.global_registry().load('stamp')" if installed else f"{STAMP}\nfnopt.global_registry().init(Stamp())"
    modules = {"my_plugin.py": STAMP, "helper.py": "WORD = 'red'", "script.py": f"{JOB}\n{choice}\njob()"}
    site, model = install(tmp_path / "site", modules, "fnopt.passes", "stamp = my_plugin"), write(tmp_path / "m.onnx")
    seen = python(site / "script.py", model) + python(site / "script.py", model)
    edit(site / ("my_plugin.py" if installed else "script.py"), b'"one', b'"two')
    seen += python(site / "script.py", model)
    edit(site / "helper.py", b"red", b"tan")
    seen += python(site / "script.py", model)
    assert seen == ["False one red", "True one red", "False two red", "False two tan"]


@pytest.mark.parametrize(
    "importing",
    [
        "import os, \\\n            helper",
        "helper = __import__('helper')",
        "import importlib; helper = importlib.import_module('helper')",
        "import sys; sys.path.append(sys.path[0] + '/late'); import helper",
    ],
    ids=["continued line", "__import__", "import_module", "added to sys.path"],
)
def test_an_edited_helper_is_a_miss_however_it_is_imported(tmp_path, importing):
    (tmp_path / "late").mkdir()
    helper, model = tmp_path / ("late/helper.py" if "late" in importing else "helper.py"), write(tmp_path / "m.onnx")
    stamp = STAMP.replace("import helper", importing)
    (script := tmp_path / "script").write_text(f"{JOB}{stamp}\nfnopt.global_registry().init(Stamp())\njob()")
    for word in ("red", "tan"):
        helper.write_text(f"WORD = {word!r}")
        assert python(script, model) == [f"False one {word}"]


def test_a_package_with_relative_imports_and_a_file_that_cannot_run_is_cached(tmp_path, monkeypatch):
    (package := tmp_path / "tidy").mkdir()
    (package / "__init__.py").write_text("from .relative import run")
    (package / "relative.py").write_text("def run(model): pass")
    (package / "template.py").write_text("import {{ name }}")
    (tmp_path / "relative.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    before = code_digest(["tidy"])
    (tmp_path / "relative.py").write_text("# a namesake, which nothing imports")
    assert code_digest(["tidy"]) == before


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_a_module_that_is_edited_before_fnopt_is_imported_is_not_trusted(tmp_path, platform):
    (tmp_path / "helper.py").write_text("")
    script = f"""import sys, time, psutil, helper
time.sleep(0.05); open(helper.__file__, "w").write("# edited"); time.sleep(0.05)
from fnopt.cache.code import UnknownIdentityError, code_digest
sys.platform = {platform!r}
try:
    code_digest(["helper"])
except UnknownIdentityError as error:
    print(error)"""
    assert python("-c", script, path=tmp_path)[0].startswith(f"{tmp_path / 'helper.py'} has changed")


@pytest.mark.parametrize("first", ["", "job()"], ids=["before the first job", "between jobs"])
def test_code_that_is_edited_under_a_running_process_leaves_nothing_stale(tmp_path, first):
    site = install(tmp_path / "site", {"my_plugin.py": STAMP, "helper.py": "WORD = 'red'"}, "fnopt.passes", "")
    model, start = (
        write(tmp_path / "m.onnx"),
        f"{JOB}\nimport my_plugin\nfnopt.global_registry().init(my_plugin.Stamp())",
    )
    editing = f"open(my_plugin.__file__, 'w').write({STAMP.replace('one', 'two')!r})"
    assert python("-c", f"{start}\n{first}\n{editing}\njob()", model, path=site)[-1] == "False one red"
    assert python("-c", f"{start}\njob()", model, path=site) == ["False two red"]


def test_an_edit_to_fnopt_itself_is_a_miss(tmp_path):
    copy = shutil.copytree(Path(fnopt.__file__).parent, tmp_path / "site/fnopt")
    script, model = tmp_path / "site/script.py", write(tmp_path / "m.onnx")
    script.write_text(f"{JOB}\njob()")
    seen = python(script, model) + python(script, model)
    edit(copy / "passes/standard/rules/clips.py", b"Clip and Relu", b"Relu and Clip")
    assert seen + python(script, model) == ["False main", "True main", "False main"]


def test_an_extension_counts_by_its_code_and_a_library_by_its_version_and_build(tmp_path):
    module = "import fnopt, vendor\n@fnopt.hookimpl\ndef fnopt_rules(): return []  # one"
    site = install(tmp_path / "site", {"my_plugin.py": module, "vendor.py": ""}, "fnopt.extensions", "mine = my_plugin")
    (library := site / "vendor-1.dist-info").mkdir()
    (library / "METADATA").write_text("Name: vendor")
    (library / "RECORD").write_text("vendor.py,sha256=abc,0\n")
    model = write(tmp_path / "m.onnx")

    def is_hit(path=site):
        done = cli("optimize", model, "--json", "--no-verify", env=os.environ | {"PYTHONPATH": str(path)})
        return json.loads(done.stdout)["cached"]

    assert [is_hit(""), is_hit(), is_hit()] == [False, False, True]
    for change in (
        lambda: edit(site / "my_plugin.py", b"one", b"two"),
        lambda: edit(library / "RECORD", b"abc", b"xyz"),
        lambda: library.rename(site / "vendor-2.dist-info"),
    ):
        change()
        assert not is_hit()


@pytest.mark.skipif(os.name != "posix", reason="needs a shell that becomes the command")
def test_what_a_shell_installs_before_it_becomes_the_program_is_cached(tmp_path):
    module = "import fnopt\nfnopt_pass = fnopt.hookimpl(lambda: fnopt.ir_pass('idle', lambda m: None, cache_key=''))"
    site = install(tmp_path / "site", {"my_plugin.py": module}, "fnopt.passes", "idle = my_plugin")
    job = f"'{FNOPT}' optimize '{write(tmp_path / 'm.onnx')}' --pass idle"
    for command in (f"sleep 0.1; touch my_plugin.py; exec {job}", job):
        environment = os.environ | {"PYTHONPATH": str(site)}
        output = subprocess.check_output(["sh", "-c", command], cwd=site, env=environment, text=True)
    assert "from the cache" in output
