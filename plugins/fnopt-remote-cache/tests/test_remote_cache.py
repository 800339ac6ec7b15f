import asyncio
import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import asyncssh
import pytest
import s3fs
from fnopt_remote_cache import RemoteCache
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import ThreadedFTPServer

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


class Sftp(asyncssh.SSHServer):
    """AsyncSSH's SFTP server on loopback, which serves one folder."""

    def __init__(self, folder):
        self.key, self.connections, self.loop = (
            asyncssh.generate_private_key("ssh-ed25519"),
            [],
            asyncio.new_event_loop(),
        )
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        options = {
            "server_host_keys": [self.key],
            "sftp_factory": lambda channel: asyncssh.SFTPServer(channel, bytes(folder)),
        }
        self.listener = self.call(
            asyncssh.create_server(lambda: self, "127.0.0.1", 0, config=None, gss_host=None, **options)
        )
        self.url = f"sftp://writer:secret@127.0.0.1:{self.listener.get_port()}/deep/cache"

    def call(self, awaitable):
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, 60), self.loop).result()

    def connection_made(self, connection):
        self.connections.append(connection)

    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == ("writer", "secret")

    async def hang_up(self):
        for connection in self.connections:
            connection.abort()
            await connection.wait_closed()


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):  # so that the client finds none of the user's keys
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / "served").mkdir()
    server = Sftp(tmp_path / "served")
    yield server
    server.call(server.hang_up())
    server.loop.call_soon_threadsafe(server.listener.close)
    server.loop.call_soon_threadsafe(server.loop.stop)


@pytest.fixture(scope="module")
def ftp(tmp_path_factory):
    authorizer = DummyAuthorizer()
    authorizer.add_user("writer", "secret", str(tmp_path_factory.mktemp("ftp")), perm="elradfmw")
    server = ThreadedFTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": authorizer}))
    threading.Thread(target=server.serve_forever, kwargs={"timeout": 0.1, "handle_exit": False}, daemon=True).start()
    yield f"ftp://writer:secret@127.0.0.1:{server.address[1]}"
    server.close_all()


@pytest.fixture(params=["s3", "folder", "sftp", "ftp"])
def url(request, tmp_path, credentials):
    if request.param == "sftp":
        return request.getfixturevalue("sftp").url
    if request.param == "ftp":
        return f"{request.getfixturevalue('ftp')}/{uuid.uuid4().hex}/cache"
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


KEY = "0" * 32


def writing(size):
    return lambda path: path.write_bytes(bytes(size))


def test_an_entry_that_came_after_a_miss_is_found(url, tmp_path):
    reader, writer = RemoteCache(url, tmp_path / "reader"), RemoteCache(url, tmp_path / "writer")
    writer.put("1" * 32, writing(1))
    assert reader.get(KEY) is None
    with ThreadPoolExecutor(1) as elsewhere:  # with a connection of its own
        elsewhere.submit(writer.put, KEY, writing(3)).result()
    assert reader.get(KEY).read_bytes() == bytes(3)


@pytest.mark.parametrize("size", [99_000, 1 << 20])
def test_an_entry_larger_than_the_local_cache_is_served_and_evicts_nothing(tmp_path, size):
    url = (tmp_path / "shared").as_uri()
    RemoteCache(url, tmp_path / "large").put(KEY, writing(size))
    small = RemoteCache(url, tmp_path / "small", 100_000)
    small.put("1" * 32, writing(10))
    path = small.get(KEY)
    assert (path.read_bytes(), small.usage().entries) == (bytes(size), 1)
    del small
    assert not path.exists()


@contextlib.contextmanager
def failing_once(endpoint):
    """A proxy in front of the S3 server, which answers the first request of each method with the error 500."""
    failed = set()

    class Proxy(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = 500, {}, b"<Error><Code>InternalError</Code></Error>"
            if self.command in failed:
                with contextlib.closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    response = server.getresponse()
                    status, headers, content = response.status, dict(response.getheaders()), response.read()
            failed.add(self.command)
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = relay

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}", failed
        proxy.shutdown()


def test_one_server_error_is_tried_again(endpoint, credentials, tmp_path):
    with failing_once(endpoint) as (proxy, failed):
        credentials.setenv("AWS_ENDPOINT_URL", proxy)
        assert on_a_machine("first", "s3://bucket/flaky", tmp_path) == (False, False, 0)
        assert failed == {"GET", "PUT"}
        failed.clear()
        assert on_a_machine("second", "s3://bucket/flaky", tmp_path) == (True, True, 0)


def test_a_connection_that_the_server_has_closed_is_opened_again(sftp, tmp_path):
    RemoteCache(sftp.url, tmp_path / "first").put(KEY, writing(3))
    sftp.call(sftp.hang_up())
    assert RemoteCache(sftp.url, tmp_path / "second").get(KEY).read_bytes() == bytes(3)


@pytest.mark.parametrize("is_genuine", [True, False])
def test_a_server_that_is_in_known_hosts_must_have_that_key(sftp, tmp_path, is_genuine):
    key = sftp.key if is_genuine else asyncssh.generate_private_key("ssh-ed25519")
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/known_hosts").write_bytes(
        b"[127.0.0.1]:%d %s" % (sftp.listener.get_port(), key.export_public_key())
    )
    refusal = "key .* (is not the one in|does not match)"  # the second is from versions of fsspec that check it too
    with contextlib.nullcontext() if is_genuine else pytest.raises(ConnectionError, match=refusal):
        assert RemoteCache(sftp.url, tmp_path / "local").get(KEY) is None


def test_a_scheme_that_nothing_serves_is_an_error(monkeypatch):
    monkeypatch.setenv("FNOPT_CACHE_DIR", "pigeon://loft")
    with pytest.raises(fnopt.UsageError, match="pigeon://"):
        fnopt.optimize(MODEL)
