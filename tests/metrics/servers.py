"""Real servers, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest

from tests.support import wait_until

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return path


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def fetch(address, path, data=None):
    """None while nothing answers there."""
    with contextlib.suppress(OSError), _OPENER.open(f"http://{address}{path}", data, timeout=30) as response:
        return response.read().decode()
    return None


@contextlib.contextmanager
def serving(command, address, path, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or fetch(address, path))
            assert process.poll() is None
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def prometheus(folder, targets):
    """Yields a function that gives the one value of a query, or None. `targets` has an address for each job."""
    jobs = [
        {"job_name": job, "honor_labels": True, "static_configs": [{"targets": [address]}]}
        for job, address in targets.items()
    ]
    (folder / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": jobs}))
    address = free_address()

    def query(text):
        answer = json.loads(fetch(address, f"/api/v1/query?{urllib.parse.urlencode({'query': text})}"))["data"][
            "result"
        ]
        assert len(answer) <= 1, answer
        return float(answer[0]["value"][1]) if answer else None

    command = [program("prometheus"), f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"]
    with serving([*command, f"--web.listen-address={address}"], address, "/-/ready"):
        wait_until(lambda: query("sum(up)") == len(targets))
        yield query
