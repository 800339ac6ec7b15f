"""Each way that people collect the metrics, through to PromQL."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import fnopt
from fnopt import metrics
from tests.metrics.servers import fetch, free_address, program, prometheus, serving
from tests.model.files import weighted, write
from tests.support import FNOPT, cli, install, wait_until

DOCS = Path(__file__).parents[2] / "docs"
RUNS = 'sum(fnopt_pass_runs_total{pass_name="standard", outcome="success"})'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "models").mkdir()
    for seed in range(6):
        write(tmp_path / f"models/{seed}.onnx", weighted(seed))


def lint(text):
    done = subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("workers", [1, 3])
def test_a_service_shows_them_with_no_set_up_and_its_workers_optimize_once(tmp_path, workers):
    address, environment = free_address(), {"MODEL": str(tmp_path / "models/0.onnx"), "HOME": str(tmp_path)}
    if workers > 1:
        (tmp_path / "counts").mkdir()
        environment["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path / "counts")
    command = [sys.executable, "-m", "gunicorn", f"--workers={workers}", f"--bind={address}", "service:app"]
    with (
        serving(command, address, "/metrics", cwd=DOCS / "examples", env=os.environ | environment),
        prometheus(tmp_path, {"service": address}) as query,
    ):
        wait_until(lambda: query("sum(fnopt_compile_duration_seconds_count)") == workers)
        assert query(RUNS) == query('fnopt_verifications_total{outcome="verified"}') == 1
        assert query('fnopt_compile_duration_seconds_count{outcome="cached"}') == workers - 1
        assert query("fnopt_nodes_after_total / fnopt_nodes_before_total") == 3 / 4
        assert 0 < query("fnopt_pass_seconds_total") == query("fnopt_pass_duration_seconds_sum")
        assert query("fnopt_cache_size_bytes") >= query("fnopt_cache_written_bytes_total") > 0
        assert len(json.loads(fetch(address, "/run", json.dumps({"x": [[0.5] * 64]}).encode()))["y"][0]) == 48
        lint(fetch(address, "/metrics"))
        queries = re.findall(r"`(.+)` \|\n", (DOCS / "metrics.md").read_text().split("## Queries")[1].split("##")[0])
        assert len(queries) == 8
        for text in queries:
            query(f"count({text})")  # which fails unless it is valid


def test_a_long_batch_is_scraped_on_loopback_as_it_goes(tmp_path):
    module = """import os, time, fnopt
def work(model):
    while model.graph.name == "slow" and not os.path.exists("go"): time.sleep(0.01)
@fnopt.hookimpl
def fnopt_pass(): return fnopt.ir_pass("gated", work)"""
    site, slow, address = (
        install(tmp_path / "site", {"it.py": module}, "fnopt.passes", "gated = it"),
        weighted(),
        free_address(),
    )
    slow.graph.name = "slow"
    write(tmp_path / "models/slow.onnx", slow)
    command = [FNOPT, "optimize", "models", "-o", "out", "-j2", "--pass=gated", "--metrics-port", address.split(":")[1]]
    with (
        serving(command, address, "/metrics", env=os.environ | {"PYTHONPATH": str(site)}) as batch,
        prometheus(tmp_path, {"batch": address}) as query,
    ):
        wait_until(lambda: query('fnopt_batch_models_total{outcome="success"}') == 6)
        assert query("sum(fnopt_pass_runs_total)") == 6
        assert {each.laddr.ip for each in psutil.Process(batch.pid).net_connections()} == {"127.0.0.1"}
        (tmp_path / "go").touch()
        assert batch.wait(60) == 0


def test_the_file_adds_up_concurrent_runs_for_node_exporter(tmp_path):
    (tmp_path / "text").mkdir()
    address, flags = free_address(), ["--no-cache", "--metrics-file", "text/fnopt.prom"]
    exporter = [program("prometheus-node-exporter"), f"--web.listen-address={address}", "--collector.disable-defaults"]
    assert cli("optimize", "models/0.onnx", *flags).returncode == 0
    with (
        serving([*exporter, "--collector.textfile", "--collector.textfile.directory=text"], address, "/metrics"),
        prometheus(tmp_path, {"node": address}) as query,
    ):
        wait_until(lambda: query(RUNS) == 1)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda seed: cli("optimize", f"models/{seed}.onnx", *flags, timeout=120), range(6)))
        wait_until(lambda: query(RUNS) == 7)
        assert query('fnopt_pass_duration_seconds_bucket{le="+Inf"}') == 7
        assert query('rate(fnopt_rule_hits_total{rule="fold_constants"}[1m])') > 0
        assert (
            query("sum(resets(fnopt_pass_runs_total[5m]))")
            == query("max_over_time(node_textfile_scrape_error[5m])")
            == 0
        )
    lint((tmp_path / "text/fnopt.prom").read_text())


def test_pushes_add_up_and_catch_up_after_a_failure(tmp_path):
    address = free_address()
    flags = ["--no-cache", "--push-gateway", f"http://user:secret@{address}"]
    done = cli("optimize", "models/0.onnx", "-o", "kept.onnx", *flags)
    assert (done.returncode, (tmp_path / "kept.onnx").exists()) == (0, True)
    assert ("could not be pushed" in done.stderr, "secret" in done.stderr) == (True, False)
    gateway = [program("prometheus-pushgateway"), f"--web.listen-address={address}", "--persistence.file="]
    with serving(gateway, address, "/-/ready"), prometheus(tmp_path, {"gateway": address}) as query:
        assert cli("optimize", "models", "-o", "out", *flags).stderr == ""
        wait_until(lambda: query(RUNS) == 7)
        assert (
            query(f'fnopt_batch_models_total{{job="fnopt", instance="{socket.gethostname()}", outcome="success"}}') == 6
        )


OTHERS = """# Written by the backup script.
# HELP backup_last_created When it ran.
# TYPE backup_last_created gauge
backup_last_created 1.7e9
# TYPE jobs_done counter
jobs_done{queue="a b"} 5
# TYPE wait_seconds summary
wait_seconds{quantile="0.5"} 2
wait_seconds_sum 9
wait_seconds_count 4
fnopt_deployments 18446744073709551615
"""


def test_node_exporter_shows_the_other_programs_metrics_as_they_were(tmp_path):
    (tmp_path / "text").mkdir()
    (path := tmp_path / "text/all.prom").write_text(OTHERS.rstrip())
    path.chmod(0o640)
    for _ in range(2):
        with fnopt.export_metrics(file=path):
            metrics.BATCH_MODELS.add(2, "success")
    assert (path.read_text().endswith(f"\n{OTHERS}"), path.stat().st_mode & 0o777) == (True, 0o640)
    address = free_address()
    exporter = [program("prometheus-node-exporter"), f"--web.listen-address={address}", "--collector.disable-defaults"]
    with serving([*exporter, "--collector.textfile", "--collector.textfile.directory=text"], address, "/metrics"):
        lines = fetch(address, "/metrics").splitlines()
    expected = ['jobs_done{queue="a b"} 5', "backup_last_created 1.7e+09", "node_textfile_scrape_error 0"]
    assert {*expected, 'fnopt_batch_models_total{outcome="success"} 4'} <= set(lines)


def test_the_alert_rules_fire_when_they_should():
    subprocess.run([program("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)
