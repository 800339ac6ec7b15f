import contextlib
import functools
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import distributed
import onnx
import psutil
import pytest

import fnopt
from fnopt.jobs.batch.workers import Workers
from fnopt.registry import registry_of
from tests.metrics.servers import free_address
from tests.model.files import weighted, write
from tests.support import FNOPT, assert_same_results, cli, install, metric, wait_until

NAMES = ["a.onnx", "deep/a.onnx", "deep/er/B é.ONNX", "z.onnx"]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        (path := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        model = weighted(seed)
        model.graph.name = f"model{seed}"
        write(path, model, external=seed == 1)
    (tmp_path / "models/._a.onnx").write_text("what macOS leaves beside a file")


@contextlib.contextmanager
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as local:
        yield local.scheduler_address


@contextlib.contextmanager
def dask():
    with cluster() as address, distributed.Client(address, set_as_default=False) as client:
        yield client.get_executor()


EXECUTORS = {
    "own": contextlib.nullcontext,
    "processes": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    "dask": dask,
    "threads": lambda: ThreadPoolExecutor(3),
}


def counts():
    runs = metric("fnopt_pass_runs_total", pass_name="standard", outcome="success")
    models = [metric("fnopt_batch_models_total", outcome=outcome) for outcome in ("success", "error")]
    return [runs, metric("fnopt_cache_hits_total", kind="graph"), *models]


def written(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", EXECUTORS)
def test_a_bad_model_costs_only_itself_and_the_workers_metrics_come_back_once(tmp_path, kind):
    (tmp_path / "models/bad.onnx").write_text("not a model")
    before, seen = counts(), []
    with EXECUTORS[kind]() as executor:
        fnopt.set_cache_factory(functools.partial(fnopt.DiskCache, tmp_path / "shared"))
        for is_again in (False, True):
            items = fnopt.optimize_many(
                "models", "out", executor=executor, progress=lambda _, total: seen.append(total)
            )
            assert [item.report.cached for item in items if item.report] == [is_again] * 4
    assert ([now - then for now, then in zip(counts(), before, strict=True)], seen) == ([4, 4, 8, 2], [5] * 10)
    assert [(item.source.name, type(item.error)) for item in items if item.error] == [("bad.onnx", fnopt.ModelError)]
    assert fnopt.DiskCache(tmp_path / "shared").usage().entries == 8
    for seed, name in enumerate(NAMES):
        assert_same_results(onnx.load(tmp_path / "out" / name, format="protobuf"), weighted(seed))


@pytest.mark.parametrize("kind", ["own", "processes", "dask"])
def test_a_worker_that_dies_costs_only_its_model(plugin_site, monkeypatch, kind):
    monkeypatch.syspath_prepend(plugin_site)
    with EXECUTORS[kind]() as executor:
        keywords = {"registry": registry_of("crashing"), "options": {"only": "model0"}}
        items = fnopt.optimize_many("models", "out", executor=executor, **keywords)
    assert [type(item.error) for item in items] == [fnopt.WorkerError, *[type(None)] * 3]


def test_a_worker_that_dies_while_idle_costs_no_task():
    with Workers(1) as workers:
        first = psutil.Process(workers.submit(os.getpid).result())
        first.kill()
        wait_until(lambda: not first.is_running() or (first.status(), first.num_threads()) == (psutil.STATUS_ZOMBIE, 1))
        assert workers.submit(os.getpid).result() != first.pid


def test_a_pass_object_and_its_warnings_travel_between_the_processes():
    def picky(model):
        assert model.graph.name != "model3"

    with pytest.warns(fnopt.PassSkippedWarning, match="z.onnx is not optimized") as caught:
        items = fnopt.optimize_many(
            "models", "out", registry=registry_of(fnopt.ir_pass("picky", picky)), on_error="keep"
        )
    assert (len(caught), [item.source.name for item in items if item.report.pass_error]) == (1, ["z.onnx"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models/a.onnx", "models/deep/a.onnx", "-o", "out"], "would both be written to"),
        (["models/deep", "models/a.onnx", "-o", "out"], "would both be written to"),
        (["models/a.onnx", "A.ONNX", "-o", "out"], "would both be written to"),
        (["models", "-o", "models"], "would replace the source"),
        (["models/a.onnx", "out.onnx"], "SOURCE -o TARGET"),
        (["models", "-o", "out.onnx"], "give -o FOLDER"),
        (["empty", "-o", "out"], "there is no .onnx file in 'empty'"),
        (["models", "-o", "out", "--pass", "absent"], "no pass is called"),
    ],
)
def test_a_wrong_batch_is_refused_before_anything_is_written(tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    before, done = written(tmp_path), cli("optimize", *arguments)
    assert (done.returncode, message in done.stderr, written(tmp_path)) == (2, True, before)


def test_the_command_prints_a_line_a_model_and_does_not_take_its_results_for_sources(tmp_path):
    done = cli("optimize", "models", "absent.onnx", "models/z.onnx", "-o", "models/out", "--jobs", "2")
    *lines, summary = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (1, "FAILED absent.onnx: No such file or directory\n")
    assert sorted(line.partition(": 4 -> 3 nodes")[0] for line in lines) == [f"models/{name}" for name in NAMES]
    assert summary.startswith("Wrote 4 of 5 models") and summary.endswith("16 -> 12 nodes, 1 failed.")
    assert written(tmp_path / "models/out") == sorted([*NAMES, "deep/a.onnx.data"])
    done = cli("optimize", "models", "-o", "models/out", "--json")
    assert (done.returncode, [each["report"]["cached"] for each in json.loads(done.stdout)["models"]]) == (
        0,
        [True] * 4,
    )


def test_the_command_runs_on_dask_with_the_callers_cache(tmp_path):
    with cluster() as address:
        environment = os.environ | {"FNOPT_CACHE_DIR": str(tmp_path / "shared")}
        done = cli("optimize", "models", "-o", "out", "--dask", address, "--metrics-file", "m.prom", env=environment)
    assert (done.returncode, fnopt.DiskCache(tmp_path / "shared").usage().entries) == (0, 8)
    assert 'fnopt_pass_runs_total{outcome="success",pass_name="standard"} 4.0' in (tmp_path / "m.prom").read_text()


def test_losing_the_scheduler_keeps_the_finished_items(tmp_path):
    def wait_unless_first(model):
        while model.graph.name != "model0" and not os.path.exists("go"):
            time.sleep(0.02)

    address = free_address()
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--no-dashboard"]
    command += ["--host", f"tcp://{address}", "--dashboard-address", "127.0.0.1:0"]
    work = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny", "--nthreads=4"]
    work += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command) as scheduler, subprocess.Popen(work) as worker:
        try:
            with distributed.Client(address, set_as_default=False, timeout=90) as client:
                client._timeout = 0.5  # for which it tries to connect again
                keywords = {"registry": registry_of(fnopt.ir_pass("waiting", wait_unless_first)), "verify": False}
                keywords["executor"] = client.get_executor()
                items = fnopt.optimize_many("models", "out", progress=lambda *_: scheduler.kill(), **keywords)
                wait_until(lambda: client.status == "closed")
                later = fnopt.optimize_many("models", "later", **keywords)
        finally:
            scheduler.kill()
            worker.kill()
    assert (items[0].error, written(tmp_path / "out")) == (None, ["a.onnx"])
    assert [type(item.error) for item in items[1:] + later] == [fnopt.WorkerError] * 7
    assert "scheduler" in str(items[1].error)


def test_an_executor_that_is_shut_down_meanwhile_keeps_the_finished_items():
    started, may_go_on = threading.Event(), threading.Event()

    def wait_unless_first(model):
        if model.graph.name != "model0":
            started.set()
            may_go_on.wait()

    def shut_down(*_):
        started.wait()
        executor.shutdown(wait=False, cancel_futures=True)
        may_go_on.set()

    with ThreadPoolExecutor(1) as executor:
        registry = registry_of(fnopt.ir_pass("waiting", wait_unless_first))
        items = fnopt.optimize_many("models", "out", executor=executor, progress=shut_down, registry=registry)
    assert [type(item.error) for item in items] == [type(None)] * 2 + [fnopt.WorkerError] * 2


STALLING = """
import os, time, fnopt, fnopt.model.atomic as atomic

def stall(transaction, draft):
    if transaction.target.name == "z.onnx" and not os.path.exists("stalled"):
        open("stalled", "w").close()
        time.sleep(600)
    commit(transaction, draft)

commit, atomic.Transaction.commit = atomic.Transaction.commit, stall

@fnopt.hookimpl
def fnopt_pass():
    return fnopt.ir_pass("stalling", lambda model: None, cache_key="")
"""


@pytest.mark.skipif(os.name != "posix", reason="signals a process group")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_partial_file_or_process_and_a_rerun_picks_up(tmp_path, monkeypatch, signal_number):
    monkeypatch.setenv(
        "PYTHONPATH", str(install(tmp_path / "site", {"it.py": STALLING}, "fnopt.passes", "stalling = it"))
    )
    arguments = ["optimize", "models", "-o", "out", "--pass", "stalling", "--jobs", "1"]
    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": lambda: signal.signal(2, signal.SIG_DFL)}
    with subprocess.Popen([FNOPT, *arguments], start_new_session=True, **options) as batch:
        wait_until((tmp_path / "stalled").exists)
        workers = psutil.Process(batch.pid).children()
        assert any(name.endswith(".tmp") for name in written(tmp_path / "out"))
        os.killpg(batch.pid, signal_number)
        assert (batch.wait(60) != 0, "Traceback" in batch.stderr.read()) == (True, False)
    assert (written(tmp_path / "out"), [worker.is_running() for worker in workers]) == (["a.onnx"], [False])
    assert cli(*arguments).stdout.endswith("2 from the cache.\n")


def test_a_process_keeps_nothing_of_the_models_that_it_has_optimized(tmp_path):
    def work(seeds):
        for seed in seeds:
            fnopt.optimize(write(tmp_path / "m.onnx", weighted(seed))).save(tmp_path / "out.onnx")
        gc.collect()
        return sys.getallocatedblocks(), len(psutil.Process().open_files())

    (blocks, files), (later_blocks, later_files) = work(range(50)), work(range(50, 350))
    assert (later_blocks - blocks < 1000, later_files) == (True, files)
