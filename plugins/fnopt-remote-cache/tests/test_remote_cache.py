import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid

import pytest
import s3fs
from fnopt_remote_cache import RemoteCache

import fnopt
from fnopt.testing import CacheContract, model_text

MODEL = model_text("(float[2] x) => (float[2] y) { a = Neg(x)  b = Neg(a)  y = Exp(b) }")
ACCOUNTS = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """SeaweedFS's S3 server, on loopback."""
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("SeaweedFS's `weed` is not on the PATH")
    folder = tmp_path_factory.mktemp("seaweedfs")
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": "secret"}], "actions": actions}
        for name, actions in ACCOUNTS.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-master.telemetry=false", "-s3"]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                    break
                except OSError:
                    assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                    time.sleep(0.2)
            s3fs.S3FileSystem(key="writer", secret="secret", endpoint_url=url).mkdir("bucket")
            yield url
        finally:
            server.kill()


@pytest.fixture
def credentials(monkeypatch):
    settings = {"ACCESS_KEY_ID": "writer", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return monkeypatch


@pytest.fixture(params=["s3", "folder"])
def url(request, tmp_path, credentials):
    if request.param == "folder":
        return (tmp_path / "shared").as_uri()
    credentials.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("endpoint"))
    return f"s3://bucket/{uuid.uuid4().hex}"


class TestContract(CacheContract):
    @pytest.fixture
    def cache(self, url, tmp_path):
        return RemoteCache(url, tmp_path / "local")


def on_a_machine(name, url, tmp_path, **environment):
    """A process with its own local cache. Returns whether the graph and the verdict were hits, and its warnings."""
    (tmp_path / "m.onnxtxt").write_bytes(MODEL)
    environment |= {"FNOPT_CACHE_DIR": url, "FNOPT_LOCAL_CACHE_DIR": str(tmp_path / name)}
    command = [sys.executable, "-m", "fnopt", "optimize", "m.onnxtxt", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, check=True)
    report = json.loads(done.stdout)
    assert report["after"]["operators"] == {"Exp": 1}
    return report["cached"], report["verification"]["cached"], done.stderr.count(b"Warning:")


def test_what_one_machine_has_optimized_another_finds(url, tmp_path):
    assert on_a_machine("first", url, tmp_path) == (False, False, 0)
    assert on_a_machine("second", url, tmp_path) == (True, True, 0)


def test_a_damaged_shared_entry_is_replaced(tmp_path):
    url = (tmp_path / "shared").as_uri()
    on_a_machine("first", url, tmp_path)
    for path in (tmp_path / "shared").iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    assert on_a_machine("second", url, tmp_path) == (False, False, 0)
    assert on_a_machine("third", url, tmp_path) == (True, True, 0)


def test_a_machine_that_may_only_read_warns_once_and_still_reads(endpoint, credentials, tmp_path):
    credentials.setenv("AWS_ENDPOINT_URL", endpoint)
    assert on_a_machine("first", "s3://bucket/guarded", tmp_path, AWS_ACCESS_KEY_ID="reader") == (False, False, 1)
    assert on_a_machine("second", "s3://bucket/guarded", tmp_path) == (False, False, 0)
    assert on_a_machine("third", "s3://bucket/guarded", tmp_path, AWS_ACCESS_KEY_ID="reader") == (True, True, 0)


def test_a_store_that_is_down_gives_one_warning_and_the_local_cache_serves(credentials, tmp_path):
    with socket.socket() as closed:  # bound, so that it is nobody else's, and not listening
        closed.bind(("127.0.0.1", 0))
        credentials.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert on_a_machine("first", "s3://bucket/down", tmp_path) == (False, False, 1)
        assert on_a_machine("first", "s3://bucket/down", tmp_path) == (True, True, 0)


def test_a_scheme_that_nothing_serves_is_an_error(monkeypatch):
    monkeypatch.setenv("FNOPT_CACHE_DIR", "pigeon://loft")
    with pytest.raises(fnopt.UsageError, match="pigeon://"):
        fnopt.optimize(MODEL)
