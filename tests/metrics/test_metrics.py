import contextlib
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.parser import text_string_to_metric_families

import fnopt
from fnopt import metrics
from fnopt.registry import registry_of
from tests.model.files import weighted, write
from tests.support import cli, metric, parse

DOCS = Path(__file__).parents[2] / "docs"


def totals(path):
    families = text_string_to_metric_families(path.read_text(encoding="utf-8"))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples if s.value}


def test_counts_are_exact_under_threads():
    class Threaded:
        name = "threaded"

        def run(self, model, context):
            assert model % 100

    def run(_):
        for count in range(2000):
            with contextlib.suppress(fnopt.PassError):
                registry.run(count, fnopt.PassContext())

    registry, interval = registry_of(Threaded()), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run, range(8)))
    finally:
        sys.setswitchinterval(interval)
    runs = [metric("fnopt_pass_runs_total", pass_name="threaded", outcome=outcome) for outcome in ("success", "error")]
    assert (runs, metric("fnopt_pass_duration_seconds_count", pass_name="threaded")) == ([15_840, 160], 16_000)


def test_host_kernels_are_counted_by_operator_failures_too():
    kernel = fnopt.host_kernel("local", "Counted")(lambda x: x.reshape(2))
    executable = fnopt.InterpreterExecutable(parse("(float[N] x) => (float[N] y) { y = local.Counted(x) }"), [kernel])
    executable.run(None, {"x": np.ones(2, np.float32)})
    with pytest.raises(fnopt.RunError):
        executable.run(None, {"x": np.ones(3, np.float32)})
    assert metric("fnopt_host_kernel_calls_total", operator="local.Counted") == 2
    assert metric("fnopt_host_kernel_seconds_total", operator="local.Counted") > 0


def test_a_plugin_cannot_make_series_without_end(monkeypatch):
    registry = CollectorRegistry()
    monkeypatch.setattr(metrics, "ALL", {})
    bounded = metrics.Metric(Counter("hits", "Hits.", ["rule"], registry=registry), "hits", ())
    for number in range(2000):
        bounded.add(1, str(number))
    assert registry.get_sample_value("hits_total", {"rule": "other"}) == 1500


def test_the_file_gets_only_what_the_block_counted_and_keeps_odd_labels_and_other_metrics(tmp_path):
    class Odd:
        name = 'o"d\\d\né'

        def run(self, model, context):
            pass

    (path := tmp_path / "all.prom").write_bytes(
        "# TYPE backups_total counter\r\nbackups_total 3\r\n".encode("utf-8-sig")
    )
    for _ in range(2):
        fnopt.optimize(weighted(), registry=registry_of(Odd()))
        with fnopt.export_metrics(file=path):
            fnopt.optimize(weighted(), registry=registry_of(Odd()))
    assert totals(path)["fnopt_nodes_before_total", Odd.name] == 8
    assert totals(path)["backups_total",] == 3


def test_a_failed_job_is_counted_and_no_label_has_a_path(tmp_path, plugin_site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(plugin_site))
    source, path = write(tmp_path / "secret.onnx"), tmp_path / "m.prom"
    assert cli("optimize", source, "--pass", "failing", "--metrics-file", path).returncode == 1
    assert cli("run", source, "--metrics-file", path).returncode == 0
    assert totals(path)["fnopt_pass_runs_total", "error", "failing"] == 1
    assert totals(path)["fnopt_compile_duration_seconds_count", "built"] == 1
    assert "secret" not in path.read_text()


@pytest.mark.parametrize("trouble", ["port", "folder", "slash", "model", "notes"])
def test_a_metrics_failure_warns_and_costs_nothing(tmp_path, trouble):
    source = write(tmp_path / "m.onnx")
    (tmp_path / "notes.txt").write_text("buy milk\n")
    before = source.read_bytes(), "buy milk\n"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        files = {"folder": tmp_path / "absent/m.prom", "model": source, "notes": tmp_path / "notes.txt"}
        files["slash"] = f"{tmp_path}/new/"
        flags = ["--metrics-file", files[trouble]] if trouble in files else ["--metrics-port", taken.getsockname()[1]]
        done = cli("optimize", source, *flags)
    assert (done.returncode, done.stderr.count("Warning: the metrics could not be")) == (0, 1)
    assert ((tmp_path / "m.opt.onnx").exists(), (tmp_path / "new").exists()) == (True, False)
    assert (source.read_bytes(), (tmp_path / "notes.txt").read_text()) == before


def test_the_docs_list_every_metric_and_use_no_other():
    text = (DOCS / "metrics.md").read_text()
    assert set(re.findall(r"^\| `(fnopt_\w+)", text, re.MULTILINE)) == set(metrics.ALL)
    used = re.findall(r"fnopt_\w+", text + (DOCS / "examples/alerts.yml").read_text())
    assert {re.sub("_(bucket|count|sum)$", "", name) for name in used} == set(metrics.ALL)
