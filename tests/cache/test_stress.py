"""Races, kills, damage and a cache that fails, with real threads and processes."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fnopt
from fnopt.cache import entries
from fnopt.cache.locks import KeyLock
from fnopt.registry import registry_of
from tests.model.files import weighted, write
from tests.support import (
    FNOPT,
    assert_close,
    assert_same_results,
    cli,
    install,
    metric,
    parse,
    run,
    sample_feed,
    wait_until,
)

GATED = """
import os, pathlib, time, fnopt

def work(model, gate):
    gate = pathlib.Path(gate)
    with gate.with_suffix(".runs").open("a") as runs:
        print(os.getpid(), file=runs)
    while not gate.exists():
        time.sleep(0.01)
    if gate.read_text():
        raise RuntimeError(gate.read_text())

@fnopt.hookimpl
def fnopt_pass():
    return fnopt.ir_pass("gated", work, cache_key="")
"""
ANNOUNCING = """
import sys, fnopt.cache.locks as locks
from fnopt.cli import console_script
start = locks.KeyLock.__init__
locks.KeyLock.__init__ = lambda *arguments: start(*arguments) or print("waiting", file=sys.stderr, flush=True)
console_script()
"""


class Crowd:
    """Processes that optimize one model with a pass that waits until its gate is opened."""

    def __init__(self, folder):
        self._site = install(folder / "site", {"my_plugin.py": GATED}, "fnopt.passes", "gated = my_plugin")
        self._folder, self._model, self.processes = folder, write(folder / "m.onnx"), []

    def start(self, gate="gate"):
        arguments = [
            "optimize",
            self._model,
            "-o",
            f"{len(self.processes)}.onnx",
            "--pass=gated",
            f"--option=gate={gate}",
        ]
        process = subprocess.Popen(
            [sys.executable, "-c", ANNOUNCING, *arguments],
            cwd=self._folder,
            env=os.environ | {"PYTHONPATH": str(self._site)},
            stderr=subprocess.PIPE,
            text=True,
        )
        self.processes.append(process)
        assert process.stderr.readline() == "waiting\n"
        return process

    def open(self, failure="", gate="gate"):
        (self._folder / "draft").write_text(failure)
        (self._folder / "draft").replace(self._folder / gate)

    def runs(self):
        log = self._folder / "gate.runs"
        return len(log.read_text().split()) if log.exists() else 0


@pytest.fixture
def crowd(tmp_path):
    crowd = Crowd(tmp_path)
    yield crowd
    for process in crowd.processes:
        process.kill()
        process.communicate()


def test_many_processes_cause_one_run_and_other_keys_go_on(crowd):
    same = [crowd.start() for _ in range(4)]
    crowd.open(gate="other")
    assert crowd.start("other").wait(60) == 0
    assert [process.poll() for process in same] == [None] * 4
    crowd.open()
    assert ([process.wait(60) for process in same], crowd.runs()) == ([0] * 4, 1)


def test_waiting_processes_get_the_failure_and_a_later_one_tries_again(crowd):
    waiting = [crowd.start() for _ in range(3)]
    crowd.open("no luck")
    assert [(process.wait(60), "RuntimeError: no luck" in process.stderr.read()) for process in waiting] == [
        (1, True)
    ] * 3
    assert crowd.runs() == 1
    crowd.open()
    assert (crowd.start().wait(60), crowd.runs()) == (0, 2)


def test_a_killed_holder_blocks_nobody(crowd):
    holder = crowd.start()
    wait_until(crowd.runs)
    waiting = [crowd.start() for _ in range(2)]
    holder.kill()
    crowd.open()
    assert ([process.wait(60) for process in waiting], crowd.runs()) == ([0, 0], 2)


def test_a_writer_that_is_killed_leaves_no_entry_and_its_draft_is_swept(tmp_path, fnopt_cache):
    path = write(tmp_path / "m.onnx")
    script = "import os, sys, fnopt, fnopt.cache.entries as e; e.SourceFile = lambda _: os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", f"{script}; fnopt.optimize(sys.argv[1])", path]).returncode != 0
    (draft,) = fnopt_cache.work_folder.glob("*.draft")
    os.utime(draft, (0, 0))
    assert [fnopt.optimize(path).report.cached for _ in range(2)] == [False, True]
    assert {each.name for each in fnopt_cache.work_folder.iterdir()} <= {"total", "total.lock"}


def test_many_threads_cause_one_run_one_verification_and_one_session():
    def counts():
        misses = [metric("fnopt_cache_misses_total", kind=kind) for kind in ("graph", "verdict", "session")]
        return [metric("fnopt_pass_runs_total", pass_name="standard", outcome="success"), *misses]

    before, start, feed = counts(), threading.Barrier(12), sample_feed(weighted())

    def work(_):
        start.wait()
        return fnopt.compile(weighted()).run(None, feed)

    with ThreadPoolExecutor(12) as pool:
        for results in pool.map(work, range(12)):
            assert_close(results, run(weighted(), feed))
    assert counts() == [count + 1 for count in before]


def test_waiting_threads_get_a_mismatch_with_its_details(monkeypatch):
    def spoil(model):
        model.graph[1].op_type = "Neg"

    def at_the_verdict(turn, folder, key):
        start(turn, folder, key)
        together.wait(60)

    registry, start, together = (
        registry_of(fnopt.ir_pass("spoil", spoil, cache_key="")),
        KeyLock.__init__,
        threading.Barrier(4),
    )
    fnopt.optimize(weighted(), registry=registry, verify=False)
    monkeypatch.setattr(KeyLock, "__init__", at_the_verdict)
    before = metric("fnopt_verifications_total", outcome="mismatch")
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(fnopt.optimize, weighted(), registry=registry) for _ in range(4)]
    assert [future.exception().verification.tensor for future in futures] == ["r"] * 4
    assert metric("fnopt_verifications_total", outcome="mismatch") == before + 1


def large():
    """Its entries are too large to be read into memory."""
    text = "(float[1,8] x) => (float[1,8] y) { t = Transpose(w)  a = MatMul(x, t)  r = Tanh(a)  y = MatMul(r, v) }"
    return parse(text, w=(1 << 16, 8), v=(1 << 16, 8))


def test_eviction_breaks_nothing_that_is_in_use(tmp_path, fnopt_cache):
    path, feed = write(tmp_path / "m.onnx", large()), sample_feed(large())
    in_use = [(fnopt.optimize(path), fnopt.compile(path)) for _ in range(2)]
    assert cli("cache", "clear").returncode == 0
    fnopt.compile(weighted())
    for result, executable in in_use:
        assert_close(executable.run(None, feed), run(large(), feed))
        assert_close(run(result.save(tmp_path / "out.onnx").path, feed), run(large(), feed))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content + b"more",
        *(
            lambda content, at=at: content[:at] + bytes([content[at] ^ 1]) + content[at:][1:]
            for at in (0, 100, -60, -52, -40, -20, -1)
        ),
    ],
)
def test_a_damaged_entry_is_dropped_and_rebuilt(tmp_path, fnopt_cache, damage):
    path, feed, errors = write(tmp_path / "m.onnx", large()), sample_feed(large()), metric("fnopt_cache_errors_total")
    expected = fnopt.compile(path).run(None, feed)
    for entry in fnopt_cache.folder.glob("*.fnopt"):
        entry.write_bytes(damage(entry.read_bytes()))
    for is_hit in (False, True):
        executable = fnopt.compile(path)
        assert (executable.report.cached, executable.report.verification.cached) == (is_hit, is_hit)
        assert_close(executable.run(None, feed), expected)
    assert metric("fnopt_cache_errors_total") == errors + 4


def test_an_entry_under_another_key_or_of_another_version_is_a_miss(fnopt_cache, monkeypatch):
    for seed in (0, 1):
        fnopt.optimize(weighted(seed), verify=False)
    first, second = sorted(fnopt_cache.folder.glob("*.fnopt"), key=lambda path: path.stat().st_mtime_ns)
    second.write_bytes(first.read_bytes())
    assert_same_results(fnopt.optimize(weighted(1), verify=False).to_proto(), weighted(1))
    with monkeypatch.context() as patch:
        patch.setattr(entries, "VERSION", entries.VERSION + 1)
        assert not fnopt.optimize(weighted(), verify=False).report.cached
    assert [fnopt.optimize(weighted(), verify=False).report.cached for _ in range(2)] == [False, True]


class Unreachable(fnopt.Cache):
    def get(self, key, *_):
        raise ConnectionError("no route")

    put = delete = get


@pytest.mark.parametrize("trouble", ["too small", "no folder", "unreachable", "no factory"])
def test_a_cache_that_fails_gives_one_warning_and_the_right_result(tmp_path, trouble):
    path, feed = write(tmp_path / "m.onnx"), sample_feed(weighted())
    factories = {
        "too small": lambda: fnopt.DiskCache(tmp_path / "cache", 100),
        "no folder": lambda: fnopt.DiskCache(path / "cache"),
        "unreachable": Unreachable,
        "no factory": lambda: 1 / 0,
    }
    fnopt.set_cache_factory(factories[trouble])
    with pytest.warns(fnopt.CacheWarning) as caught:
        assert_close(fnopt.compile(path).run(None, feed), run(weighted(), feed))
    assert len(caught) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_full_disk_leaves_no_draft(tmp_path, fnopt_cache):
    command = f"ulimit -f 100; '{FNOPT}' run '{write(tmp_path / 'm.onnx', large())}'"
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True)
    assert (done.stderr.count("Warning"), "too large" in done.stderr) == (1, True)
    assert not [*fnopt_cache.folder.rglob("*.draft"), *fnopt_cache.folder.glob("*.fnopt")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs setpriv, as root may write anywhere")
def test_a_read_only_cache_serves_its_hits_in_silence(tmp_path, fnopt_cache):
    known, new = (write(tmp_path / f"{seed}.onnx", weighted(seed)) for seed in (0, 1))
    cli("optimize", known)
    for folder in (fnopt_cache.work_folder, fnopt_cache.folder):
        folder.chmod(0o500)
    powerless = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    seen = []
    for path in (known, new):
        done = subprocess.run([*powerless, FNOPT, "optimize", path, "--json"], capture_output=True, check=True)
        seen.append((json.loads(done.stdout)["cached"], done.stderr.count(b"Warning")))
    assert seen == [(True, 0), (False, 1)]
